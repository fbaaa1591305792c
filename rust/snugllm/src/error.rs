//! What can go wrong.

/// Why a step, or one of its stages, failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument breaks the contract of the call.
    #[error("{0}")]
    Invalid(String),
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
