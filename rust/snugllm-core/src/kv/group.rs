/// Which keys a group's queries see, and so which blocks a sequence must hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attention {
    /// Every earlier token.
    Full,
    /// This many tokens, the query's own included.
    Window(usize),
    /// This many keys, which an encoder writes once for each sequence.
    Cross(usize),
}

impl Attention {
    /// The most blocks that `num_seqs` sequences of `num_tokens` hold at once.
    ///
    /// With one sequence, this is the smallest pool that is sure to accept such a request.
    ///
    /// ```
    /// use snugllm_core::Attention;
    ///
    /// assert_eq!(Attention::Full.blocks_needed(16, 8192, 512, 1), 512);
    /// assert_eq!(Attention::Window(1024).blocks_needed(16, 8192, 512, 1), 97);
    /// ```
    pub fn blocks_needed(
        self,
        block_size: usize,
        num_tokens: usize,
        max_num_batched_tokens: usize,
        num_seqs: usize,
    ) -> usize {
        let block_size = block_size.max(1);
        let whole = |tokens: usize| tokens.div_ceil(block_size).saturating_mul(num_seqs);
        match self {
            Self::Full => whole(num_tokens),
            Self::Cross(keys) => whole(keys),
            Self::Window(window) => {
                // A sequence holds the `window - 1` tokens before its chunk, and up to
                // `block_size - 1` unused slots at each end. The chunks share one step's budget.
                let slack = (block_size - 1).saturating_mul(2);
                let each = window.saturating_sub(1).saturating_add(slack);
                let slots = each.saturating_mul(num_seqs).saturating_add(max_num_batched_tokens);
                whole(num_tokens).min(slots / block_size)
            }
        }
    }

    /// The first position that a query at `position` sees.
    pub(crate) fn first_visible(self, position: usize) -> usize {
        match self {
            Self::Window(window) => (position + 1).saturating_sub(window),
            Self::Full | Self::Cross(_) => 0,
        }
    }

    pub(crate) fn is_cross(self) -> bool {
        matches!(self, Self::Cross(_))
    }
}

/// Layers whose keys and values live and die together, and their pool of blocks.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvGroup {
    /// What the layers attend to.
    pub attention: Attention,
    /// The pool's ceiling. Blocks are touched from 0 upwards, and only when no free one is left.
    pub num_blocks: usize,
    /// The most blocks that are kept for the prefix cache alone. By default, all of them.
    pub max_cached_blocks: usize,
}

impl KvGroup {
    /// A group with a pool of `num_blocks`.
    pub fn new(attention: Attention, num_blocks: usize) -> Self {
        Self { attention, num_blocks, max_cached_blocks: num_blocks }
    }
}
