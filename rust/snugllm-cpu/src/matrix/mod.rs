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
mod plain;
mod planes;
mod rows;
mod store;
mod unpack;

pub(crate) use format::INPUT_STEP;
pub use format::{Coding, Format, Kind, ScaleType};
pub use pack::Slab;
pub use plain::Panels;
pub(crate) use planes::Plane;
pub use rows::PlainRows;
pub(crate) use store::{Place, Room};

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::error::ensure;
use crate::simd::LANES;

/// A matrix with no more outputs or inputs than this is a small part of a step, and may be a router.
const MOST_OF_SMALL: usize = 256;

/// A view of `[outputs, inputs]` weights. New ones are zero until their rows are written.
pub(crate) struct Matrix {
    pub format: Format,
    pub outputs: usize,
    pub inputs: usize,
    pub padded_inputs: usize,
    /// Inputs in every group but the last.
    pub group_len: usize,
    pub panel_bytes: usize,
    /// Whether its inputs are worth rounding to bf16. A view keeps the answer, and so the bits.
    pub is_large: bool,
    /// Stored column `j` multiplies input `order[j]`.
    pub order: Option<Arc<[u32]>>,
    place: Place,
}

impl Matrix {
    /// `find` gives the place for so many bytes.
    pub fn new(
        format: Format,
        [outputs, inputs]: [usize; 2],
        order: Option<Vec<u32>>,
        find: impl FnOnce(usize) -> Result<Place>,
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
        let (place, order) = (find(format.matrix_bytes([outputs, inputs]))?, order.map(Arc::from));
        let is_large = outputs.min(inputs) > MOST_OF_SMALL;
        Ok(Self {
            format,
            outputs,
            inputs,
            padded_inputs,
            group_len,
            panel_bytes,
            is_large,
            order,
            place,
        })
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
        let Place::Memory { start, .. } = self.place else { panic!("the matrix is on disk") };
        start.wrapping_add(index * self.panel_bytes)
    }

    pub fn is_paged(&self) -> bool {
        matches!(self.place, Place::Disk { .. })
    }

    /// If it is paged: the piece that holds a panel, and all of its panels that are there.
    pub fn piece_of(&self, panel: usize) -> Option<(usize, Range<usize>)> {
        let Place::Disk { piece, num_panels, .. } = self.place else { return None };
        let first = panel - panel % num_panels;
        Some((piece + panel / num_panels, first..self.num_panels().min(first + num_panels)))
    }

    /// Its pieces, in order. One in memory has none.
    pub fn pieces(&self) -> Range<usize> {
        let ends = self.piece_of(0).zip(self.piece_of(self.num_panels() - 1));
        ends.map_or(0..0, |(first, last)| first.0..last.0 + 1)
    }

    /// Some of its panels, as a matrix in memory.
    ///
    /// # Safety
    /// If it is paged, `piece` must be the bytes of the one piece that holds them. Those bytes, or
    /// this matrix, must outlive the view.
    pub unsafe fn view(&self, panels: Range<usize>, piece: Option<*const u8>) -> Self {
        let start = match (&self.place, piece) {
            (&Place::Disk { start, num_panels, .. }, Some(piece)) => {
                assert!(panels.start % num_panels + panels.len() <= num_panels);
                piece.wrapping_add(start + panels.start % num_panels * self.panel_bytes)
            }
            _ => self.panel(panels.start),
        };
        let outputs = self.outputs.min(panels.end * LANES) - panels.start * LANES;
        Self { outputs, order: self.order.clone(), place: Place::lent(start), ..*self }
    }
}
