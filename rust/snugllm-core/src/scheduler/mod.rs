//! Continuous batching. This file is the API, and `step` builds each batch.

mod awaiting;
mod batch;
mod config;
mod drafts;
mod encoder_cache;
mod queue;
mod report;
mod request;
mod rollback;
mod sequence;
mod step;
mod store;

use std::collections::{HashMap, VecDeque};

pub use awaiting::AwaitedMedia;
pub use batch::{
    Admission, Batch, BlockTable, CrossRun, EncoderRun, MediaSlice, OutputId, ScoreRun,
};
pub use config::{LONG_POSITIONS, SchedulerConfig};
pub use report::{FinishReason, Finished, Released, SchedulerStats};
pub use request::{MediaItem, Request, SequenceId};

use crate::kv::NO_BLOCK;
use crate::{Digest, Error};
use config::MAX_INDEX;
use queue::{Rank, WaitingQueue};
use rollback::InFlight;
use sequence::Sequence;
use store::Store;

/// Decides what each step computes, and owns the KV blocks and the prefix cache.
///
/// Call [`schedule`](Self::schedule), run the batch, then [`update`](Self::update). To overlap
/// steps, call `schedule` once more before `update`. Batches must run in the order they came.
///
/// Sequences are served by priority, then by arrival. When blocks run out, the last in that order
/// is preempted and later recomputed. Every accepted request finishes: one that higher priorities
/// keep overtaking is promoted above them.
///
/// Times are seconds from 0 upwards, on any monotonic clock.
#[derive(Debug)]
pub struct Scheduler {
    store: Store,
    /// In order of rank.
    running: Vec<Sequence>,
    waiting: WaitingQueue,
    /// Of every unfinished sequence. Only the arrival is sure to be current while it waits.
    ranks: HashMap<SequenceId, Rank>,
    /// Oldest first.
    in_flight: VecDeque<InFlight>,
    /// The drafts for the next batch.
    proposals: HashMap<SequenceId, Vec<u32>>,
    /// Not yet reported in a batch.
    preempted: Vec<SequenceId>,
    num_arrivals: u64,
    num_steps: u64,
    totals: SchedulerStats,
}

impl Scheduler {
    /// A scheduler with nothing queued. Its size does not depend on the pools' ceilings.
    ///
    /// # Errors
    /// [`Error::InvalidConfig`] if a limit is out of range or contradicts another.
    pub fn new(config: SchedulerConfig) -> Result<Self, Error> {
        config.validate()?;
        Ok(Self {
            store: Store::new(config),
            running: Vec::new(),
            waiting: WaitingQueue::default(),
            ranks: HashMap::new(),
            in_flight: VecDeque::new(),
            proposals: HashMap::new(),
            preempted: Vec::new(),
            num_arrivals: 0,
            num_steps: 0,
            totals: SchedulerStats::default(),
        })
    }

    /// The configuration that it was made with.
    pub fn config(&self) -> &SchedulerConfig {
        &self.store.config
    }

    /// Queues a request.
    ///
    /// # Errors
    /// [`Error::InvalidRequest`], [`Error::TooLarge`] or [`Error::DuplicateSequence`].
    ///
    /// ```
    /// # use snugllm_core::*;
    /// let groups = vec![KvGroup::new(Attention::Full, 2)];
    /// let mut scheduler = Scheduler::new(SchedulerConfig::new(groups, 16, 512))?;
    /// let refusal = scheduler.add(Request::new(0, vec![1; 30], 100));
    /// assert!(matches!(refusal, Err(Error::TooLarge { needed: 9, limit: 2, .. })));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn add(&mut self, request: Request) -> Result<(), Error> {
        if self.ranks.contains_key(&request.id) {
            return Err(Error::DuplicateSequence(request.id));
        }
        request.validate(self.config())?;
        self.num_arrivals += 1;
        let sequence = Sequence::new(request, self.num_arrivals, self.config());
        self.ranks.insert(sequence.id, sequence.rank);
        self.waiting.push(sequence);
        Ok(())
    }

    /// Drops a sequence and frees its blocks. False if it is unknown or has finished.
    ///
    /// A batch in flight that holds it must still run, and be confirmed as usual.
    pub fn abort(&mut self, id: SequenceId) -> bool {
        let Some(rank) = self.ranks.remove(&id) else {
            return false;
        };
        match self.running.binary_search_by_key(&rank, |each| each.rank) {
            Ok(index) => self.store.vacate(&mut self.running.remove(index)),
            Err(_) => drop(self.waiting.remove(rank.arrival)),
        }
        true
    }

    /// Keeps a sequence out of the steps, or lets it back in. False if it is unknown or has ended.
    ///
    /// It keeps its place and, unless it is preempted, its blocks. Pause one for a short time only,
    /// as while its next mask is computed: once preempted, it holds up those queued behind it.
    pub fn set_paused(&mut self, id: SequenceId, is_paused: bool) -> bool {
        let arrival = self.ranks.get(&id).map(|rank| rank.arrival);
        let sequence = arrival.and_then(|arrival| self.find(id, arrival));
        sequence.map(|sequence| sequence.is_paused = is_paused).is_some()
    }

    /// Says that the encoder failed on a media or cross key of the batch just scheduled.
    ///
    /// Drops and returns the sequences that depend on it, and caches none of their tainted blocks.
    /// The batch must still run, with any finite values in place of the encoder's output.
    pub fn abort_media(&mut self, key: &Digest) -> Vec<SequenceId> {
        let mut dropped = Vec::new();
        let mut outputs = Vec::new();
        for sequence in &mut self.running {
            // One that was just admitted may share the tainted blocks without using the output.
            let is_new = sequence.admitted_in == Some(self.num_steps);
            let pins = sequence.pins.iter().map(|(output, _)| *output);
            let pinned: Vec<_> = pins.filter(|output| output.digest == *key).collect();
            let item = (sequence.media_in(0..sequence.num_scheduled))
                .find_map(|(_, item)| (item.key == *key).then(|| item.start()));
            let tainted_from = match item {
                _ if is_new && sequence.cross_key == Some(*key) => None,
                Some(start) if is_new || !pinned.is_empty() => Some(start),
                _ => continue,
            };
            self.store.publish(sequence);
            self.store.kv.unpublish(&sequence.holding, tainted_from);
            if let Some(state) = &mut sequence.state {
                self.store.states.withdraw_fresh(state);
            }
            outputs.extend(pinned);
            dropped.push(sequence.id);
        }
        for &id in &dropped {
            self.abort(id);
        }
        for output in &outputs {
            self.store.encoder_cache.evict(output);
        }
        dropped
    }

    /// The next step. `None` if nothing is queued, or all of it is paused or in flight.
    ///
    /// # Errors
    /// [`Error::TooManyInFlight`] if two batches are unconfirmed.
    pub fn schedule(&mut self) -> Result<Option<Batch>, Error> {
        Ok(self.schedule_in_place()?.map(|batch| self.with_block_tables(batch)))
    }

    /// Like [`schedule`](Self::schedule), but leaves [`Batch::block_tables`] empty.
    ///
    /// Its cost does not rise with the sequences' lengths. Read each table where it lies, through
    /// [`block_table`](Self::block_table), and run the batch before any other call.
    ///
    /// # Errors
    /// [`Error::TooManyInFlight`] if two batches are unconfirmed.
    pub fn schedule_in_place(&mut self) -> Result<Option<Batch>, Error> {
        if self.in_flight.len() == 2 {
            return Err(Error::TooManyInFlight);
        }
        if !self.in_flight.is_empty() {
            self.proposals.clear();
        }
        let awaits_drafts = self.in_flight.iter().any(|batch| batch.has_drafts);
        let batch = if awaits_drafts { None } else { self.step() };
        self.proposals.clear();
        Ok(batch)
    }

    /// A running sequence's blocks in one group. Empty if there is no such sequence or group.
    pub fn block_table(&self, id: SequenceId, group: usize) -> &[i32] {
        let index = |rank| self.running.binary_search_by_key(rank, |each| each.rank).ok();
        let index = self.ranks.get(&id).and_then(index);
        index.map_or(&[], |index| self.running[index].holding.table(group))
    }

    /// Whether the sequence has been added, and has not ended.
    pub fn contains(&self, id: SequenceId) -> bool {
        self.ranks.contains_key(&id)
    }

    /// Copies the block tables into the batch that was just scheduled in place.
    pub fn with_block_tables(&self, mut batch: Batch) -> Batch {
        let copy = |group| {
            let tables: Vec<_> =
                batch.sequences.iter().map(|&id| self.block_table(id, group)).collect();
            let width = tables.iter().map(|table| table.len()).max().unwrap_or(0);
            let mut blocks = Vec::with_capacity(tables.len() * width);
            for table in tables {
                blocks.extend_from_slice(table);
                blocks.resize(blocks.len() + width - table.len(), NO_BLOCK);
            }
            BlockTable { blocks, width }
        };
        batch.block_tables = (0..self.config().groups.len()).map(copy).collect();
        batch
    }

    /// Confirms the oldest batch in flight, and returns the sequences that it finished.
    ///
    /// `samples` has one entry for each of the batch's `sample_rows`. `None` ends its sequence with
    /// [`FinishReason::Error`], or for a [draft](Self::propose) rejects it and those after it.
    /// Entries for sequences that have ended since are ignored.
    ///
    /// # Errors
    /// [`Error::InvalidUpdate`] if there is no such batch, or the samples do not fit it.
    pub fn update(&mut self, samples: &[Option<u32>], now: f64) -> Result<Vec<Finished>, Error> {
        self.validate_update(samples)?;
        let batch = self.in_flight.pop_front().unwrap_or_default();
        self.store.kv.now = self.store.kv.now.max(now);
        let mut finished = Vec::new();
        let mut rest = samples;
        for rows in batch.samples.chunk_by(PartialEq::eq) {
            let (id, arrival) = rows[0];
            let own;
            (own, rest) = rest.split_at(rows.len());
            let Some((sequence, store)) = self.find_with_store(id, arrival) else {
                continue;
            };
            let (mut reason, mut num_kept) = (sequence.confirm(own[0]), 1);
            while let (None, Some(&Some(token))) = (reason, own.get(num_kept)) {
                (reason, num_kept) = (sequence.confirm(Some(token)), num_kept + 1);
            }
            if own.len() > 1 {
                store.settle_drafts(sequence, own.len() - 1, own.len() - num_kept);
            }
            self.totals.generation_tokens += own[0].map_or(0, |_| num_kept as u64);
            if let Some(reason) = reason {
                self.abort(id);
                finished.push(Finished { sequence: id, reason });
            }
        }
        Ok(finished)
    }

    /// Gives up the blocks, states and encoder outputs that nothing has used after `cutoff`.
    ///
    /// Finds nothing while a batch is in flight, as that may still read them.
    pub fn release_idle(&mut self, cutoff: f64) -> Released {
        if !self.in_flight.is_empty() {
            return Released {
                blocks: vec![Vec::new(); self.config().groups.len()],
                ..Released::default()
            };
        }
        if self.ranks.is_empty() {
            self.ranks.shrink_to_fit();
        }
        self.store.encoder_cache.evict_idle(cutoff);
        Released {
            blocks: self.store.kv.release(cutoff),
            state_slots: self.store.states.pool.release(cutoff),
            evicted_outputs: std::mem::take(&mut self.store.encoder_cache.evicted),
        }
    }

    /// Empties the prefix cache and the encoder cache, and gives up all that is not in use.
    ///
    /// With a batch in flight, a later [`release_idle`](Self::release_idle) reports the memory.
    pub fn reset_prefix_cache(&mut self) -> Released {
        self.store.forget();
        self.release_idle(f64::INFINITY)
    }

    /// The lowest cutoff for which [`release_idle`](Self::release_idle) has something to give up.
    pub fn idle_since(&self) -> Option<f64> {
        let Store { kv, states, encoder_cache, .. } = &self.store;
        let unreported = (!encoder_cache.evicted.is_empty()).then_some(0.0);
        let times =
            [kv.idle_since(), states.pool.idle_since(), encoder_cache.idle_since(), unreported];
        times.into_iter().flatten().reduce(f64::min)
    }

    /// Sequences that are running or waiting.
    pub fn num_unfinished(&self) -> usize {
        self.ranks.len()
    }

    /// Batches that await [`update`](Self::update): 0, 1 or 2.
    pub fn num_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// The present load, and totals since the start.
    pub fn stats(&self) -> SchedulerStats {
        SchedulerStats {
            num_running: self.running.len(),
            num_waiting: self.waiting.len(),
            pools: self.store.kv.stats(),
            states: (self.config().state_slots > 0).then(|| self.store.states.pool.stats()),
            encoder_cache_rows: self.store.encoder_cache.num_rows(),
            ..self.totals
        }
    }

    fn validate_update(&self, samples: &[Option<u32>]) -> Result<(), Error> {
        let problem = match self.in_flight.front().map(|batch| batch.samples.len()) {
            None => "no batch is in flight".to_owned(),
            Some(expected) if expected != samples.len() => {
                format!("got {} samples for {expected} rows", samples.len())
            }
            _ if samples.iter().flatten().any(|&id| id as usize > MAX_INDEX) => {
                "token ids must be from 0 to 2^31 - 1".to_owned()
            }
            _ => return Ok(()),
        };
        Err(Error::InvalidUpdate(problem))
    }

    /// `None` if the sequence has ended, even if its id has a new owner.
    fn find(&mut self, id: SequenceId, arrival: u64) -> Option<&mut Sequence> {
        self.find_with_store(id, arrival).map(|(sequence, _)| sequence)
    }

    fn find_with_store(
        &mut self,
        id: SequenceId,
        arrival: u64,
    ) -> Option<(&mut Sequence, &mut Store)> {
        let rank = self.ranks.get(&id).filter(|rank| rank.arrival == arrival)?;
        let sequence = match self.running.binary_search_by_key(rank, |each| each.rank) {
            Ok(index) => self.running.get_mut(index),
            Err(_) => self.waiting.get_mut(arrival),
        };
        Some((sequence?, &mut self.store))
    }
}
