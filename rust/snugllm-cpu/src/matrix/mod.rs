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
//! | int4 | four bytes: inputs 0 to 3 in the low nibbles, and 4 to 7 in the high ones |
//!
//! In a quantized panel, each group's codes follow its 16 scales and then, if any, its 16 zeros.

mod pack;
mod unpack;

use std::sync::Arc;

pub use pack::Slab;

use crate::Result;
use crate::error::ensure;
use crate::pages::Pages;
use crate::simd::{LANES, Simd};

pub(crate) const INPUT_STEP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    F32,
    F16,
    Bf16,
    Fp8,
    Int8,
    Int4,
}

/// A quantized weight is `(code - zero) * scale`, or for fp8 `e4m3(code) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub kind: Kind,
    /// Inputs that share a scale: a multiple of 32, or 0 for all of them.
    pub group_size: usize,
    /// Scales are f16 rather than f32.
    pub half_scales: bool,
    /// Without stored zeros, the zero is the middle code.
    pub has_zeros: bool,
}

impl Format {
    pub fn dense(kind: Kind) -> Self {
        Self { kind, group_size: 0, half_scales: false, has_zeros: false }
    }

    pub(crate) fn quantized(self) -> bool {
        matches!(self.kind, Kind::Fp8 | Kind::Int8 | Kind::Int4)
    }

    pub(crate) fn integer(self) -> bool {
        matches!(self.kind, Kind::Int8 | Kind::Int4)
    }

    /// What one input takes across a panel.
    #[inline(always)]
    pub(crate) fn bytes_per_input(self) -> usize {
        match self.kind {
            Kind::F32 => 4 * LANES,
            Kind::F16 | Kind::Bf16 => 2 * LANES,
            Kind::Fp8 | Kind::Int8 => LANES,
            Kind::Int4 => LANES / 2,
        }
    }

    #[inline(always)]
    fn scale_bytes(self) -> usize {
        LANES * if self.half_scales { 2 } else { 4 }
    }

    #[inline(always)]
    pub(crate) fn header_bytes(self) -> usize {
        if self.quantized() { self.scale_bytes() + LANES * usize::from(self.has_zeros) } else { 0 }
    }

    /// # Safety
    /// `header` must be the start of a group in this format.
    #[inline(always)]
    pub(crate) unsafe fn scales<S: Simd>(self, s: S, header: *const u8) -> S::F {
        // SAFETY: the header starts with 16 scales.
        unsafe { if self.half_scales { s.load_f16(header.cast()) } else { s.load(header.cast()) } }
    }

    /// How far each zero lies from the middle code: in sixteenths for int4, whole for int8.
    ///
    /// # Safety
    /// As for `scales`.
    #[inline(always)]
    pub(crate) unsafe fn zero_offsets<S: Simd>(self, s: S, header: *const u8) -> S::F {
        if !self.has_zeros {
            return s.splat(0.0);
        }
        // SAFETY: 16 zeros follow the scales.
        s.to_float(unsafe { s.load_i8(header.add(self.scale_bytes()).cast()) })
    }
}

/// `[outputs, inputs]` weights. They are all zero until their rows are written.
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
    pages: Arc<Pages>,
    offset: usize,
}

impl Matrix {
    /// Lays a matrix out at `offset`. No other may overlap its `bytes()`.
    pub fn new(
        pages: &Arc<Pages>,
        offset: usize,
        format: Format,
        [outputs, inputs]: [usize; 2],
        order: Option<Vec<u32>>,
    ) -> Result<Self> {
        const MOST: usize = 1 << 28;
        ensure!(
            (1..MOST).contains(&outputs) && (1..MOST).contains(&inputs),
            "a matrix cannot be {outputs} x {inputs}"
        );
        ensure!(
            format.group_size.is_multiple_of(INPUT_STEP),
            "group size {} is no multiple of 32",
            format.group_size
        );
        ensure!(format.integer() || !format.has_zeros, "only integer weights have zeros");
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
        let panel_bytes = padded_inputs * format.bytes_per_input()
            + inputs.div_ceil(group_len) * format.header_bytes();
        let matrix = Self {
            format,
            outputs,
            inputs,
            padded_inputs,
            group_len,
            panel_bytes,
            order,
            pages: pages.clone(),
            offset,
        };
        ensure!(
            offset + matrix.bytes() <= pages.len(),
            "the weights outgrow their {} bytes",
            pages.len()
        );
        Ok(matrix)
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
        self.pages.as_ptr().wrapping_add(self.offset + index * self.panel_bytes)
    }
}
