//! The paged KV cache's bookkeeping: a pool of blocks for each group of layers.

mod cache;
mod group;
mod pool;

pub(crate) use cache::{Holding, KvCache};
pub use group::{Attention, KvGroup};
pub use pool::PoolStats;

/// A block's index in its pool. Signed, so that a table goes to a kernel as it is.
pub(crate) type BlockId = i32;

/// Stands in a table for a block that has left the window.
pub(crate) const NO_BLOCK: BlockId = -1;
