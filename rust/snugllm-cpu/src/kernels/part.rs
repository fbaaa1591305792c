//! A run of a product's columns, and what turns a tile's sums into them.

use super::tile::{Totals, band_panels};
use crate::matrix::Matrix;
use crate::simd::math::exp;
use crate::simd::{LANES, Simd, vectorized};
use crate::view::View;
use crate::{Activation, Isa};

#[derive(Clone, Copy)]
pub(crate) struct Projection<'a> {
    pub matrix: &'a Matrix,
    pub bias: Option<&'a [f32]>,
}

/// gpt-oss's gating, in place of `silu(gate) * up`.
///
/// With `g = min(gate, limit)`, it is `g * sigmoid(slope * g) * (clamp(up, ±limit) + 1)`.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
pub struct Clamp {
    pub limit: f32,
    pub slope: f32,
}

/// `activation((x @ main + bias) * scale) * (x @ factor + its bias)`, for a run of columns.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub main: Projection<'a>,
    pub factor: Option<Projection<'a>>,
    pub activation: Option<Activation>,
    pub scale: f32,
    pub clamp: Option<Clamp>,
}

impl<'a> Part<'a> {
    pub fn plain(main: Projection<'a>, activation: Option<Activation>, scale: f32) -> Self {
        Self { main, factor: None, activation, scale, clamp: None }
    }

    pub fn gated(gate: Projection<'a>, up: Projection<'a>, activation: Activation) -> Self {
        Self { factor: Some(up), ..Self::plain(gate, Some(activation), 1.0) }
    }

    pub(super) fn num_bands(&self, isa: Isa) -> usize {
        self.main.matrix.num_panels().div_ceil(band_panels(isa))
    }

    pub fn projections(&self) -> impl Iterator<Item = Projection<'a>> + use<'a> {
        std::iter::once(self.main).chain(self.factor)
    }
}

#[inline(always)]
fn biased<S: Simd>(s: S, sums: &[f32], bias: Option<&[f32]>, column: usize) -> S::F {
    match bias {
        Some(bias) => s.add(s.read(sums), s.read(&bias[column..])),
        None => s.read(sums),
    }
}

/// Other cores have read these lines, and a store that waited for them would hold up the next tile's.
pub(super) fn fetch_outputs<S: Simd>(s: S, panels: &[usize], out: View) {
    for panel in panels {
        for row in 0..out.rows {
            s.fetch_to_write(out.as_ptr().wrapping_add(row * out.stride + panel * LANES).cast());
        }
    }
}

/// Writes the part's outputs for these panels, from the sums of its main matrix and of its factor.
///
/// Without the first, `out` must hold what the part gives without its factor.
pub(super) fn finish<S: Simd>(
    s: S,
    part: &Part,
    [main, factor]: [Option<&[Totals]>; 2],
    panels: &[usize],
    out: View,
) {
    let unbiased = |projection| Projection { bias: None, ..projection };
    let is_simple = part.clamp.is_none() && part.projections().all(|each| each.bias.is_none());
    let factor = factor.unwrap_or_default();
    // The commonest parts get loops of their own, with no choices left in them.
    match (is_simple && main.is_some(), part.activation, part.factor) {
        (true, None, None) => vectorized!(s, {
            let plain = Part::plain(unbiased(part.main), None, part.scale);
            write_out(s, &plain, main, factor, panels, out)
        }),
        (true, Some(Activation::Silu), Some(up)) => vectorized!(s, {
            let gated = Part::gated(unbiased(part.main), unbiased(up), Activation::Silu);
            write_out(s, &Part { scale: part.scale, ..gated }, main, factor, panels, out)
        }),
        _ => vectorized!(s, write_out(s, part, main, factor, panels, out)),
    }
}

#[inline(always)]
fn activated<S: Simd>(s: S, part: &Part, sums: &[f32], column: usize) -> S::F {
    let y = s.mul(biased(s, sums, part.main.bias, column), s.splat(part.scale));
    match (part.clamp, part.activation) {
        (Some(Clamp { limit, slope }), _) => {
            let y = s.min(s.splat(limit), y);
            s.div(y, s.add(s.splat(1.0), exp(s, s.mul(y, s.splat(-slope)))))
        }
        (None, Some(activation)) => activation.apply(s, y),
        (None, None) => y,
    }
}

#[inline(always)]
fn write_out<S: Simd>(
    s: S,
    part: &Part,
    main: Option<&[Totals]>,
    factor: &[Totals],
    panels: &[usize],
    out: View,
) {
    for (p, panel) in panels.iter().enumerate() {
        let column = panel * LANES;
        for row in 0..out.rows {
            // SAFETY: a panel's columns belong to the thread that took the panel.
            let out = unsafe { out.part_mut(row, column, LANES) };
            let mut y = match main {
                Some(main) => activated(s, part, &main[row][p], column),
                None => s.read(out),
            };
            if let Some(projection) = part.factor {
                let mut up = biased(s, &factor[row][p], projection.bias, column);
                if let Some(Clamp { limit, .. }) = part.clamp {
                    up = s.add(s.min(s.splat(limit), s.max(s.splat(-limit), up)), s.splat(1.0));
                }
                y = s.mul(y, up);
            }
            s.write(out, y);
        }
    }
}
