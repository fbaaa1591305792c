//! The register tile of every float product: weights, keys and values alike.

use super::fetch::{Fetch, span_pages};
use super::tile::{Band, NARROW_FLOAT_ROWS, Tile, for_shape, reads_twice};
use crate::matrix::{Kind, Matrix};
use crate::simd::element::{Bf16Masks, Bf16Pairs, E4m3, Element, F16, F32};
use crate::simd::{LANES, Simd, prefetch, vectorized};
use crate::view::View;

/// Where a tile's operands lie: `R` rows of floats, and `P` streams of 16-lane runs.
#[derive(Clone, Copy)]
pub(crate) struct Operands<const R: usize, const P: usize> {
    pub rows: [*const f32; R],
    pub runs: [*const u8; P],
    /// Bytes between one input's run and the next's.
    pub run_stride: usize,
    /// Where each stream's prefetching starts, and how far it moves with each input.
    pub fetches: [*const u8; P],
    pub fetch_stride: usize,
    /// For weights under `Simd::SPLITS_STREAMS`: their `Fetch`, and how far into their panels
    /// `fetches` point. Keys and values gain nothing by it.
    pub split: Option<(Fetch, usize)>,
}

#[inline(always)]
pub(crate) fn row_starts<const R: usize>(first: *const f32, stride: usize) -> [*const f32; R] {
    std::array::from_fn(|r| first.wrapping_add(r * stride))
}

/// `sums[r][p] += x[r][k] * runs[p][k]`, for each `k` below `depth` in turn.
///
/// # Safety
/// The rows must hold `depth` floats, and the streams `depth` runs.
#[inline(always)]
pub(crate) unsafe fn accumulate<S: Simd, E: Element, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::F; P]; R],
    from: Operands<R, P>,
    depth: usize,
) {
    let Operands { rows, runs, run_stride, fetches, fetch_stride, split } = from;
    macro_rules! step {
        ($k:ident + $next:expr, $p:ident => $load:expr) => {
            // Beside the sums, a wide tile holds every run and one input. A narrow one has room
            // for a single run.
            let held = if S::WIDE { P } else { 1 };
            for first in 0..P / held {
                let mut weights = [s.splat(0.0); P];
                for $p in first * held..(first + 1) * held {
                    weights[$p] = $load;
                }
                for r in 0..R {
                    if reads_twice::<S>(r, R, P) {
                        for p in 0..P {
                            let at = rows[r].add($k);
                            sums[r][p] = s.fma_from::<{ 4 * $next }>(at, weights[p], sums[r][p]);
                        }
                        continue;
                    }
                    let input = s.splat(*rows[r].add($k + $next));
                    for p in first * held..(first + 1) * held {
                        let sum = s.fma(input, weights[p], sums[r][p]);
                        sums[r][p] = if R > 2 { s.fence(sum) } else { sum };
                    }
                }
            }
        };
    }
    // SAFETY: every `k` is below `depth`.
    unsafe {
        let mut k = 0;
        if const { S::LANE_LOOPS } {
            while k + 2 <= depth {
                for p in 0..P {
                    s.fetch(fetches[p].wrapping_add(k * fetch_stride));
                }
                step!(k + 0, p => E::load(s, runs[p].add(k * run_stride)));
                step!(k + 1, p => E::load_next(s, runs[p].add(k * run_stride), run_stride));
                k += 2;
            }
            if k < depth {
                step!(k + 0, p => E::load(s, runs[p].add(k * run_stride)));
            }
            return;
        }
        while k + 8 <= depth {
            let (count, mut wanted) = (2 * E::BYTES, None);
            if let Some((fetch, offset)) = split {
                let panels = fetches.map(|start| start.wrapping_sub(offset));
                let pages = span_pages(if E::BYTES == 1 { Kind::Fp8 } else { Kind::F16 }, R);
                wanted = Some(fetch.lines(s, panels, offset + k * fetch_stride, count, pages));
            }
            macro_rules! ask {
                ($input:expr) => {
                    if let Some(wanted) = &wanted {
                        wanted.ask_for_all(s, $input * count / 8..($input + 2) * count / 8);
                        // Many rows push those lines out of the first-level cache before their use.
                        for p in 0..P * usize::from(R > 4) {
                            prefetch(runs[p].wrapping_add((k + $input) * run_stride + 512));
                        }
                    }
                };
            }
            macro_rules! four {
                ($first:literal) => {
                    let at = k + $first;
                    for p in 0..P {
                        for line in 0..E::BYTES * usize::from(split.is_none()) {
                            s.fetch(fetches[p].wrapping_add(at * fetch_stride + 64 * line));
                            if P == 2 {
                                s.fetch_near(runs[p].wrapping_add(at * run_stride + 64 * line));
                            }
                        }
                    }
                    ask!($first);
                    step!(k + $first, p => E::load(s, runs[p].add(at * run_stride)));
                    step!(k + $first + 1, p => E::load_next(s, runs[p].add(at * run_stride), run_stride));
                    ask!(($first + 2));
                    step!(k + $first + 2, p => E::load(s, runs[p].add((at + 2) * run_stride)));
                    step!(k + $first + 3, p => E::load_next(s, runs[p].add((at + 2) * run_stride), run_stride));
                };
            }
            four!(0);
            four!(4);
            k += 8;
        }
        for k in k..depth {
            step!(k + 0, p => {
                let even = runs[p].add((k & !1) * run_stride);
                if k & 1 == 0 { E::load(s, even) } else { E::load_next(s, even, run_stride) }
            });
        }
    }
}

/// Multiplies a tile's rows by a band of float panels.
pub(super) fn multiply<S: Simd>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    fetch: &Fetch,
    x: View,
    out: &mut Tile,
) {
    assert_eq!(x.width, matrix.inputs);
    macro_rules! with {
        ($element:ty) => {
            for_shape!(S, x.rows, NARROW_FLOAT_ROWS, R, P, half => panels::<S, $element, R, P>(s, matrix, band, fetch, half, x, out))
        };
    }
    match matrix.format.kind {
        Kind::F32 => with!(F32),
        Kind::F16 => with!(F16),
        // Masks speed a tile that is bound by arithmetic, and slow one that waits on RAM.
        Kind::Bf16 if const { S::MAY_WINOGRAD } && !s.winograd() && x.rows > 2 => with!(Bf16Masks),
        Kind::Bf16 => with!(Bf16Pairs),
        Kind::Fp8 => with!(E4m3),
        _ => unreachable!("integer weights have their own tile"),
    }
}

/// `R` rows by `P` of the band's panels, from number `half`.
fn panels<S: Simd, E: Element, const R: usize, const P: usize>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    fetch: &Fetch,
    half: usize,
    x: View,
    out: &mut Tile,
) {
    let panels: [*const u8; P] = std::array::from_fn(|p| matrix.panel(band[half + p]));
    let format = matrix.format;
    // SAFETY: `x` has `R` rows of `inputs`, and the walk follows the panel's layout.
    vectorized!(s, unsafe {
        let fetch = *fetch;
        let (mut first, mut at) = (0, 0);
        while first < matrix.inputs {
            let depth = matrix.group_len.min(matrix.inputs - first);
            let (mut runs, mut fetches) = (panels, panels);
            for p in 0..P {
                runs[p] = panels[p].add(at + format.header_bytes());
                fetches[p] = panels[p].wrapping_add(fetch.offset(at));
            }
            // Rows that the compiler cannot relate share one index, and need no address arithmetic.
            let rows = std::hint::black_box(row_starts(x.as_ptr().add(first), x.stride));
            let run_stride = LANES * E::BYTES;
            let fetch_stride = fetch.step(run_stride);
            let split = S::SPLITS_STREAMS.then_some((fetch, fetch.offset(at)));
            let from = Operands { rows, runs, run_stride, fetches, fetch_stride, split };
            let mut sums = [[s.splat(0.0); P]; R];
            accumulate::<S, E, R, P>(s, &mut sums, from, depth);
            // With these inside the next loop, it is too long to unroll and the sums go to memory.
            let mut scales = [s.splat(0.0); P];
            for p in 0..P * usize::from(E::BYTES == 1) {
                scales[p] = s.mul(format.scales(s, panels[p].add(at)), s.splat(E::UNIT));
            }
            for p in 0..P {
                for r in 0..R {
                    let total = &mut out.0[r][half + p];
                    if E::BYTES == 1 {
                        let before = if first == 0 { s.splat(0.0) } else { s.read(total) };
                        s.write(total, s.fma(sums[r][p], scales[p], before));
                    } else {
                        s.write(total, sums[r][p]);
                    }
                }
            }
            (first, at) = (first + depth, at + format.header_bytes() + depth * run_stride);
        }
    })
}
