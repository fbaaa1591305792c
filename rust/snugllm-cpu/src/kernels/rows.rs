//! Ops that treat each row on its own.

use std::ops::Range;

use super::Context;
use crate::Activation;
use crate::simd::math::exp;
use crate::simd::{LANES, Simd, vectorized};
use crate::view::View;

/// The fewest rows that are worth handing to another thread.
pub(super) fn grain(width: usize) -> Range<usize> {
    8192usize.div_ceil(width)..usize::MAX
}

/// Calls `work` with the number and the contents of each row of `out`.
///
/// A thread mostly has the same rows in one op as in the last, so they stay in its cache.
pub(crate) fn for_each_row(
    context: &mut Context,
    out: View,
    work: &(dyn Fn(usize, &mut [f32]) + Sync),
) {
    context.pool.stream(out.rows, grain(out.width), |_, run| {
        // SAFETY: each row goes to one thread.
        run.items.for_each(|row| work(row, unsafe { out.row_mut(row) }));
    });
}

#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    /// Layer norm subtracts the mean, and RMS norm does not.
    pub centred: bool,
    pub weight: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub eps: f32,
}

/// Normalises each run of `weight.len()` columns.
pub(crate) fn norm<S: Simd>(s: S, norm: Norm, x: &[f32], out: &mut [f32]) {
    let width = norm.weight.len();
    vectorized!(s, {
        for (x, out) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
            let mut mean = 0.0;
            if norm.centred {
                let mut sums = s.splat(0.0);
                for part in x.chunks(LANES) {
                    sums = s.add(sums, s.read(part));
                }
                mean = s.sum_lanes(sums) / width as f32;
            }
            let (whole, rest) = x.as_chunks::<LANES>();
            let mut squares = s.splat(0.0);
            for part in whole {
                let centred = s.sub(s.read(part), s.splat(mean));
                squares = s.fma(centred, centred, squares);
            }
            let squares =
                rest.iter().fold(s.sum_lanes(squares), |sum, x| sum + (x - mean) * (x - mean));
            let factor = s.splat(1.0 / (squares / width as f32 + norm.eps).sqrt());
            for at in (0..width).step_by(LANES) {
                let unit = s.mul(s.sub(s.read(&x[at..]), s.splat(mean)), factor);
                let mut y = s.mul(unit, s.read(&norm.weight[at..]));
                if let Some(bias) = norm.bias {
                    y = s.add(y, s.read(&bias[at..]));
                }
                s.write(&mut out[at..], y);
            }
        }
    })
}

/// `residual + x * scale * weight`.
pub(crate) fn add<S: Simd>(
    s: S,
    residual: &[f32],
    x: &[f32],
    scale: f32,
    weight: Option<&[f32]>,
    out: &mut [f32],
) {
    vectorized!(s, {
        let terms = out.iter_mut().zip(residual).zip(x);
        match weight {
            Some(weight) => {
                for (((out, residual), x), weight) in terms.zip(weight) {
                    *out = residual + x * scale * weight;
                }
            }
            None => {
                for ((out, residual), x) in terms {
                    *out = residual + x * scale;
                }
            }
        }
    })
}

/// `x * activation(factor)`. A single factor serves the whole row.
pub(crate) fn multiply<S: Simd>(
    s: S,
    x: &[f32],
    factor: &[f32],
    activation: Option<Activation>,
    out: &mut [f32],
) {
    vectorized!(s, {
        for at in (0..out.len()).step_by(LANES) {
            let mut factors = match *factor {
                [only] => s.splat(only),
                _ => s.read(&factor[at..]),
            };
            if let Some(activation) = activation {
                factors = activation.apply(s, factors);
            }
            s.write(&mut out[at..], s.mul(s.read(&x[at..]), factors));
        }
    })
}

/// `cap * tanh(x / cap)`.
pub(crate) fn soft_cap<S: Simd>(s: S, cap: f32, x: &mut [f32]) {
    vectorized!(s, {
        let (one, slope) = (s.splat(1.0), s.splat(-2.0 / cap));
        for part in x.chunks_mut(LANES) {
            let x = s.read(part);
            let decay = exp(s, s.mul(x, slope));
            let tanh = s.div(s.sub(one, decay), s.add(one, decay));
            // An overflowed input becomes NaN, so that the sampler still reports it.
            s.write(part, s.fma(tanh, s.splat(cap), s.sub(x, x)));
        }
    })
}

/// Rotates the front of each head by a table of cosines and then sines.
pub(crate) fn rope<S: Simd>(s: S, table: &[f32], head_size: usize, x: &mut [f32]) {
    let (cosines, sines) = table.split_at(table.len() / 2);
    vectorized!(s, {
        for head in x.chunks_exact_mut(head_size) {
            let (first, second) = head[..table.len()].split_at_mut(sines.len());
            for at in (0..sines.len()).step_by(LANES) {
                let (a, b) = (s.read(&first[at..]), s.read(&second[at..]));
                let (cos, sin) = (s.read(&cosines[at..]), s.read(&sines[at..]));
                s.write(&mut first[at..], s.sub(s.mul(a, cos), s.mul(b, sin)));
                s.write(&mut second[at..], s.add(s.mul(b, cos), s.mul(a, sin)));
            }
        }
    })
}

/// The indexed rows of `x` side by side, with zeros for a negative index.
pub(crate) fn take(x: View, indices: &[i32], out: &mut [f32]) {
    for (&index, out) in indices.iter().zip(out.chunks_exact_mut(x.width)) {
        match usize::try_from(index) {
            Ok(row) => out.copy_from_slice(x.row(row)),
            Err(_) => out.fill(0.0),
        }
    }
}

/// The mean of the indexed rows of `x`.
pub(crate) fn mean(x: View, indices: &[i32], out: &mut [f32]) {
    out.fill(0.0);
    for &index in indices {
        out.iter_mut().zip(x.row(index as usize)).for_each(|(sum, x)| *sum += x);
    }
    out.iter_mut().for_each(|sum| *sum /= indices.len() as f32);
}

pub(crate) fn add_weighted<S: Simd>(s: S, weight: f32, terms: &[f32], sums: &mut [f32]) {
    vectorized!(s, {
        for (sums, terms) in sums.chunks_mut(LANES).zip(terms.chunks(LANES)) {
            s.write(sums, s.fma(s.read(terms), s.splat(weight), s.read(sums)));
        }
    })
}
