//! The memory that running sequences compete for: KV blocks and encoder outputs.

use super::encoder_cache::EncoderCache;
use super::sequence::Sequence;
use crate::kv::KvCache;
use crate::{CrossRun, SchedulerConfig};

#[derive(Debug)]
pub(super) struct Store {
    pub config: SchedulerConfig,
    pub kv: KvCache,
    pub encoder_cache: EncoderCache,
}

impl Store {
    pub fn new(config: SchedulerConfig) -> Self {
        let max_chunk = config.max_num_batched_tokens;
        Self {
            kv: KvCache::new(&config.groups, config.block_size, max_chunk),
            encoder_cache: EncoderCache::new(config.encoder_cache_rows),
            config,
        }
    }

    /// Gives a waiting sequence its cached blocks, if the rest of its prefill will fit.
    pub fn start(&mut self, sequence: &mut Sequence, cross_runs: &mut Vec<CrossRun>) -> bool {
        sequence.settle_rotations(&self.config);
        let num_tokens = sequence.len();
        // Logits are never cached, so the rows to be sampled or scored must be computed.
        let first_unscored = sequence.unscored.clone().next();
        let reusable = first_unscored.unwrap_or(num_tokens - 1);
        let num_blocks = sequence.hash_blocks(reusable, &self.config);
        let root = self.config.prefix_caching.then_some(sequence.root);
        let (hashes, _) = sequence.hashed(num_blocks);
        let Some(start) = self.kv.start(hashes, root.as_ref(), num_tokens) else {
            return false;
        };
        sequence.holding = start.holding;
        sequence.num_scheduled = start.num_cached_tokens;
        cross_runs.extend(start.cross_slots.map(|slots| CrossRun { sequence: sequence.id, slots }));
        true
    }

    /// Offers the prefix cache the sequence's full blocks.
    ///
    /// They need only be scheduled, not computed, since batches run in order. That is what lets
    /// the sequences of one step share a prompt. A batch that is rolled back withdraws its own.
    pub fn publish(&mut self, sequence: &mut Sequence) {
        let num_blocks = sequence.hash_blocks(sequence.num_scheduled, &self.config);
        let (hashes, holding) = sequence.hashed(num_blocks);
        self.kv.publish(holding, hashes);
    }

    /// Lets go of what only the sequence's earlier steps needed.
    pub fn advance(&mut self, sequence: &mut Sequence) {
        // Under overlap, a block's last token is confirmed only after it was scheduled.
        self.publish(sequence);
        self.kv.slide(&mut sequence.holding, sequence.num_scheduled);
        self.unpin_through(sequence, sequence.num_scheduled);
    }

    /// Takes back all that a running sequence holds.
    pub fn vacate(&mut self, sequence: &mut Sequence) {
        self.publish(sequence);
        self.kv.free(std::mem::take(&mut sequence.holding));
        self.unpin_through(sequence, usize::MAX);
        sequence.num_scheduled = 0;
    }

    /// Makes every lookup miss.
    pub fn forget(&mut self) {
        self.kv.unpublish_all();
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
