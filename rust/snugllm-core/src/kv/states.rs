//! Slots of recurrent state: one for each running sequence, and snapshots for the prefix cache.
//!
//! A state is overwritten by every token, so a prefix can be reused only where a snapshot was kept.
//! No state is ever copied. A row writes to a snapshot in place of the sequence's own slot, and the
//! rows after it go on from there.

use std::ops::Range;

use super::BlockId;
use super::pool::BlockPool;
use crate::{Batch, Digest, SchedulerConfig};

/// A running sequence's slots.
#[derive(Debug)]
pub(crate) struct StateHolding {
    /// Never shared.
    own: BlockId,
    /// Where the state after its scheduled tokens lies. `None` before the first.
    latest: Option<BlockId>,
    /// The snapshots that its latest chunk read or wrote, which nothing may overwrite meanwhile.
    pins: Vec<BlockId>,
    /// Those whose hash is not yet known, each with its number of blocks.
    unpublished: Vec<(BlockId, usize)>,
    /// The numbers of blocks, rising, at which its prompt is worth a snapshot. 0 is none.
    marks: [usize; 2],
    prompt_len: usize,
    /// The snapshot that follows its output, with its number of blocks.
    trailing: Option<(BlockId, usize)>,
    /// One for each of its drafts in flight, since any of them may turn out to be its last row.
    drafts: Vec<BlockId>,
    /// The pool's clock at its start.
    started: u64,
}

impl StateHolding {
    pub fn latest(&self) -> Option<BlockId> {
        self.latest
    }
}

#[derive(Debug)]
pub(crate) struct StateCache {
    pub pool: BlockPool,
    block_size: usize,
    margin: usize,
    max_snapshots: usize,
    /// The snapshots that the latest batch writes.
    pub fresh: Vec<BlockId>,
}

impl StateCache {
    pub fn new(config: &SchedulerConfig) -> Self {
        let max_snapshots = if config.prefix_caching { config.max_snapshots } else { 0 };
        Self {
            pool: BlockPool::new(config.state_slots, max_snapshots),
            block_size: config.block_size,
            margin: config.snapshot_margin,
            max_snapshots,
            fresh: Vec::new(),
        }
    }

    /// The most leading blocks that end at a snapshot.
    pub fn longest_hit(&self, hashes: &[Digest]) -> usize {
        hashes.iter().rposition(|hash| self.pool.find(hash).is_some()).map_or(0, |last| last + 1)
    }

    /// Whether a sequence can start now from the snapshot after `hits`, or from nothing.
    ///
    /// One that would read what this batch writes waits a step, so that sequences stay independent.
    pub fn can_start(&self, hits: &[Digest]) -> bool {
        let source = hits.last().and_then(|hash| self.pool.find(hash));
        self.pool.available() > 0 && source.is_none_or(|id| !self.fresh.contains(&id))
    }

    /// `num_shared` counts the leading blocks whose keys were cached, with a snapshot or without.
    pub fn start(&mut self, hits: &[Digest], num_shared: usize, prompt_len: usize) -> StateHolding {
        let latest = hits.last().and_then(|hash| self.pool.find(hash));
        latest.iter().for_each(|&id| self.pool.share(id));
        let (own, pins) = match latest {
            // The snapshot was in the last slot, so the sequence takes it over.
            Some(id) if self.pool.available() == 0 => {
                self.pool.unpublish(id);
                (id, Vec::new())
            }
            _ => (self.pool.allocate(), Vec::from_iter(latest)),
        };
        let near_end = prompt_len.saturating_sub(self.margin) / self.block_size;
        // Two prompts have parted here, as they do after a system prompt, so a third is likely to.
        let parts = hits.len() + 1 < num_shared && num_shared < near_end;
        StateHolding {
            own,
            latest,
            pins,
            unpublished: Vec::new(),
            marks: [if parts { num_shared } else { 0 }, near_end],
            prompt_len,
            trailing: None,
            drafts: Vec::new(),
            started: self.pool.tick(),
        }
    }

    /// Appends the slots that the rows at `positions` read and write.
    ///
    /// `hashes` are those of the leading blocks, as far as their tokens are known.
    pub fn grow(
        &mut self,
        holding: &mut StateHolding,
        positions: Range<usize>,
        hashes: &[Digest],
        batch: &mut Batch,
    ) {
        let (first_row, size) = (batch.state_reads.len(), self.block_size);
        batch.state_reads.push(holding.latest.unwrap_or(Batch::ZERO_STATE));
        batch.state_reads.resize(first_row + positions.len(), Batch::NO_SLOT);
        batch.state_writes.resize(first_row + positions.len(), Batch::NO_SLOT);
        let writes = &mut batch.state_writes[first_row..];

        let whole_blocks = positions.end / size;
        let trailing = if whole_blocks * size > holding.prompt_len { whole_blocks } else { 0 };
        for num_blocks in holding.marks.into_iter().chain([trailing]) {
            let Some(row) = (num_blocks * size).checked_sub(positions.start + 1) else {
                continue;
            };
            let exists = |hash| self.pool.find(hash).is_some();
            if row >= writes.len() || hashes.get(num_blocks - 1).is_some_and(exists) {
                continue;
            }
            if num_blocks == trailing && !self.retire_trailing(holding, hashes) {
                continue;
            }
            if let Some(id) = self.allocate_snapshot() {
                writes[row] = id;
                holding.pins.push(id);
                holding.unpublished.push((id, num_blocks));
                if num_blocks == trailing {
                    holding.trailing = Some((id, num_blocks));
                }
            }
        }
        let last = &mut writes[positions.len() - 1];
        if *last == Batch::NO_SLOT {
            *last = holding.own;
        }
        holding.latest = Some(*last);
    }

    /// The slots that drafts may take: none from the cache, nor the last if others may need it.
    pub fn num_spare(&self, has_others: bool) -> usize {
        let available = self.pool.available();
        (available - self.pool.stats().cached).min(available.saturating_sub(has_others.into()))
    }

    /// Appends the slots of `count` rows that follow the sequence's own.
    pub fn add_drafts(&mut self, holding: &mut StateHolding, count: usize, batch: &mut Batch) {
        holding.drafts.extend((0..count).map(|_| self.pool.allocate()));
        batch.state_writes.extend(&holding.drafts);
        batch.state_reads.resize(batch.state_writes.len(), Batch::NO_SLOT);
    }

    /// Goes on from the last of the drafts that stood, which were at `positions`.
    ///
    /// The slot of one that ended a block becomes the snapshot that follows the output.
    pub fn settle_drafts(
        &mut self,
        holding: &mut StateHolding,
        positions: Range<usize>,
        hashes: &[Digest],
        now: f64,
    ) {
        let mut slots = std::mem::take(&mut holding.drafts);
        let num_blocks = positions.end / self.block_size;
        let row = (num_blocks * self.block_size).checked_sub(positions.start + 1);
        let is_new = hashes.last().is_some_and(|hash| self.pool.find(hash).is_none());
        let snapshot = row
            .filter(|_| is_new && self.max_snapshots > 0 && self.retire_trailing(holding, hashes))
            .map(|row| slots[row]);
        if let Some(id) = snapshot {
            self.make_room_for_snapshot();
            holding.pins.push(id);
            holding.unpublished.push((id, num_blocks));
            holding.trailing = Some((id, num_blocks));
        }
        if let Some(last) = slots[..positions.len()].last_mut() {
            holding.latest = Some(*last);
            if holding.latest != snapshot {
                std::mem::swap(last, &mut holding.own);
            }
        }
        slots
            .into_iter()
            .filter(|&id| Some(id) != snapshot)
            .for_each(|id| self.pool.let_go(id, now));
    }

    /// Withdraws the snapshot that follows a sequence's output. True if the next one may have room.
    ///
    /// It may displace only what has lain unused since the sequence started. Otherwise many
    /// sequences that generate at once would soon push out every prompt's snapshot.
    fn retire_trailing(&mut self, holding: &mut StateHolding, hashes: &[Digest]) -> bool {
        if let Some((id, num_blocks)) = holding.trailing.take() {
            holding.unpublished.retain(|&each| each != (id, num_blocks));
            if hashes.get(num_blocks - 1).and_then(|hash| self.pool.find(hash)) == Some(id) {
                self.pool.unpublish(id);
            }
        }
        let spare = self.pool.available() > self.pool.stats().cached;
        (spare && self.pool.num_published() < self.max_snapshots)
            || self.pool.oldest_tick().is_some_and(|tick| tick <= holding.started)
    }

    fn allocate_snapshot(&mut self) -> Option<BlockId> {
        if self.max_snapshots == 0 || self.pool.available() == 0 {
            return None;
        }
        // Evicting first spares the pages of an untouched slot.
        self.make_room_for_snapshot();
        let id = self.pool.allocate();
        self.fresh.push(id);
        Some(id)
    }

    fn make_room_for_snapshot(&mut self) {
        if self.pool.num_published() >= self.max_snapshots {
            self.pool.evict_oldest();
        }
    }

    /// Offers the prefix cache the snapshots that `hashes` reach.
    pub fn publish(&mut self, holding: &mut StateHolding, hashes: &[Digest]) {
        holding.unpublished.retain(|&(id, num_blocks)| {
            let hash = hashes.get(num_blocks - 1);
            hash.inspect(|&&hash| self.pool.publish(id, hash)).is_none()
        });
    }

    /// Withdraws the snapshots that a sequence writes in the latest batch.
    pub fn withdraw_fresh(&mut self, holding: &mut StateHolding) {
        holding.unpublished.clear();
        let written = holding.pins.iter().filter(|id| self.fresh.contains(id));
        written.for_each(|&id| self.pool.unpublish(id));
    }

    /// Lets go of the snapshots that the sequence's next chunk does not start from.
    pub fn advance(&mut self, holding: &mut StateHolding, now: f64) {
        let latest = holding.latest;
        holding.unpublished.retain(|&(id, _)| Some(id) == latest);
        for id in holding.pins.extract_if(.., |id| Some(*id) != latest) {
            self.pool.let_go(id, now);
        }
    }

    pub fn free(&mut self, holding: StateHolding, now: f64) {
        let slots = holding.pins.into_iter().chain(holding.drafts).chain([holding.own]);
        slots.for_each(|id| self.pool.let_go(id, now));
    }
}
