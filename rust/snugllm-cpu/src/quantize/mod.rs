//! Quantizes float weights while they load.
//!
//! Every group of a row is quantized on its own, so the result does not depend on how a matrix is
//! cut into slabs, among threads or, between groups, among ranks.

mod grid;
mod symmetric;
#[cfg(test)]
mod tests;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::error::{Result, ensure};
use crate::pool::Pool;
use crate::simd::element::{Bf16, Element, F16, F32};
use crate::simd::{Isa, LANES, Simd, dispatch, vectorized};

/// The longest group. One group of `LANES` rows stays in the first-level cache.
const MAX_GROUP: usize = 256;
const SMALLEST_HALF: f32 = 1.0 / (1 << 24) as f32;

/// Whole rows of a matrix. The 16-bit types are given as their bits.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Float32(&'a [f32]),
    Float16(&'a [u16]),
    Bfloat16(&'a [u16]),
}

/// What to quantize to. The last group of a row may be short.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// `(code - 128) * scale`, with a scale that an f16 holds.
    Int8 { group_size: usize },
    /// `(code - zero) * scale`, with codes of 2 to 6 bits, an f16 scale, and a zero that a byte holds.
    ///
    /// Both are searched for, to lessen the squared error weighted by each column's `importance`.
    Grid { bits: usize, group_size: usize, importance: &'a [f32] },
    /// `e4m3(code) * scale`, with one scale a row that brings `peak`, or else the row's own
    /// largest magnitude, to the top of the range.
    Fp8 { peak: Option<f32> },
}

/// One code a weight, and `[rows, groups]` scales. Only a grid has zeros.
#[derive(Debug, PartialEq)]
pub struct Quantized {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub zeros: Vec<f32>,
}

/// Up to `LANES` rows of the result.
struct Panel<'a> {
    codes: &'a mut [u8],
    scales: &'a mut [f32],
    zeros: &'a mut [f32],
}

/// Holds the threads that quantize. They sleep between calls.
pub struct Quantizer {
    pool: Pool,
    isa: Isa,
}

impl Quantizer {
    pub fn new(num_threads: usize, isa: Isa) -> Result<Self> {
        Ok(Self { pool: Pool::new(num_threads, &[], false)?, isa })
    }

    /// Fails on a weight that is not finite, or is too large for its scale's type.
    pub fn quantize(&mut self, source: Source, width: usize, target: Target) -> Result<Quantized> {
        ensure!(width > 0 && source.len().is_multiple_of(width), "the weights are not whole rows");
        let num_groups = target.num_groups(width)?;
        let num_rows = source.len() / width;
        let has_zeros = matches!(target, Target::Grid { .. });
        let mut out = Quantized {
            codes: vec![0; source.len()],
            scales: vec![0.0; num_rows * num_groups],
            zeros: vec![0.0; if has_zeros { num_rows * num_groups } else { 0 }],
        };
        let mut zeros = out.zeros.chunks_mut(LANES * num_groups);
        let panels: Vec<_> = (out.codes.chunks_mut(LANES * width))
            .zip(out.scales.chunks_mut(LANES * num_groups))
            .map(|(codes, scales)| Panel { codes, scales, zeros: zeros.next().unwrap_or_default() })
            .map(Mutex::new)
            .collect();

        let (isa, finite) = (self.isa, AtomicBool::new(true));
        self.pool.split(panels.len(), 1..4, |_, indices| {
            for index in indices {
                let panel = &mut *panels[index].lock().expect("each panel is taken once");
                let rows = source.slice(index * LANES * width, panel.codes.len());
                let ok = dispatch!(isa, s => vectorized!(s, target.fill(s, rows, width, panel)));
                finite.fetch_and(ok, Relaxed);
            }
        });
        ensure!(
            finite.into_inner() && out.scales.iter().all(|scale| scale.is_finite()),
            "some weights are infinite, not a number, or too large to quantize"
        );
        Ok(out)
    }
}

impl Target<'_> {
    fn num_groups(self, width: usize) -> Result<usize> {
        let group_size = match self {
            Self::Int8 { group_size } => group_size,
            Self::Grid { bits, group_size, importance } => {
                ensure!((2..=6).contains(&bits), "cannot search a grid of {bits} bits");
                let usable = importance.iter().all(|each| each.is_normal() && *each > 0.0);
                ensure!(importance.len() == width && usable, "each column needs an importance > 0");
                group_size
            }
            Self::Fp8 { .. } => return Ok(1),
        };
        ensure!(
            (1..=MAX_GROUP).contains(&group_size) && group_size.is_multiple_of(LANES),
            "cannot quantize in groups of {group_size}"
        );
        Ok(width.div_ceil(group_size))
    }

    /// Returns whether every weight was finite.
    #[inline(always)]
    fn fill<S: Simd>(self, s: S, rows: Source, width: usize, panel: &mut Panel) -> bool {
        match self {
            Self::Int8 { group_size } => symmetric::int8(s, rows, width, group_size, panel),
            Self::Grid { bits, group_size, importance } => {
                grid::fill(s, rows, importance, (bits, group_size), panel);
            }
            Self::Fp8 { peak } => symmetric::fp8(s, rows, width, peak, panel),
        }
        rows.is_finite()
    }
}

impl Source<'_> {
    fn len(self) -> usize {
        match self {
            Self::Float32(values) => values.len(),
            Self::Float16(bits) | Self::Bfloat16(bits) => bits.len(),
        }
    }

    #[inline(always)]
    fn slice(self, start: usize, len: usize) -> Self {
        match self {
            Self::Float32(values) => Self::Float32(&values[start..][..len]),
            Self::Float16(bits) => Self::Float16(&bits[start..][..len]),
            Self::Bfloat16(bits) => Self::Bfloat16(&bits[start..][..len]),
        }
    }

    /// Up to 16 weights from `start` on, padded with zeros.
    #[inline(always)]
    fn read<S: Simd>(self, s: S, start: usize) -> S::F {
        match self {
            Self::Float32(values) => read_as::<S, F32, _>(s, &values[start..]),
            Self::Float16(bits) => read_as::<S, F16, _>(s, &bits[start..]),
            Self::Bfloat16(bits) => read_as::<S, Bf16, _>(s, &bits[start..]),
        }
    }

    #[inline(always)]
    fn is_finite(self) -> bool {
        let largest = |bits: &[u16]| bits.iter().fold(0, |most, each| most.max(each & 0x7FFF));
        match self {
            Self::Float32(values) => values.iter().fold(true, |all, each| all & each.is_finite()),
            Self::Float16(bits) => largest(bits) < 0x7C00,
            Self::Bfloat16(bits) => largest(bits) < 0x7F80,
        }
    }
}

#[inline(always)]
fn read_as<S: Simd, E: Element, T: Copy + Default>(s: S, from: &[T]) -> S::F {
    const { assert!(size_of::<T>() == E::BYTES) };
    if from.len() >= LANES {
        // SAFETY: the slice holds 16 elements of this size.
        return unsafe { E::load(s, from.as_ptr().cast()) };
    }
    let mut padded = [T::default(); LANES];
    padded[..from.len()].copy_from_slice(from);
    // SAFETY: so does the array.
    unsafe { E::load(s, padded.as_ptr().cast()) }
}

/// The nearest positive f16, or infinity.
#[inline(always)]
fn half_scale<S: Simd>(s: S, scale: S::F) -> S::F {
    let mut bits = [0u16; LANES];
    // SAFETY: the array holds 16 elements.
    unsafe {
        s.store_f16(bits.as_mut_ptr(), s.max(s.splat(SMALLEST_HALF), scale));
        s.load_f16(bits.as_ptr())
    }
}
