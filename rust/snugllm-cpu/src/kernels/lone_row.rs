//! One row's product with codes in planes, which go from memory to its sums in registers.
//!
//! It gives the bits of `expanded_tile`, whose trip through the cache only several rows repay.

use std::mem::MaybeUninit;

use super::expanded_tile::Totals;
use super::plane_codes::{CHUNK_INPUTS, for_planes, level_bytes, read_quad, write_grids};
use super::prepare::{BlockHeader, HEADER_BYTES, Rows};
use super::tile::Pair;
use crate::matrix::{INPUT_STEP, Matrix};
use crate::simd::{LANES, Simd, vectorized};

/// `x` was prepared for `matrix`.
pub(super) fn multiply<S: Simd>(s: S, matrix: &Matrix, pair: Pair, x: Rows) -> Totals {
    assert_eq!(x.count, 1);
    if const { S::SHORT_QUADS } && x.recipe.centre.is_none() {
        return panels::<S, 4, true, true>(s, matrix, pair, x);
    }
    for_planes!(matrix.format.kind, BITS, TABLE => panels::<S, BITS, TABLE, false>(s, matrix, pair, x))
}

/// `SIGNED` is for levels that are too large for `dot_quads`.
fn panels<S: Simd, const BITS: usize, const TABLE: bool, const SIGNED: bool>(
    s: S,
    matrix: &Matrix,
    pair: Pair,
    x: Rows,
) -> Totals {
    let panels = pair.map(|panel| matrix.panel(panel));
    let Matrix { format, padded_inputs, group_len, .. } = *matrix;
    // SAFETY: the walk follows the layouts of the panels and of one prepared row, and reads only
    // the grids that it has written.
    vectorized!(s, unsafe {
        let (table, block_len) = (level_bytes(s, format, &x.recipe), x.recipe.block_len);
        let (header_bytes, has_offsets) =
            (format.header_bytes(), format.has_zeros || format.has_offsets);
        let mut room = MaybeUninit::<[[[S::F; 2]; 2]; CHUNK_INPUTS / LANES]>::uninit();
        let (mut x, mut totals) = (x.start.cast_const(), [s.splat(0.0); 2]);
        let (mut at, mut header, mut within, mut first) = (0, 0, group_len, 0);
        macro_rules! fetch {
            ($offset:expr) => {
                for p in 0..2 {
                    s.fetch(panels[p].wrapping_add(at + $offset + S::FETCH_AHEAD_BYTES));
                }
            };
        }
        while first < padded_inputs {
            if within == group_len {
                for line in 0..header_bytes.div_ceil(64) {
                    fetch!(64 * line);
                }
                (header, at, within) = (at, at + header_bytes, 0);
            }
            let len = (group_len - within).min(padded_inputs - first).min(CHUNK_INPUTS);
            let (mut grids, count) =
                (room.as_mut_ptr().cast::<[S::F; 2]>(), len.div_ceil(block_len));
            for p in 0..2 {
                write_grids(s, format, panels[p].add(header), within, count, grids.add(p));
            }
            let (mut block, mut sums) = (x.cast::<BlockHeader>(), [s.splat_int(0); 2]);
            macro_rules! begin_block {
                () => {
                    (block, x) = (x.cast(), x.add(HEADER_BYTES));
                    sums = [s.splat_int((*block).start); 2];
                };
            }
            macro_rules! add_quads {
                ($($quad:literal)*) => {$(
                    let inputs = s.splat_int(x.cast::<i32>().read());
                    for p in 0..2 {
                        let code = read_quad::<S, BITS>(s, panels[p].add(at), $quad);
                        let bytes = if TABLE { s.look_up(table, code) } else { code };
                        sums[p] = if SIGNED {
                            s.dot_signed(sums[p], bytes, inputs)
                        } else {
                            s.dot_quads(sums[p], bytes, inputs)
                        };
                    }
                    x = x.add(4);
                )*};
            }
            macro_rules! end_block {
                () => {
                    for p in 0..2 {
                        let [scales, offsets] = grids.add(p).read();
                        let sum = if SIGNED { sums[p] } else { s.finish_quads(sums[p]) };
                        let sum = s.mul(s.to_float(sum), s.splat((*block).scale));
                        totals[p] = s.fma(sum, scales, totals[p]);
                        if has_offsets {
                            totals[p] = s.fma(offsets, s.splat((*block).negated_sum), totals[p]);
                        }
                    }
                    grids = grids.add(2);
                };
            }
            let mut done = 0;
            while done < len {
                // The length of a block is a power of two.
                if done & (block_len - 1) == 0 {
                    begin_block!();
                }
                for line in 0..BITS {
                    fetch!(64 * line);
                }
                add_quads!(0 1 2 3);
                if block_len == LANES {
                    end_block!();
                    begin_block!();
                }
                add_quads!(4 5 6 7);
                (at, done) = (at + 64 * BITS, done + INPUT_STEP);
                if done & (block_len - 1) == 0 || done == len {
                    end_block!();
                }
            }
            (first, within) = (first + len, within + len);
        }
        let mut out = Totals::default();
        for p in 0..2 {
            s.write(&mut out[p], totals[p]);
        }
        out
    })
}
