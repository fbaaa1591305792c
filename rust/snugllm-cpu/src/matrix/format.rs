//! The table of weight formats, and the bytes that each takes. Python and the plan ask it too.

use crate::simd::{LANES, Simd};

pub(crate) const INPUT_STEP: usize = 32;

/// What one weight is stored as.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    F32,
    F16,
    Bf16,
    Fp8,
    Int8,
    Int4,
}

/// A row of the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coding {
    /// As Python and stored manifests spell it.
    pub name: &'static str,
    pub bits: usize,
    /// Each group has a scale.
    pub quantized: bool,
    /// The code that stands for 0 where no zeros are stored. Only integers have one above 0.
    pub middle_code: u8,
    /// A stored zero is one byte, in which this many units make one step of the codes.
    pub zero_steps: u8,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::F32, Self::F16, Self::Bf16, Self::Fp8, Self::Int8, Self::Int4];

    #[inline(always)]
    pub const fn coding(self) -> Coding {
        let (name, bits, quantized, middle_code, zero_steps) = match self {
            Self::F32 => ("float32", 32, false, 0, 1),
            Self::F16 => ("float16", 16, false, 0, 1),
            Self::Bf16 => ("bfloat16", 16, false, 0, 1),
            Self::Fp8 => ("fp8", 8, true, 0, 1),
            Self::Int8 => ("int8", 8, true, 128, 1),
            Self::Int4 => ("int4", 4, true, 8, 16),
        };
        Coding { name, bits, quantized, middle_code, zero_steps }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.coding().name == name)
    }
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

    /// What `[outputs, inputs]` weights take once packed, or `usize::MAX` if that is more.
    pub fn matrix_bytes(self, [outputs, inputs]: [usize; 2]) -> usize {
        outputs.div_ceil(LANES).saturating_mul(self.panel_bytes(inputs))
    }

    pub(crate) fn panel_bytes(self, inputs: usize) -> usize {
        let groups = if self.group_size > 0 { inputs.div_ceil(self.group_size) } else { 1 };
        let codes = inputs.div_ceil(INPUT_STEP).saturating_mul(INPUT_STEP * self.bytes_per_input());
        codes.saturating_add(groups.saturating_mul(self.header_bytes()))
    }

    #[inline(always)]
    pub(crate) fn quantized(self) -> bool {
        self.kind.coding().quantized
    }

    #[inline(always)]
    pub(crate) fn integer(self) -> bool {
        self.kind.coding().middle_code > 0
    }

    /// What one input takes across a panel.
    #[inline(always)]
    pub(crate) fn bytes_per_input(self) -> usize {
        self.kind.coding().bits * (LANES / 8)
    }

    #[inline(always)]
    pub(super) fn scale_bytes(self) -> usize {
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
