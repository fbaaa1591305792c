//! Attention of a few queries over one chunk of keys, and the merging of chunks.
//!
//! Chunks start at fixed key positions. Each yields a partial softmax of its own, and a query's
//! partials are merged in order. A hidden key adds exactly nothing, so a query's result is the same
//! whichever queries it sat with, and whether one thread took its chunks or several.

#![allow(clippy::needless_range_loop)] // Index loops over register tiles read like the maths.

use std::ops::Range;

use crate::kernels::float_tile::{Operands, accumulate, row_starts};
use crate::simd::element::Storable;
use crate::simd::math::exp;
use crate::simd::{LANES, Simd, vectorized};

pub(super) const CHUNK_KEYS: usize = 256;
pub(super) const CHUNK_TILES: usize = CHUNK_KEYS / LANES;
/// Stands for the peak of no scores. It is finite, so that differences of peaks are never NaN.
const NO_PEAK: f32 = -1e30;

/// The floats in one query's partial softmax: weighted values, then the peak score and the sum of
/// the weights.
pub(super) fn partial_len(head_size: usize) -> usize {
    head_size.next_multiple_of(LANES) + LANES
}

/// The rows that the register tiles cover, padding included.
pub(super) fn padded_rows(rows: usize) -> usize {
    if rows <= 4 {
        rows
    } else if rows.next_multiple_of(6) <= rows.next_multiple_of(4) + 1 {
        rows.next_multiple_of(6)
    } else {
        rows.next_multiple_of(4)
    }
}

pub(super) struct Chunk<'a> {
    pub head_size: usize,
    /// `[padded rows, head_size]`, already scaled.
    pub queries: &'a [f32],
    /// The keys that each real row sees.
    pub visible: &'a [Range<usize>],
    /// The keys of this chunk that some row may see. All have been written.
    pub keys: Range<usize>,
    /// The tiles that hold `keys`, then the next few to come, for prefetching.
    pub tiles: &'a [*const u8],
}

impl Chunk<'_> {
    fn num_tiles(&self) -> usize {
        self.keys.end.div_ceil(LANES) - self.keys.start / LANES
    }

    /// Writes each padded row's partial softmax. `scores` is working space.
    ///
    /// # Safety
    /// The tiles must hold elements `E`, and be followed by a vector's worth of bytes that no
    /// thread writes.
    pub unsafe fn attend<S: Simd, E: Storable>(
        &self,
        s: S,
        scores: &mut [f32],
        partials: &mut [f32],
    ) {
        let rows = padded_rows(self.visible.len());
        let scores = &mut scores[..self.num_tiles() * rows * LANES];
        let partials = &mut partials[..rows * partial_len(self.head_size)];
        assert!(
            self.queries.len() == rows * self.head_size && self.tiles.len() >= self.num_tiles()
        );
        partials.fill(0.0);
        macro_rules! tiled {
            ($r:literal, $p:literal) => {
                // SAFETY: the lengths were checked above, and `R` divides the rows.
                unsafe {
                    // A wide tile would spend half of itself on a few keys or a short head.
                    if const { $r >= 4 && $p == 4 } && matches!(self.num_tiles(), 1 | 2 | 5 | 6) {
                        self.score::<S, E, $r, 2>(s, rows, scores);
                    } else {
                        self.score::<S, E, $r, $p>(s, rows, scores);
                    }
                    self.soften::<S, E>(s, rows, scores, partials);
                    if const { $r >= 4 && $p == 4 } && self.head_size <= 2 * LANES {
                        self.weigh::<S, E, $r, 2>(s, rows, scores, partials);
                    } else {
                        self.weigh::<S, E, $r, $p>(s, rows, scores, partials);
                    }
                }
            };
        }
        // Only the branch that these constants pick is compiled.
        if const { S::LANE_LOOPS } {
            match rows {
                1 => tiled!(1, 1),
                _ if rows.is_multiple_of(3) => tiled!(3, 1),
                _ => tiled!(2, 1),
            }
        } else if const { S::WIDE } {
            match rows {
                1 => tiled!(1, 4),
                2 => tiled!(2, 4),
                3 => tiled!(3, 4),
                _ if rows.is_multiple_of(6) => tiled!(6, 4),
                _ => tiled!(4, 4),
            }
        } else {
            match rows {
                1 => tiled!(1, 4),
                2 => tiled!(2, 2),
                3 => tiled!(3, 2),
                _ if rows.is_multiple_of(6) => tiled!(6, 1),
                _ => tiled!(4, 1),
            }
        }
    }

    /// Fills `scores`, which is `[tile][row][16]`.
    unsafe fn score<S: Simd, E: Storable, const R: usize, const P: usize>(
        &self,
        s: S,
        rows: usize,
        scores: &mut [f32],
    ) {
        let (size, last) = (self.head_size, self.num_tiles() - 1);
        let scores = scores.as_mut_ptr();
        // SAFETY: tiles and rows stay below their counts. A ragged end repeats the last tile.
        vectorized!(s, unsafe {
            for first in (0..=last).step_by(P) {
                let (mut runs, mut fetches) = ([std::ptr::null(); P], [std::ptr::null(); P]);
                for p in 0..P {
                    runs[p] = self.tiles[last.min(first + p)];
                    fetches[p] = self.tiles[(self.tiles.len() - 1).min(first + p + P)];
                }
                for row in (0..rows).step_by(R) {
                    let x = self.queries.as_ptr().add(row * size);
                    let mut sums = [[s.splat(0.0); P]; R];
                    accumulate::<S, E, R, P>(
                        s,
                        &mut sums,
                        Operands {
                            // Rows that the compiler cannot relate need no address arithmetic.
                            rows: std::hint::black_box(row_starts(x, size)),
                            runs,
                            run_stride: LANES * E::BYTES,
                            fetches,
                            fetch_stride: LANES * E::BYTES,
                            split: None,
                        },
                        size,
                    );
                    for p in 0..P {
                        for r in 0..R {
                            let score = if E::SCALED {
                                s.mul(sums[r][p], s.load(runs[p].add(2 * LANES * size).cast()))
                            } else {
                                sums[r][p]
                            };
                            s.store(
                                scores.add((last.min(first + p) * rows + row + r) * LANES),
                                score,
                            );
                        }
                    }
                }
            }
        })
    }

    /// Turns scores into weights, and notes each row's peak and sum.
    unsafe fn soften<S: Simd, E: Storable>(
        &self,
        s: S,
        rows: usize,
        scores: &mut [f32],
        partials: &mut [f32],
    ) {
        let (num_tiles, base) = (self.num_tiles(), self.keys.start / LANES * LANES);
        let len = partial_len(self.head_size);
        let scores = scores.as_mut_ptr();
        // SAFETY: tiles and rows stay below their counts.
        vectorized!(s, unsafe {
            for (row, visible) in self.visible.iter().enumerate() {
                let line = |tile: usize| scores.add((tile * rows + row) * LANES);
                let within = |key: usize| key.saturating_sub(base).min(num_tiles * LANES);
                for hidden in [0..within(visible.start), within(visible.end)..num_tiles * LANES] {
                    for key in hidden {
                        *line(key / LANES).add(key % LANES) = f32::NEG_INFINITY;
                    }
                }
                let mut peaks = s.splat(NO_PEAK);
                for tile in 0..num_tiles {
                    peaks = s.max(peaks, s.load(line(tile)));
                }
                let (peak, mut sums) = (s.max_lanes(peaks), s.splat(0.0));
                for tile in 0..num_tiles {
                    let mut weights = exp(s, s.sub(s.load(line(tile)), s.splat(peak)));
                    sums = s.add(sums, weights);
                    if E::SCALED {
                        weights = s.mul(
                            weights,
                            s.load(
                                self.tiles[tile].add(2 * LANES * self.head_size + 4 * LANES).cast(),
                            ),
                        );
                    }
                    s.store(line(tile), weights);
                }
                partials[(row + 1) * len - LANES..][..2]
                    .copy_from_slice(&[peak, s.sum_lanes(sums)]);
            }
        })
    }

    /// Adds up the values by their weights. Lanes past the head's end gather junk.
    unsafe fn weigh<S: Simd, E: Storable, const R: usize, const P: usize>(
        &self,
        s: S,
        rows: usize,
        weights: &[f32],
        partials: &mut [f32],
    ) {
        let (size, len) = (self.head_size, partial_len(self.head_size));
        let (run_stride, last) = (size * E::BYTES, size.div_ceil(LANES) - 1);
        let (partials, num_tiles) = (partials.as_mut_ptr(), self.num_tiles());
        // Sums stay in registers across a span of tiles. A decode step waits on RAM instead, so
        // it finishes with each tile before it goes on.
        let span = if rows == R && last >= P { 1 } else { num_tiles };
        // SAFETY: tiles, rows and lanes stay below their counts. A ragged end repeats the last run.
        vectorized!(s, unsafe {
            for start in (0..num_tiles).step_by(span) {
                for row in (0..rows).step_by(R) {
                    for first in (0..last + 1).step_by(P) {
                        let total = |r: usize, p: usize| {
                            partials.add((row + r) * len + last.min(first + p) * LANES)
                        };
                        let mut sums = [[s.splat(0.0); P]; R];
                        for p in 0..P {
                            for r in 0..R {
                                sums[r][p] = s.load(total(r, p));
                            }
                        }
                        for tile in start..start + span {
                            let base = (self.keys.start / LANES + tile) * LANES;
                            let (skipped, end) = (
                                self.keys.start.saturating_sub(base),
                                LANES.min(self.keys.end - base),
                            );
                            let values = self.tiles[tile].add((LANES + skipped) * run_stride);
                            let next = self.tiles[(self.tiles.len() - 1).min(tile + 2)];
                            let (mut runs, mut fetches) = ([values; P], [next; P]);
                            for p in 0..P {
                                let run = last.min(first + p) * LANES * E::BYTES;
                                runs[p] = values.add(run);
                                // Between them, the streams ask for every line of four keys' values.
                                fetches[p] = next.wrapping_add(LANES * run_stride + 4 * run);
                            }
                            let x = weights.as_ptr().add((tile * rows + row) * LANES + skipped);
                            let rows = row_starts(x, LANES);
                            let from = Operands {
                                rows,
                                runs,
                                run_stride,
                                fetches,
                                fetch_stride: run_stride,
                                split: None,
                            };
                            accumulate::<S, E, R, P>(s, &mut sums, from, end - skipped);
                        }
                        for p in 0..P {
                            for r in 0..R {
                                s.store(total(r, p), sums[r][p]);
                            }
                        }
                    }
                }
            }
        })
    }
}

/// Makes each partial that of no keys.
pub(super) fn clear(totals: &mut [f32], head_size: usize) {
    totals.fill(0.0);
    let len = partial_len(head_size);
    totals.chunks_exact_mut(len).for_each(|total| total[len - LANES] = NO_PEAK);
}

/// Folds each row's partial into its total.
pub(super) fn merge<S: Simd>(s: S, totals: &mut [f32], partials: &[f32], head_size: usize) {
    let len = partial_len(head_size);
    vectorized!(s, {
        for (total, partial) in totals.chunks_exact_mut(len).zip(partials.chunks_exact(len)) {
            let ((total, ours), (partial, theirs)) =
                (total.split_at_mut(len - LANES), partial.split_at(len - LANES));
            // The side with the higher peak keeps its weights, and the other's shrink.
            let mut shrink = [0.0];
            s.write(&mut shrink, exp(s, s.splat(-(ours[0] - theirs[0]).abs())));
            let (keep, take) =
                if ours[0] >= theirs[0] { (1.0, shrink[0]) } else { (shrink[0], 1.0) };
            (ours[0], ours[1]) = (ours[0].max(theirs[0]), ours[1] * keep + theirs[1] * take);
            for (total, partial) in total.chunks_exact_mut(LANES).zip(partial.chunks_exact(LANES)) {
                let kept = s.mul(s.read(total), s.splat(keep));
                s.write(total, s.fma(s.read(partial), s.splat(take), kept));
            }
        }
    })
}

/// Divides one row's weighted values by the sum of its weights, a sink's included.
pub(super) fn normalise(total: &[f32], sink: Option<f32>, unit: f32, out: &mut [f32]) {
    let (peak, sum) = (total[total.len() - LANES], total[total.len() - LANES + 1]);
    let factor = unit / (sum + sink.map_or(0.0, |sink| (sink - peak).exp()));
    out.iter_mut().zip(total).for_each(|(out, sum)| *out = sum * factor);
}
