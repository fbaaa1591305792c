//! Where recurrent states lie, and which of them a step's rows read and write.

use std::marker::PhantomData;
use std::ops::Range;

use crate::Result;
use crate::error::ensure;
use crate::program::State;
use snugllm_store::Pages;

/// As in the scheduler's batch.
const NO_SLOT: i32 = -1;
const ZERO_STATE: i32 = -2;

/// A slot holds one sequence's state in all layers, so it commits whole pages of its own.
pub(crate) struct StateSlots {
    pages: Pages,
    num_slots: usize,
    slot_floats: usize,
    /// Whether each slot has been written since its release. Grows with use.
    written: Vec<bool>,
}

/// Rows that take a state from one slot, or from zeros, and leave it in a slot.
pub(crate) struct Segment {
    pub rows: Range<usize>,
    pub from: Option<usize>,
    pub to: usize,
}

/// One op's part of every slot, and one step's use of them.
pub(crate) struct States<'a> {
    start: *mut f32,
    slot_floats: usize,
    /// For each sequence, in order. No sequence writes a slot that another reads or writes.
    pub sequences: Vec<Vec<Segment>>,
    memory: PhantomData<&'a mut Pages>,
}

// SAFETY: kernels give each part of a sequence's state to one thread.
unsafe impl Sync for States<'_> {}

impl States<'_> {
    /// The op's floats in a slot that a segment names.
    pub fn at(&self, slot: usize) -> *mut f32 {
        self.start.wrapping_add(slot * self.slot_floats)
    }
}

impl StateSlots {
    pub fn reserve(num_slots: usize, slot_floats: usize) -> Result<Self> {
        let pages = Pages::reserve(num_slots.saturating_mul(slot_floats).saturating_mul(4))?;
        Ok(Self { pages, num_slots, slot_floats, written: Vec::new() })
    }

    /// Checks a step's slots, and counts those that it writes as committed.
    pub fn claim(
        &mut self,
        State { reads, writes, offset }: State,
        num_floats: usize,
        indices: &[&[i32]],
    ) -> Result<States<'_>> {
        ensure!(offset.saturating_add(num_floats) <= self.slot_floats, "the state overruns a slot");
        let sequences = self.split(indices[reads], indices[writes])?;
        // Each slot that is touched, with whether it is written and by which sequence.
        let mut uses = Vec::new();
        for (index, segments) in sequences.iter().enumerate() {
            uses.extend(segments[0].from.map(|slot| (slot, false, index)));
            uses.extend(segments.iter().map(|segment| (segment.to, true, index)));
        }
        uses.sort_unstable();
        for users in uses.chunk_by(|a, b| a.0 == b.0) {
            if let (slot, true, writer) = users[users.len() - 1] {
                let alone = users.iter().all(|&(_, _, user)| user == writer);
                ensure!(alone, "one sequence writes state slot {slot}, which another uses");
                self.written.resize(self.written.len().max(slot + 1), false);
                self.written[slot] = true;
            }
        }
        let start = self.pages.as_ptr().cast::<f32>().wrapping_add(offset);
        Ok(States { start, slot_floats: self.slot_floats, sequences, memory: PhantomData })
    }

    fn split(&self, reads: &[i32], writes: &[i32]) -> Result<Vec<Vec<Segment>>> {
        let checked = |slot: i32| {
            ensure!((slot as usize) < self.num_slots, "there is no state slot {slot}");
            Ok(slot as usize)
        };
        let mut sequences: Vec<Vec<Segment>> = Vec::new();
        let (mut first, mut from) = (0, None);
        for (row, (&read, &write)) in reads.iter().zip(writes).enumerate() {
            if read != NO_SLOT {
                ensure!(first == row, "the sequence before row {row} writes its state nowhere");
                from = (read != ZERO_STATE).then(|| checked(read)).transpose()?;
                sequences.push(Vec::new());
            }
            ensure!(!sequences.is_empty(), "the first row reads no state");
            if let Some(segments) = sequences.last_mut().filter(|_| write != NO_SLOT) {
                let to = checked(write)?;
                segments.push(Segment { rows: first..row + 1, from, to });
                (first, from) = (row + 1, Some(to));
            }
        }
        ensure!(first == reads.len(), "the last sequence writes its state nowhere");
        Ok(sequences)
    }

    pub fn release(&mut self, slots: &[i32]) {
        self.pages.release_units(4 * self.slot_floats, &mut self.written, slots);
    }

    /// What lies beyond the last slot that has been written, or is among `writes`.
    pub fn idle_bytes(&self, writes: &[i32]) -> usize {
        let written = self.written.iter().rposition(|&written| written);
        let last =
            writes.iter().filter_map(|&slot| usize::try_from(slot).ok()).chain(written).max();
        let end = last.map_or(0, |last| self.num_slots.min(last + 1));
        self.pages.untouched_bytes(end * 4 * self.slot_floats)
    }

    pub fn committed_bytes(&self) -> usize {
        self.written.iter().filter(|&&written| written).count() * 4 * self.slot_floats
    }
}
