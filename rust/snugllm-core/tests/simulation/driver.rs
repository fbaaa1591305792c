//! An engine loop that does at random all that a caller may do, and checks what comes back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use snugllm_core::{
    Attention, Batch, Digest, Error, FinishReason, OutputId, Released, Request, Scheduler,
    SchedulerConfig,
};

use crate::model::{self, GARBAGE, Paged};
use crate::workload;

const NUM_REQUESTS: usize = 24;
const MAX_ROUNDS: usize = 5000;

/// How often each interesting thing happened.
pub type Coverage = BTreeMap<&'static str, usize>;

struct Job {
    request: Request,
    tokens: Vec<u32>,
    states: Vec<u64>,
    num_confirmed: usize,
    num_scored: usize,
    /// Its rows are expected to be wrong.
    tainted: bool,
}

/// A batch runs as late as it may: just before it is confirmed.
struct Submitted {
    batch: Batch,
    /// The job of each of its sequences, since an id may have a new owner by then.
    jobs: BTreeMap<u64, usize>,
    media: Vec<u64>,
    cross_keys: Vec<(i32, u64)>,
}

pub struct Driver<'a> {
    rng: Rng,
    coverage: &'a mut Coverage,
    config: SchedulerConfig,
    scheduler: Scheduler,
    model: Paged,
    jobs: Vec<Job>,
    live: BTreeMap<u64, usize>,
    submitted: VecDeque<Submitted>,
    last_samples: Vec<Option<u32>>,
    outputs: BTreeMap<OutputId, Vec<u64>>,
    speculates: bool,
    now: f64,
}

impl<'a> Driver<'a> {
    pub fn new(seed: u64, coverage: &'a mut Coverage) -> Self {
        let mut rng = Rng::with_seed(seed);
        let config = workload::config(&mut rng);
        Self {
            rng,
            coverage,
            scheduler: Scheduler::new(config.clone()).unwrap(),
            model: Paged::new(&config),
            config,
            jobs: Vec::new(),
            live: BTreeMap::new(),
            submitted: VecDeque::new(),
            last_samples: Vec::new(),
            outputs: BTreeMap::new(),
            speculates: seed % 2 == 1,
            now: 0.0,
        }
    }

    pub fn run(mut self) {
        let overlap_percent = [0, 50, 100][self.rng.usize(..3)];
        let mut num_added = 0;
        for round in 0.. {
            assert!(round < MAX_ROUNDS, "some request never ends");
            self.now += 1.0;
            while num_added < NUM_REQUESTS && self.rng.u8(..3) == 0 {
                self.add();
                num_added += 1;
            }
            self.disturb();
            let progressed = self.submit();
            assert!(progressed || !self.submitted.is_empty() || self.live.is_empty(), "stuck");
            if self.submitted.len() == 2 && self.rng.u8(..40) == 0 {
                self.note("rollback of two batches", true);
                self.fail_in_flight();
            }
            let keep = usize::from(progressed && self.rng.u8(..100) < overlap_percent);
            while self.submitted.len() > keep {
                self.confirm();
            }
            self.check_totals();
            if num_added == NUM_REQUESTS && self.live.is_empty() && self.submitted.is_empty() {
                break;
            }
        }
        assert!(self.scheduler.stats().pools.iter().all(|pool| pool.used == 0));
        self.release(Scheduler::reset_prefix_cache);
        assert!(self.scheduler.stats().pools.iter().all(|pool| pool.resident == 0));
        assert!(self.model.keys.iter().flatten().all(|&key| key == GARBAGE), "never released");
        assert!(self.scheduler.stats().states.is_none_or(|pool| pool.resident == 0));
        assert!(self.model.carried.iter().all(|&state| state == GARBAGE), "never released");
        assert!(self.outputs.is_empty() && self.scheduler.idle_since().is_none());
    }

    fn note(&mut self, event: &'static str, happened: bool) {
        *self.coverage.entry(event).or_default() += usize::from(happened);
    }

    fn add(&mut self) {
        let id = (0..).find(|id| !self.live.contains_key(id)).unwrap();
        let mut request = workload::request(&mut self.rng, id, &self.config);
        if let Some(sibling) = self.jobs.last().filter(|_| self.rng.u8(..3) == 0) {
            request = sibling.request.clone();
            request.id = id;
            let position = self.rng.usize(..request.prompt.len());
            request.prompt[position] ^= self.rng.u32(..2);
        }
        let result = self.scheduler.add(request.clone());
        self.note("refusal", result.is_err());
        if let Err(error) = result {
            return assert!(matches!(error, Error::TooLarge { .. }), "{error}");
        }
        let (tokens, states) = model::reference(&request, &self.config);
        let num_confirmed = request.prompt.len();
        self.live.insert(id, self.jobs.len());
        self.jobs.push(Job {
            request,
            tokens,
            states,
            num_confirmed,
            num_scored: 0,
            tainted: false,
        });
    }

    fn disturb(&mut self) {
        match self.rng.u8(..120) {
            0..4 => {
                let id = self.rng.u64(..6);
                assert_eq!(self.scheduler.abort(id), self.live.remove(&id).is_some());
            }
            4..12 => {
                let cutoff = self.now - self.rng.f64() * 10.0;
                self.release(|scheduler| scheduler.release_idle(cutoff));
                let idle_since = self.scheduler.idle_since().filter(|_| self.submitted.is_empty());
                assert!(idle_since.is_none_or(|time| time > cutoff));
            }
            12 => self.release(Scheduler::reset_prefix_cache),
            13 => {
                self.note("restart in flight", !self.submitted.is_empty());
                self.scheduler.restart();
                self.submitted.clear();
                self.model = Paged::new(&self.config);
            }
            14..20 => self.fail_in_flight(),
            _ => {}
        }
    }

    /// The batches in flight leave rubbish wherever they were to write.
    fn fail_in_flight(&mut self) {
        self.note("rollback", !self.submitted.is_empty());
        let mut expected = BTreeSet::new();
        for Submitted { batch, jobs, cross_keys, .. } in std::mem::take(&mut self.submitted) {
            for (keys, slots) in self.model.keys.iter_mut().zip(&batch.slots) {
                let cross_slots = cross_keys.iter().filter(|_| slots.is_empty()).map(|it| &it.0);
                slots.iter().chain(cross_slots).for_each(|&slot| keys[slot as usize] = GARBAGE);
            }
            for &slot in batch.state_writes.iter().filter(|&&slot| slot >= 0) {
                self.model.carried[slot as usize] = GARBAGE;
            }
            for run in &batch.encoder_runs {
                self.outputs.entry(run.output).and_modify(|rows| rows.fill(GARBAGE));
            }
            let is_live = |id: &&u64| self.live.get(id) == Some(&jobs[id]);
            expected.extend(batch.sequences.iter().filter(is_live).copied());
        }
        assert!(self.scheduler.roll_back().iter().eq(&expected));
        for id in expected {
            if self.rng.u8(..4) == 0 {
                assert!(self.scheduler.abort(id) && self.live.remove(&id).is_some());
            }
        }
    }

    fn release(&mut self, call: impl FnOnce(&mut Scheduler) -> Released) {
        let released = call(&mut self.scheduler);
        self.evict(&released.evicted_outputs);
        released.state_slots.iter().for_each(|&slot| self.model.carried[slot as usize] = GARBAGE);
        let block_size = self.config.block_size;
        for (keys, blocks) in self.model.keys.iter_mut().zip(&released.blocks) {
            assert!(blocks.is_sorted());
            for &block in blocks {
                keys[block as usize * block_size..][..block_size].fill(GARBAGE);
            }
        }
    }

    fn evict(&mut self, outputs: &[OutputId]) {
        for id in outputs {
            assert!(self.outputs.remove(id).is_some());
        }
    }

    /// Drafts that are mostly right, and may run past a sequence's end.
    fn propose(&mut self) {
        for (&id, &job) in &self.live {
            let Job { tokens, num_confirmed, .. } = &self.jobs[job];
            let wanted = if self.speculates { self.rng.usize(..6) } else { 0 };
            let right = tokens[*num_confirmed..].iter().chain(&[0; 5]).take(wanted);
            let drafts = right.map(|token| token ^ u32::from(self.rng.u8(..5) == 0));
            self.scheduler.propose(id, &drafts.collect::<Vec<_>>());
        }
    }

    /// Whether each row is a draft that cannot stand.
    fn rejected_rows(&self, batch: &Batch, jobs: &BTreeMap<u64, usize>) -> Vec<bool> {
        let mut rejected = vec![false; batch.token_ids.len()];
        for (ids, &row) in batch.sample_sequences.windows(2).zip(batch.sample_rows.iter().skip(1)) {
            let (row, tokens) = (row as usize, &self.jobs[jobs[&ids[1]]].tokens);
            let right = tokens.get(batch.positions[row] as usize).map(|&token| token as i32);
            rejected[row] =
                ids[0] == ids[1] && (rejected[row - 1] || right != Some(batch.token_ids[row]));
        }
        rejected
    }

    /// Schedules a batch and runs its encoders, one of which may fail.
    fn submit(&mut self) -> bool {
        self.propose();
        let Some(batch) = self.scheduler.schedule().unwrap() else { return false };
        self.check_batch(&batch);
        let jobs = self.live.clone();
        let broken = (self.rng.u8(..25) == 0).then(|| Digest([self.rng.u8(..4); 32]));
        let mut failed = None;
        let mut encode = |key: Digest, num_rows: usize| -> Vec<_> {
            failed = failed.or(broken.filter(|broken| *broken == key));
            (0..num_rows)
                .map(|row| model::encode(&key, row) + u64::from(broken == Some(key)))
                .collect()
        };

        self.evict(&batch.evicted_outputs);
        for run in &batch.encoder_runs {
            let item = &self.jobs[jobs[&run.sequence]].request.media[run.item];
            let rows = encode(item.key, item.spans.iter().map(|span| span.len()).sum());
            assert!(self.outputs.insert(run.output, rows).is_none());
        }
        let num_rows: usize = self.outputs.values().map(Vec::len).sum();
        assert_eq!(num_rows, self.scheduler.stats().encoder_cache_rows);
        assert!(num_rows <= self.config.encoder_cache_rows);
        let slices = batch.media_slices.iter();
        let media = slices
            .flat_map(|slice| &self.outputs[&slice.output][slice.rows.clone()])
            .copied()
            .collect();
        let mut cross_keys = Vec::new();
        for run in &batch.cross_runs {
            let key = self.jobs[jobs[&run.sequence]].request.cross_key.unwrap();
            cross_keys.extend(run.slots.iter().copied().zip(encode(key, run.slots.len())));
        }

        self.note("encoder failure", failed.is_some());
        for id in failed.map(|key| self.scheduler.abort_media(&key)).unwrap_or_default() {
            self.live.remove(&id);
            self.jobs[jobs[&id]].tainted = true;
        }
        self.submitted.push_back(Submitted { batch, jobs, media, cross_keys });
        true
    }

    fn confirm(&mut self) {
        let submitted = self.submitted.pop_front().unwrap();
        let states = self.execute(&submitted);
        let Submitted { batch, jobs, .. } = submitted;

        let mut scored = batch.score_rows.iter().zip(&batch.score_targets);
        for run in &batch.score_runs {
            let job = &mut self.jobs[jobs[&run.sequence]];
            for (position, (&row, &target)) in run.targets.clone().zip(&mut scored) {
                job.num_scored += 1;
                assert_eq!((position, target as u32), (job.num_scored, job.tokens[position]));
                assert!(job.tainted || states[row as usize] == job.states[position - 1]);
            }
        }
        assert!(scored.next().is_none());

        let mut expected = Vec::new();
        self.last_samples.clear();
        let (rejected, mut before) = (self.rejected_rows(&batch, &jobs), None);
        for (id, &row) in batch.sample_sequences.iter().zip(&batch.sample_rows) {
            let is_draft = before.replace(id) == Some(id);
            // A draft whose own sample fails is merely rejected.
            let has_failed =
                is_draft && (self.last_samples.last() == Some(&None) || self.rng.u8(..50) == 0);
            let is_rejected = rejected[row as usize] || has_failed;
            self.note("draft rejected", is_rejected);
            self.note("draft accepted", is_draft && !is_rejected);
            self.note(
                "draft accepted with state",
                is_draft && !is_rejected && self.config.state_slots > 0,
            );
            if is_rejected {
                self.last_samples.push(None);
                continue;
            }
            let job = &mut self.jobs[jobs[id]];
            let token = model::sample(&job.request, states[row as usize]);
            let sample = (is_draft || self.rng.u8(..200) > 0).then_some(token);
            self.last_samples.push(sample);
            if self.live.get(id) != Some(&jobs[id]) {
                continue;
            }
            assert_eq!(token, job.tokens[job.num_confirmed]);
            let num_rows = job.request.prompt.len() - 1;
            assert_eq!(job.num_scored, if job.request.score_prompt { num_rows } else { 0 });
            job.num_confirmed += 1;
            job.tainted = sample.is_none();
            let reason = match sample {
                None => FinishReason::Error,
                _ if job.request.stop_token_ids.contains(&token) => FinishReason::Stop,
                _ if job.num_confirmed == job.tokens.len() => FinishReason::Length,
                _ => continue,
            };
            expected.push((*id, reason));
            self.live.remove(id);
        }
        let finished = self.scheduler.update(&self.last_samples, self.now).unwrap();
        assert!(finished.iter().map(|each| (each.sequence, each.reason)).eq(expected));
    }

    /// Runs the model, and compares every row with the reference.
    fn execute(&mut self, Submitted { batch, jobs, media, cross_keys }: &Submitted) -> Vec<u64> {
        let cross_group = batch.slots.iter().position(Vec::is_empty);
        for &(slot, key) in cross_keys {
            self.model.keys[cross_group.unwrap()][slot as usize] = key;
        }
        let resolve = |&id: &i32| match id {
            0.. => id as u64,
            _ => self.last_samples[(-1 - id) as usize].map_or(GARBAGE, u64::from),
        };
        let mut values: Vec<_> = batch.token_ids.iter().map(resolve).collect();
        assert_eq!(batch.media_rows.len(), media.len());
        for (&row, &embedding) in batch.media_rows.iter().zip(media) {
            values[row as usize] = Paged::with_media(values[row as usize], embedding);
        }
        let job = |row: usize| {
            let sequence = batch.query_starts.partition_point(|&start| start as usize <= row) - 1;
            &self.jobs[jobs[&batch.sequences[sequence]]]
        };
        let rotary = batch.rotary_positions.chunks(self.config.num_position_axes);
        let embed = |(row, axes): (usize, &[i32])| {
            model::embed(&job(row).request, values[row], axes.iter().map(|&at| at as u64))
        };
        let mut states: Vec<_> = rotary.enumerate().map(embed).collect();
        self.model.run(batch, &mut states);
        let rejected = self.rejected_rows(batch, jobs);
        for (row, &position) in batch.positions.iter().enumerate() {
            assert!(
                job(row).tainted
                    || rejected[row]
                    || states[row] == job(row).states[position as usize]
            );
        }
        states
    }

    fn check_batch(&mut self, batch: &Batch) {
        let (config, stats) = (self.config.clone(), self.scheduler.stats());
        assert!((1..=config.max_num_batched_tokens).contains(&batch.token_ids.len()));
        for bounds in batch.query_starts.windows(2) {
            let last = bounds[1] as usize - 1;
            assert_eq!(batch.last_visible[last], batch.positions[last], "a span was split");
        }
        for (index, group) in config.groups.iter().enumerate() {
            let slots = &batch.slots[index];
            assert_eq!(BTreeSet::from_iter(slots).len(), slots.len(), "two rows share a slot");
            let held = batch.block_tables[index].blocks.iter().filter(|&&block| block >= 0);
            let used = stats.pools[index].used;
            if batch.sequences.len() == stats.num_running {
                assert_eq!(BTreeSet::from_iter(held).len(), used, "a block leaked");
            }
            let (length, step) = (config.max_model_len, config.max_num_batched_tokens);
            assert!(
                used <= group.attention.blocks_needed(
                    config.block_size,
                    length,
                    step,
                    stats.num_running
                )
            );
        }

        let hit = batch.admitted.iter().any(|each| each.num_cached_tokens > 0);
        let has_window =
            config.groups.iter().any(|it| matches!(it.attention, Attention::Window(_)));
        let starts = batch.query_starts[..batch.sequences.len()].iter().map(|&row| row as usize);
        let scores_again =
            |id| self.live.get(id).is_some_and(|&job| self.jobs[job].request.score_prompt);
        let preempted_scoring = batch.preempted.iter().any(scores_again);
        let hit_in_span = starts.into_iter().any(|row| {
            let position = batch.positions[row] as usize;
            let sequence = batch.query_starts.binary_search(&(row as i32)).unwrap();
            let media = &self.jobs[self.live[&batch.sequences[sequence]]].request.media;
            let mut spans = media.iter().filter(|it| it.bidirectional).flat_map(|it| &it.spans);
            spans.any(|span| span.start < position && position < span.end)
        });
        assert!(config.prefix_caching || !(hit || hit_in_span));
        self.note("prefix hit", hit);
        self.note("prefix hit at a snapshot", hit && config.state_slots > 0);
        self.check_states(batch);
        self.note("prefix hit with a window", hit && has_window);
        self.note("prefix hit inside a span", hit_in_span);
        self.note("preemption", !batch.preempted.is_empty());
        self.note(
            "preemption in flight",
            !batch.preempted.is_empty() && !self.submitted.is_empty(),
        );
        self.note("preemption of a scored prompt", preempted_scoring);
        self.note("unconfirmed token", batch.token_ids.iter().any(|&id| id < 0));
        self.note("encoder output reused", batch.media_slices.len() > batch.encoder_runs.len());
        self.note("encoder output evicted", !batch.evicted_outputs.is_empty());
        self.note("cross keys written", !batch.cross_runs.is_empty());
    }

    /// No sequence writes a slot that another touches.
    fn check_states(&mut self, batch: &Batch) {
        if self.config.state_slots == 0 {
            return assert!(batch.state_reads.is_empty() && batch.state_writes.is_empty());
        }
        let (mut read, mut written) = (BTreeSet::new(), BTreeSet::new());
        for bounds in batch.query_starts.windows(2) {
            let rows = bounds[0] as usize..bounds[1] as usize;
            let (source, writes) = (batch.state_reads[rows.start], &batch.state_writes[rows]);
            assert!(writes[writes.len() - 1] >= 0 && !written.contains(&source));
            for &slot in writes.iter().filter(|&&slot| slot >= 0) {
                assert!(!read.contains(&slot) && written.insert(slot));
            }
            let forks = !read.insert(source) && source >= 0;
            self.note("fork of a snapshot", forks);
            self.note("snapshot inside a chunk", writes.iter().rev().skip(1).any(|&at| at >= 0));
        }
    }

    fn check_totals(&self) {
        let stats = self.scheduler.stats();
        assert_eq!(stats.num_running + stats.num_waiting, self.live.len());
        assert_eq!(self.scheduler.num_unfinished(), self.live.len());
        assert!(stats.num_running <= self.config.max_num_seqs);
        for (pool, group) in stats.pools.iter().zip(&self.config.groups) {
            assert!(pool.cached <= group.max_cached_blocks && pool.resident <= group.num_blocks);
        }
    }
}
