//! Weight matrices, packed for the kernels.
//!
//! A matrix is cut into panels of 16 outputs, one to a lane, so a product needs no horizontal
//! sums and a panel is one sequential stream. Inputs are padded to a multiple of 32. Along the
//! inputs, each lane holds a few neighbours side by side:
//!
//! | Kind | A lane holds |
//! |---|---|
//! | f32, f16, fp8 | one input |
//! | bf16, int8 | two inputs |
//! | 2 to 6 bits | four bytes, each with bits of several inputs: see `planes` |
//!
//! In a quantized panel, each group's codes follow a header of its 16 scales, any 16 zeros or
//! offsets, and any multipliers, in lines of 16 bytes.

mod format;
mod pack;
mod planes;
mod store;
mod unpack;

pub(crate) use format::INPUT_STEP;
pub use format::{Coding, Format, Kind, ScaleType};
pub use pack::Slab;
pub(crate) use planes::Plane;
use store::Extent;
pub(crate) use store::Store;

use crate::Result;
use crate::error::ensure;
use crate::simd::LANES;

/// A view of `[outputs, inputs]` weights in a store. They are zero until their rows are written.
pub(crate) struct Matrix {
    pub format: Format,
    pub outputs: usize,
    pub inputs: usize,
    pub padded_inputs: usize,
    /// Inputs in every group but the last.
    pub group_len: usize,
    pub panel_bytes: usize,
    /// Stored column `j` multiplies input `order[j]`.
    pub order: Option<Vec<u32>>,
    extent: Extent,
}

impl Matrix {
    /// Takes `Format::matrix_bytes` from the store.
    pub fn new(
        store: &mut Store,
        format: Format,
        [outputs, inputs]: [usize; 2],
        order: Option<Vec<u32>>,
    ) -> Result<Self> {
        const MOST: usize = 1 << 28;
        ensure!(
            (1..MOST).contains(&outputs) && (1..MOST).contains(&inputs),
            "a matrix cannot be {outputs} x {inputs}"
        );
        format.check()?;
        if let Some(order) = &order {
            ensure!(format.integer(), "only integer weights can be reordered");
            ensure!(
                order.len() == inputs && order.iter().all(|&input| (input as usize) < inputs),
                "the column order does not match {inputs} inputs"
            );
        }
        let padded_inputs = inputs.next_multiple_of(INPUT_STEP);
        let grouped = format.quantized() && format.group_size > 0;
        let group_len = if grouped { format.group_size.min(padded_inputs) } else { padded_inputs };
        let panel_bytes = format.panel_bytes(inputs);
        let extent = store.take(format.matrix_bytes([outputs, inputs]))?;
        Ok(Self { format, outputs, inputs, padded_inputs, group_len, panel_bytes, order, extent })
    }

    pub fn num_panels(&self) -> usize {
        self.outputs.div_ceil(LANES)
    }

    pub fn num_groups(&self) -> usize {
        self.inputs.div_ceil(self.group_len)
    }

    pub fn bytes(&self) -> usize {
        self.num_panels() * self.panel_bytes
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> *const u8 {
        assert!(index < self.num_panels());
        self.extent.as_ptr().wrapping_add(index * self.panel_bytes)
    }
}
