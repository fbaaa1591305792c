//! The threads that compute on pieces. They check them too, which warms their caches.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crc32fast::Hasher;

/// Threads share the check of a piece in multiples of this.
const CHECKED_BYTES: usize = 32 << 10;

/// The calling thread and its workers.
pub trait Crew {
    fn num_threads(&self) -> usize;

    /// Calls `work` on runs that cover `0..count` once.
    fn share_out(&mut self, count: usize, work: &(dyn Fn(Range<usize>) + Sync));

    /// Has the workers sleep, and not spin, until there is work to share.
    fn rest(&self);
}

/// The CRC-32 of `bytes`.
pub(crate) fn checksum(bytes: &[u8], crew: &mut dyn Crew) -> u32 {
    let parts = Mutex::new(BTreeMap::new());
    crew.share_out(bytes.len().div_ceil(CHECKED_BYTES), &|run| {
        let mut part = Hasher::new();
        part.update(&bytes[run.start * CHECKED_BYTES..bytes.len().min(run.end * CHECKED_BYTES)]);
        parts.lock().expect("no check panics").insert(run.start, part);
    });
    let mut whole = Hasher::new();
    parts.into_inner().expect("no check panics").values().for_each(|part| whole.combine(part));
    whole.finalize()
}
