//! The memory that running sequences compete for: KV blocks, states and encoder outputs.

use std::ops::Range;

use super::awaiting::Gate;
use super::encoder_cache::EncoderCache;
use super::sequence::Sequence;
use crate::kv::{KvCache, StateCache};
use crate::{Batch, CrossRun, Digest, SchedulerConfig};

#[derive(Debug)]
pub(super) struct Store {
    pub config: SchedulerConfig,
    pub kv: KvCache,
    pub states: StateCache,
    pub encoder_cache: EncoderCache,
    pub gate: Gate,
}

impl Store {
    pub fn new(config: SchedulerConfig) -> Self {
        let max_chunk = config.max_num_batched_tokens;
        Self {
            kv: KvCache::new(&config.groups, config.block_size, max_chunk),
            states: StateCache::new(&config),
            encoder_cache: EncoderCache::new(config.encoder_cache_rows),
            gate: Gate::default(),
            config,
        }
    }

    /// Gives a waiting sequence its cached blocks, if the rest of its prefill will fit.
    pub fn start(&mut self, sequence: &mut Sequence, cross_runs: &mut Vec<CrossRun>) -> bool {
        sequence.settle_rotations(&self.config);
        if self.must_await_media(sequence) {
            return false;
        }
        let (num_tokens, prompt_len) = (sequence.len(), sequence.prompt_len);
        // Logits are never cached, so the rows to be sampled or scored must be computed.
        let first_unscored = sequence.unscored.clone().next();
        let reusable = first_unscored.unwrap_or(num_tokens - 1);
        let num_blocks = sequence.hash_blocks(reusable, &self.config);
        let root = self.config.prefix_caching.then_some(sequence.root);
        let (hashes, _) = sequence.hashed(num_blocks);
        let recurrent = self.config.state_slots > 0;
        let hits = if recurrent { self.up_to_snapshot(hashes) } else { hashes };
        if recurrent && !self.states.can_start(hits) {
            return false;
        }
        let Some(start) = self.kv.start(hits, root.as_ref(), num_tokens) else {
            return false;
        };
        sequence.state =
            recurrent.then(|| self.states.start(hits, self.kv.longest_hit(hashes), prompt_len));
        sequence.holding = start.holding;
        sequence.num_scheduled = start.num_cached_tokens;
        cross_runs.extend(start.cross_slots.map(|slots| CrossRun { sequence: sequence.id, slots }));
        true
    }

    /// The most leading blocks that are cached and end at a snapshot.
    fn up_to_snapshot<'a>(&self, mut hashes: &'a [Digest]) -> &'a [Digest] {
        loop {
            let num_blocks = self.states.longest_hit(hashes);
            hashes = &hashes[..self.kv.longest_hit(&hashes[..num_blocks])];
            if hashes.len() == num_blocks {
                return hashes;
            }
        }
    }

    /// Gives the rows at `positions` their slots, which `KvCache::can_grow` allowed.
    pub fn grow(&mut self, sequence: &mut Sequence, positions: Range<usize>, batch: &mut Batch) {
        self.kv.grow(&mut sequence.holding, positions.clone(), &mut batch.slots);
        let num_blocks = sequence.hash_blocks(positions.end, &self.config);
        if let Some((hashes, state)) = sequence.hashed_state(num_blocks) {
            self.states.grow(state, positions, hashes, batch);
        }
    }

    /// Offers the prefix cache the sequence's full blocks, and its snapshots.
    ///
    /// They need only be scheduled, not computed, since batches run in order. That is what lets
    /// the sequences of one step share a prompt. A batch that is rolled back withdraws its own.
    pub fn publish(&mut self, sequence: &mut Sequence) {
        let num_blocks = sequence.hash_blocks(sequence.num_scheduled, &self.config);
        let (hashes, holding) = sequence.hashed(num_blocks);
        // What follows a snapshot is computed again, and must then stay as long as the next one.
        self.kv.publish(holding, hashes, self.config.state_slots > 0);
        if let Some((hashes, state)) = sequence.hashed_state(num_blocks) {
            self.states.publish(state, hashes);
        }
    }

    /// Lets go of what only the sequence's earlier steps needed.
    pub fn advance(&mut self, sequence: &mut Sequence) {
        // Under overlap, a block's last token is confirmed only after it was scheduled.
        self.publish(sequence);
        let position = sequence.num_final(sequence.num_scheduled);
        self.kv.slide(&mut sequence.holding, position);
        if let Some(state) = &mut sequence.state {
            self.states.advance(state, self.kv.now);
        }
        self.unpin_through(sequence, sequence.num_scheduled);
    }

    /// Takes back all that a running sequence holds.
    pub fn vacate(&mut self, sequence: &mut Sequence) {
        self.publish(sequence);
        self.kv.free(std::mem::take(&mut sequence.holding));
        if let Some(state) = sequence.state.take() {
            self.states.free(state, self.kv.now);
        }
        self.unpin_through(sequence, usize::MAX);
        sequence.num_scheduled = 0;
    }

    /// Makes every lookup miss.
    pub fn forget(&mut self) {
        self.kv.unpublish_all();
        self.states.pool.unpublish_all();
        self.encoder_cache.evict_idle(f64::INFINITY);
    }

    fn unpin_through(&mut self, sequence: &mut Sequence, position: usize) {
        sequence.pins.retain(|&(output, end)| {
            if end <= position {
                self.encoder_cache.unpin(output, self.kv.now);
            }
            end > position
        });
    }
}
