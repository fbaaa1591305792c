//! The ops' arithmetic.
//!
//! Every output is summed in an order that depends only on its own position along the inputs or
//! keys, never on the number of rows, the tile it fell in or the thread that took it.

#![allow(clippy::needless_range_loop)] // Index loops over register tiles read like the maths.

mod bf16_tile;
pub(crate) mod block;
mod expanded_tile;
pub(crate) mod experts;
pub(crate) mod fetch;
pub(crate) mod float_tile;
mod integer_tile;
pub(crate) mod linear;
mod lone_tile;
pub(crate) mod low_rank;
pub(crate) mod part;
mod plane_codes;
mod prepare;
mod rounding;
pub(crate) mod route;
pub(crate) mod rows;
pub(crate) mod streamed;
mod tile;
mod widened_tile;

use crate::view::Scratch;
use crate::{Isa, Pool};

/// Half for each thread alone, and half pooled.
pub(crate) const THREAD_SCRATCH_BYTES: usize = 256 << 10;
pub(crate) const PRIVATE_BYTES: usize = THREAD_SCRATCH_BYTES / 2;

/// What a kernel works with.
pub(crate) struct Context<'a> {
    pub isa: Isa,
    pub pool: &'a mut Pool,
    /// `PRIVATE_BYTES` for each thread.
    pub private: Scratch,
    /// What the op asked for, plus as much again as `private`.
    pub shared: Scratch,
}
