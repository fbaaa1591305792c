//! The 8-bit formats. They have steps to spare, so a scale only has to cover the largest weight.

use super::{Panel, SMALLEST_HALF, Source, half_scale};
use crate::simd::element::{E4m3, I8, Storable, lanes};
use crate::simd::{LANES, Simd};

const E4M3_MAX: f32 = 448.0;

#[inline(always)]
pub(super) fn int8<S: Simd>(s: S, rows: Source, width: usize, group: usize, panel: &mut Panel) {
    let mut scales = panel.scales.iter_mut();
    for (row, codes) in panel.codes.chunks_mut(width).enumerate() {
        for ((index, codes), out) in codes.chunks_mut(group).enumerate().zip(&mut scales) {
            let weights = rows.slice(row * width + index * group, codes.len());
            let exact = peak(s, weights) / 127.0;
            // Half of an f16's smallest step more, so that a subnormal scale never rounds down.
            *out = lanes(s, half_scale(s, s.splat(exact + SMALLEST_HALF / 2.0)))[0];
            encode::<S, I8>(s, weights, *out, 127.0, codes);
        }
        codes.iter_mut().for_each(|code| *code ^= 0x80);
    }
}

#[inline(always)]
pub(super) fn fp8<S: Simd>(s: S, rows: Source, width: usize, top: Option<f32>, panel: &mut Panel) {
    for (row, codes) in panel.codes.chunks_mut(width).enumerate() {
        let weights = rows.slice(row * width, width);
        let top = match top {
            Some(top) => top,
            None => peak(s, weights),
        };
        panel.scales[row] = (top / E4M3_MAX).max(f32::MIN_POSITIVE);
        encode::<S, E4m3>(s, weights, panel.scales[row], E4M3_MAX, codes);
    }
}

#[inline(always)]
fn peak<S: Simd>(s: S, weights: Source) -> f32 {
    let mut most = s.splat(0.0);
    for start in (0..weights.len()).step_by(LANES) {
        most = s.max(most, s.abs(weights.read(s, start)));
    }
    s.max_lanes(most)
}

#[inline(always)]
fn encode<S: Simd, E: Storable>(s: S, weights: Source, scale: f32, limit: f32, codes: &mut [u8]) {
    const { assert!(E::BYTES == 1) };
    for (index, codes) in codes.chunks_mut(LANES).enumerate() {
        let scaled = s.div(weights.read(s, index * LANES), s.splat(scale));
        let mut all = [0u8; LANES];
        // SAFETY: the array holds 16 one-byte elements.
        unsafe {
            E::store(s, all.as_mut_ptr(), s.min(s.splat(limit), s.max(s.splat(-limit), scaled)))
        };
        match <&mut [u8; LANES]>::try_from(&mut *codes) {
            Ok(whole) => *whole = all,
            Err(_) => codes.copy_from_slice(&all[..codes.len()]),
        }
    }
}
