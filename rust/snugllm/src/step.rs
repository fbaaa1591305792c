//! Schedule, run, update.

use std::collections::HashMap;
use std::time::Instant;

use snugllm_core::{Batch, Finished, Scheduler};

use crate::{Model, Output, Result, Rows, Runtime, Work};

/// How far a [`step`] got.
#[derive(Debug)]
pub enum Stepped {
    /// Nothing is queued.
    Idle,
    /// The batch needs what only the caller has: encoder outputs, or how to score a prompt.
    /// It is in flight. Give it to [`Model::run`], and then to [`Scheduler::update`].
    Scheduled(Batch),
    /// The batch has run, and is confirmed.
    Done {
        /// It has no block tables.
        batch: Batch,
        /// Its samples.
        output: Output,
        /// The sequences that those ended.
        finished: Vec<Finished>,
    },
}

/// Takes every sequence that fits one step further. `now` is the time at its start.
///
/// `adapter_slots` has the slot of each sequence that has an adapter.
///
/// # Errors
/// If the batch fails it stays in flight, and [`Scheduler::roll_back`] takes it back.
pub fn step(
    scheduler: &mut Scheduler,
    model: &mut Model,
    runtime: &mut Runtime,
    adapter_slots: &HashMap<u64, i32>,
    now: f64,
) -> Result<Stepped> {
    let started = Instant::now();
    let Some(batch) = scheduler.schedule_in_place()? else {
        return Ok(Stepped::Idle);
    };
    if needs_caller(&batch) {
        return Ok(Stepped::Scheduled(scheduler.with_block_tables(batch)));
    }
    let block_tables: Vec<_> = (0..batch.slots.len())
        .flat_map(|group| batch.sequences.iter().map(move |&sequence| (sequence, group)))
        .map(|(sequence, group)| scheduler.block_table(sequence, group))
        .collect();
    let mut row_slots = Vec::new();
    for (sequence, &end) in batch.sequences.iter().zip(&batch.query_starts[1..]) {
        row_slots.resize(end as usize, adapter_slots.get(sequence).copied().unwrap_or(0));
    }
    let work = Work {
        rows: Rows {
            token_ids: &batch.token_ids,
            positions: &batch.positions,
            rotary_positions: &batch.rotary_positions,
            slots: batch.slots.iter().map(Vec::as_slice).collect(),
            state_reads: &batch.state_reads,
            state_writes: &batch.state_writes,
            sample_rows: &batch.sample_rows,
            adapter_slots: &row_slots,
            ..Rows::default()
        },
        batch: snugllm_cpu::Batch {
            positions: &batch.positions,
            last_visible: &batch.last_visible,
            query_starts: &batch.query_starts,
            block_tables: &block_tables,
        },
        sample_sequences: &batch.sample_sequences,
        ..Work::default()
    };
    let output = model.run(runtime, &work)?;
    let tokens = output.samples.iter().map(|sample| sample.as_ref().map(|it| it.token_id));
    let now = now + started.elapsed().as_secs_f64();
    let finished = scheduler.update(&tokens.collect::<Vec<_>>(), now)?;
    Ok(Stepped::Done { batch, output, finished })
}

fn needs_caller(batch: &Batch) -> bool {
    !(batch.media_slices.is_empty()
        && batch.evicted_outputs.is_empty()
        && batch.cross_runs.is_empty()
        && batch.score_runs.is_empty())
}
