//! Products with codes of 2 to 6 bits, tables, offsets and two-level scales.
//!
//! A chunk of each panel is first expanded, in the first-level cache, to a byte for each weight
//! and a float scale and offset for each block. One tile then serves every such format, and the
//! rows of a batch share the unpacking.

use std::mem::MaybeUninit;

use super::plane_codes::{CHUNK_INPUTS, for_planes, level_bytes, read_quad, write_grids};
use super::prepare::{Recipe, Rows};
use super::rounding::{BlockHeader, HEADER_BYTES};
use super::tile::{
    Band, EvenRuns, MOST_PANELS, NARROW_INTEGER_ROWS, Totals, each_row, for_shape, total_at,
};
use crate::matrix::{INPUT_STEP, Matrix};
use crate::simd::{LANES, Simd, vectorized};
use crate::view::Scratch;

/// Up to `CHUNK_INPUTS` of a band. Room that a narrower one leaves over lies at each array's end.
#[repr(C, align(64))]
struct Chunk {
    /// `[quad][panel]`. A byte is a level plus the recipe's centre.
    codes: [[u8; 64]; CHUNK_INPUTS / 4 * MOST_PANELS],
    /// `[block][panel]`: the scale of the levels, and what to take from every weight.
    grids: [[[f32; LANES]; 2]; CHUNK_INPUTS / LANES * MOST_PANELS],
}

/// The walk along a band.
struct Cursor {
    panels: [*const u8; MOST_PANELS],
    /// The next codes, and their group's header.
    at: usize,
    header: usize,
    /// Inputs of that group that have been expanded.
    within: usize,
}

/// What one tile does with a chunk.
struct Pass {
    chunk: *const Chunk,
    num_inputs: usize,
    block_len: usize,
    has_offsets: bool,
    /// The tile's prepared rows, from the chunk's first block.
    x: *const u8,
    totals: *mut Totals,
    is_first: bool,
    /// Where each panel's prefetching starts, and how far it moves with each quad.
    fetches: [*const u8; MOST_PANELS],
    fetch_stride: usize,
}

/// Writes the `Totals` of every row in `data`, which was prepared for `matrix` in these tiles.
/// Calls `done` with each tile's number once its totals are whole.
///
/// # Safety
/// No other thread may use `out`.
pub(super) unsafe fn multiply<S: Simd>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    &(recipe, data): &(Recipe, Scratch),
    tiles: EvenRuns,
    out: Scratch,
    done: &mut dyn FnMut(usize),
) {
    assert!(tiles.get(tiles.count - 1).end * size_of::<Totals>() <= out.len);
    let mut room = MaybeUninit::<Chunk>::uninit();
    let (format, chunk, block_len) = (matrix.format, room.as_mut_ptr(), recipe.block_len);
    let panels = band.map(|panel| matrix.panel(panel));
    let mut cursor = Cursor { panels, at: 0, header: 0, within: matrix.group_len };
    let chunk_row_bytes = CHUNK_INPUTS + CHUNK_INPUTS / block_len * HEADER_BYTES;
    for (index, first) in (0..matrix.padded_inputs).step_by(CHUNK_INPUTS).enumerate() {
        let (num_inputs, start) = (CHUNK_INPUTS.min(matrix.padded_inputs - first), cursor.at);
        let walk = &mut cursor;
        // SAFETY: the cursor has come this far in order, and the chunk is ours.
        unsafe {
            for_planes!(format.kind, BITS, TABLE => expand::<S, BITS, TABLE>(s, matrix, &recipe, walk, num_inputs, chunk))
        }
        // The tiles share the fetching of as many bytes as were just read.
        let share = (cursor.at - start).div_ceil(tiles.count);
        let ahead = cursor.at + S::FETCH_AHEAD_BYTES / 2;
        let fetch_stride = (4 * share).div_ceil(num_inputs);
        for (tile, rows) in tiles.iter().enumerate() {
            let x = Rows::new(&recipe, data, rows.clone());
            let pass = &Pass {
                chunk,
                num_inputs,
                block_len,
                has_offsets: format.has_zeros || format.has_offsets,
                x: x.start.wrapping_add(index * chunk_row_bytes * x.count),
                totals: out.as_ptr().cast::<Totals>().wrapping_add(rows.start),
                is_first: first == 0,
                fetches: panels.map(|panel| panel.wrapping_add(ahead + tile * share)),
                fetch_stride,
            };
            // SAFETY: the chunk is filled as far as `num_inputs`, and the rest was checked.
            unsafe {
                if const { S::SHORT_QUADS } && recipe.centre.is_none() {
                    for_shape!(S, x.count, NARROW_INTEGER_ROWS, R, P, half => add::<S, true, R, P>(s, pass, half))
                } else {
                    for_shape!(S, x.count, NARROW_INTEGER_ROWS, R, P, half => add::<S, false, R, P>(s, pass, half))
                }
            }
            if first + num_inputs == matrix.padded_inputs {
                done(tile);
            }
        }
    }
}

/// Fills `chunk` with the next `num_inputs` of each panel.
unsafe fn expand<S: Simd, const BITS: usize, const TABLE: bool>(
    s: S,
    matrix: &Matrix,
    recipe: &Recipe,
    cursor: &mut Cursor,
    num_inputs: usize,
    chunk: *mut Chunk,
) {
    let (format, group_len, block_len) = (matrix.format, matrix.group_len, recipe.block_len);
    // SAFETY: the walk follows the panels' layout, and writes no more than the chunk holds.
    vectorized!(s, unsafe {
        let table = level_bytes(s, format, recipe);
        let Cursor { panels, mut at, mut header, mut within } = *cursor;
        let mut codes = (&raw mut (*chunk).codes).cast::<S::I>();
        let mut grids = (&raw mut (*chunk).grids).cast::<[S::F; 2]>();
        let (header_bytes, mut done) = (format.header_bytes(), 0);
        while done < num_inputs {
            if within == group_len {
                (header, at, within) = (at, at + header_bytes, 0);
            }
            let len = (group_len - within).min(num_inputs - done);
            let num_blocks = len.div_ceil(block_len);
            for p in 0..S::BAND_PANELS {
                write_grids(s, format, panels[p].add(header), within, num_blocks, grids.add(p));
            }
            grids = grids.add(S::BAND_PANELS * num_blocks);
            for _ in 0..len / INPUT_STEP {
                for p in 0..S::BAND_PANELS {
                    let mut lines = [table; 2];
                    for quad in 0..8 {
                        let code = read_quad::<S, BITS>(s, panels[p].add(at), quad, &mut lines);
                        let byte = if TABLE { s.look_up(table, code) } else { code };
                        codes.add(S::BAND_PANELS * quad + p).write(byte);
                    }
                }
                (codes, at) = (codes.add(8 * S::BAND_PANELS), at + 64 * BITS);
            }
            (done, within) = (done + len, within + len);
        }
        *cursor = Cursor { panels, at, header, within };
    })
}

/// Adds the products of `R` rows and `P` of the chunk's panels, from number `half`.
///
/// `SIGNED` is for levels that are too large for `dot_quads`.
unsafe fn add<S: Simd, const SIGNED: bool, const R: usize, const P: usize>(
    s: S,
    pass: &Pass,
    half: usize,
) {
    assert!(half + P <= S::BAND_PANELS);
    // SAFETY: the walk follows the layouts of the chunk, of `R` prepared rows and of their totals.
    vectorized!(s, unsafe {
        let Pass { chunk, num_inputs, block_len, mut x, fetch_stride, .. } = *pass;
        let mut codes = (&raw const (*chunk).codes).cast::<u8>().add(64 * half);
        let mut grids = (&raw const (*chunk).grids).cast::<[S::F; 2]>().add(half);
        let mut fetches: [*const u8; P] = std::array::from_fn(|p| pass.fetches[half + p]);
        let totals = pass.totals.cast::<f32>().add(half * LANES);
        let total = |r: usize, p: usize| total_at(totals, r, p);
        // The totals stay in memory, unless the sums leave as many registers again.
        let in_registers = R * P <= if S::WIDE { 12 } else { 2 };
        let mut held = [[s.splat(0.0); R]; P];
        for p in 0..P {
            for r in 0..R {
                match (in_registers, pass.is_first) {
                    (true, false) => held[p][r] = s.load(total(r, p)),
                    (false, true) => s.store(total(r, p), s.splat(0.0)),
                    _ => {}
                }
            }
        }
        let mut first = 0;
        while first < num_inputs {
            let blocks = &*x.cast::<[BlockHeader; R]>();
            let mut starts = [s.splat_int(0); R];
            for r in 0..R {
                starts[r] = s.splat_int(blocks[r].start);
            }
            let mut sums = [starts; P];
            x = x.add(R * HEADER_BYTES);
            let end = num_inputs.min(first + block_len);
            loop {
                for quad in 0..4 {
                    let mut weights = [s.splat_int(0); P];
                    for p in 0..P {
                        weights[p] = s.load_int(codes.add(64 * (S::BAND_PANELS * quad + p)));
                        if !S::FEW_LOADS || quad % 2 == 0 {
                            s.fetch(fetches[p].wrapping_add(quad * fetch_stride));
                        }
                    }
                    for r in 0..R {
                        let inputs = s.splat_int(x.add(LANES * r + 4 * quad).cast::<i32>().read());
                        for p in 0..P {
                            sums[p][r] = if SIGNED {
                                s.dot_signed(sums[p][r], weights[p], inputs)
                            } else {
                                s.dot_quads(sums[p][r], weights[p], inputs)
                            };
                        }
                    }
                }
                for p in 0..P {
                    fetches[p] = fetches[p].wrapping_add(4 * fetch_stride);
                }
                (x, codes, first) =
                    (x.add(R * LANES), codes.add(4 * 64 * S::BAND_PANELS), first + LANES);
                if first == end {
                    break;
                }
            }
            // So many panels share each load of a row's header.
            let together = if S::FEW_LOADS { P } else { 1 };
            macro_rules! add_to_totals {
                (|$offsets:ident, $negated_sum:ident, $sum:ident| $shifted:expr) => {
                    for first in 0..P / together {
                        let (panels, mut grid) =
                            (first * together..(first + 1) * together, [[s.splat(0.0); 2]; P]);
                        for p in panels.clone() {
                            grid[p] = *grids.add(p);
                        }
                        each_row!(r in R => {
                            let (scale, $negated_sum) =
                                (s.splat(blocks[r].scale), s.splat(blocks[r].negated_sum));
                            for p in panels.clone() {
                                let ([scales, $offsets], sum) = (grid[p], sums[p][r]);
                                let sum = if SIGNED { sum } else { s.finish_quads(sum) };
                                let sum = s.mul(s.to_float(sum), scale);
                                let before =
                                    if in_registers { held[p][r] } else { s.load(total(r, p)) };
                                let $sum = s.fma(sum, scales, before);
                                if in_registers {
                                    held[p][r] = $shifted;
                                } else {
                                    s.store(total(r, p), s.fence($shifted));
                                }
                            }
                        });
                    }
                };
            }
            if pass.has_offsets {
                add_to_totals!(|offsets, negated_sum, sum| s.fma(offsets, negated_sum, sum));
            } else {
                add_to_totals!(|_offsets, _negated_sum, sum| sum);
            }
            grids = grids.add(S::BAND_PANELS);
        }
        for p in 0..P {
            for r in 0..R * usize::from(in_registers) {
                s.store(total(r, p), held[p][r]);
            }
        }
    })
}
