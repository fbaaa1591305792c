//! One sequence's settings and history, and the edits that they make to its logits.

use std::collections::HashMap;

use crate::Result;
use crate::error::ensure;

const BANNED: f32 = f32::NEG_INFINITY;

/// How one sequence is sampled. The default is greedy.
#[derive(Clone, Debug)]
pub struct SamplerSettings {
    /// Needed only for `repetition_penalty`.
    pub prompt_token_ids: Vec<u32>,
    /// What the sequence has sampled already.
    pub output_token_ids: Vec<u32>,
    /// A draw depends only on this, on the logits, and on how many tokens came before.
    pub seed: u64,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    pub top_p: f64,
    /// 0 keeps every token.
    pub top_k: usize,
    pub min_p: f64,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub repetition_penalty: f64,
    pub min_tokens: usize,
    /// Banned until there are `min_tokens`.
    pub stop_token_ids: Vec<u32>,
    pub logit_bias: Vec<(u32, f64)>,
    pub allowed_token_ids: Option<Vec<u32>>,
    /// The last token of each is banned wherever the output ends with the rest.
    pub bad_words: Vec<Vec<u32>>,
    /// Where the tokens from this id on are together likelier than any other, one of them is due.
    pub pooled_from: Option<usize>,
    /// How many of the likeliest tokens to report beside the sampled one.
    pub num_logprobs: Option<usize>,
    /// With `num_logprobs`: more tokens to report, after the likeliest.
    pub logprob_token_ids: Vec<u32>,
}

impl Default for SamplerSettings {
    fn default() -> Self {
        Self {
            prompt_token_ids: Vec::new(),
            output_token_ids: Vec::new(),
            seed: 0,
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            min_tokens: 0,
            stop_token_ids: Vec::new(),
            logit_bias: Vec::new(),
            allowed_token_ids: None,
            bad_words: Vec::new(),
            pooled_from: None,
            num_logprobs: None,
            logprob_token_ids: Vec::new(),
        }
    }
}

impl SamplerSettings {
    fn validate(&self, vocab_size: usize) -> Result<()> {
        let (tiny, most) = (f64::from_bits(1), f64::MAX);
        let (any, positive) = ("finite", "finite and above 0");
        for (name, value, range, expected) in [
            ("temperature", self.temperature, 0.0..=most, "finite, from 0"),
            ("top_p", self.top_p, tiny..=1.0, "above 0 and at most 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("presence_penalty", self.presence_penalty, -most..=most, any),
            ("frequency_penalty", self.frequency_penalty, -most..=most, any),
            ("repetition_penalty", self.repetition_penalty, tiny..=most, positive),
        ] {
            ensure!(range.contains(&value), "{name} is {value}, and must be {expected}");
        }
        for &(id, bias) in &self.logit_bias {
            check_ids(&[id], vocab_size, "logit_bias")?;
            let is_usable = bias <= most;
            ensure!(is_usable, "logit_bias is {bias} for token {id}: give a finite number");
        }
        check_ids(&self.output_token_ids, vocab_size, "output_token_ids")?;
        check_ids(&self.logprob_token_ids, vocab_size, "logprob_token_ids")?;
        let allowed = self.allowed_token_ids.as_deref().unwrap_or_default();
        check_ids(allowed, vocab_size, "allowed_token_ids")
    }

    fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }
}

pub(super) fn check_ids(ids: &[u32], vocab_size: usize, name: &str) -> Result<()> {
    for &id in ids {
        ensure!(
            (id as usize) < vocab_size,
            "{name} holds token {id}, and the vocabulary has {vocab_size}"
        );
    }
    Ok(())
}

pub(super) struct State {
    pub settings: SamplerSettings,
    pub num_sampled: usize,
    /// With penalties: how often each token was output, and 0 for one only in the prompt.
    counts: HashMap<u32, u32>,
    /// With bad words: the output.
    output: Vec<u32>,
}

impl State {
    pub fn new(mut settings: SamplerSettings, vocab_size: usize) -> Result<Self> {
        settings.validate(vocab_size)?;
        let mut counts = HashMap::new();
        for id in std::mem::take(&mut settings.prompt_token_ids) {
            // A prompt may hold placeholders that have no logit.
            if settings.repetition_penalty != 1.0 && (id as usize) < vocab_size {
                counts.insert(id, 0);
            }
        }
        let earlier = std::mem::take(&mut settings.output_token_ids);
        let mut state = Self { settings, num_sampled: 0, counts, output: Vec::new() };
        earlier.into_iter().for_each(|token| state.record(token));
        Ok(state)
    }

    pub fn record(&mut self, token: u32) {
        self.num_sampled += 1;
        if self.settings.has_penalties() {
            *self.counts.entry(token).or_default() += 1;
        }
        if !self.settings.bad_words.is_empty() {
            self.output.push(token);
        }
    }

    pub fn edits_logits(&self) -> bool {
        let settings = &self.settings;
        settings.allowed_token_ids.is_some()
            || settings.pooled_from.is_some()
            || !(settings.bad_words.is_empty() && settings.logit_bias.is_empty())
            || self.num_sampled < settings.min_tokens
            || !self.counts.is_empty()
    }

    /// Applies masks, bias and penalties to `logits`, which start as a copy of `raw`.
    pub fn edit(&self, logits: &mut [f32], raw: &[f32], mask: Option<&[u32]>) {
        let settings = &self.settings;
        if let Some(allowed) = &settings.allowed_token_ids {
            logits.fill(BANNED);
            for &id in allowed {
                logits[id as usize] = raw[id as usize];
            }
        }
        if let Some(words) = mask {
            apply_mask(logits, words);
        }
        for id in self.banned() {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit = BANNED;
            }
        }
        for &(id, bias) in &settings.logit_bias {
            adjust(&mut logits[id as usize], |logit| logit + bias);
        }
        for (&id, &count) in &self.counts {
            let penalty = settings.repetition_penalty;
            adjust(&mut logits[id as usize], |logit| {
                let scaled = if logit > 0.0 { logit / penalty } else { logit * penalty };
                let presence = if count > 0 { settings.presence_penalty } else { 0.0 };
                scaled - f64::from(count) * settings.frequency_penalty - presence
            });
        }
        if let Some((others, pool)) =
            settings.pooled_from.and_then(|id| logits.split_at_mut_checked(id))
        {
            let best = others.iter().copied().fold(BANNED, f32::max);
            if pool.iter().map(|logit| (logit - best).exp()).sum::<f32>() > 1.0 {
                others.fill(BANNED);
            }
        }
    }

    fn banned(&self) -> impl Iterator<Item = u32> {
        let settings = &self.settings;
        let words = settings.bad_words.iter().filter_map(|word| word.split_last());
        let endings = words.filter_map(|(last, rest)| self.output.ends_with(rest).then_some(last));
        let too_early = self.num_sampled < settings.min_tokens;
        endings.chain(settings.stop_token_ids.iter().filter(move |_| too_early)).copied()
    }
}

/// Leaves a banned token banned, and keeps any other from overflowing upwards.
fn adjust(logit: &mut f32, change: impl FnOnce(f64) -> f64) {
    if *logit != BANNED {
        *logit = (change(f64::from(*logit)) as f32).min(f32::MAX);
    }
}

fn apply_mask(logits: &mut [f32], words: &[u32]) {
    for (index, logits) in logits.chunks_mut(32).enumerate() {
        match words.get(index).copied().unwrap_or(0) {
            u32::MAX => {}
            0 => logits.fill(BANNED),
            word => {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if word >> bit & 1 == 1 { *logit } else { BANNED };
                }
            }
        }
    }
}
