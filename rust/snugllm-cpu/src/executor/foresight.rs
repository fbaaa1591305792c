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

/// A piece, and its place among a row's choices.
type Guess = (usize, usize);

/// What was last guessed, and how often the guess in each place has been right.
#[derive(Default)]
pub(crate) struct Foresight {
    guesses: Vec<Guess>,
    precisions: Vec<f32>,
}

impl Foresight {
    /// Scores the last guesses against what was then chosen. Gives the new ones that are worth a read.
    pub fn follow(&mut self, chosen: &[(usize, f32)], guesses: Vec<Guess>) -> Vec<usize> {
        for (piece, place) in std::mem::replace(&mut self.guesses, guesses) {
            self.precisions.resize(self.precisions.len().max(place + 1), 0.0);
            let right = f32::from(chosen.iter().any(|each| each.0 == piece));
            self.precisions[place] = right + (self.precisions[place] - right) * PRECISION_FADING;
        }
        let pays = |place| self.precisions.get(place).is_some_and(|&it| it >= LEAST_PRECISION);
        self.guesses.iter().filter(|guess| pays(guess.1)).map(|guess| guess.0).collect()
    }
}

impl Run<'_> {
    /// The pieces that the next mixture after op `index` would choose for `x`, the likeliest first.
    pub(super) fn guess_experts(&mut self, checked: &Checked, index: usize, x: View) -> Vec<Guess> {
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
        let top_k = out.width / 2;
        let guess = |place: usize, routes: &[f32]| {
            let expert = experts.get((routes[top_k + place] as usize).checked_sub(first)?)?;
            Some((weights.matrices[expert.gate.matrix].piece_of(0)?.0, place))
        };
        let rows = || routes.chunks(out.width);
        (0..top_k).flat_map(|place| rows().filter_map(move |row| guess(place, row))).collect()
    }
}
