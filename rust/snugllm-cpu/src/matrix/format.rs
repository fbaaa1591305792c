//! The table of weight formats, and the bytes that each takes. Python and the plan ask it too.

use crate::Result;
use crate::error::ensure;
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
    Int6,
    Int5,
    Int4,
    Int3,
    Int2,
    /// An index into `Format::table`.
    Table4,
}

/// A row of the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coding {
    /// As Python and stored manifests spell it.
    pub name: &'static str,
    pub bits: usize,
    /// Each group has a scale.
    pub quantized: bool,
    /// The code that stands for 0 where no zeros or offsets are stored. Only integers have one.
    pub middle_code: u8,
    /// A stored zero is one byte, in which this many units make one step of the codes.
    pub zero_steps: u8,
}

impl Kind {
    pub const ALL: [Self; 11] = [
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Fp8,
        Self::Int8,
        Self::Int6,
        Self::Int5,
        Self::Int4,
        Self::Int3,
        Self::Int2,
        Self::Table4,
    ];

    #[inline(always)]
    pub const fn coding(self) -> Coding {
        let (name, bits, quantized, middle_code, zero_steps) = match self {
            Self::F32 => ("float32", 32, false, 0, 1),
            Self::F16 => ("float16", 16, false, 0, 1),
            Self::Bf16 => ("bfloat16", 16, false, 0, 1),
            Self::Fp8 => ("fp8", 8, true, 0, 1),
            Self::Int8 => ("int8", 8, true, 128, 1),
            Self::Int6 => ("int6", 6, true, 32, 4),
            Self::Int5 => ("int5", 5, true, 16, 8),
            Self::Int4 => ("int4", 4, true, 8, 16),
            Self::Int3 => ("int3", 3, true, 4, 32),
            Self::Int2 => ("int2", 2, true, 2, 64),
            Self::Table4 => ("table4", 4, true, 0, 1),
        };
        Coding { name, bits, quantized, middle_code, zero_steps }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.coding().name == name)
    }
}

/// What a group's scale is stored as.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScaleType {
    F32,
    F16,
    /// A byte `e` that stands for 2^(e - 128).
    Exponent,
}

impl ScaleType {
    /// As Python and stored manifests spell it.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "float32" => Some(Self::F32),
            "float16" => Some(Self::F16),
            "exponent" => Some(Self::Exponent),
            _ => None,
        }
    }
}

/// A quantized weight is `level * (scale * multiplier) + offset * offset's multiplier`.
///
/// The level is `e4m3(code)` for fp8 and `table[code]` for a table. For integers it is the code
/// itself where there are offsets, and otherwise `code - zero`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub kind: Kind,
    /// Inputs that share a scale: a multiple of 32, or 0 for all of them.
    pub group_size: usize,
    pub scale_type: ScaleType,
    /// Without stored zeros, the zero is the middle code.
    pub has_zeros: bool,
    /// Each group has an f16 offset.
    pub has_offsets: bool,
    /// Inputs that share a multiplier: 16 or 32, or 0 if there are none.
    ///
    /// It is an i8. With offsets it is a u8 and so is the offset's, or for 16 inputs they are the
    /// low and the high half of one.
    pub subgroup_size: usize,
    pub table: [i8; 16],
}

impl Format {
    pub fn dense(kind: Kind) -> Self {
        Self {
            kind,
            group_size: 0,
            scale_type: ScaleType::F32,
            has_zeros: false,
            has_offsets: false,
            subgroup_size: 0,
            table: [0; 16],
        }
    }

    /// Refuses a combination that no kernel reads.
    pub fn check(self) -> Result<()> {
        let Self { group_size, subgroup_size, .. } = self;
        ensure!(
            group_size.is_multiple_of(INPUT_STEP),
            "group size {group_size} is no multiple of 32"
        );
        let has_middle = self.kind.coding().middle_code > 0;
        ensure!(has_middle || !self.has_zeros, "only integer weights have zeros");
        ensure!(
            !self.has_offsets || has_middle && self.in_planes() && !self.has_zeros,
            "only integers of under 8 bits and without zeros have offsets"
        );
        let may_have_subgroups = self.in_planes() && (1..=256).contains(&group_size);
        // The sum of 32 products of 6 bits would overflow the kernels' i16.
        let fits = subgroup_size == 16 || subgroup_size == 32 && self.kind != Kind::Int6;
        ensure!(
            subgroup_size == 0 || may_have_subgroups && fits,
            "{:?} groups of {group_size} cannot have subgroups of {subgroup_size}",
            self.kind
        );
        Ok(())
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

    /// Whether its products are taken in integers.
    #[inline(always)]
    pub(crate) fn integer(self) -> bool {
        self.quantized() && self.kind != Kind::Fp8
    }

    /// Whether its codes are shorter than a byte, and so lie in planes.
    #[inline(always)]
    pub(crate) fn in_planes(self) -> bool {
        self.kind.coding().bits < 8
    }

    /// Whether its codes become bytes before they are multiplied. Plain int4 has a tile of its own.
    pub(crate) fn is_expanded(self) -> bool {
        self.in_planes() && (self.kind != Kind::Int4 || self.has_offsets || self.subgroup_size > 0)
    }

    /// What one input takes across a panel.
    #[inline(always)]
    pub(crate) fn bytes_per_input(self) -> usize {
        self.kind.coding().bits * (LANES / 8)
    }

    #[inline(always)]
    pub(super) fn scale_bytes(self) -> usize {
        match self.scale_type {
            ScaleType::F32 => 4 * LANES,
            ScaleType::F16 => 2 * LANES,
            ScaleType::Exponent => LANES,
        }
    }

    /// Where a group's multipliers begin.
    #[inline(always)]
    pub(crate) fn multipliers_start(self) -> usize {
        let shifts = usize::from(self.has_zeros) + 2 * usize::from(self.has_offsets);
        self.scale_bytes() + LANES * shifts
    }

    /// The bytes of multipliers that one row has in each group.
    #[inline(always)]
    pub fn multiplier_bytes(self) -> usize {
        match self.subgroup_size {
            0 => 0,
            32 if !self.has_offsets => self.group_size / 32,
            _ => self.group_size / 16,
        }
    }

    #[inline(always)]
    pub(crate) fn header_bytes(self) -> usize {
        usize::from(self.quantized()) * (self.multipliers_start() + LANES * self.multiplier_bytes())
    }

    /// # Safety
    /// `header` must be the start of a group in this format.
    #[inline(always)]
    pub(crate) unsafe fn scales<S: Simd>(self, s: S, header: *const u8) -> S::F {
        // SAFETY: the header starts with 16 scales.
        unsafe {
            match self.scale_type {
                ScaleType::F16 => s.load_f16(header.cast()),
                ScaleType::F32 => s.load(header.cast()),
                // The least exponent, which marks a group of zeros, gives 0 and no slow subnormal.
                ScaleType::Exponent => {
                    let bits = s.shift_right(s.shift_left(s.load_i8(header.cast()), 24), 1);
                    s.mul(s.float_from_bits(bits), s.splat(0.5))
                }
            }
        }
    }

    /// How far each zero lies from the middle code, in `Coding::zero_steps`.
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

    /// # Safety
    /// As for `scales`, and the format must have offsets.
    #[inline(always)]
    pub(crate) unsafe fn offsets<S: Simd>(self, s: S, header: *const u8) -> S::F {
        // SAFETY: 16 offsets follow the scales.
        unsafe { s.load_f16(header.add(self.scale_bytes()).cast()) }
    }
}
