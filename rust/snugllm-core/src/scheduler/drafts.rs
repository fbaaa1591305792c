//! Speculation: rows that guess at a sequence's next tokens, and sequences that do the guessing.

use super::Scheduler;
use super::sequence::Sequence;
use super::store::Store;
use crate::SequenceId;

impl Scheduler {
    /// Guesses the tokens that a sequence will sample next. It holds for the next `schedule` only.
    ///
    /// If the sequence decodes in that batch, as many of `drafts` as have room follow its row, and
    /// each is a row to sample. Such a row stands only if the one before it stands and sampled the
    /// row's own token. Give [`update`](Self::update) `None` for the others. Nothing more is
    /// scheduled until then. Drafts never displace a sequence, and have no room behind a batch
    /// that is in flight.
    ///
    /// ```
    /// # use snugllm_core::*;
    /// let groups = vec![KvGroup::new(Attention::Full, 8)];
    /// let mut scheduler = Scheduler::new(SchedulerConfig::new(groups, 16, 64))?;
    /// scheduler.add(Request::new(0, vec![1, 2], 10))?;
    /// scheduler.schedule()?;
    /// scheduler.update(&[Some(3)], 0.0)?;
    ///
    /// scheduler.propose(0, &[4, 9]);
    /// assert_eq!(scheduler.schedule()?.unwrap().token_ids, [3, 4, 9]);
    /// scheduler.update(&[Some(4), Some(5), None], 0.0)?;
    /// assert_eq!(scheduler.schedule()?.unwrap().token_ids, [5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn propose(&mut self, id: SequenceId, drafts: &[u32]) {
        let is_valid = |&&token: &&u32| i32::try_from(token).is_ok();
        self.proposals.insert(id, drafts.iter().take_while(is_valid).copied().collect());
    }

    /// For a draft model: replaces with `tokens` all that a sequence sampled since the last call.
    ///
    /// The keys of the samples that were right are kept. Make the first call before it has run.
    /// False if the sequence is unknown or would reach its length, if a batch is in flight, or if
    /// the model has recurrent state, which cannot go back.
    pub fn steer(&mut self, id: SequenceId, tokens: &[u32]) -> bool {
        let can_go_back = self.in_flight.is_empty() && self.config().state_slots == 0;
        let is_valid = tokens.iter().all(|&token| i32::try_from(token).is_ok());
        let arrival = self.ranks.get(&id).map(|rank| rank.arrival);
        let found = arrival.filter(|_| can_go_back && is_valid);
        found.and_then(|arrival| self.find_with_store(id, arrival)).is_some_and(
            |(sequence, store)| {
                let fits = sequence.steer(tokens);
                store.kv.truncate(&mut sequence.holding, sequence.num_scheduled);
                fits
            },
        )
    }
}

impl Store {
    /// How many of `wanted` rows may follow a sequence's own, and leave others a block each.
    pub fn room_for_drafts(&self, sequence: &Sequence, wanted: usize, num_others: usize) -> usize {
        let mut most = wanted.min(sequence.draft_room(&self.config));
        if sequence.state.is_some() {
            most = most.min(self.states.num_spare(num_others > 0));
        }
        let fits = |&count: &usize| {
            self.kv.can_spare(&sequence.holding, sequence.num_scheduled + count, num_others)
        };
        (1..=most).rev().find(fits).unwrap_or(0)
    }

    /// Takes back the last `num_rejected` of a sequence's `num_drafts` rows.
    pub fn settle_drafts(
        &mut self,
        sequence: &mut Sequence,
        num_drafts: usize,
        num_rejected: usize,
    ) {
        sequence.num_unconfirmed = 0;
        sequence.num_scheduled -= num_rejected;
        let end = sequence.num_scheduled;
        self.kv.truncate(&mut sequence.holding, end);
        let num_blocks = sequence.hash_blocks(end, &self.config);
        if let Some((hashes, state)) = sequence.hashed_state(num_blocks) {
            let accepted = end - (num_drafts - num_rejected)..end;
            self.states.settle_drafts(state, accepted, hashes, self.kv.now);
        }
    }
}
