//! One tile's product with codes in planes, which go from memory to its sums in registers.
//!
//! It gives the bits of `expanded_tile`, whose trip through the cache only several tiles repay.

use std::mem::MaybeUninit;

use super::fetch::{Fetch, lines_to_ask, span_pages};
use super::plane_codes::{CHUNK_INPUTS, for_planes, level_bytes, read_quad, write_grids};
use super::prepare::Rows;
use super::rounding::{BlockHeader, HEADER_BYTES};
use super::tile::{Band, Totals, total_at};
use crate::matrix::{INPUT_STEP, Kind, Matrix};
use crate::simd::{LANES, Simd, vectorized};

/// Each count is compiled for each format, so only the sets with the fewest steps take several.
const fn most_rows<S: Simd>() -> usize {
    if S::WIDE && !S::SHORT_QUADS { 8 } else { 1 }
}

pub(super) fn takes<S: Simd>(_: S, rows: usize) -> bool {
    rows <= most_rows::<S>()
}

/// `x` was prepared for `matrix`, and `out` has as many rows.
pub(super) fn multiply<S: Simd>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    fetch: &Fetch,
    x: Rows,
    out: &mut [Totals],
) {
    macro_rules! with {
        ($($constant:tt),*) => {
            if const { S::BAND_PANELS == 3 } {
                panels::<S, $($constant),*, 3>(s, matrix, band, fetch, x, out)
            } else {
                panels::<S, $($constant),*, 2>(s, matrix, band, fetch, x, out)
            }
        };
    }
    macro_rules! by_count {
        ($($count:literal)*) => {
            $(if const { $count <= most_rows::<S>() } && x.count == $count {
                return for_planes!(matrix.format.kind, BITS, TABLE => with!(BITS, TABLE, false, $count));
            })*
        };
    }
    if const { S::SHORT_QUADS } && x.recipe.centre.is_none() {
        return with!(4, true, true, 1);
    }
    by_count!(1 2 3 4 5 6 7 8);
    unreachable!("the tile has too many rows")
}

/// `SIGNED` is for levels that are too large for `dot_quads`.
fn panels<
    S: Simd,
    const BITS: usize,
    const TABLE: bool,
    const SIGNED: bool,
    const R: usize,
    const P: usize,
>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    fetch: &Fetch,
    x: Rows,
    out: &mut [Totals],
) {
    assert!(x.count == R && out.len() == R);
    let out = out.as_mut_ptr().cast::<f32>();
    let panels: [*const u8; P] = std::array::from_fn(|p| matrix.panel(band[p]));
    let Matrix { format, padded_inputs, group_len, .. } = *matrix;
    // SAFETY: the walk follows the layouts of the panels and of `R` prepared rows, and reads only
    // the grids that it has written.
    vectorized!(s, unsafe {
        let fetch = *fetch;
        let (table, block_len) = (level_bytes(s, format, x.recipe), x.recipe.block_len);
        let (header_bytes, has_offsets) =
            (format.header_bytes(), format.has_zeros || format.has_offsets);
        let mut room = MaybeUninit::<[[[S::F; 2]; P]; CHUNK_INPUTS / LANES]>::uninit();
        // The totals stay in memory, unless the sums leave as many registers again.
        let (mut x, mut held, in_registers) =
            (x.start.cast_const(), [[s.splat(0.0); P]; R], R * P <= 10);
        let total = |r: usize, p: usize| total_at(out, r, p);
        macro_rules! store_held {
            () => {
                for r in 0..R {
                    for p in 0..P {
                        s.store(total(r, p), held[r][p]);
                    }
                }
            };
        }
        if !in_registers {
            store_held!();
        }
        let (mut at, mut header, mut within, mut first) = (0, 0, group_len, 0);
        let pages = span_pages(Kind::Int6, R);
        macro_rules! ask {
            ($wanted:expr, $lines:expr) => {
                for line in $lines {
                    for p in 0..P {
                        $wanted.ask(s, p, line);
                        s.fetch_near(panels[p].wrapping_add(at + 64 * line));
                    }
                }
            };
        }
        while first < padded_inputs {
            if within == group_len {
                let count = lines_to_ask::<S>(header_bytes.div_ceil(64), pages);
                let wanted = fetch.lines(s, panels, fetch.offset(at), count, pages);
                ask!(wanted, 0..count);
                (header, at, within) = (at, at + header_bytes, 0);
            }
            let len = (group_len - within).min(padded_inputs - first).min(CHUNK_INPUTS);
            let (mut grids, count) =
                (room.as_mut_ptr().cast::<[S::F; 2]>(), len.div_ceil(block_len));
            for p in 0..P {
                write_grids(s, format, panels[p].add(header), within, count, grids.add(p));
            }
            let (mut blocks, mut sums) = (x.cast::<BlockHeader>(), [[s.splat_int(0); P]; R]);
            let mut lines = [[table; 2]; P];
            macro_rules! begin_block {
                () => {
                    (blocks, x) = (x.cast(), x.add(R * HEADER_BYTES));
                    for r in 0..R {
                        sums[r] = [s.splat_int((*blocks.add(r)).start); P];
                    }
                };
            }
            macro_rules! add_quads {
                ($wanted:ident, $($quad:literal)*) => {
                    $(if S::SPLITS_STREAMS && $quad < lines_to_ask::<S>(BITS, pages) {
                        $wanted.ask_for_all(s, $quad..$quad + 1);
                    }
                    let mut bytes = [table; P];
                    for p in 0..P {
                        let code = read_quad::<S, BITS>(s, panels[p].add(at), $quad, &mut lines[p]);
                        bytes[p] = if TABLE { s.look_up(table, code) } else { code };
                    }
                    for r in 0..R {
                        let inputs = x.add(LANES * r + $quad % 4 * 4).cast::<i32>();
                        let inputs = s.splat_int(inputs.read());
                        for p in 0..P {
                            sums[r][p] = if SIGNED {
                                s.dot_signed(sums[r][p], bytes[p], inputs)
                            } else {
                                s.dot_quads(sums[r][p], bytes[p], inputs)
                            };
                        }
                    })*
                    x = x.add(R * LANES);
                };
            }
            macro_rules! end_block {
                () => {
                    // Narrow sets have no registers to hold these.
                    let grid = grids.cast::<[[S::F; 2]; P]>().read();
                    for r in 0..R {
                        let BlockHeader { scale, negated_sum, .. } = *blocks.add(r);
                        for p in 0..P {
                            let [scales, offsets] =
                                if S::WIDE { grid[p] } else { grids.add(p).read() };
                            let sum = if SIGNED { sums[r][p] } else { s.finish_quads(sums[r][p]) };
                            let sum = s.mul(s.to_float(sum), s.splat(scale));
                            let before =
                                if in_registers { held[r][p] } else { s.load(total(r, p)) };
                            let mut sum = s.fma(sum, scales, before);
                            if has_offsets {
                                sum = s.fma(offsets, s.splat(negated_sum), sum);
                            }
                            if in_registers {
                                held[r][p] = sum;
                            } else {
                                s.store(total(r, p), sum);
                            }
                        }
                    }
                    grids = grids.add(P);
                };
            }
            let mut done = 0;
            while done < len {
                // The length of a block is a power of two.
                if done & (block_len - 1) == 0 {
                    begin_block!();
                }
                let wanted = fetch.lines(s, panels, fetch.offset(at), BITS, pages);
                if !S::SPLITS_STREAMS {
                    ask!(wanted, 0..BITS);
                }
                add_quads!(wanted, 0 1 2 3);
                if block_len == LANES {
                    end_block!();
                    begin_block!();
                }
                add_quads!(wanted, 4 5 6 7);
                (at, done) = (at + 64 * BITS, done + INPUT_STEP);
                if done & (block_len - 1) == 0 || done == len {
                    end_block!();
                }
            }
            (first, within) = (first + len, within + len);
        }
        if in_registers {
            store_held!();
        }
    })
}
