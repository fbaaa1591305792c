//! Takes back batches that did not run to their end.

use std::collections::HashSet;

use super::Scheduler;
use super::encoder_cache::OutputKey;
use super::sequence::Sequence;
use crate::SequenceId;
use crate::kv::{BlockId, StateHolding};

/// What is needed to confirm a batch, or to take it back. Sequences go by id and arrival.
#[derive(Debug, Default)]
pub(super) struct InFlight {
    pub members: Vec<(SequenceId, u64)>,
    pub samples: Vec<(SequenceId, u64)>,
    /// Whether a sequence has several of those.
    pub has_drafts: bool,
    /// With each one's first scored row.
    pub scored: Vec<(SequenceId, u64, usize)>,
    /// The group and id of each block that it writes to.
    pub written: Vec<(usize, BlockId)>,
    /// The slots of recurrent state that it writes to.
    pub states: Vec<BlockId>,
    pub encoded: Vec<OutputKey>,
}

impl Scheduler {
    /// Takes back the batches in flight, and returns the unfinished sequences that were in them.
    ///
    /// Call it when a batch did not run to its end. No block, state or encoder output that they
    /// should have filled is ever used, and all else stays cached. The sequences keep their
    /// confirmed tokens and are recomputed, unless you [`abort`](Self::abort) them.
    ///
    /// The batches' `evicted_outputs` are not reported again. Those of their `encoder_runs` are
    /// reported as evicted, whether or not you got as far as computing them.
    pub fn roll_back(&mut self) -> Vec<SequenceId> {
        let mut members = Vec::new();
        let (mut written, mut encoded) = (HashSet::new(), HashSet::new());
        let mut states = HashSet::new();
        while let Some(batch) = self.in_flight.pop_back() {
            for (id, arrival) in batch.members {
                if let Some(sequence) = self.find(id, arrival) {
                    sequence.num_unconfirmed = 0;
                    members.push(id);
                }
            }
            for (id, arrival, first_row) in batch.scored {
                if let Some(sequence) = self.find(id, arrival) {
                    sequence.unscored.start = first_row;
                }
            }
            written.extend(batch.written);
            states.extend(batch.states);
            encoded.extend(batch.encoded);
        }
        members.sort_unstable();
        members.dedup();
        // A sequence that was admitted with no room for a row is no member, and may share blocks.
        self.requeue(|sequence| {
            members.binary_search(&sequence.id).is_ok()
                || sequence.holding.blocks().any(|block| written.contains(&block))
                || (sequence.state.as_ref().and_then(StateHolding::latest))
                    .is_some_and(|slot| states.contains(&slot))
                || sequence.pins.iter().any(|(output, _)| encoded.contains(output))
        });
        written.into_iter().for_each(|(group, block)| self.store.kv.withdraw(group, block));
        states.into_iter().for_each(|slot| self.store.states.pool.unpublish(slot));
        encoded.iter().for_each(|output| self.store.encoder_cache.evict(output));
        members
    }

    /// Forgets the batches in flight, all KV contents and all encoder outputs.
    ///
    /// Sequences keep their confirmed tokens and are recomputed. Call it when the KV memory was
    /// lost.
    pub fn restart(&mut self) {
        self.roll_back();
        self.requeue(|_| true);
        self.withdraw_offer();
        self.store.forget();
    }

    pub(super) fn requeue(&mut self, mut chosen: impl FnMut(&Sequence) -> bool) {
        for mut sequence in self.running.extract_if(.., |sequence| chosen(sequence)) {
            self.store.vacate(&mut sequence);
            self.waiting.push(sequence);
        }
    }
}
