//! Turns rows of logits into tokens and logprobs.

mod draw;
mod noise;
mod row;
mod state;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock, PoisonError};

pub use state::SamplerSettings;

use crate::error::ensure;
use crate::pool::Pool;
use crate::simd::Isa;
use crate::{Error, Result};
use row::{Row, Token};
use state::State;

/// One token's raw logprob, followed by those of the likeliest tokens in falling order, and then by
/// those of `logprob_token_ids`.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub token_ids: Vec<u32>,
    pub values: Vec<f32>,
    /// Of the first token, from 1. Among equal logits the lower id ranks first.
    pub rank: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub token_id: u32,
    pub logprobs: Option<Logprobs>,
}

/// Holds each sequence's settings and history. A row's result depends on no other row.
pub struct Sampler {
    isa: Isa,
    vocab_size: usize,
    states: HashMap<u64, State>,
    /// One for each thread, and empty until that thread first uses it.
    scratch: Vec<Mutex<Row>>,
}

impl Sampler {
    pub fn new(isa: Isa, vocab_size: usize) -> Result<Self> {
        ensure!(
            (1..=i32::MAX as usize).contains(&vocab_size),
            "cannot sample from a vocabulary of {vocab_size} tokens"
        );
        Ok(Self { isa, vocab_size, states: HashMap::new(), scratch: Vec::new() })
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// Starts a sequence, in place of any that has its id.
    pub fn add(&mut self, sequence: u64, settings: SamplerSettings) -> Result<()> {
        let state = State::new(settings, self.vocab_size)?;
        self.states.insert(sequence, state);
        Ok(())
    }

    pub fn remove(&mut self, sequence: u64) {
        self.states.remove(&sequence);
    }

    /// Gives back the working space until it is next needed.
    pub fn trim(&mut self) {
        self.scratch = Vec::new();
    }

    /// Draws a token from each row, and adds it to the history of the row's sequence.
    ///
    /// `masks` is by row: bit `t % 32` of word `t / 32` allows token `t`, and a missing word allows
    /// none. A result is `None` where no token was left, or the row holds NaN or positive infinity.
    pub fn sample(
        &mut self,
        pool: &mut Pool,
        logits: &[f32],
        sequences: &[u64],
        masks: &HashMap<usize, &[u32]>,
    ) -> Result<Vec<Option<Sample>>> {
        let num_rows = sequences.len();
        ensure!(masks.keys().all(|&row| row < num_rows), "a token mask is for a row past the last");
        self.prepare(pool, logits, num_rows)?;
        let state = |id| {
            let unknown = || Error::Invalid(format!("sequence {id} was not added to the sampler"));
            self.states.get(id).ok_or_else(unknown)
        };
        let states = sequences.iter().map(state).collect::<Result<Vec<_>>>()?;
        let samples = self.map_rows(pool, logits, |index, raw, row| {
            sample_row(row, raw, states[index], masks.get(&index).copied())
        });
        for (id, sample) in sequences.iter().zip(&samples) {
            if let (Some(state), Some(sample)) = (self.states.get_mut(id), sample) {
                state.record(sample.token_id);
            }
        }
        Ok(samples)
    }

    /// The logprobs of a known token in each row, each with that many of the likeliest.
    ///
    /// A row that is no distribution gives NaN for its target, and nothing beside it.
    pub fn score(
        &mut self,
        pool: &mut Pool,
        logits: &[f32],
        targets: &[u32],
        num_logprobs: &[u32],
    ) -> Result<Vec<Logprobs>> {
        ensure!(num_logprobs.len() == targets.len(), "each target needs one count of logprobs");
        state::check_ids(targets, self.vocab_size, "targets")?;
        self.prepare(pool, logits, targets.len())?;
        Ok(self.map_rows(pool, logits, |index, raw, row| {
            let summary = match row.load(raw) {
                Some(()) => Summary::of(row, num_logprobs[index] as usize),
                None => Summary::UNDEFINED,
            };
            summary.report(row, raw, targets[index], &[])
        }))
    }

    fn prepare(&mut self, pool: &Pool, logits: &[f32], num_rows: usize) -> Result<()> {
        ensure!(
            num_rows.checked_mul(self.vocab_size) == Some(logits.len()),
            "expected {num_rows} rows of {} logits, and got {} values",
            self.vocab_size,
            logits.len()
        );
        let empty = || Mutex::new(Row::new(self.isa));
        self.scratch.resize_with(pool.num_threads(), empty);
        Ok(())
    }

    fn map_rows<T: Send + Sync>(
        &self,
        pool: &mut Pool,
        logits: &[f32],
        work: impl Fn(usize, &[f32], &mut Row) -> T + Sync,
    ) -> Vec<T> {
        let rows = logits.chunks(self.vocab_size);
        let tasks: Vec<_> = rows.map(|raw| (raw, OnceLock::new())).collect();
        pool.split(tasks.len(), 1..4, |thread, indices| {
            let scratch = self.scratch[thread].lock();
            let mut row = scratch.unwrap_or_else(PoisonError::into_inner);
            for index in indices {
                let (raw, result) = &tasks[index];
                result.get_or_init(|| work(index, raw, &mut row));
            }
        });
        let results = tasks.into_iter().map(|(_, result)| result.into_inner());
        results.flatten().collect()
    }
}

fn sample_row(row: &mut Row, raw: &[f32], state: &State, mask: Option<&[u32]>) -> Option<Sample> {
    row.load(raw)?;
    let num_logprobs = state.settings.num_logprobs;
    let summary = num_logprobs.map(|count| Summary::of(row, count));
    if mask.is_some() || state.edits_logits() {
        row.edit(|logits| state.edit(logits, raw, mask))?;
    }
    let token_id = draw::choose(row, &state.settings, state.num_sampled)?;
    let listed = &state.settings.logprob_token_ids;
    Some(Sample { token_id, logprobs: summary.map(|each| each.report(row, raw, token_id, listed)) })
}

/// What logprobs need from a row before it is edited.
struct Summary {
    /// The log of the sum of the exponentials.
    normalizer: f64,
    likeliest: Vec<Token>,
}

impl Summary {
    const UNDEFINED: Self = Self { normalizer: f64::NAN, likeliest: Vec::new() };

    fn of(row: &mut Row, count: usize) -> Self {
        Self { normalizer: row.log_sum_exp(), likeliest: row.top(count) }
    }

    fn report(self, row: &Row, raw: &[f32], id: u32, listed: &[u32]) -> Logprobs {
        let token_of = |&id: &u32| Token { value: raw[id as usize], id };
        let token = token_of(&id);
        let place = self.likeliest.iter().position(|each| each.id == id);
        let tokens = [token].into_iter().chain(self.likeliest).chain(listed.iter().map(token_of));
        let logprob = |each: Token| (each.id, (f64::from(each.value) - self.normalizer) as f32);
        let (token_ids, values) = tokens.map(logprob).unzip();
        Logprobs {
            token_ids,
            values,
            rank: 1 + place.unwrap_or_else(|| row.count_before(raw, token)),
        }
    }
}
