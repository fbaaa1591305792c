//! Chooses each row's experts from its router's logits, and weighs them.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

#[derive(Clone, Copy)]
pub(crate) struct Router<'a> {
    pub scoring: Scoring,
    /// Added to the scores for the choice alone.
    pub bias: Option<&'a [f32]>,
    /// Divides the chosen scores by their sum plus `eps`.
    pub renormalise: bool,
    pub eps: f32,
    pub scale: f32,
    pub expert_scales: Option<&'a [f32]>,
}

impl Router<'_> {
    /// Writes the weights of the best experts, then their numbers. The lower number wins a tie.
    pub fn route(&self, logits: &[f32], out: &mut [f32]) {
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        // Renormalising cancels the softmax's own sum, unless something is added to a score.
        let cancels = self.renormalise && self.bias.is_none() && self.eps == 0.0;
        let total = match self.scoring {
            Scoring::Softmax if !cancels => logits.iter().map(|logit| (logit - top).exp()).sum(),
            _ => 1.0,
        };
        let score = |logit: f32| match self.scoring {
            Scoring::Softmax => (logit - top).exp() / total,
            Scoring::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
        };

        // Until the choice is made, `weights` holds the merits of the best so far, in order.
        let (weights, experts) = out.split_at_mut(out.len() / 2);
        for (expert, &logit) in logits.iter().enumerate() {
            let merit = self.bias.map_or(logit, |bias| score(logit) + bias[expert]);
            // A NaN is chosen, so that it reaches the result.
            let merit = if merit.is_nan() { f32::INFINITY } else { merit };
            let mut place = expert.min(weights.len());
            while place > 0 && merit > weights[place - 1] {
                if place < weights.len() {
                    (weights[place], experts[place]) = (weights[place - 1], experts[place - 1]);
                }
                place -= 1;
            }
            if place < weights.len() {
                (weights[place], experts[place]) = (merit, expert as f32);
            }
        }

        for (weight, &expert) in weights.iter_mut().zip(&*experts) {
            *weight = score(logits[expert as usize]);
        }
        let sum = if self.renormalise { weights.iter().sum::<f32>() + self.eps } else { 1.0 };
        for (weight, &expert) in weights.iter_mut().zip(&*experts) {
            let own = self.expert_scales.map_or(1.0, |scales| scales[expert as usize]);
            *weight = *weight / sum * self.scale * own;
        }
    }
}
