//! Guesses the next layer's experts, by giving this layer's input to that layer's router.
//!
//! A guess only starts a read, so it changes no result.

use super::run::Run;
use crate::kernels::linear::{self, Part};
use crate::kernels::route::Router;
use crate::program::{Checked, Op};
use crate::view::View;

/// More rows than these choose most experts anyway.
const MOST_ROWS: usize = 4;
/// A wrong guess delays a read that is needed, so guesses are followed only while this share holds.
const LEAST_PRECISION: f32 = 0.6;
const PRECISION_FADING: f32 = 0.98;
/// The disk idles for about so many reads in each layer.
const MOST_READS: usize = 2;

/// What was last guessed, and how such guesses have turned out.
#[derive(Default)]
pub(crate) struct Foresight {
    /// Pieces, the likeliest first.
    pub guesses: Vec<usize>,
    precision: f32,
}

impl Foresight {
    /// Scores the last guesses against the pieces that were then chosen.
    pub fn learn(&mut self, chosen: &[(usize, f32)]) {
        for guess in self.guesses.drain(..) {
            let right = f32::from(chosen.iter().any(|each| each.0 == guess));
            self.precision = right + (self.precision - right) * PRECISION_FADING;
        }
    }

    pub fn most_reads(&self) -> usize {
        if self.precision >= LEAST_PRECISION { MOST_READS } else { 0 }
    }
}

impl Run<'_> {
    /// The pieces that the next mixture after op `index` would choose for `x`.
    pub(super) fn guess_experts(&mut self, checked: &Checked, index: usize, x: View) -> Vec<usize> {
        let (weights, mut ops) = (self.weights, checked.program.ops[index + 1..].windows(3));
        let found = ops.find_map(|ops| match ops {
            [
                Op::Linear { parts, .. },
                route @ Op::Route { .. },
                Op::Experts { experts, first_expert, .. },
            ] => Some((weights.projection(parts[0]), route, experts, *first_expert)),
            _ => None,
        });
        let Some((projection, &Op::Route { out, scoring, bias, .. }, experts, first)) = found
        else {
            return Vec::new();
        };
        let (matrix, bias) = (projection.matrix, weights.vector(bias));
        let fits = matrix.inputs == x.width && matrix.outputs >= out.width / 2;
        let is_usable = !matrix.is_paged() && !matrix.format.integer();
        if x.rows > MOST_ROWS
            || !fits
            || !is_usable
            || bias.is_some_and(|it| it.len() != matrix.outputs)
        {
            return Vec::new();
        }
        let mut logits = vec![0.0; x.rows * matrix.outputs];
        // SAFETY: the vector has this shape, and outlives the product.
        let view =
            unsafe { View::new(logits.as_mut_ptr(), x.rows, matrix.outputs, matrix.outputs) };
        linear::linear(&mut self.context, &[Part::plain(projection, None, 1.0)], x, view, None);
        let router =
            Router { scoring, bias, renormalise: false, eps: 0.0, scale: 1.0, expert_scales: None };
        let mut routes = vec![0.0; x.rows * out.width];
        for (logits, routes) in logits.chunks(matrix.outputs).zip(routes.chunks_mut(out.width)) {
            router.route(logits, routes);
        }
        let by_rank =
            (out.width / 2..out.width).flat_map(|at| routes[at..].iter().step_by(out.width));
        let piece = |&number: &f32| {
            let expert = experts.get((number as usize).checked_sub(first)?)?;
            Some(weights.matrices[expert.gate.matrix].piece_of(0)?.0)
        };
        by_rank.filter_map(piece).collect()
    }
}
