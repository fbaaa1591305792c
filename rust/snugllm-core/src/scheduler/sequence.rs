//! A request's progress, and the hashes of its blocks.

use std::ops::Range;

use super::encoder_cache::OutputKey;
use super::queue::Rank;
use crate::kv::{Holding, StateHolding};
use crate::{
    Digest, FinishReason, LONG_POSITIONS, MediaItem, Request, SchedulerConfig, SequenceId,
};

#[derive(Debug)]
pub(super) struct Sequence {
    pub id: SequenceId,
    pub rank: Rank,
    /// The prompt, then the confirmed output.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// If it is steered: how many of `tokens` were given. The rest may yet be replaced.
    num_given: Option<usize>,
    max_len: usize,
    stop_token_ids: Vec<u32>,
    pub media: Vec<MediaItem>,
    pub cross_key: Option<Digest>,
    /// Of the prompt. Empty when positions are indices.
    rotary_positions: Vec<u32>,
    first_output_position: usize,
    /// Added to each rotary position, as of its latest start.
    rotary_offset: u32,
    /// The parent of the first block's hash.
    pub root: Digest,
    hashes: Vec<Digest>,

    /// Leading tokens whose keys are in the cache, or will be once the batches in flight have run.
    pub num_scheduled: usize,
    /// Samples asked for by the batches in flight.
    pub num_unconfirmed: usize,
    /// The latest one's index among its batch's samples.
    pub latest_sample: usize,
    /// Whether the caller keeps it out of the steps.
    pub is_paused: bool,
    /// The prompt rows that have yet to be put in a batch for scoring.
    pub unscored: Range<usize>,
    pub holding: Holding,
    pub state: Option<StateHolding>,
    /// The encoder outputs that it pins, each with the position at which it is done with them.
    pub pins: Vec<(OutputKey, usize)>,
    /// The step of its latest admission.
    pub admitted_in: Option<u64>,
}

impl Sequence {
    pub fn new(request: Request, arrival: u64, config: &SchedulerConfig) -> Self {
        let prompt_len = request.prompt.len();
        let max_len = request.max_len(config);
        let rotary_positions = request.rotary_positions.unwrap_or_default();
        let largest = rotary_positions.iter().max();
        let salt = request.cache_salt.as_deref();
        Self {
            id: request.id,
            rank: Rank::new(request.priority, arrival),
            tokens: request.prompt,
            prompt_len,
            num_given: None,
            max_len,
            stop_token_ids: request.stop_token_ids,
            media: request.media,
            cross_key: request.cross_key,
            first_output_position: largest.map_or(prompt_len, |&each| each as usize + 1),
            rotary_positions,
            rotary_offset: 0,
            root: Digest::of(&[
                &[u8::from(salt.is_some())],
                salt.unwrap_or_default(),
                request.cross_key.as_ref().map_or(&[], |key| &key.0),
            ]),
            hashes: Vec::new(),
            num_scheduled: 0,
            num_unconfirmed: 0,
            latest_sample: 0,
            is_paused: false,
            unscored: 0..if request.score_prompt { prompt_len - 1 } else { 0 },
            holding: Holding::default(),
            state: None,
            pins: Vec::new(),
            admitted_in: None,
        }
    }

    /// Its length, counting samples in flight.
    pub fn len(&self) -> usize {
        self.tokens.len() + self.num_unconfirmed
    }

    /// Tokens to compute before its next sample. 0 while paused, or once its last is in flight.
    pub fn remaining(&self) -> usize {
        if self.is_paused || self.len() == self.max_len {
            return 0;
        }
        self.len() - self.num_scheduled
    }

    /// Of the first `num_tokens`, those whose keys it will never compute anew.
    pub fn num_final(&self, num_tokens: usize) -> usize {
        self.num_given.map_or(num_tokens, |given| num_tokens.min(given - 1))
    }

    /// The most drafts that may follow its last confirmed token.
    pub fn draft_room(&self, config: &SchedulerConfig) -> usize {
        // The last row sees a sequence of this length, and samples one token more.
        let short = config.long_after.filter(|_| self.rotary_offset == 0);
        short.unwrap_or(usize::MAX).min(self.max_len - 1).saturating_sub(self.tokens.len())
    }

    /// False, with nothing changed, if no room would be left for a sample.
    pub fn steer(&mut self, tokens: &[u32]) -> bool {
        let given = self.num_given.unwrap_or(self.tokens.len());
        if given + tokens.len() >= self.max_len {
            return false;
        }
        let pairs = self.tokens[given..].iter().zip(tokens);
        let num_right = given + pairs.take_while(|(sampled, real)| sampled == real).count();
        self.tokens.splice(given.., tokens.iter().copied());
        self.num_scheduled = self.num_scheduled.min(num_right).min(self.tokens.len() - 1);
        self.num_given = Some(self.tokens.len());
        true
    }

    /// Whether its length now calls for other rotations than its keys have.
    pub fn is_misrotated(&self, config: &SchedulerConfig) -> bool {
        config.long_after.is_some_and(|most| (self.len() > most) != (self.rotary_offset > 0))
    }

    /// Takes the rotations that suit its length. It must hold no blocks.
    pub fn settle_rotations(&mut self, config: &SchedulerConfig) {
        if self.is_misrotated(config) {
            self.rotary_offset ^= LONG_POSITIONS;
            self.hashes.clear();
        }
    }

    /// Takes the oldest sample in flight.
    pub fn confirm(&mut self, sample: Option<u32>) -> Option<FinishReason> {
        self.num_unconfirmed -= 1;
        let Some(token) = sample else {
            return Some(FinishReason::Error);
        };
        self.tokens.push(token);
        if self.stop_token_ids.contains(&token) {
            return Some(FinishReason::Stop);
        }
        (self.tokens.len() == self.max_len).then_some(FinishReason::Length)
    }

    /// The media items that reach into `positions`, with their indices.
    pub fn media_in(&self, positions: Range<usize>) -> impl Iterator<Item = (usize, &MediaItem)> {
        let first = self.media.partition_point(|item| item.end() <= positions.start);
        let items = self.media.iter().enumerate().skip(first);
        items.take_while(move |(_, item)| item.start() < positions.end)
    }

    /// The bidirectional span that holds `position`.
    pub fn span_at(&self, position: usize) -> Option<&Range<usize>> {
        let (_, item) = self.media_in(position..position + 1).next()?;
        let index = item.spans.partition_point(|span| span.end <= position);
        let span = item.spans.get(index)?;
        (item.bidirectional && span.contains(&position)).then_some(span)
    }

    /// Yields `[positions.len(), num_axes]` values.
    pub fn rotary(&self, positions: Range<usize>, num_axes: usize) -> impl Iterator<Item = u32> {
        let plain = positions.flat_map(move |position| {
            (0..num_axes).map(move |axis| match position.checked_sub(self.prompt_len) {
                Some(offset) => (self.first_output_position + offset) as u32,
                None if self.rotary_positions.is_empty() => position as u32,
                None => self.rotary_positions[position * num_axes + axis],
            })
        });
        plain.map(|position| position + self.rotary_offset)
    }

    /// Makes sure that the whole blocks among the first `num_tokens` are hashed, and counts them.
    pub fn hash_blocks(&mut self, num_tokens: usize, config: &SchedulerConfig) -> usize {
        if !config.prefix_caching {
            return 0;
        }
        let num_blocks = self.num_final(num_tokens.min(self.tokens.len())) / config.block_size;
        for index in self.hashes.len()..num_blocks {
            let start = index * config.block_size;
            let hash = self.hash_block(start..start + config.block_size, config.num_position_axes);
            self.hashes.push(hash);
        }
        num_blocks
    }

    /// The first `num_blocks` that `hash_blocks` counted, beside the blocks that they describe.
    pub fn hashed(&mut self, num_blocks: usize) -> (&[Digest], &mut Holding) {
        (&self.hashes[..num_blocks], &mut self.holding)
    }

    /// The same, beside its slots of recurrent state.
    pub fn hashed_state(&mut self, num_blocks: usize) -> Option<(&[Digest], &mut StateHolding)> {
        Some((&self.hashes[..num_blocks], self.state.as_mut()?))
    }

    /// Covers all that the block's keys depend on. What came before enters through the parent.
    fn hash_block(&self, positions: Range<usize>, num_axes: usize) -> Digest {
        let parent = self.hashes.last().unwrap_or(&self.root);
        let mut media = Vec::new();
        for (_, item) in self.media_in(positions.clone()) {
            if item.start() < positions.start {
                continue;
            }
            let bounds = item.spans.iter().flat_map(|span| [span.start, span.end]);
            let layout: Vec<_> = bounds.flat_map(|at| (at as u32).to_le_bytes()).collect();
            // Bidirectional keys depend on the span's later tokens too, even in later blocks.
            let ahead = if item.bidirectional {
                self.content(item.start()..item.end(), num_axes)
            } else {
                Vec::new()
            };
            media.extend(Digest::of(&[&item.key.0, &layout, &ahead]).0);
        }
        Digest::of(&[&parent.0, &self.content(positions, num_axes), &media])
    }

    fn content(&self, positions: Range<usize>, num_axes: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(positions.len() * (1 + num_axes) * 4);
        let tokens = self.tokens[positions.clone()].iter().copied();
        let words = tokens.chain(self.rotary(positions, num_axes));
        words.for_each(|word| bytes.extend_from_slice(&word.to_le_bytes()));
        bytes
    }
}
