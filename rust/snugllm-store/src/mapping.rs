//! Maps a packed file, and later moves its bytes to huge pages without moving their addresses.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::background::Background;
use crate::file::PackedFile;
use crate::pages::HUGE_PAGE_BYTES;
use crate::{Error, Pages, Result};

/// All that is ever held twice.
const MOVED_BYTES: usize = 2 * HUGE_PAGE_BYTES;
/// Copying waits this long, so that it takes nothing from the first token.
const MOVE_DELAY: Duration = Duration::from_secs(1);

/// Read-only pages that other processes with the same file share.
pub(crate) fn map(file: &PackedFile) -> Result<Pages> {
    let pages = Pages::reserve(file.len as usize)?;
    let (flags, descriptor) = (libc::MAP_SHARED | libc::MAP_FIXED, file.plain.as_raw_fd());
    // SAFETY: this replaces part of a reservation that nothing uses yet, and that unmaps it later.
    let at = unsafe {
        libc::mmap(pages.as_ptr().cast(), pages.len(), libc::PROT_READ, flags, descriptor, 0)
    };
    if at == libc::MAP_FAILED {
        return Err(Error::Read { path: file.path.clone(), source: io::Error::last_os_error() });
    }
    Ok(pages)
}

/// Brings pages in with one call. A failed read is then an error, and not a signal.
pub(crate) fn populate(pages: &Pages, bytes: Range<usize>) -> io::Result<()> {
    let first = bytes.start - bytes.start % crate::pages::page_bytes();
    let at = pages.as_ptr().wrapping_add(first).cast();
    // SAFETY: the range lies in the mapping, and only its page tables change.
    if unsafe { libc::madvise(at, bytes.end - first, libc::MADV_POPULATE_READ) } == 0 {
        return Ok(());
    }
    // Before Linux 5.14 the advice is unknown, and the pages arrive as they are touched.
    let error = io::Error::last_os_error();
    if error.raw_os_error() == Some(libc::EINVAL) { Ok(()) } else { Err(error) }
}

/// Whether the kernel gives huge pages to those who ask.
pub(crate) fn has_huge_pages() -> bool {
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    setting.is_ok_and(|setting| !setting.contains("[never]"))
}

/// Moves the ranges on a thread of its own. Without one, the weights only stay on small pages.
pub(crate) fn move_behind(ranges: Vec<(Arc<Pages>, Range<usize>)>) -> Option<Background> {
    Background::start("snugllm-move", move |stop| {
        std::thread::park_timeout(MOVE_DELAY);
        let _ = ranges.iter().try_for_each(|(pages, bytes)| {
            let end = bytes.end - bytes.end % HUGE_PAGE_BYTES;
            (bytes.start.next_multiple_of(HUGE_PAGE_BYTES)..end)
                .step_by(MOVED_BYTES)
                .take_while(|_| !stop.load(Relaxed))
                .try_for_each(|at| replace(pages, at, MOVED_BYTES.min(end - at)))
        });
    })
    .ok()
}

fn replace(pages: &Pages, start: usize, len: usize) -> Option<()> {
    let (copy, target) = (Pages::reserve(len).ok()?, pages.as_ptr().wrapping_add(start));
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: both ranges are `len` long. The swap is one step, between equal contents, so threads
    // that read meanwhile see no change.
    let moved = unsafe {
        std::ptr::copy_nonoverlapping(target, copy.as_ptr(), len);
        libc::mremap(copy.as_ptr().cast(), len, len, flags, target)
    };
    if moved == libc::MAP_FAILED {
        return None;
    }
    copy.drop_around_hole();
    Some(())
}
