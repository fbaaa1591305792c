use std::ops::Range;

use super::config::MAX_INDEX;
use crate::{Digest, Error, SchedulerConfig};

/// The caller's name for a sequence. It may be used again once the sequence has ended.
pub type SequenceId = u64;

/// Prompt tokens whose embeddings come from one run of an encoder.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MediaItem {
    /// Identifies the encoder's output: the content, and every option that affects it.
    pub key: Digest,
    /// The prompt positions that take the output's rows, in rising order.
    pub spans: Vec<Range<usize>>,
    /// Whether the tokens of each span all see each other. Such a span ends in the step it starts.
    pub bidirectional: bool,
}

impl MediaItem {
    /// An item with causal attention.
    pub fn new(key: Digest, spans: impl IntoIterator<Item = Range<usize>>) -> Self {
        Self { key, spans: spans.into_iter().collect(), bidirectional: false }
    }

    pub(super) fn start(&self) -> usize {
        self.spans.first().map_or(0, |span| span.start)
    }

    pub(super) fn end(&self) -> usize {
        self.spans.last().map_or(0, |span| span.end)
    }

    pub(super) fn num_rows(&self) -> usize {
        self.spans.iter().map(Range::len).sum()
    }
}

/// One sequence to generate. Start from [`Request::new`] and set the fields that differ.
///
/// For several samples of one prompt, add a request for each: they share its prefill.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// Names the sequence in batches.
    pub id: SequenceId,
    /// Token ids, fewer than `max_model_len`.
    pub prompt: Vec<u32>,
    /// The most tokens to generate, if `max_model_len` leaves room for them.
    pub max_tokens: usize,
    /// Sampling one of these ends the sequence.
    pub stop_token_ids: Vec<u32>,
    /// Lower goes first, and is preempted last.
    pub priority: i64,
    /// Only requests with equal salts share blocks.
    pub cache_salt: Option<Vec<u8>>,
    /// Computes every prompt row despite the cache, and reports each once in
    /// [`Batch::score_rows`](crate::Batch::score_rows).
    pub score_prompt: bool,
    /// In prompt order, without overlap.
    pub media: Vec<MediaItem>,
    /// `[prompt.len(), num_position_axes]`. Output continues from the largest, on every axis.
    /// By default a token's position is its index.
    pub rotary_positions: Option<Vec<u32>>,
    /// Identifies the encoder's input. Needed exactly when there is a cross-attention group.
    pub cross_key: Option<Digest>,
}

impl Request {
    /// A plain text request.
    pub fn new(id: SequenceId, prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self {
            id,
            prompt,
            max_tokens,
            stop_token_ids: Vec::new(),
            priority: 0,
            cache_salt: None,
            score_prompt: false,
            media: Vec::new(),
            rotary_positions: None,
            cross_key: None,
        }
    }

    /// The length at which the sequence ends.
    pub(super) fn max_len(&self, config: &SchedulerConfig) -> usize {
        let asked = self.prompt.len().saturating_add(self.max_tokens);
        asked.min(config.max_model_len)
    }

    /// Passes only a request that is sure to finish once it runs alone.
    pub(super) fn validate(&self, config: &SchedulerConfig) -> Result<(), Error> {
        require(!self.prompt.is_empty(), "the prompt is empty")?;
        require(self.max_tokens > 0, "max_tokens must be at least 1")?;
        let fits_i32 = self.prompt.iter().all(|&id| id as usize <= MAX_INDEX);
        require(fits_i32, "token ids must be from 0 to 2^31 - 1")?;
        require(
            self.cross_key.is_some() == (config.num_cross_groups() > 0),
            "cross_key must be given exactly when there is a cross-attention group",
        )?;
        at_most(
            (self.prompt.len() + 1, config.max_model_len),
            "tokens for its prompt and one of output",
            "shorten the prompt or raise max_model_len",
        )?;
        if let Some(positions) = &self.rotary_positions {
            require(config.long_after.is_none(), "rotary_positions cannot go with long_after")?;
            require(
                positions.len() == self.prompt.len() * config.num_position_axes,
                "rotary_positions must have num_position_axes values for each prompt token",
            )?;
            let most = MAX_INDEX - (self.max_len(config) - self.prompt.len());
            let fits_i32 = positions.iter().all(|&each| each as usize <= most);
            require(fits_i32, "rotary positions must stay from 0 to 2^31 - 1")?;
        }
        self.validate_media(config)?;

        // The last token is sampled and never computed.
        let num_tokens = self.max_len(config) - 1;
        let step = config.max_num_batched_tokens;
        config.groups.iter().try_for_each(|group| {
            let needed = (group.attention).blocks_needed(config.block_size, num_tokens, step, 1);
            at_most(
                (needed, group.num_blocks),
                "KV blocks",
                "shorten the prompt, lower max_tokens or enlarge the KV cache",
            )
        })
    }

    fn validate_media(&self, config: &SchedulerConfig) -> Result<(), Error> {
        let mut end = 0;
        for item in &self.media {
            require(!item.spans.is_empty(), "a media item has no positions")?;
            for span in &item.spans {
                require(
                    end <= span.start && span.start < span.end && span.end <= self.prompt.len(),
                    "media positions must rise, and lie within the prompt",
                )?;
                end = span.end;
                if item.bidirectional {
                    at_most(
                        (span.len(), config.max_num_batched_tokens),
                        "tokens of one media item in a single step",
                        "raise max_num_batched_tokens",
                    )?;
                }
            }
            at_most(
                (item.num_rows(), config.encoder_cache_rows),
                "rows of encoder output for one media item",
                "send a smaller item or enlarge the encoder cache",
            )?;
        }
        Ok(())
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), Error> {
    (holds.then_some(())).ok_or_else(|| Error::InvalidRequest(otherwise.to_owned()))
}

fn at_most(
    (needed, limit): (usize, usize),
    unit: &'static str,
    cure: &'static str,
) -> Result<(), Error> {
    (needed <= limit).then_some(()).ok_or(Error::TooLarge { needed, limit, unit, cure })
}
