//! What can go wrong.

use std::path::PathBuf;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument breaks the contract of the call.
    #[error("{0}")]
    Invalid(String),
    /// The folder has no programs.
    #[error(
        "{} holds no packed text model for one rank: write one with `snugllm pack MODEL --output DIR`",
        .0.display()
    )]
    NotPacked(PathBuf),
    /// The folder's programs are from another release. Its weights are still good.
    #[error(
        "{} has version {found}, and this crate reads {expected}: run this release's `snugllm pack` on the folder",
        path.display()
    )]
    OtherVersion {
        /// The programs' file.
        path: PathBuf,
        /// Its version.
        found: u64,
        /// The crate's.
        expected: u64,
    },
    /// One of the folder's files could not be read.
    #[error("cannot read {}: {source}", path.display())]
    Read {
        /// Which.
        path: PathBuf,
        /// Why.
        source: std::io::Error,
    },
    /// One of them is not what was written.
    #[error("{} is damaged ({reason}): copy the folder again, or pack the model anew", path.display())]
    Damaged {
        /// Which.
        path: PathBuf,
        /// How that shows.
        reason: String,
    },
    /// The budget is too small.
    #[error(
        "the model needs {} MiB, and memory_budget is {} MiB: raise it, lower max_model_len, or pack with fewer bits",
        needed_bytes.div_ceil(1 << 20),
        budget_bytes >> 20
    )]
    Budget {
        /// The least that would do.
        needed_bytes: usize,
        /// What was given.
        budget_bytes: usize,
    },
    /// A prompt leaves no room for an answer.
    #[error(
        "the prompt has {num_tokens} tokens, and the context holds {limit}: shorten it, or raise max_model_len or memory_budget"
    )]
    TooLong {
        /// Of the prompt.
        num_tokens: usize,
        /// The context.
        limit: usize,
    },
    /// Reading a request would take more than the budget leaves for that.
    #[error(
        "the request takes {needed_bytes} bytes to read, and the limit is {limit_bytes}: shorten it, or raise max_model_len or memory_budget"
    )]
    TooLarge {
        /// What it would take.
        needed_bytes: usize,
        /// What there is for all requests.
        limit_bytes: usize,
    },
    /// The queue is full.
    #[error("the queue is full: step until a request has ended, and submit again")]
    Busy,
    /// The chat template failed or refused.
    #[error("the chat template cannot be used: {0}. Change the messages, or send text")]
    Chat(String),
    /// The folder has no tokenizer.
    #[error("the model was packed without a tokenizer: send token ids, and no stop strings")]
    NoTokenizer,
    /// The scheduler refused a call.
    #[error(transparent)]
    Scheduler(#[from] snugllm_core::Error),
    /// The sampler refused a call, or the operating system refused memory.
    #[error(transparent)]
    Cpu(#[from] snugllm_cpu::Error),
    /// One of the executor's programs failed.
    #[error("program {program}: {source}")]
    Program {
        /// Its number.
        program: usize,
        /// Why.
        source: snugllm_cpu::Error,
    },
}

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;
