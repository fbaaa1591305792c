//! Address space that is reserved at once and committed on use.

use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};

use crate::{Error, Result};

pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Kernels may read this far beyond either end, into lanes that they discard.
pub(crate) const SLACK_BYTES: usize = 4096;

/// Zeroed memory, aligned to a huge page. Dropping it returns every page to the OS.
pub struct Pages {
    map: MmapRaw,
    start: usize,
    len: usize,
}

impl Pages {
    pub fn reserve(len: usize) -> Result<Self> {
        let refused =
            |source| Error::System { what: format!("{len} bytes of address space"), source };
        let total = len.saturating_add(HUGE_PAGE_BYTES + 2 * SLACK_BYTES);
        let map = MmapOptions::new().len(total).no_reserve_swap().map_anon().map_err(refused)?;
        let map = MmapRaw::from(map);
        let start =
            SLACK_BYTES + map.as_ptr().wrapping_add(SLACK_BYTES).align_offset(HUGE_PAGE_BYTES);
        // Huge pages spare the TLB. The ragged end keeps small ones, so that nothing past `len` is
        // committed. A kernel without them refuses, which costs only speed.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, len - len % HUGE_PAGE_BYTES);
        Ok(Self { map, start, len })
    }

    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start)
    }

    /// Marks `units` of `unit_bytes` each as no longer `written`, and gives their pages back.
    pub fn release_units(&mut self, unit_bytes: usize, written: &mut [bool], units: &[i32]) {
        for &unit in units {
            if let Some(written) = written.get_mut(unit as usize) {
                *written = false;
            }
        }
        // Whole idle runs are released, since a page can straddle units that left at different times.
        let mut first = 0;
        for run in written.chunk_by(|a, b| a == b) {
            let end = first + run.len();
            if !run[0] {
                let end_byte = if end == written.len() { usize::MAX } else { end * unit_bytes };
                self.release(first * unit_bytes..end_byte);
            }
            first = end;
        }
    }

    /// The bytes that are surely not committed, if none from `end` on has been written.
    pub fn untouched_bytes(&self, end: usize) -> usize {
        self.len.saturating_sub(end.next_multiple_of(HUGE_PAGE_BYTES))
    }

    /// Gives the pages that lie wholly within `bytes` back. Their contents become unspecified.
    #[cfg(unix)]
    pub fn release(&mut self, bytes: Range<usize>) {
        let page = page_bytes();
        let first = bytes.start.next_multiple_of(page);
        let end = bytes.end.min(self.len) / page * page;
        if first < end {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: `&mut self` shows that nothing borrows the bytes that are discarded.
            let _ =
                unsafe { self.map.unchecked_advise_range(advice, self.start + first, end - first) };
        }
    }

    /// Drops pages whose whole length has been moved away. Another thread may own that hole by now.
    #[cfg(target_os = "linux")]
    pub(crate) fn drop_around_hole(self) {
        let (base, end) = (self.map.as_mut_ptr(), self.start + self.len);
        // SAFETY: these two ends are all that remains of the mapping, which is then forgotten.
        unsafe {
            libc::munmap(base.cast(), self.start);
            libc::munmap(base.add(end).cast(), self.map.len() - end);
        }
        std::mem::forget(self);
    }

    /// Windows keeps the pages until the whole reservation is dropped.
    #[cfg(not(unix))]
    pub fn release(&mut self, _bytes: Range<usize>) {}
}

#[cfg(unix)]
pub(crate) fn page_bytes() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Gives the allocator's free pages back to the operating system, where it would keep them.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu", not(miri)))]
    // SAFETY: it touches only memory that has been freed.
    unsafe {
        libc::malloc_trim(0);
    }
}
