//! Reads that go on while their caller computes.

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod kernel;
mod threads;

use std::sync::Arc;

use crate::Result;
use crate::file::PackedFile;

/// No queue is given more at once.
pub(crate) const MOST_IN_FLIGHT: usize = 32;

/// An aligned read, which `tag` tells from the others.
pub(crate) struct Read {
    pub tag: usize,
    pub file: Arc<PackedFile>,
    pub offset: u64,
    pub buffer: *mut [u8],
}

// SAFETY: the buffer belongs to whoever holds the read.
unsafe impl Send for Read {}

/// A read's tag, and how it ended.
pub(crate) type Outcome = (usize, Result<()>);

/// Dropping one waits for the reads in flight.
pub(crate) trait Queue: Send {
    /// # Safety
    /// Nothing else may use a buffer until its outcome has been given, or the queue dropped.
    unsafe fn start(&mut self, reads: Vec<Read>);

    /// Those that have ended. With `wait`, at least one, which must be in flight.
    fn ended(&mut self, wait: bool) -> Vec<Outcome>;
}

/// The kernel's own where it can be had, because a thread must win a core to start or end a read.
pub(crate) fn open(_files: &[Arc<PackedFile>]) -> Result<Box<dyn Queue>> {
    #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
    if _files.iter().all(|file| file.direct.is_some())
        && let Some(queue) = kernel::Kernel::open()
    {
        return Ok(Box::new(queue));
    }
    Ok(Box::new(threads::Threads::start()?))
}

impl Read {
    /// Does it here and now.
    fn perform(self) -> Outcome {
        // SAFETY: `Queue::start` was promised the buffer.
        (self.tag, self.file.read(unsafe { &mut *self.buffer }, self.offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ALIGNMENT, Pages};

    #[test]
    fn every_queue_fills_each_buffer_and_reports_a_read_past_the_end() {
        let path = std::env::current_exe().unwrap();
        let (bytes, file) = (std::fs::read(&path).unwrap(), PackedFile::open(&path).unwrap());
        let files = [Arc::new(file)];
        let threads = Box::new(threads::Threads::start().unwrap());
        for mut queue in [open(&files).unwrap(), threads] {
            let pages = Pages::reserve(MOST_IN_FLIGHT * ALIGNMENT).unwrap();
            let buffer = |tag: usize| {
                let start = pages.as_ptr().wrapping_add(tag * ALIGNMENT);
                std::ptr::slice_from_raw_parts_mut(start, ALIGNMENT)
            };
            let offset = |tag| if tag == 5 { bytes.len() / ALIGNMENT + 1 } else { 3 * tag };
            let reads = (0..MOST_IN_FLIGHT).map(|tag| {
                let (file, offset) = (files[0].clone(), (offset(tag) * ALIGNMENT) as u64);
                Read { tag, file, offset, buffer: buffer(tag) }
            });
            assert!(queue.ended(false).is_empty());
            // SAFETY: the buffers lie apart, and each is read only after its outcome.
            unsafe { queue.start(reads.collect()) };
            let mut left = Vec::from_iter(0..MOST_IN_FLIGHT);
            while !left.is_empty() {
                for (tag, outcome) in queue.ended(true) {
                    left.remove(left.binary_search(&tag).unwrap());
                    assert_eq!(outcome.is_ok(), tag != 5);
                    let expected = || &bytes[offset(tag) * ALIGNMENT..][..ALIGNMENT];
                    // SAFETY: its read has ended.
                    assert!(tag == 5 || unsafe { &*buffer(tag) } == expected());
                }
            }
        }
    }
}
