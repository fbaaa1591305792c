//! What can go wrong.

/// An error of the CPU backend.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An argument breaks the contract of the call.
    #[error("{0}")]
    Invalid(String),
    /// One op of a program is malformed, or was given an index out of range.
    #[error("op {op}: {reason}")]
    Op { op: usize, reason: String },
    /// The operating system refused a thread.
    #[error("the operating system refused {what}: {source}")]
    System { what: String, source: std::io::Error },
    /// Memory could not be had, or stored weights could not be read.
    #[error(transparent)]
    Store(#[from] snugllm_store::Error),
    /// One of the caller's hooks failed. The caller keeps the cause.
    #[error("a hook stopped the run")]
    Stopped,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn in_op(self, op: usize) -> Self {
        match self {
            Self::Invalid(reason) => Self::Op { op, reason },
            other => other,
        }
    }
}

/// Returns `Error::Invalid` unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
