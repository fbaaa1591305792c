use std::ops::Range;

use crate::SequenceId;

/// Names an encoder output that the caller keeps. No id is used twice.
pub type OutputId = u64;

/// One step's work, as flat arrays. `T` counts its tokens and `S` its sequences.
///
/// To run it: drop `evicted_outputs`; run `encoder_runs` and `cross_runs`; then run the decoder.
/// Within a layer, write the keys and values of **all** rows before any row attends, because a
/// sequence may share blocks that another fills in the same step.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// `[S]`.
    pub sequences: Vec<SequenceId>,
    /// `[S + 1]`: where each sequence's rows start.
    pub query_starts: Vec<i32>,
    /// `[T]`. With another batch in flight, `-1 - k` stands for sample `k` of that batch.
    pub token_ids: Vec<i32>,
    /// `[T]`: each token's index in its sequence.
    pub positions: Vec<i32>,
    /// `[T, num_position_axes]`.
    pub rotary_positions: Vec<i32>,
    /// `[T]`: the position itself, or the last of the bidirectional span that holds it.
    pub last_visible: Vec<i32>,
    /// `[T]` for each group: `block * block_size + offset`. Empty for cross attention.
    pub slots: Vec<Vec<i32>>,
    /// One for each group, unless the batch was scheduled in place.
    pub block_tables: Vec<BlockTable>,
    /// `[T]` in a model with recurrent state: the slot whose state a row goes on from.
    ///
    /// Only a sequence's first row has one, which is [`ZERO_STATE`](Self::ZERO_STATE) at position 0.
    /// The others have [`NO_SLOT`](Self::NO_SLOT), and go on from the row before.
    pub state_reads: Vec<i32>,
    /// `[T]` likewise: the slot that takes the state after a row, or [`NO_SLOT`](Self::NO_SLOT).
    ///
    /// A sequence's last row always has one. No other sequence of the batch reads or writes it.
    pub state_writes: Vec<i32>,
    /// The rows from which to sample a token.
    pub sample_rows: Vec<i32>,
    /// The sequence that each of `sample_rows` belongs to. A repeat marks a
    /// [draft](crate::Scheduler::propose).
    pub sample_sequences: Vec<SequenceId>,
    /// Sequences that run for the first time.
    pub admitted: Vec<Admission>,
    /// Sequences that lost their blocks, and will be recomputed.
    pub preempted: Vec<SequenceId>,
    /// The prompt rows to score.
    pub score_rows: Vec<i32>,
    /// The token that follows each of `score_rows`.
    pub score_targets: Vec<i32>,
    /// Splits `score_rows` by sequence.
    pub score_runs: Vec<ScoreRun>,
    /// Encoder outputs that no batch will name again.
    pub evicted_outputs: Vec<OutputId>,
    /// Media items to encode and keep.
    pub encoder_runs: Vec<EncoderRun>,
    /// The rows whose embeddings are those of `media_slices`, joined in order.
    pub media_rows: Vec<i32>,
    /// Rows of kept encoder outputs.
    pub media_slices: Vec<MediaSlice>,
    /// Cross-attention keys to write.
    pub cross_runs: Vec<CrossRun>,
}

impl Batch {
    /// The row reads no slot of recurrent state, or writes none.
    pub const NO_SLOT: i32 = -1;
    /// The row starts from a state of zeros.
    pub const ZERO_STATE: i32 = -2;
}

/// One group's blocks for the sequences of a batch.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockTable {
    /// `[S, width]`. -1 pads, and stands for a block that has left the window.
    pub blocks: Vec<i32>,
    /// The most blocks of any sequence.
    pub width: usize,
}

impl BlockTable {
    /// The blocks of the batch's sequence `index`, padded. `None` if there is no such sequence.
    pub fn row(&self, index: usize) -> Option<&[i32]> {
        self.blocks.chunks(self.width.max(1)).nth(index)
    }
}

/// A sequence's first appearance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Admission {
    /// The sequence.
    pub sequence: SequenceId,
    /// Prompt tokens that the prefix cache supplied.
    pub num_cached_tokens: usize,
}

/// Consecutive entries of [`Batch::score_rows`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScoreRun {
    /// Whose rows they are.
    pub sequence: SequenceId,
    /// The prompt positions of their targets.
    pub targets: Range<usize>,
}

/// A media item to encode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct EncoderRun {
    /// Keep the result under this id until it is evicted.
    pub output: OutputId,
    /// A sequence that has the item.
    pub sequence: SequenceId,
    /// Its index in that sequence's [`Request::media`](crate::Request::media).
    pub item: usize,
}

/// Consecutive rows of one encoder output.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MediaSlice {
    /// The output.
    pub output: OutputId,
    /// Its rows.
    pub rows: Range<usize>,
}

/// A sequence whose encoder must write its cross-attention keys and values.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CrossRun {
    /// The sequence.
    pub sequence: SequenceId,
    /// One for each key, in the cross-attention group.
    pub slots: Vec<i32>,
}
