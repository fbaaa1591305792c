//! The register tiles for int8 and int4 weights.
//!
//! A block's products are summed exactly, in integers. Only then are they scaled and added to
//! the float total, so the several ways of taking that sum give the same bits.

use std::ptr::null_mut;

use super::fetch::{Fetch, lines_to_ask, span_pages};
use super::prepare::{FEWEST_CROSSING_ROWS, Recipe, Rows};
use super::rounding::{BlockHeader, HEADER_BYTES};
use super::tile::{Band, NARROW_INTEGER_ROWS, Tile, each_row, for_shape, reads_twice, total_at};
use crate::matrix::{Format, Kind, Matrix};
use crate::simd::{LANES, Simd, prefetch, vectorized};

/// Split streams pass through the first-level cache, and push the prepared rows out of it.
const INPUTS_AHEAD_BYTES: usize = 1024;

// The ways of multiplying.
const NIBBLES: u8 = 0;
const BYTES: u8 = 1;
/// Bytes, by `w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1`. That halves the multiplications,
/// because the last two terms are shared by all rows and by all outputs.
const WINOGRAD: u8 = 2;
/// The same, but the tile works out the weights' terms as it goes, and stores them for later ones.
const FIRST_WINOGRAD: u8 = 3;

/// Where `-Σ w0 w1` is kept for each block of a band of int8 panels, in `terms_bytes` of room.
#[derive(Clone, Copy)]
pub(super) enum Terms {
    Unused,
    /// The band's first tile writes them.
    Unknown(*mut u8),
    Known(*mut u8),
}

/// The room for `Terms`, if a block of so many rows gains by them.
///
/// `multiply` lists the sizes of such blocks' first and later tiles.
pub(super) fn terms_bytes<S: Simd>(s: S, recipe: &Recipe, rows: usize) -> Option<usize> {
    let fewest_rows = if S::WIDE { 6 } else { 8 };
    (s.winograd() && rows >= fewest_rows).then(|| S::BAND_PANELS * panel_terms_bytes::<S>(recipe))
}

#[inline(always)]
fn panel_terms_bytes<S: Simd>(recipe: &Recipe) -> usize {
    size_of::<S::I>() * recipe.num_blocks()
}

/// With twice as many adders as multipliers, both are busiest when every other row goes that way.
#[inline(always)]
const fn by_winograd<S: Simd>(way: u8, row: usize, rows: usize) -> bool {
    way >= WINOGRAD && rows >= FEWEST_CROSSING_ROWS && (!S::WIDE || row.is_multiple_of(2))
}

/// Multiplies rows that were prepared for `matrix` by a band of its panels.
///
/// # Safety
/// The room of `terms` must be `terms_bytes` long, and no other thread may use it.
pub(super) unsafe fn multiply<S: Simd>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    fetch: &Fetch,
    x: Rows,
    terms: Terms,
    out: &mut Tile,
) {
    macro_rules! by {
        ($way:ident, $terms:expr $(, $counts:tt)?) => {
            for_shape!(S, x.count, NARROW_INTEGER_ROWS, $($counts,)? R, P, half => {
                panels::<S, $way, R, P>(s, matrix, band, fetch, half, x, $terms, out)
            })
        };
    }
    match terms {
        _ if matrix.format.kind == Kind::Int4 => by!(NIBBLES, null_mut()),
        Terms::Unknown(room) if const { S::MAY_WINOGRAD && S::WIDE } => {
            by!(FIRST_WINOGRAD, room, [5 6 7 8])
        }
        Terms::Unknown(room) | Terms::Known(room) if const { S::MAY_WINOGRAD } => {
            if matches!(terms, Terms::Unknown(_)) {
                // SAFETY: the caller's promise.
                unsafe { write_terms(s, matrix, x.recipe, band, room) };
            }
            by!(WINOGRAD, room, [3 4 5 6 7 8])
        }
        _ => by!(BYTES, null_mut()),
    }
}

/// Four bytes of a prepared row, in every lane.
#[inline(always)]
unsafe fn broadcast<S: Simd>(s: S, at: *const u8) -> S::I {
    // SAFETY: the caller points into a row.
    s.splat_int(unsafe { at.cast::<i32>().read() })
}

/// Adds the products of four inputs and their int8 weights, each as two pairs of i16.
///
/// One that `crosses` goes by Winograd's inner product, whose other terms the caller adds.
#[inline(always)]
pub(super) fn add_four<S: Simd>(
    s: S,
    sum: S::I,
    [first, second]: [S::I; 2],
    inputs: [S::I; 2],
    crosses: bool,
) -> S::I {
    if crosses {
        let left = s.add_shorts(first, inputs[1]);
        s.dot_pairs(sum, left, s.add_shorts(second, inputs[0]))
    } else {
        s.dot_pairs(s.dot_pairs(sum, first, inputs[0]), second, inputs[1])
    }
}

/// Adds the products of each panel's 64-byte line of codes and the inputs at `x`.
#[inline(always)]
unsafe fn add_line<S: Simd, const WAY: u8, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::I; R]; P],
    crossed: &mut [S::I; P],
    codes: [*const u8; P],
    x: *const u8,
    stride: usize,
) {
    // SAFETY: the caller points at lines, and at their 8 bytes of each of `R` rows.
    unsafe {
        if WAY >= WINOGRAD {
            let mut weights = [[s.splat_int(0); 2]; P];
            for p in 0..P {
                weights[p] =
                    [s.load_i8_pairs(codes[p].cast()), s.load_i8_pairs(codes[p].add(32).cast())];
                if WAY == FIRST_WINOGRAD {
                    crossed[p] = s.dot_pairs(crossed[p], weights[p][0], weights[p][1]);
                }
            }
            each_row!(r in R => {
                let at = x.add(r * stride);
                let inputs = [broadcast(s, at), broadcast(s, at.add(4))];
                for p in 0..P {
                    let crosses = by_winograd::<S>(WAY, r, R);
                    sums[p][r] = add_four(s, sums[p][r], weights[p], inputs, crosses);
                }
            });
            return;
        }
        let mut lines = [s.splat_int(0); P];
        for half in 0..2 {
            let mut weights = [s.splat_int(0); P];
            for p in 0..P {
                // Without VNNI, eight rows leave no registers to hold the lines.
                if WAY == NIBBLES && (half == 0 || !S::FEW_LOADS || S::SHORT_QUADS && R == 8) {
                    lines[p] = s.load_int(codes[p]);
                }
                weights[p] = match WAY {
                    NIBBLES => {
                        s.and(s.shift_right(lines[p], 4 * half as i32), s.splat_int(0x0F0F_0F0F))
                    }
                    _ => s.load_i8_pairs(codes[p].add(32 * half).cast()),
                };
            }
            for r in 0..R {
                let at = x.add(r * stride + 4 * half);
                let inputs = broadcast(s, at);
                for p in 0..P {
                    sums[p][r] = match WAY {
                        NIBBLES => s.dot_quads(sums[p][r], weights[p], inputs),
                        _ if reads_twice::<S>(r, R, P) => {
                            s.dot_pairs_from(sums[p][r], weights[p], at)
                        }
                        _ => s.dot_pairs(sums[p][r], weights[p], inputs),
                    };
                }
            }
        }
    }
}

/// `R` rows by `P` of the band's panels, from number `half`.
#[allow(clippy::too_many_arguments)] // Copying them as a struct stalls each tile on its stores.
fn panels<S: Simd, const WAY: u8, const R: usize, const P: usize>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    fetch: &Fetch,
    half: usize,
    x: Rows,
    terms: *mut u8,
    out: &mut Tile,
) {
    let panels: [*const u8; P] = std::array::from_fn(|p| matrix.panel(band[half + p]));
    let Matrix { format, padded_inputs, group_len, .. } = *matrix;
    let terms_stride = if WAY >= WINOGRAD { panel_terms_bytes::<S>(x.recipe) } else { 0 };
    let (block_len, x) = (x.recipe.block_len, x.start.cast_const());
    assert!(half + P <= S::BAND_PANELS);
    // SAFETY: the walk follows the layouts of the panels, of `R` prepared rows and of the terms.
    vectorized!(s, unsafe {
        let fetch = *fetch;
        // These must be worked out in here, since the closure would capture them as variables.
        let (lines, zero_step) = if WAY == NIBBLES { (2, 1.0 / 16.0) } else { (4, 1.0) };
        let pages = span_pages(if WAY == NIBBLES { Kind::Int4 } else { Kind::Int8 }, R);
        let (stride, header_bytes) = (8 * lines, format.header_bytes());
        let (mut x, mut terms, mut at, mut header, mut group_end, mut first) =
            (x, terms.wrapping_add(half * terms_stride), 0, 0, 0, 0);
        // The totals stay in memory, which leaves the registers to the sums.
        let totals = out.0.as_mut_ptr().cast::<f32>().add(half * LANES);
        let total = |r: usize, p: usize| total_at(totals, r, p);
        for r in 0..R {
            for p in 0..P {
                s.store(total(r, p), s.splat(0.0));
            }
        }
        while first < padded_inputs {
            if first == group_end {
                (header, at, group_end) = (at, at + header_bytes, first + group_len);
            }
            let len = block_len.min(padded_inputs - first);
            let blocks = &*x.cast::<[BlockHeader; R]>();
            let (mut sums, mut crossed) = ([[s.splat_int(0); R]; P], [s.splat_int(0); P]);
            for r in 0..R {
                for p in 0..P {
                    if WAY == NIBBLES || by_winograd::<S>(WAY, r, R) {
                        sums[p][r] = s.splat_int(blocks[r].start);
                    }
                    if WAY == WINOGRAD && by_winograd::<S>(WAY, r, R) {
                        sums[p][r] = s.add_int(sums[p][r], s.load_int(terms.add(p * terms_stride)));
                    }
                }
            }
            x = x.add(R * HEADER_BYTES);
            let (mut ahead, mut steps) = (fetch.offset(at), len / LANES);
            loop {
                let wanted = fetch.lines(s, panels, ahead, lines, pages);
                macro_rules! line {
                    ($line:literal) => {
                        let mut codes = panels;
                        for p in 0..P {
                            codes[p] = panels[p].add(at + 64 * $line);
                            wanted.ask(s, p, $line);
                            s.fetch_near(codes[p]);
                        }
                        if S::SPLITS_STREAMS && R > 2 && 64 * $line < R * stride {
                            prefetch(x.wrapping_add(INPUTS_AHEAD_BYTES + 64 * $line));
                        }
                        let x = x.add(8 * $line);
                        add_line::<S, WAY, R, P>(s, &mut sums, &mut crossed, codes, x, stride);
                    };
                }
                line!(0);
                line!(1);
                if WAY != NIBBLES {
                    line!(2);
                    line!(3);
                }
                (x, at, ahead) =
                    (x.add(R * stride), at + 64 * lines, ahead + fetch.step(64 * lines));
                steps -= 1;
                if steps == 0 {
                    break;
                }
            }
            for p in 0..P * usize::from(WAY == FIRST_WINOGRAD) {
                let term = negated(s, crossed[p]);
                terms.add(p * terms_stride).cast::<S::I>().write_unaligned(term);
                for r in 0..R {
                    if by_winograd::<S>(WAY, r, R) {
                        sums[p][r] = s.add_int(sums[p][r], term);
                    }
                }
            }
            // A header moves the stream on too.
            let (wanted, mut headers) = (fetch.lines(s, panels, ahead, 1, pages), panels);
            for p in 0..P {
                for line in 0..lines_to_ask::<S>(1, pages) {
                    wanted.ask(s, p, line);
                }
                for r in 0..R * usize::from(WAY == NIBBLES) {
                    sums[p][r] = s.finish_quads(sums[p][r]);
                }
                headers[p] = panels[p].add(header);
                if !S::FEW_LOADS {
                    add_to_totals(
                        s,
                        format,
                        [headers[p]],
                        zero_step,
                        &[sums[p]],
                        blocks,
                        total(0, p),
                    );
                }
            }
            if S::FEW_LOADS {
                add_to_totals(s, format, headers, zero_step, &sums, blocks, totals);
            }
            (first, terms) = (first + len, terms.wrapping_add(size_of::<S::I>()));
        }
    })
}

/// Scales `P` panels' sums of a block, and adds them to their lanes of `R` rows of a tile.
///
/// # Safety
/// `headers` must be those of the block's group, and `totals` the first of those lanes.
#[inline(always)]
pub(super) unsafe fn add_to_totals<S: Simd, const R: usize, const P: usize>(
    s: S,
    format: Format,
    headers: [*const u8; P],
    zero_step: f32,
    sums: &[[S::I; R]; P],
    blocks: &[BlockHeader; R],
    totals: *mut f32,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let (mut scales, mut zeros) = ([s.splat(0.0); P], [s.splat(0.0); P]);
        for p in 0..P {
            scales[p] = format.scales(s, headers[p]);
        }
        macro_rules! add {
            (|$p:ident, $sum:ident, $negated_sum:ident| $centred:expr) => {
                for r in 0..R {
                    let (scale, $negated_sum) =
                        (s.splat(blocks[r].scale), s.splat(blocks[r].negated_sum));
                    for $p in 0..P {
                        let total = total_at(totals, r, $p);
                        let $sum = s.mul(s.to_float(sums[$p][r]), scale);
                        s.store(total, s.fence(s.fma($centred, scales[$p], s.load(total))));
                    }
                }
            };
        }
        if format.has_zeros {
            for p in 0..P {
                zeros[p] = s.mul(format.zero_offsets(s, headers[p]), s.splat(zero_step));
            }
            add!(|p, sum, negated_sum| s.fma(zeros[p], negated_sum, sum));
        } else {
            add!(|p, sum, _negated_sum| sum);
        }
    }
}

/// A block's sum of weights' products is under 2^24, so negating it as a float is exact.
#[inline(always)]
pub(super) fn negated<S: Simd>(s: S, sum: S::I) -> S::I {
    s.round(s.sub(s.splat(0.0), s.to_float(sum)))
}

/// Fills the room of `Terms`, where a tile has no registers to spare for them.
unsafe fn write_terms<S: Simd>(s: S, matrix: &Matrix, recipe: &Recipe, band: &Band, out: *mut u8) {
    let mut out = out.cast::<S::I>();
    // SAFETY: the walk follows the panels' layout, and writes one vector a block.
    vectorized!(s, unsafe {
        for &panel in &band[..S::BAND_PANELS] {
            let (mut at, mut group_end) = (matrix.panel(panel), 0);
            for first in (0..matrix.padded_inputs).step_by(recipe.block_len) {
                if first == group_end {
                    (at, group_end) =
                        (at.add(matrix.format.header_bytes()), first + matrix.group_len);
                }
                let mut sum = s.splat_int(0);
                for _ in 0..recipe.block_len.min(matrix.padded_inputs - first) / 4 {
                    s.fetch(at.wrapping_add(S::FETCH_AHEAD_BYTES));
                    sum = s.dot_pairs(
                        sum,
                        s.load_i8_pairs(at.cast()),
                        s.load_i8_pairs(at.add(32).cast()),
                    );
                    at = at.add(64);
                }
                out.write_unaligned(negated(s, sum));
                out = out.add(1);
            }
        }
    })
}
