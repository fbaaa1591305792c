use crate::{Attention, Error, KvGroup};

/// Batches are arrays of `i32`, so every token id, position and slot must fit in one.
pub(super) const MAX_INDEX: usize = i32::MAX as usize;

/// Added to each rotary position of a sequence that is past [`SchedulerConfig::long_after`].
pub const LONG_POSITIONS: u32 = 1 << 30;

const MAX_POSITION_AXES: usize = 16;

/// A scheduler's limits. Start from [`SchedulerConfig::new`] and set the fields that differ.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SchedulerConfig {
    /// At least one of self-attention, and at most one of cross attention.
    pub groups: Vec<KvGroup>,
    /// Tokens in a block.
    pub block_size: usize,
    /// The longest sequence, prompt and output together.
    pub max_model_len: usize,
    /// The most sequences that run at once. 256 by default.
    pub max_num_seqs: usize,
    /// The most tokens in a step: at least `max_num_seqs`. 2,048 by default.
    pub max_num_batched_tokens: usize,
    /// The most prefill tokens in a step that also decodes, which bounds how long streams stall.
    /// What cannot be split may pass it. By default there is no such limit.
    pub mixed_prefill_tokens: Option<usize>,
    /// On by default. When off, a step must hold `max_model_len` tokens, and a prompt is split
    /// only if its encoder outputs do not fit in their cache together.
    pub chunked_prefill: bool,
    /// On by default. When off, nothing is hashed and no block is shared.
    pub prefix_caching: bool,
    /// The most rows of encoder output that are held at once. 0 by default, which refuses media.
    pub encoder_cache_rows: usize,
    /// Slots of recurrent state. A running sequence holds one, and each snapshot another.
    /// 0 by default, for a model that has no such state.
    pub state_slots: usize,
    /// The most snapshots that are kept for the prefix cache alone. By default, any number.
    pub max_snapshots: usize,
    /// A prompt's snapshot lies at least this many tokens before its end, where a chat template
    /// puts what it will leave out of the next turn. 8 by default.
    pub snapshot_margin: usize,
    /// Off by default. See [`Scheduler::awaited_media`](crate::Scheduler::awaited_media).
    pub awaits_media: bool,
    /// Rotary positions for each token. 1 by default.
    pub num_position_axes: usize,
    /// For LongRoPE, which rotates every token of a sequence otherwise once it has more than this
    /// many. A sequence that grows past it is computed again. By default there is no such length.
    pub long_after: Option<usize>,
}

impl SchedulerConfig {
    /// The defaults, for these groups and sizes.
    pub fn new(groups: Vec<KvGroup>, block_size: usize, max_model_len: usize) -> Self {
        Self {
            groups,
            block_size,
            max_model_len,
            max_num_seqs: 256,
            max_num_batched_tokens: 2048,
            mixed_prefill_tokens: None,
            chunked_prefill: true,
            prefix_caching: true,
            encoder_cache_rows: 0,
            state_slots: 0,
            max_snapshots: usize::MAX,
            snapshot_margin: 8,
            awaits_media: false,
            num_position_axes: 1,
            long_after: None,
        }
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let within = |name: &str, value: usize, least: usize, most: usize| {
            if (least..=most).contains(&value) {
                return Ok(());
            }
            let message = format!("{name} is {value}, and must be from {least} to {most}");
            Err(Error::InvalidConfig(message))
        };
        within("block_size", self.block_size, 1, MAX_INDEX)?;
        let longest = self.long_after.map_or(MAX_INDEX, |_| LONG_POSITIONS as usize);
        within("max_model_len", self.max_model_len, 2, longest)?;
        within("max_num_seqs", self.max_num_seqs, 1, MAX_INDEX)?;
        within("state_slots", self.state_slots, 0, MAX_INDEX)?;
        within("snapshot_margin", self.snapshot_margin, 1, MAX_INDEX)?;
        let axes = self.num_position_axes;
        within("num_position_axes", axes, 1, MAX_POSITION_AXES)?;

        let step = self.max_num_batched_tokens;
        let name = "max_num_batched_tokens, which must cover max_num_seqs,";
        within(name, step, self.max_num_seqs, MAX_INDEX)?;
        if let Some(mixed) = self.mixed_prefill_tokens {
            within("mixed_prefill_tokens", mixed, 1, MAX_INDEX)?;
        }
        if !self.chunked_prefill {
            let name = "max_num_batched_tokens, which must cover max_model_len without chunking,";
            within(name, step, self.max_model_len, MAX_INDEX)?;
        }

        let num_cross = self.num_cross_groups();
        within("the number of cross-attention groups", num_cross, 0, 1)?;
        let num_self = self.groups.len() - num_cross;
        within("the number of other KV groups", num_self, 1, MAX_INDEX)?;
        for group in &self.groups {
            let most = MAX_INDEX / self.block_size;
            within("num_blocks", group.num_blocks, 1, most)?;
            if let Attention::Window(keys) | Attention::Cross(keys) = group.attention {
                within("a group's number of visible keys", keys, 1, MAX_INDEX)?;
            }
        }
        Ok(())
    }

    pub(super) fn num_cross_groups(&self) -> usize {
        let groups = self.groups.iter();
        groups.filter(|group| group.attention.is_cross()).count()
    }
}
