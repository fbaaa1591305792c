//! Shares out the budget. The folder gives each part's cost, and the ledger says whether it fits.

use snugllm_core::{Claim, Ledger};

use super::description::{Description, Step};
use crate::{Error, Options, Result};

pub(super) const BLOCK_SIZE: usize = 16;
/// The program's own code and heap, and the scheduler.
const RUNTIME_BYTES: usize = 12 << 20;
const DEFAULT_CACHE_BYTES: usize = 4 << 30;
/// A context below this would only refuse ordinary prompts.
const SHORTEST_LENGTH: usize = 128;
/// Weights that would fit are paged too, if an unset context would be shorter than this beside them.
const USEFUL_LENGTH: usize = 4096;
/// Slots are numbered in 32 bits.
const LONGEST_LENGTH: usize = 1 << 24;
const BLOCK_BYTES: usize = 256;
/// What a queued request holds, beside this much for each token of its prompt and answer.
const REQUEST_BYTES: usize = 1 << 10;
const TOKEN_BYTES: usize = 32;
/// Tokenizing takes about this much for each byte of a text.
pub(super) const TEXT_BYTES: usize = 150;
const LEAST_QUEUE_BYTES: usize = 2 << 20;
const QUEUED_TOKEN_BYTES: usize = TOKEN_BYTES + 5 * TEXT_BYTES;

/// What an engine settled on.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sizes {
    /// The most that it adds to the process. Pages are committed as they are used.
    pub peak_bytes: usize,
    /// The most tokens in a prompt and its answer together.
    pub max_model_len: usize,
    /// The most requests that run at once.
    pub max_num_seqs: usize,
    /// The most tokens in a step.
    pub max_num_batched_tokens: usize,
    /// The weights that stay on disk.
    pub paged_bytes: usize,
    /// The slots that those are read into.
    pub pool_bytes: usize,
    pub(super) logits_rows: usize,
    pub(super) arena_bytes: usize,
    pub(super) num_blocks: Vec<usize>,
    pub(super) state_slots: usize,
    pub(super) queue_bytes: usize,
    pub(super) is_fitted: bool,
}

pub(super) fn request_bytes(num_tokens: usize) -> usize {
    REQUEST_BYTES.saturating_add(num_tokens.saturating_mul(TOKEN_BYTES))
}

/// The sizes that are not the weights'.
#[derive(Clone, Copy)]
struct Shape<'a> {
    model: &'a Description,
    step: Step,
    length: usize,
    max_num_seqs: usize,
    /// Blocks in each group, within what one sequence needs and what all can use.
    level: usize,
}

impl Shape<'_> {
    fn num_blocks(self) -> impl Iterator<Item = usize> {
        self.model.kv_groups.iter().map(move |group| {
            let needed = |count| {
                group.attention().blocks_needed(
                    BLOCK_SIZE,
                    self.length,
                    self.step.num_tokens,
                    count,
                )
            };
            self.level.min(needed(self.max_num_seqs)).max(needed(1))
        })
    }

    /// States get as many bytes as the blocks do, and a snapshot for each sequence at most.
    fn state_slots(self) -> usize {
        let slot_bytes = self.model.state_floats.saturating_mul(4);
        let token_bytes = total(self.model.kv_groups.iter().map(|group| group.token_bytes));
        let share = (self.level * BLOCK_SIZE).saturating_mul(token_bytes).checked_div(slot_bytes);
        share.map_or(0, |count| count.clamp(1, 2 * self.max_num_seqs + 2))
    }

    fn queue_bytes(self) -> usize {
        LEAST_QUEUE_BYTES + self.length * QUEUED_TOKEN_BYTES
    }

    fn bytes(self) -> usize {
        let blocks = self.num_blocks().zip(&self.model.kv_groups).map(|(count, group)| {
            let block = group.token_bytes.saturating_mul(BLOCK_SIZE).saturating_add(BLOCK_BYTES);
            count.saturating_mul(block)
        });
        let states = self.model.state_floats.saturating_mul(4 * self.state_slots());
        total(blocks.chain([states, self.step.num_bytes, self.queue_bytes()]))
    }
}

impl Sizes {
    pub(super) fn fit(model: &Description, options: &Options, num_threads: usize) -> Result<Self> {
        let sizes = Self::share_out(model, options, num_threads, false)?;
        if sizes.is_fitted && sizes.max_model_len < USEFUL_LENGTH && options.memory_budget.is_some()
        {
            let paged = Self::share_out(model, options, num_threads, true)?;
            if paged.max_model_len > sizes.max_model_len {
                return Ok(paged);
            }
        }
        Ok(sizes)
    }

    fn share_out(
        model: &Description,
        options: &Options,
        num_threads: usize,
        prefers_paging: bool,
    ) -> Result<Self> {
        let (costs, longest) = (&model.costs, model.max_position.clamp(2, LONGEST_LENGTH));
        let invalid = |text: String| Err(Error::Invalid(text));
        if options.max_model_len.is_some_and(|length| !(2..=longest).contains(&length)) {
            return invalid(format!("max_model_len must be from 2 to the model's {longest}"));
        }
        let is_sound = |step: &&Step| (1..=1 << 16).contains(&step.num_tokens);
        let mut steps = costs.steps.iter().filter(is_sound);
        let (Some(&step), 1..=4096) = (steps.next(), options.max_num_seqs) else {
            return invalid(
                "max_num_seqs must be from 1 to 4,096, and the model must have a step".into(),
            );
        };
        let length = options.max_model_len.unwrap_or(SHORTEST_LENGTH.min(longest));
        let mut shape = Shape { model, step, length, max_num_seqs: options.max_num_seqs, level: 0 };

        let threads = costs.thread.saturating_mul(num_threads);
        let whole = total([RUNTIME_BYTES, costs.runtime, threads, costs.weights, shape.bytes()]);
        let paged = whole.saturating_sub(costs.pageable).saturating_add(costs.least_pool);
        let budget = options.memory_budget.unwrap_or(whole.saturating_add(DEFAULT_CACHE_BYTES));
        let is_paged = (prefers_paging || whole > budget) && paged < whole;
        let least = if is_paged { paged } else { whole };
        let opening = RUNTIME_BYTES.saturating_add(costs.opening);
        let mut claim = pool(budget);
        if opening > budget || claim.grow(least, 0).is_err() {
            return Err(Error::Budget { needed_bytes: least.max(opening), budget_bytes: budget });
        }

        // Slots are worth more than context, which then takes a quarter of the room.
        let for_slots = if is_paged { (budget - least) / 4 * 3 } else { 0 };
        let mut try_out = |shape: &mut Shape<'_>, change: &dyn Fn(&mut Shape), headroom: usize| {
            let mut larger = *shape;
            change(&mut larger);
            let fits = claim.grow(larger.bytes().saturating_sub(shape.bytes()), headroom).is_ok();
            if fits {
                change(shape);
            }
        };
        let for_cache = for_slots + (budget - least - for_slots) / 4 * 3;
        for &step in steps {
            try_out(&mut shape, &|it| it.step = step, for_cache);
        }
        let strides = || (0..LONGEST_LENGTH.ilog2()).rev().map(|bit| 1usize << bit);
        for stride in strides().filter(|_| options.max_model_len.is_none()) {
            try_out(&mut shape, &|it| it.length = longest.min(it.length + stride), for_slots);
        }
        for stride in strides() {
            try_out(&mut shape, &|it| it.level += stride, for_slots);
        }
        // Each step of a prompt reads nearly all that is on disk, so steps get an eighth of the room.
        for &step in costs.steps.iter().chain(&costs.paged_steps).filter(is_sound) {
            if is_paged && step.num_tokens > shape.step.num_tokens {
                try_out(&mut shape, &|it| it.step = step, for_slots - for_slots / 6);
            }
        }
        let spare = if is_paged { budget - claim.held_bytes() } else { 0 };
        Ok(Self {
            peak_bytes: opening.max(claim.held_bytes() + spare),
            max_model_len: shape.length,
            max_num_seqs: shape.max_num_seqs.min(shape.step.num_tokens),
            max_num_batched_tokens: shape.step.num_tokens,
            paged_bytes: if is_paged { costs.pageable } else { 0 },
            pool_bytes: if is_paged { costs.least_pool + spare } else { 0 },
            logits_rows: shape.step.logits_rows,
            arena_bytes: shape.step.arena_bytes.min(shape.step.num_bytes),
            num_blocks: shape.num_blocks().collect(),
            state_slots: shape.state_slots(),
            queue_bytes: shape.queue_bytes(),
            is_fitted: options.max_model_len.is_none() && shape.length < longest,
        })
    }
}

fn pool(num_bytes: usize) -> Claim {
    Ledger::new([("", num_bytes)]).claim("").expect("the pool was just made")
}

fn total(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add)
}
