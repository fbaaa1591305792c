//! Lets the caller decode and encode media between steps, while the other sequences go on.

use super::Scheduler;
use super::encoder_cache::OutputKey;
use super::sequence::Sequence;
use super::store::Store;
use crate::{Admission, Batch, SequenceId};

/// An encoder run without which a sequence can get no further.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AwaitedMedia {
    /// The sequence that waits.
    pub sequence: SequenceId,
    /// An index into its media, or `None` for its cross-attention keys.
    pub item: Option<usize>,
}

#[derive(Debug, Default)]
pub(super) struct Gate {
    /// The first that the latest step met.
    pub awaited: Option<AwaitedMedia>,
    offered: Option<AwaitedMedia>,
    /// Of steps that came to nothing, since all who were admitted had to wait.
    unreported: Vec<Admission>,
}

impl Gate {
    fn holds_up(&mut self, run: AwaitedMedia) -> bool {
        let is_missing = self.offered != Some(run);
        self.awaited = self.awaited.or(is_missing.then_some(run));
        is_missing
    }
}

impl Store {
    /// Where a chunk must end early, before an item that is neither cached nor offered.
    pub fn first_missing_media(&mut self, sequence: &Sequence, end: usize) -> Option<usize> {
        let chunk = sequence.num_scheduled..end;
        let mut items = sequence.media_in(chunk.clone()).filter(|_| self.config.awaits_media);
        items.find_map(|(index, item)| {
            let first = item.spans.iter().cloned().flatten().find(|at| chunk.contains(at))?;
            let run = AwaitedMedia { sequence: sequence.id, item: Some(index) };
            let is_cached = self.encoder_cache.contains(&OutputKey::of(item));
            (!is_cached && self.gate.holds_up(run)).then_some(first)
        })
    }

    /// Whether a sequence must stay in the queue. Those with media take their turns in order.
    pub fn must_await_media(&mut self, sequence: &Sequence) -> bool {
        if self.gate.awaited.is_some() {
            return sequence.cross_key.is_some() || !sequence.media.is_empty();
        }
        self.config.awaits_media
            && sequence.cross_key.is_some()
            && !self.kv.has_cross_keys(&sequence.root)
            && self.gate.holds_up(AwaitedMedia { sequence: sequence.id, item: None })
    }
}

impl Scheduler {
    /// What the latest `schedule` found missing, with `awaits_media` on.
    ///
    /// No batch asks for an encoder run until it has been offered, so the caller can prepare it a
    /// little at a time. Meanwhile the running sequences go on, and those with no media may start.
    pub fn awaited_media(&self) -> Option<AwaitedMedia> {
        self.store.gate.awaited.filter(|run| self.contains(run.sequence))
    }

    /// Says that the awaited run is ready. The offer lapses if another is awaited first.
    pub fn offer_media(&mut self) {
        self.store.gate.offered = self.store.gate.awaited.take();
    }

    /// Ends a step's use of the gate. A batch with no rows is about to be dropped.
    pub(super) fn settle_gate(&mut self, batch: &mut Batch) {
        let gate = &mut self.store.gate;
        if gate.awaited.is_some() || batch.encoder_runs.len() + batch.cross_runs.len() > 0 {
            gate.offered = None;
        }
        gate.unreported.retain(|each| self.ranks.contains_key(&each.sequence));
        gate.unreported.append(&mut batch.admitted);
        if !batch.sequences.is_empty() {
            std::mem::swap(&mut gate.unreported, &mut batch.admitted);
        }
    }

    pub(super) fn withdraw_offer(&mut self) {
        (self.store.gate.awaited, self.store.gate.offered) = (None, None);
    }
}
