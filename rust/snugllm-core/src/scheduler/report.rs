//! What the scheduler tells its caller, apart from batches.

use crate::{OutputId, PoolStats, SequenceId};

/// Why a sequence ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// It sampled one of its stop tokens.
    Stop,
    /// It reached `max_tokens` or `max_model_len`.
    Length,
    /// The caller could not sample a token for it.
    Error,
}

/// A sequence that has ended, and is now forgotten.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finished {
    /// The sequence.
    pub sequence: SequenceId,
    /// Why it ended.
    pub reason: FinishReason,
}

/// Memory that the caller can give back.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Released {
    /// For each group, in rising order: blocks that will be written before they are next read.
    pub blocks: Vec<Vec<i32>>,
    /// Slots of recurrent state, likewise.
    pub state_slots: Vec<i32>,
    /// Encoder outputs that no batch will name again.
    pub evicted_outputs: Vec<OutputId>,
}

/// The present load, and totals since the start.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SchedulerStats {
    /// Sequences that hold blocks.
    pub num_running: usize,
    /// Sequences that are queued, or were preempted.
    pub num_waiting: usize,
    /// One for each group.
    pub pools: Vec<PoolStats>,
    /// The slots of recurrent state, if the model has any. Those that are cached are snapshots.
    pub states: Option<PoolStats>,
    /// Rows of the encoder outputs that are kept now.
    pub encoder_cache_rows: usize,
    /// Total preemptions.
    pub num_preemptions: u64,
    /// Total prompt tokens of the sequences that have been admitted.
    pub prompt_tokens: u64,
    /// Total confirmed samples.
    pub generation_tokens: u64,
    /// Total prompt tokens that were looked up in the prefix cache, on first admission.
    pub prefix_cache_queries: u64,
    /// Total of those that were found.
    pub prefix_cache_hits: u64,
}
