//! Lays chunks out as a batch's flat arrays.

use std::ops::Range;

use crate::scheduler::encoder_cache::{EncoderCache, OutputKey};
use crate::scheduler::rollback::InFlight;
use crate::scheduler::sequence::Sequence;
use crate::scheduler::store::Store;
use crate::{Batch, EncoderRun, MediaSlice, SchedulerConfig, ScoreRun};

pub(super) struct BatchBuilder {
    pub batch: Batch,
    in_flight: InFlight,
}

impl BatchBuilder {
    pub fn new(config: &SchedulerConfig, num_running: usize) -> Self {
        let rows = || Vec::with_capacity(num_running);
        Self {
            batch: Batch {
                query_starts: vec![0],
                token_ids: rows(),
                positions: rows(),
                rotary_positions: rows(),
                last_visible: rows(),
                slots: config.groups.iter().map(|_| rows()).collect(),
                sample_rows: rows(),
                ..Batch::default()
            },
            in_flight: InFlight::default(),
        }
    }

    /// Schedules a sequence up to `end`, or as far as its encoder outputs fit. True if it samples.
    pub fn push(&mut self, store: &mut Store, sequence: &mut Sequence, end: usize) -> bool {
        let start = sequence.num_scheduled;
        let end = self.push_media(&mut store.encoder_cache, sequence, start..end);
        if end == start {
            return false;
        }
        self.push_scores(sequence, start..end);
        self.push_tokens(sequence, start..end, store.config.num_position_axes);
        let batch = &mut self.batch;
        store.grow(sequence, start..end, batch);
        batch.sequences.push(sequence.id);
        batch.query_starts.push(batch.token_ids.len() as i32);
        self.in_flight.members.push((sequence.id, sequence.rank.arrival));
        sequence.num_scheduled = end;
        store.publish(sequence);

        if end < sequence.len() {
            return false;
        }
        sequence.num_unconfirmed += 1;
        sequence.latest_sample = batch.sample_rows.len();
        batch.sample_rows.push(batch.token_ids.len() as i32 - 1);
        batch.sample_sequences.push(sequence.id);
        let sample = (sequence.id, sequence.rank.arrival);
        self.in_flight.samples.push(sample);
        true
    }

    /// Adds rows to the sequence that was pushed last, as `Store::room_for_drafts` allowed.
    pub fn push_drafts(&mut self, store: &mut Store, sequence: &mut Sequence, drafts: &[u32]) {
        let batch = &mut self.batch;
        let positions = sequence.num_scheduled..sequence.num_scheduled + drafts.len();
        for (at, &token) in positions.clone().zip(drafts) {
            batch.sample_rows.push(batch.token_ids.len() as i32);
            batch.sample_sequences.push(sequence.id);
            self.in_flight.samples.push((sequence.id, sequence.rank.arrival));
            self.in_flight.has_drafts = true;
            batch.token_ids.push(token as i32);
            batch.positions.push(at as i32);
            batch.last_visible.push(at as i32);
        }
        let rotary = sequence.rotary(positions.clone(), store.config.num_position_axes);
        batch.rotary_positions.extend(rotary.map(|each| each as i32));
        batch.query_starts[batch.sequences.len()] = batch.token_ids.len() as i32;
        store.kv.grow(&mut sequence.holding, positions.clone(), &mut batch.slots);
        if let Some(state) = &mut sequence.state {
            store.states.add_drafts(state, drafts.len(), batch);
        }
        sequence.num_unconfirmed += drafts.len();
        sequence.num_scheduled = positions.end;
    }

    /// `None` if the batch is empty.
    pub fn finish(mut self, config: &SchedulerConfig) -> Option<(Batch, InFlight)> {
        let written = &mut self.in_flight.written;
        for (index, (group, slots)) in config.groups.iter().zip(&self.batch.slots).enumerate() {
            let cross_runs = self.batch.cross_runs.iter().filter(|_| group.attention.is_cross());
            let slots = slots.iter().chain(cross_runs.flat_map(|run| &run.slots));
            written.extend(slots.map(|slot| (index, slot / config.block_size as i32)));
        }
        written.dedup();
        let states = self.batch.state_writes.iter().filter(|&&slot| slot != Batch::NO_SLOT);
        self.in_flight.states.extend(states);
        (!self.batch.sequences.is_empty()).then_some((self.batch, self.in_flight))
    }

    /// Pins the chunk's encoder outputs. Returns its end, cut before the first that has no room.
    fn push_media(
        &mut self,
        cache: &mut EncoderCache,
        sequence: &mut Sequence,
        chunk: Range<usize>,
    ) -> usize {
        let mut end = chunk.end;
        let mut new_pins = Vec::new();
        for (index, item) in sequence.media_in(chunk.clone()) {
            let positions = || item.spans.iter().cloned().flatten();
            let first_row = positions().take_while(|&at| at < chunk.start).count();
            let taken = positions().skip(first_row).take_while(|&at| at < chunk.end);
            let Some(first_position) = taken.clone().next() else {
                continue;
            };

            let key = OutputKey::of(item);
            let pin = (key, item.end());
            let held = (cache.pinned_id(&key)).filter(|_| sequence.pins.contains(&pin));
            let found = held.map(|id| (id, false)).or_else(|| cache.pin(key));
            let Some((output, must_encode)) = found else {
                end = first_position;
                break;
            };
            if held.is_none() {
                new_pins.push(pin);
            }
            if must_encode {
                self.in_flight.encoded.push(key);
                self.batch.encoder_runs.push(EncoderRun {
                    output,
                    sequence: sequence.id,
                    item: index,
                });
            }

            let rows = first_row..first_row + taken.clone().count();
            self.batch.media_slices.push(MediaSlice { output, rows });
            let base = self.batch.token_ids.len();
            let rows = taken.map(|at| (base + at - chunk.start) as i32);
            self.batch.media_rows.extend(rows);
        }
        sequence.pins.append(&mut new_pins);
        end
    }

    fn push_scores(&mut self, sequence: &mut Sequence, chunk: Range<usize>) {
        let scored = sequence.unscored.start..sequence.unscored.end.min(chunk.end);
        if scored.is_empty() {
            return;
        }
        let base = self.batch.token_ids.len();
        let rows = scored.clone().map(|at| (base + at - chunk.start) as i32);
        self.batch.score_rows.extend(rows);
        let targets = scored.start + 1..scored.end + 1;
        let tokens = sequence.tokens[targets.clone()].iter();
        self.batch.score_targets.extend(tokens.map(|&id| id as i32));
        self.batch.score_runs.push(ScoreRun { sequence: sequence.id, targets });
        let undo = (sequence.id, sequence.rank.arrival, scored.start);
        self.in_flight.scored.push(undo);
        sequence.unscored.start = scored.end;
    }

    fn push_tokens(&mut self, sequence: &Sequence, chunk: Range<usize>, num_axes: usize) {
        let batch = &mut self.batch;
        let unconfirmed = -1 - sequence.latest_sample as i32;
        for at in chunk.clone() {
            let token = sequence.tokens.get(at).map_or(unconfirmed, |&id| id as i32);
            let last_visible = sequence.span_at(at).map_or(at, |span| span.end - 1);
            batch.token_ids.push(token);
            batch.positions.push(at as i32);
            batch.last_visible.push(last_visible as i32);
        }
        (sequence.rotary(chunk, num_axes))
            .for_each(|each| batch.rotary_positions.push(each as i32));
    }
}
