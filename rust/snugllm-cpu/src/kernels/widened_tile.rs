//! Many rows by int8 weights, where adders are as scarce as multipliers.
//!
//! A chunk of each panel is widened to 16 bits once, in the first-level cache, for all the tiles.
//! The adders that this frees take one more row of each by Winograd's inner product. The bits are
//! those of `integer_tile`.

use std::mem::MaybeUninit;

use super::integer_tile::{add_four, add_to_totals, negated};
use super::prepare::{Recipe, Rows};
use super::rounding::{BlockHeader, HEADER_BYTES};
use super::tile::{Band, EvenRuns, Totals, each_row, for_shape, total_at};
use crate::matrix::{INPUT_STEP, Matrix};
use crate::simd::{LANES, Simd, prefetch, prefetch_outer, vectorized};
use crate::view::Scratch;

/// A multiple of every length of block. Twice this would not stay in cache beside two tiles' inputs.
const CHUNK_INPUTS: usize = 256;
/// Enough to repay the widening, and to make every tile 7 or 8 rows.
const FEWEST_ROWS: usize = 64;

/// Up to `CHUNK_INPUTS` of a pair of panels.
#[repr(C, align(64))]
struct Chunk<S: Simd> {
    /// `[four inputs][panel][pair of them]`.
    weights: [[[S::I; 2]; 2]; CHUNK_INPUTS / 4],
    /// `[block][panel]`: `-Σ w0 w1`, and where the group's header is.
    terms: [[S::I; 2]; CHUNK_INPUTS / INPUT_STEP],
    headers: [[*const u8; 2]; CHUNK_INPUTS / INPUT_STEP],
}

/// What one tile does with a chunk.
struct Pass {
    num_inputs: usize,
    block_len: usize,
    /// The tile's prepared rows, from the chunk's first block, and the next pass's.
    x: *const u8,
    next_x: *const u8,
    totals: *mut Totals,
    is_first: bool,
    /// Where each panel's prefetching starts, and how far it moves with each 16 inputs.
    fetches: [*const u8; 2],
    fetch_stride: usize,
}

#[inline(always)]
const fn by_winograd(row: usize) -> bool {
    row.is_multiple_of(2) || row == 7
}

pub(super) fn pays<S: Simd>(s: S, rows: usize) -> bool {
    S::WIDE && s.winograd() && rows >= FEWEST_ROWS
}

/// Writes the `Totals` of every row in `data`, which was prepared for `matrix` in these tiles.
/// Calls `done` with each tile's number once its totals are whole.
///
/// # Safety
/// `pays` must hold for that many rows, and no other thread may use `out`.
pub(super) unsafe fn multiply<S: Simd>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    &(recipe, data): &(Recipe, Scratch),
    tiles: EvenRuns,
    out: Scratch,
    done: &mut dyn FnMut(usize),
) {
    if const { !(S::WIDE && S::MAY_WINOGRAD) } {
        unreachable!("this instruction set never widens");
    }
    let (num_rows, totals) = (tiles.get(tiles.count - 1).end, out.as_ptr().cast::<Totals>());
    assert!(num_rows * size_of::<Totals>() <= out.len);
    let mut room = MaybeUninit::<Chunk<S>>::uninit();
    let (chunk, block_len) = (room.as_mut_ptr(), recipe.block_len);
    let panels = [0, 1].map(|p| matrix.panel(band[p]));
    let chunk_row_bytes = 2 * CHUNK_INPUTS + CHUNK_INPUTS / block_len * HEADER_BYTES;
    let (x, row_bytes) = (Rows::new(&recipe, data, 0..num_rows).start, recipe.row_bytes());
    let inputs_of = |tile: usize, index: usize| {
        let rows = tiles.get(tile);
        x.wrapping_add(rows.start * row_bytes + index * chunk_row_bytes * rows.len()).cast_const()
    };
    for (index, first) in (0..matrix.padded_inputs).step_by(CHUNK_INPUTS).enumerate() {
        let num_inputs = CHUNK_INPUTS.min(matrix.padded_inputs - first);
        let is_last = first + num_inputs == matrix.padded_inputs;
        // SAFETY: these are whole blocks of the panels, and the chunk is ours.
        unsafe { widen(s, matrix, panels, block_len, first..first + num_inputs, chunk) };
        // The tiles share the fetching of as many bytes as were just read.
        let end = codes_at(matrix, first + num_inputs - 1).1 + LANES;
        let share = (end - codes_at(matrix, first).0).div_ceil(tiles.count);
        let fetch_stride = (LANES * share).div_ceil(num_inputs);
        for (tile, rows) in tiles.iter().enumerate() {
            let next_x = match tile + 1 {
                next if next < tiles.count => inputs_of(next, index),
                _ => inputs_of(0, if is_last { 0 } else { index + 1 }),
            };
            let pass = &Pass {
                num_inputs,
                block_len,
                x: inputs_of(tile, index),
                next_x,
                totals: totals.wrapping_add(rows.start),
                is_first: first == 0,
                fetches: panels.map(|panel| panel.wrapping_add(end + tile * share)),
                fetch_stride,
            };
            // SAFETY: the chunk is filled as far as `num_inputs`, and the rest was checked.
            unsafe {
                for_shape!(S, rows.len(), 0, [7 8], R, _P, _half => add::<S, R>(s, matrix, chunk, pass))
            }
            if is_last {
                done(tile);
            }
        }
    }
}

/// Where in a panel an input's group starts, and where its codes do.
#[inline(always)]
fn codes_at(matrix: &Matrix, input: usize) -> (usize, usize) {
    let (group, header_bytes) = (input / matrix.group_len, matrix.format.header_bytes());
    let header = group * (header_bytes + LANES * matrix.group_len);
    (header, (group + 1) * header_bytes + LANES * input)
}

unsafe fn widen<S: Simd>(
    s: S,
    matrix: &Matrix,
    panels: [*const u8; 2],
    block_len: usize,
    inputs: std::ops::Range<usize>,
    chunk: *mut Chunk<S>,
) {
    // SAFETY: the caller's inputs are in the panels, and fit the chunk.
    vectorized!(s, unsafe {
        let mut out = (&raw mut (*chunk).weights).cast::<[[S::I; 2]; 2]>();
        for (block, first) in inputs.clone().step_by(block_len).enumerate() {
            let ((header, at), mut crossed) = (codes_at(matrix, first), [s.splat_int(0); 2]);
            for line in 0..block_len.min(inputs.end - first) / 4 {
                for p in 0..2 {
                    let codes = panels[p].add(at + 64 * line);
                    let pairs =
                        [s.load_i8_pairs(codes.cast()), s.load_i8_pairs(codes.add(32).cast())];
                    crossed[p] = s.dot_pairs(crossed[p], pairs[0], pairs[1]);
                    out.cast::<[S::I; 2]>().add(p).write(pairs);
                }
                out = out.add(1);
            }
            (*chunk).terms[block] = [negated(s, crossed[0]), negated(s, crossed[1])];
            (*chunk).headers[block] = [panels[0].add(header), panels[1].add(header)];
        }
    })
}

unsafe fn add<S: Simd, const R: usize>(s: S, matrix: &Matrix, chunk: *const Chunk<S>, pass: &Pass) {
    let format = matrix.format;
    // SAFETY: the walk follows the layouts of the chunk and of `R` prepared rows.
    vectorized!(s, unsafe {
        let Pass {
            num_inputs, block_len, mut x, next_x, totals, mut fetches, fetch_stride, ..
        } = *pass;
        if pass.is_first {
            for r in 0..R {
                for p in 0..2 {
                    s.store(total_at(totals.cast(), r, p), s.splat(0.0));
                }
            }
        }
        let ahead = next_x.addr().wrapping_sub(x.addr());
        let mut lines = (&raw const (*chunk).weights).cast::<[[S::I; 2]; 2]>();
        let (mut block, mut first) = (0, 0);
        while first < num_inputs {
            let blocks = &*x.cast::<[BlockHeader; R]>();
            let mut sums = [[s.splat_int(0); R]; 2];
            for r in 0..R {
                for p in 0..2 * usize::from(by_winograd(r)) {
                    sums[p][r] = s.add_int(s.splat_int(blocks[r].start), (*chunk).terms[block][p]);
                }
            }
            for line in 0..2 {
                prefetch(x.wrapping_add(ahead).wrapping_add(64 * line));
            }
            x = x.add(R * HEADER_BYTES);
            let mut steps = block_len.min(num_inputs - first) / LANES;
            loop {
                macro_rules! lines {
                    ($($line:literal)*) => {$(
                        prefetch(x.wrapping_add(ahead).wrapping_add(64 * $line));
                        let weights = lines.add($line).read();
                        each_row!(r in R => {
                            let at = x.add(2 * LANES * r + 8 * $line).cast::<i32>();
                            let inputs = [s.splat_int(at.read()), s.splat_int(at.add(1).read())];
                            for p in 0..2 {
                                let crosses = by_winograd(r);
                                sums[p][r] = add_four(s, sums[p][r], weights[p], inputs, crosses);
                            }
                        });
                    )*};
                }
                lines!(0 1 2 3);
                for p in 0..2 {
                    prefetch_outer(fetches[p]);
                    fetches[p] = fetches[p].wrapping_add(fetch_stride);
                }
                (x, lines, steps) = (x.add(R * 2 * LANES), lines.add(4), steps - 1);
                if steps == 0 {
                    break;
                }
            }
            for p in 0..2 {
                let totals = totals.cast::<f32>().add(p * LANES);
                add_to_totals(
                    s,
                    format,
                    [(*chunk).headers[block][p]],
                    1.0,
                    &[sums[p]],
                    blocks,
                    totals,
                );
            }
            (block, first) = (block + 1, first + block_len);
        }
    })
}
