//! The paged KV cache's bookkeeping: a pool of blocks for each group of layers, and one of states.

mod cache;
mod group;
mod pool;
mod states;

pub(crate) use cache::{Holding, KvCache};
pub use group::{Attention, KvGroup};
pub use pool::PoolStats;
pub(crate) use states::{StateCache, StateHolding};

/// A block's index in its pool. Signed, so that a table goes to a kernel as it is.
pub(crate) type BlockId = i32;

/// Stands in a table for a block that has left the window.
pub(crate) const NO_BLOCK: BlockId = -1;
