//! A transformer whose numbers are hashes, with one layer for each KV group and a recurrent one.
//!
//! A row's state depends on every key that it sees, in order, so reading a wrong or stale slot
//! changes it.

use std::ops::RangeInclusive;

use snugllm_core::{Attention, Batch, Digest, Request, SchedulerConfig};

pub const GARBAGE: u64 = 0xBAD;

fn mix(state: u64, value: u64) -> u64 {
    let product =
        (state.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    product ^ (product >> 29)
}

pub fn encode(key: &Digest, row: usize) -> u64 {
    mix(u64::from(key.0[0]) + 2, row as u64)
}

/// The salt is mixed in too, so that sharing across salts shows as a wrong result.
pub fn embed(request: &Request, value: u64, rotary: impl Iterator<Item = u64>) -> u64 {
    let salt = request.cache_salt.as_ref().map_or(0, |salt| salt.len() + 1);
    rotary.fold(mix(salt as u64, value), mix)
}

/// Mostly 0, like the prompts, so that outputs become prefixes too.
pub fn sample(request: &Request, state: u64) -> u32 {
    u32::from(mix(state, request.id).is_multiple_of(6))
}

fn visible(attention: Attention, position: usize, last: usize) -> RangeInclusive<usize> {
    match attention {
        Attention::Window(window) => (position + 1).saturating_sub(window)..=last,
        Attention::Cross(num_keys) => 0..=num_keys - 1,
        _ => 0..=last,
    }
}

/// Runs a request alone, with no cache. Returns all its tokens, and each one's final state.
pub fn reference(request: &Request, config: &SchedulerConfig) -> (Vec<u32>, Vec<u64>) {
    let mut tokens = request.prompt.clone();
    loop {
        let states = forward(request, &tokens, config);
        let output = &tokens[request.prompt.len()..];
        if output.len() == request.max_tokens
            || tokens.len() == config.max_model_len
            || output.last().is_some_and(|last| request.stop_token_ids.contains(last))
        {
            return (tokens, states);
        }
        tokens.push(sample(request, states[tokens.len() - 1]));
    }
}

fn forward(request: &Request, tokens: &[u32], config: &SchedulerConfig) -> Vec<u64> {
    let mut values: Vec<_> = tokens.iter().copied().map(u64::from).collect();
    let mut last_visible: Vec<_> = (0..tokens.len()).collect();
    for item in &request.media {
        for (row, position) in item.spans.iter().cloned().flatten().enumerate() {
            values[position] = mix(values[position], encode(&item.key, row));
        }
        for span in item.spans.iter().filter(|_| item.bidirectional) {
            last_visible[span.clone()].fill(span.end - 1);
        }
    }
    let num_axes = config.num_position_axes;
    let mut rotary = request.rotary_positions.clone().unwrap_or_default();
    while rotary.len() < tokens.len() * num_axes {
        let next = rotary.iter().max().map_or(0, |largest| largest + 1);
        rotary.resize(rotary.len() + num_axes, next);
    }
    let inputs = values.iter().zip(rotary.chunks(num_axes));
    let mut states: Vec<_> = inputs
        .map(|(&value, axes)| embed(request, value, axes.iter().map(|&at| at.into())))
        .collect();

    for group in &config.groups {
        let keys = match (group.attention, &request.cross_key) {
            (Attention::Cross(count), Some(key)) => {
                (0..count).map(|row| encode(key, row)).collect()
            }
            _ => states.clone(),
        };
        for (at, state) in states.iter_mut().enumerate() {
            *state = keys[visible(group.attention, at, last_visible[at])]
                .iter()
                .copied()
                .fold(*state, mix);
        }
    }
    if config.state_slots > 0 {
        let mut carried = 0;
        for state in &mut states {
            carried = mix(carried, *state);
            *state = carried;
        }
    }
    states
}

/// The same model over a paged cache.
pub struct Paged {
    config: SchedulerConfig,
    /// For each group, by slot.
    pub keys: Vec<Vec<u64>>,
    /// The recurrent layer's, by slot.
    pub carried: Vec<u64>,
}

impl Paged {
    pub fn new(config: &SchedulerConfig) -> Self {
        let slots = config.groups.iter().map(|group| group.num_blocks * config.block_size);
        let keys = slots.map(|count| vec![GARBAGE; count]).collect();
        Self { config: config.clone(), keys, carried: vec![GARBAGE; config.state_slots] }
    }

    pub fn with_media(token: u64, row: u64) -> u64 {
        mix(token, row)
    }

    /// Turns each row's embedding into its final state.
    pub fn run(&mut self, batch: &Batch, states: &mut [u64]) {
        let block_size = self.config.block_size;
        for (index, group) in self.config.groups.iter().enumerate() {
            let keys = &mut self.keys[index];
            for (&slot, &state) in batch.slots[index].iter().zip(states.iter()) {
                keys[slot as usize] = state;
            }
            for (sequence, bounds) in batch.query_starts.windows(2).enumerate() {
                let table = batch.block_tables[index].row(sequence).unwrap();
                let key = |at: usize| {
                    keys[usize::try_from(table[at / block_size]).unwrap() * block_size
                        + at % block_size]
                };
                let rows = states.iter_mut().enumerate().take(bounds[1] as usize);
                for (row, state) in rows.skip(bounds[0] as usize) {
                    let (position, last) = (batch.positions[row], batch.last_visible[row]);
                    *state = visible(group.attention, position as usize, last as usize)
                        .map(key)
                        .fold(*state, mix);
                }
            }
        }
        let mut carried = GARBAGE;
        let slots = batch.state_reads.iter().zip(&batch.state_writes);
        for ((&read, &write), state) in slots.zip(states) {
            carried = match read {
                Batch::ZERO_STATE => 0,
                Batch::NO_SLOT => carried,
                _ => self.carried[read as usize],
            };
            carried = mix(carried, *state);
            *state = carried;
            if write != Batch::NO_SLOT {
                self.carried[write as usize] = carried;
            }
        }
    }
}
