//! The policy: who runs in a step, and for how many tokens.
//!
//! Nothing is admitted while a running sequence is short of its next sample. So at most one
//! prefill spans steps, nobody overtakes it, and its siblings find its blocks already cached. The
//! exception is a sequence that awaits its media, which those with none may overtake.

mod rows;

use super::Scheduler;
use super::sequence::Sequence;
use crate::{Admission, Batch, SchedulerConfig};
use rows::BatchBuilder;

/// The tokens that a step has left.
struct Budget {
    decode: usize,
    prefill: usize,
    drafts: usize,
}

impl Scheduler {
    pub(super) fn step(&mut self) -> Option<Batch> {
        self.num_steps += 1;
        self.store.gate.awaited = None;
        self.store.states.fresh.clear();
        let config = &self.store.config;
        let outgrown = |each: &Sequence| each.remaining() > 0 && each.is_misrotated(config);
        let ids: Vec<_> =
            self.running.iter().filter(|each| outgrown(each)).map(|each| each.id).collect();
        self.requeue(|sequence| ids.contains(&sequence.id));
        for sequence in &mut self.running {
            self.store.advance(sequence);
        }
        let mut builder = BatchBuilder::new(self.config(), self.running.len());
        let num_continuing = self.running.len();
        let mut budget = self.split_budget();
        if self.continue_running(&mut builder, &mut budget) {
            while self.admit_next(&mut builder, &mut budget.prefill) {}
        }
        self.settle_gate(&mut builder.batch);
        let built = builder.finish(self.config());
        if self.running.len() > num_continuing {
            self.running.sort_by_key(|sequence| sequence.rank);
        }
        if built.is_none() && self.running.len() < num_continuing {
            // A prefill claimed the whole budget and was then preempted. The rest can use it.
            return self.step();
        }

        let (mut batch, in_flight) = built?;
        batch.preempted = std::mem::take(&mut self.preempted);
        batch.evicted_outputs = std::mem::take(&mut self.store.encoder_cache.evicted);
        self.in_flight.push_back(in_flight);
        Some(batch)
    }

    /// True if every running sequence reached its next sample.
    fn continue_running(&mut self, builder: &mut BatchBuilder, budget: &mut Budget) -> bool {
        let mut all_served = true;
        let mut index = 0;
        let mut num_others = self.running.len() + self.waiting.len().min(1);
        while let Some(sequence) = self.running.get_mut(index) {
            num_others -= 1;
            let is_decoding = sequence.remaining() == 1;
            let tokens = match sequence.remaining() {
                0 => {
                    index += 1;
                    continue;
                }
                1 => &mut budget.decode,
                _ => &mut budget.prefill,
            };
            let end = chunk_end(sequence, *tokens, &self.store.config);
            let missing = self.store.first_missing_media(sequence, end);
            let end = missing.unwrap_or(end);
            if self.store.kv.can_grow(&sequence.holding, end) {
                *tokens -= end - sequence.num_scheduled;
                let sampled = builder.push(&mut self.store, sequence, end);
                all_served &= sampled || missing.is_some();
                if let Some(drafts) =
                    self.proposals.get(&sequence.id).filter(|_| sampled && is_decoding)
                {
                    let wanted = drafts.len().min(budget.drafts);
                    let count = self.store.room_for_drafts(sequence, wanted, num_others);
                    builder.push_drafts(&mut self.store, sequence, &drafts[..count]);
                    budget.drafts -= count;
                }
                index += 1;
            } else {
                // The last is this sequence or a later one, so it is not in the batch.
                self.preempt_last();
                all_served = false;
            }
        }
        all_served
    }

    /// Decodes come first, unless that would leave a prefill too little to move at all.
    fn split_budget(&self) -> Budget {
        let config = self.config();
        let (mut num_decodes, mut num_drafts, mut least_prefill) = (0, 0, 0);
        for sequence in &self.running {
            let start = sequence.num_scheduled;
            match sequence.remaining() {
                0 => {}
                1 => {
                    num_decodes += 1;
                    num_drafts += self.proposals.get(&sequence.id).map_or(0, Vec::len);
                }
                whole if !config.chunked_prefill => least_prefill = whole,
                _ => least_prefill = sequence.span_at(start).map_or(1, |span| span.end - start),
            }
        }
        let mixed =
            config.mixed_prefill_tokens.filter(|_| num_decodes > 0 && config.chunked_prefill);
        let spare = config.max_num_batched_tokens - num_decodes;
        // Drafts leave prefills half of what is spare, or all of it if those cannot be split.
        let most_drafts =
            match (least_prefill == 0 && self.waiting.len() == 0, config.chunked_prefill) {
                (true, _) => spare,
                (false, true) => spare.saturating_sub(least_prefill) / 2,
                (false, false) => 0,
            };
        let drafts = most_drafts.min(num_drafts);
        let prefill = (spare - drafts).min(mixed.unwrap_or(spare)).max(least_prefill);
        Budget { decode: config.max_num_batched_tokens - prefill - drafts, prefill, drafts }
    }

    fn preempt_last(&mut self) {
        if let Some(mut victim) = self.running.pop() {
            self.store.vacate(&mut victim);
            self.preempted.push(victim.id);
            self.totals.num_preemptions += 1;
            self.waiting.push(victim);
        }
    }

    /// True if a sequence was admitted and reached its first sample.
    fn admit_next(&mut self, builder: &mut BatchBuilder, budget: &mut usize) -> bool {
        if *budget == 0 || self.running.len() == self.config().max_num_seqs {
            return false;
        }
        let started = self.waiting.first_mut().is_some_and(|first| {
            first.remaining() > 0 && self.store.start(first, &mut builder.batch.cross_runs)
        });
        let Some(mut sequence) = started.then(|| self.waiting.pop()).flatten() else {
            return false;
        };
        if sequence.admitted_in.replace(self.num_steps).is_none() {
            self.count_admission(&sequence);
            builder.batch.admitted.push(Admission {
                sequence: sequence.id,
                num_cached_tokens: sequence.num_scheduled,
            });
        }
        // The chunk may be empty. The sequence then has first claim on the next step's budget.
        let end = chunk_end(&sequence, *budget, self.config());
        let missing = self.store.first_missing_media(&sequence, end);
        let end = missing.unwrap_or(end);
        *budget -= end - sequence.num_scheduled;
        let sampled = builder.push(&mut self.store, &mut sequence, end);
        self.ranks.insert(sequence.id, sequence.rank);
        self.running.push(sequence);
        sampled || missing.is_some()
    }

    fn count_admission(&mut self, sequence: &Sequence) {
        self.totals.prompt_tokens += sequence.prompt_len as u64;
        if self.config().prefix_caching && sequence.unscored.is_empty() {
            self.totals.prefix_cache_queries += sequence.prompt_len as u64;
            self.totals.prefix_cache_hits += sequence.num_scheduled as u64;
        }
    }
}

/// The furthest that a sequence may get with `budget` tokens.
fn chunk_end(sequence: &Sequence, budget: usize, config: &SchedulerConfig) -> usize {
    let start = sequence.num_scheduled;
    if sequence.remaining() <= budget {
        sequence.len()
    } else if config.chunked_prefill {
        let end = start + budget;
        (sequence.span_at(end)).map_or(end, |span| span.start.max(start))
    } else {
        start
    }
}
