//! Searches for each group's grid of 2 to 6 bits.
//!
//! A trial rounds the weights to some grid, then fits the best scale and offset to those codes by
//! weighted least squares. The error has many local minima, so trials start from several ranges,
//! and the best is then polished. Each lane works on one row, so no sum crosses lanes.

use std::array::from_fn;

use super::{MAX_GROUP, Panel, Source, half_scale};
use crate::simd::element::lanes;
use crate::simd::{LANES, Simd};

/// How far, in steps, a trial's lowest or highest code lies inside the group's extreme weight.
const CLIPS: [f32; 4] = [-0.2, 0.15, 0.5, 0.9];
const POLISH_ROUNDS: usize = 2;
/// Adding this leaves no bits for a fraction.
const ROUNDER: f32 = 8_388_608.0;

/// One value for each row of a panel.
type Lanes = [f32; LANES];

/// Code `q` stands for `q * scale + offset`.
#[derive(Clone, Copy)]
struct Grid {
    scale: Lanes,
    offset: Lanes,
}

/// One group of a panel's rows, with the sums that no grid changes.
struct Group<'a> {
    columns: &'a [Lanes],
    importance: &'a [f32],
    total_importance: f32,
    top_code: f32,
    mean: Lanes,
}

#[inline(always)]
pub(super) fn fill<S: Simd>(
    s: S,
    rows: Source,
    importance: &[f32],
    (bits, size): (usize, usize),
    out: &mut Panel,
) {
    let top_code = ((1 << bits) - 1) as f32;
    let width = importance.len();
    let (num_rows, num_groups) = (rows.len() / width, width.div_ceil(size));
    let mut columns = [[0.0; LANES]; MAX_GROUP];
    let mut codes = [[0u8; LANES]; MAX_GROUP];
    for (index, importance) in importance.chunks(size).enumerate() {
        let len = importance.len();
        for row in 0..num_rows {
            let weights = rows.slice(row * width + index * size, len);
            for (block, columns) in
                columns.chunks_exact_mut(LANES).enumerate().take(len.div_ceil(LANES))
            {
                let values = lanes(s, weights.read(s, block * LANES));
                for (column, value) in columns.iter_mut().zip(values) {
                    column[row] = value;
                }
            }
        }
        let (scales, zeros) = search(s, &columns[..len], importance, top_code);
        let (inverse, zero) = (s.div(s.splat(1.0), s.read(&scales)), s.read(&zeros));
        for (codes, column) in codes.iter_mut().zip(&columns[..len]) {
            let code = s.round(position(s, s.read(column), inverse, zero, top_code));
            // SAFETY: the array holds 16 bytes.
            unsafe { s.store_i8(codes.as_mut_ptr().cast(), code) };
        }
        for row in 0..num_rows {
            let to = &mut out.codes[row * width + index * size..][..len];
            to.iter_mut().zip(&codes).for_each(|(to, column)| *to = column[row]);
            out.scales[row * num_groups + index] = scales[row];
            out.zeros[row * num_groups + index] = zeros[row];
        }
    }
}

/// The scales and zeros, as they will be stored.
#[inline(always)]
fn search<S: Simd>(s: S, columns: &[Lanes], importance: &[f32], top_code: f32) -> (Lanes, Lanes) {
    // The range takes in 0, because a stored zero must lie among the codes.
    let (mut low, mut high, mut sum) = (s.splat(0.0), s.splat(0.0), s.splat(0.0));
    for (column, &weight) in columns.iter().zip(importance) {
        let x = s.read(column);
        (low, high, sum) = (s.min(low, x), s.max(high, x), s.fma(x, s.splat(weight), sum));
    }
    let total_importance: f32 = importance.iter().sum();
    let mean = lanes(s, s.div(sum, s.splat(total_importance)));
    let group = Group { columns, importance, total_importance, top_code, mean };
    let (levels, zero_steps) = (top_code + 1.0, 256.0 / (top_code + 1.0));
    let (span, low) = (lanes(s, s.max(s.sub(high, low), s.splat(1e-12))), lanes(s, low));

    let mut best = Grid { scale: span.map(|span| span / top_code), offset: low };
    let mut best_gain = [f32::NEG_INFINITY; LANES];
    for trial in 0..CLIPS.len().pow(2) + POLISH_ROUNDS {
        let mut start = best;
        if let Some(below) = CLIPS.get(trial / CLIPS.len()) {
            let steps = top_code + below + CLIPS[trial % CLIPS.len()];
            start.scale = from_fn(|lane| span[lane] * (1.0 / steps));
            start.offset = from_fn(|lane| low[lane] + below * start.scale[lane]);
        }
        let (fitted, gain) = group.refit(s, start);
        for lane in 0..LANES {
            let (scale, offset) = (fitted.scale[lane], fitted.offset[lane]);
            // Where nearly all importance falls on one code, the fit is wild or NaN.
            let sane = (scale * levels > span[lane] / 2.0) & (scale * levels < span[lane] * 2.0);
            let storable = (offset <= 0.0) & (-offset <= scale * (top_code + 0.9));
            let better = sane & storable & (gain[lane] > best_gain[lane]);
            best.scale[lane] = if better { scale } else { best.scale[lane] };
            best.offset[lane] = if better { offset } else { best.offset[lane] };
            best_gain[lane] = if better { gain[lane] } else { best_gain[lane] };
        }
    }

    let scales = lanes(s, half_scale(s, s.read(&best.scale)));
    let zeros = from_fn(|lane| {
        let steps = (-best.offset[lane] / scales[lane] * zero_steps).clamp(0.0, 255.0);
        (steps + ROUNDER - ROUNDER) / zero_steps
    });
    (scales, zeros)
}

impl Group<'_> {
    /// The best grid for the codes that `grid` gives, and how much of the variance it explains.
    #[inline(always)]
    fn refit<S: Simd>(&self, s: S, grid: Grid) -> (Grid, Lanes) {
        let inverse = s.div(s.splat(1.0), s.read(&grid.scale));
        let zero = s.sub(s.splat(0.0), s.mul(s.read(&grid.offset), inverse));
        let [mut sum_q, mut sum_qq, mut sum_qx] = [s.splat(0.0); 3];
        for (column, &weight) in self.columns.iter().zip(self.importance) {
            let x = s.read(column);
            let q = s.sub(
                s.add(position(s, x, inverse, zero, self.top_code), s.splat(ROUNDER)),
                s.splat(ROUNDER),
            );
            let weighted = s.mul(q, s.splat(weight));
            sum_q = s.add(sum_q, weighted);
            sum_qq = s.fma(weighted, q, sum_qq);
            sum_qx = s.fma(weighted, x, sum_qx);
        }
        let (mean, mean_q) =
            (s.read(&self.mean), s.mul(sum_q, s.splat(1.0 / self.total_importance)));
        let covariance = s.sub(sum_qx, s.mul(sum_q, mean));
        let variance = s.sub(sum_qq, s.mul(sum_q, mean_q));
        let scale = s.div(covariance, variance);
        let offset = s.sub(mean, s.mul(scale, mean_q));
        let fitted = Grid { scale: lanes(s, scale), offset: lanes(s, offset) };
        (fitted, lanes(s, s.mul(scale, covariance)))
    }
}

/// Where a weight falls among the codes, before rounding.
#[inline(always)]
fn position<S: Simd>(s: S, x: S::F, inverse: S::F, zero: S::F, top_code: f32) -> S::F {
    s.min(s.splat(top_code), s.max(s.splat(0.0), s.fma(x, inverse, zero)))
}
