//! The passes over one row of the vocabulary.
//!
//! A row is cut into chunks, each with its maximum. Most of a vocabulary lies far below the tokens
//! that matter, so the maxima let a pass skip it, and nothing is sorted but what is reported.

use std::cmp::Ordering;

use super::noise::Noise;
use crate::simd::math::exp;
use crate::simd::{Isa, LANES, Simd, dispatch, vectorized};

pub(super) const CHUNK: usize = 8 * LANES;

type Chunk = [f32; CHUNK];

/// A token with its logit or weight. Higher values come first, and among equals lower ids.
#[derive(Clone, Copy, Debug)]
pub(super) struct Token {
    pub value: f32,
    pub id: u32,
}

impl Token {
    /// Comes after every token whose value is at least `value`, and before the rest.
    pub fn after_all(value: f32) -> Self {
        Self { value, id: u32::MAX }
    }

    #[inline(always)]
    pub fn precedes(self, other: Self) -> bool {
        (self.value > other.value) | (self.value == other.value) & (self.id < other.id)
    }

    fn order(a: &Self, b: &Self) -> Ordering {
        (b.value.partial_cmp(&a.value).unwrap_or(Ordering::Equal)).then(a.id.cmp(&b.id))
    }
}

/// One thread's copy of a row: logits at first, and weights after `weigh`.
pub(super) struct Row {
    isa: Isa,
    vocab_size: usize,
    /// Padded with negative infinity.
    chunks: Vec<Chunk>,
    /// Of the logits.
    maxima: Vec<f32>,
    max: f32,
    /// Of the weights. A chunk whose sum is 0 may hold anything, and is never read.
    sums: Vec<f32>,
    candidates: Vec<Token>,
}

impl Row {
    pub fn new(isa: Isa) -> Self {
        Self {
            isa,
            vocab_size: 0,
            chunks: Vec::new(),
            maxima: Vec::new(),
            max: 0.0,
            sums: Vec::new(),
            candidates: Vec::new(),
        }
    }

    /// `None` if the logits are no distribution: all banned, or with NaN or positive infinity.
    pub fn load(&mut self, raw: &[f32]) -> Option<()> {
        let num_chunks = raw.len().div_ceil(CHUNK);
        self.vocab_size = raw.len();
        self.chunks.resize(num_chunks, [0.0; CHUNK]);
        self.maxima.resize(num_chunks, 0.0);
        self.sums.resize(num_chunks, 0.0);
        self.chunks.as_flattened_mut()[raw.len()..].fill(f32::NEG_INFINITY);
        self.edit(|logits| logits.copy_from_slice(raw))
    }

    /// `None` as for `load`.
    pub fn edit(&mut self, change: impl FnOnce(&mut [f32])) -> Option<()> {
        change(&mut self.chunks.as_flattened_mut()[..self.vocab_size]);
        let (chunks, maxima) = (&self.chunks, &mut self.maxima);
        self.max = dispatch!(self.isa, s => vectorized!(s, find_maxima(s, chunks, maxima)));
        self.max.is_finite().then_some(())
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    pub fn max(&self) -> f32 {
        self.max
    }

    pub fn argmax(&self) -> Option<u32> {
        let index = self.maxima.iter().position(|&each| each == self.max)?;
        let mut tokens = tokens(&self.chunks[index], index);
        tokens.find(|token| token.value == self.max).map(|token| token.id)
    }

    pub fn log_sum_exp(&self) -> f64 {
        let sum = dispatch!(self.isa, s => vectorized!(s, sum_exp(s, &self.chunks, self.max)));
        f64::from(self.max) + sum.ln()
    }

    /// How many of `raw` precede `token`.
    pub fn count_before(&self, raw: &[f32], token: Token) -> usize {
        let (lower, higher) = raw.split_at(token.id as usize);
        dispatch!(self.isa, s => vectorized!(s, {
            let before: u32 = lower.iter().map(|&x| u32::from(x >= token.value)).sum();
            before + higher.iter().map(|&x| u32::from(x > token.value)).sum::<u32>()
        })) as usize
    }

    /// The first `count` tokens, in order.
    pub fn top(&mut self, count: usize) -> Vec<Token> {
        let count = count.min(self.vocab_size);
        if count == 0 {
            return Vec::new();
        }
        self.nth(count - 1);
        let mut top = self.candidates[..count].to_vec();
        top.sort_unstable_by(Token::order);
        top
    }

    /// The token that `place` others precede. Leaves those at the front of `candidates`.
    pub fn nth(&mut self, place: usize) -> Token {
        // Each chunk's maximum is some token's logit, so the one in this place is a lower bound.
        let mut floor = f32::NEG_INFINITY;
        if place < self.maxima.len() {
            self.sums.copy_from_slice(&self.maxima);
            floor = *self.sums.select_nth_unstable_by(place, |a, b| b.total_cmp(a)).1;
        }
        self.candidates.clear();
        let mut num_at_floor = 0;
        for (index, chunk) in self.chunks.iter().enumerate() {
            // Ties go to lower ids, so only the first few at the floor itself can matter.
            let max = self.maxima[index];
            if max > floor || (max == floor && num_at_floor <= place) {
                for token in tokens(chunk, index).filter(|token| token.value >= floor) {
                    num_at_floor += usize::from(token.value == floor);
                    self.candidates.push(token);
                }
            }
        }
        *self.candidates.select_nth_unstable_by(place, Token::order).1
    }

    /// Turns logits into weights of at most 1, and 0 for the tokens that do not precede `cut`.
    pub fn weigh(&mut self, inverse_temperature: f32, cut: Token) {
        dispatch!(self.isa, s => vectorized!(s, {
            let (max, scale) = (s.splat(self.max), s.splat(inverse_temperature));
            for (index, chunk) in self.chunks.iter_mut().enumerate() {
                self.sums[index] = 0.0;
                if self.maxima[index] < cut.value {
                    continue;
                }
                if cut.value > f32::NEG_INFINITY {
                    keep_before(chunk, index, cut, f32::NEG_INFINITY);
                }
                for lanes in chunk.as_chunks_mut::<LANES>().0 {
                    let weights = exp(s, s.mul(s.sub(s.read(lanes), max), scale));
                    s.write(lanes, weights);
                }
                self.sums[index] = sum(s, chunk);
            }
        }));
    }

    /// Takes the weight from `cut` and from every token after it.
    pub fn drop_from(&mut self, cut: Token) {
        dispatch!(self.isa, s => vectorized!(s, {
            for (index, chunk) in self.chunks.iter_mut().enumerate() {
                // No weight exceeds its chunk's sum.
                if self.sums[index] < cut.value {
                    self.sums[index] = 0.0;
                } else {
                    keep_before(chunk, index, cut, 0.0);
                    self.sums[index] = sum(s, chunk);
                }
            }
        }));
    }

    pub fn total_weight(&self) -> f64 {
        self.sums.iter().copied().map(f64::from).sum()
    }

    /// The token whose time is least for its weight.
    pub fn race(&self, noise: Noise) -> Option<Token> {
        let (mut winner, mut best) = (None, f64::INFINITY);
        // The likeliest token goes first, so that most chunks have lost before they start.
        let favourite = self.maxima.iter().position(|&each| each == self.max)?;
        for index in std::iter::once(favourite).chain(0..self.sums.len()) {
            let times = noise.chunk(index);
            if self.sums[index] == 0.0 || times.bound() >= best * f64::from(self.sums[index]) {
                continue;
            }
            let least = times.least();
            for (offset, token) in tokens(&self.chunks[index], index).enumerate() {
                let weight = f64::from(token.value);
                if least < best * weight {
                    let time = (least + times.lag(offset)) / weight;
                    if time < best {
                        (winner, best) = (Some(token), time);
                    }
                }
            }
        }
        winner
    }
}

fn tokens(chunk: &Chunk, index: usize) -> impl Iterator<Item = Token> {
    let ids = (index * CHUNK) as u32..;
    ids.zip(chunk).map(|(id, &value)| Token { value, id })
}

#[inline(always)]
fn keep_before(chunk: &mut Chunk, index: usize, cut: Token, filler: f32) {
    for (offset, each) in chunk.iter_mut().enumerate() {
        let token = Token { value: *each, id: (index * CHUNK) as u32 + offset as u32 };
        *each = if token.precedes(cut) { token.value } else { filler };
    }
}

#[inline(always)]
fn sum<S: Simd>(s: S, chunk: &Chunk) -> f32 {
    let mut total = s.splat(0.0);
    for lanes in chunk.as_chunks::<LANES>().0 {
        total = s.add(total, s.read(lanes));
    }
    s.sum_lanes(total)
}

/// Returns the greatest, or NaN if a logit is NaN or positive infinity.
#[inline(always)]
fn find_maxima<S: Simd>(s: S, chunks: &[Chunk], maxima: &mut [f32]) -> f32 {
    let (zero, lowest) = (s.splat(0.0), s.splat(f32::NEG_INFINITY));
    let (mut overall, mut poison) = (lowest, zero);
    for (chunk, max) in chunks.iter().zip(maxima) {
        let (mut highest, mut probe) = (lowest, zero);
        for lanes in chunk.as_chunks::<LANES>().0 {
            let logits = s.read(lanes);
            highest = s.max(highest, logits);
            // Zero times NaN or infinity is NaN.
            probe = s.fma(s.max(zero, logits), zero, probe);
        }
        *max = s.max_lanes(highest);
        overall = s.max(overall, highest);
        poison = s.add(poison, probe);
    }
    s.max_lanes(overall) + s.sum_lanes(poison)
}

#[inline(always)]
fn sum_exp<S: Simd>(s: S, chunks: &[Chunk], max: f32) -> f64 {
    let mut total = 0.0;
    for chunk in chunks {
        let mut part = s.splat(0.0);
        for lanes in chunk.as_chunks::<LANES>().0 {
            part = s.add(part, exp(s, s.sub(s.read(lanes), s.splat(max))));
        }
        total += f64::from(s.sum_lanes(part));
    }
    total
}
