#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod digest;
mod error;
mod kv;
mod ledger;
mod media_cache;
mod scheduler;

pub use digest::Digest;
pub use error::Error;
pub use kv::{Attention, KvGroup, PoolStats};
pub use ledger::{Claim, Ledger, PoolUsage, Shortage};
pub use media_cache::{MediaCache, MediaCacheStats, Payload, Reservation};
pub use scheduler::{
    Admission, AwaitedMedia, Batch, BlockTable, CrossRun, EncoderRun, FinishReason, Finished,
    LONG_POSITIONS, MediaItem, MediaSlice, OutputId, Released, Request, Scheduler, SchedulerConfig,
    SchedulerStats, ScoreRun, SequenceId,
};
