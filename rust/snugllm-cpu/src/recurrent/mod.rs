//! The ops that carry a state of fixed size from token to token.
//!
//! Each takes one token at a time, and stores its state unrounded. So a row has the same bits
//! wherever a chunk ends or a snapshot was taken.

pub(crate) mod conv;
pub(crate) mod delta;
pub(crate) mod slots;

use crate::simd::{LANES, prefetch};

/// These ops read short runs that lie far apart, which the hardware does not foresee.
#[inline(always)]
fn fetch_floats(start: *const f32, count: usize) {
    (0..count).step_by(LANES).for_each(|at| prefetch(start.wrapping_add(at).cast()));
}
