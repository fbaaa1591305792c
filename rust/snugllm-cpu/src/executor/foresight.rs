//! Guesses the next layer's experts, by giving this layer's input to that layer's router.
//!
//! A guess only starts a read, so it changes no result.

use std::collections::BTreeMap;

use snugllm_store::Reading;

use super::run::Run;
use crate::kernels::linear;
use crate::kernels::part::Part;
use crate::kernels::route::Router;
use crate::program::{Checked, Op};
use crate::view::View;

/// So many rows name more experts than can be read ahead.
const MOST_ROWS: usize = 16;
/// Even on an idle disk, a guess takes another expert's slot.
const LEAST_CHANCE: f32 = 0.3;
const PRECISION_FADING: f32 = 0.98;

/// That a row will choose an expert, at this place among its choices.
pub(super) struct Guess {
    row: usize,
    place: usize,
    expert: usize,
    piece: usize,
}

/// The last guesses of experts that were on disk, and how often those in each place have been right.
/// Experts in slots are the favoured ones, so guesses of them would flatter that.
#[derive(Default)]
pub(crate) struct Foresight {
    guesses: Vec<Guess>,
    precisions: Vec<f32>,
}

impl Foresight {
    /// Scores the last guesses against the `routes` that were then taken, and passes on new ones.
    pub(super) fn follow(&mut self, routes: View, mut guesses: Vec<Guess>, reading: &mut Reading) {
        for Guess { row, place, expert, .. } in self.guesses.drain(..) {
            if row < routes.rows {
                self.precisions.resize(self.precisions.len().max(place + 1), 0.5);
                let chosen = &routes.row(row)[routes.width / 2..];
                let right = f32::from(chosen.contains(&(expert as f32)));
                let precision = &mut self.precisions[place];
                *precision = right + (*precision - right) * PRECISION_FADING;
            }
        }
        let mut chances = BTreeMap::new();
        for guess in &guesses {
            let chance: &mut f32 = chances.entry(guess.piece).or_default();
            *chance += (1.0 - *chance) * self.precisions.get(guess.place).unwrap_or(&0.0);
        }
        guesses.retain(|guess| reading.lacks(guess.piece));
        self.guesses = guesses;
        reading.guess(chances.into_iter().filter(|each| each.1 >= LEAST_CHANCE));
    }
}

impl Run<'_> {
    /// The pieces that the next mixture after op `index` would choose for the first rows of `x`.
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
        if !fits || !is_usable || bias.is_some_and(|it| it.len() != matrix.outputs) {
            return Vec::new();
        }
        let x = x.slice_rows(0, x.rows.min(MOST_ROWS));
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
        let guess = |row: usize, place: usize| {
            let expert = routes[row * out.width + top_k + place] as usize;
            let gate = experts.get(expert.checked_sub(first)?)?.gate;
            Some(Guess { row, place, expert, piece: weights.matrices[gate.matrix].piece_of(0)?.0 })
        };
        (0..x.rows * top_k).filter_map(|at| guess(at / top_k, at % top_k)).collect()
    }
}
