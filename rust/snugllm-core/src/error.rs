use crate::SequenceId;

/// Why a call was refused. A refused call changes nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A [`SchedulerConfig`](crate::SchedulerConfig) that cannot work.
    #[error("invalid scheduler configuration: {0}")]
    InvalidConfig(String),
    /// A malformed [`Request`](crate::Request).
    #[error("invalid request: {0}")]
    InvalidRequest(String),
    /// A request that could not finish even if it ran alone.
    #[error("the request needs {needed} {unit} and the limit is {limit}: {cure}")]
    #[non_exhaustive]
    TooLarge {
        /// How many the request needs.
        needed: usize,
        /// How many there are.
        limit: usize,
        /// What is counted.
        unit: &'static str,
        /// What to change.
        cure: &'static str,
    },
    /// The id belongs to a sequence that has not finished.
    #[error("sequence {0} is already queued: give each sequence its own id")]
    DuplicateSequence(SequenceId),
    /// `schedule` was called with two batches unconfirmed.
    #[error("two batches are in flight: call update before scheduling a third")]
    TooManyInFlight,
    /// `update` was called with no batch in flight, or with samples that do not fit it.
    #[error("invalid update: {0}")]
    InvalidUpdate(String),
}
