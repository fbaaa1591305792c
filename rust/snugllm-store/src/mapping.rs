//! Maps packed files, and later moves their bytes to huge pages without moving their addresses.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crate::background::Background;
use crate::file::PackedFile;
use crate::pages::{HUGE_PAGE_BYTES, SLACK_BYTES, page_bytes};
use crate::{Error, Pages, Result};

/// All that is ever held twice.
const MOVED_BYTES: usize = 2 * HUGE_PAGE_BYTES;
/// Copying waits this long, so that it takes nothing from the first token.
const MOVE_DELAY: Duration = Duration::from_secs(1);
/// How `statfs` names tmpfs and ramfs.
const IN_MEMORY_TYPES: [u32; 2] = [0x0102_1994, 0x8584_58F6];

/// A file's length, and the time of its last change, which unlike that of writing cannot be set.
type Stamp = (u64, i64, i64);

/// Read-only pages that other processes with the same files share. They change if a file does.
pub(crate) struct Mapping {
    pub files: Vec<PackedFile>,
    pub pages: Vec<Arc<Pages>>,
    first_stamps: Vec<Stamp>,
    /// As of the last check that passed.
    stamps: Mutex<Vec<Stamp>>,
    is_moved: AtomicBool,
}

impl Mapping {
    /// The caller checks the bytes next.
    pub fn new(files: Vec<PackedFile>) -> Result<Self> {
        let first_stamps = files.iter().map(stamp).collect::<Result<Vec<_>>>()?;
        let pages = files.iter().map(|file| map(file).map(Arc::new)).collect::<Result<_>>()?;
        let stamps = Mutex::new(first_stamps.clone());
        Ok(Self { files, pages, first_stamps, stamps, is_moved: AtomicBool::new(false) })
    }

    /// Calls `verify` if the bytes may have changed since it last passed.
    pub fn recheck(&self, verify: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.is_moved.load(Acquire) {
            return Ok(());
        }
        let now = self.files.iter().map(stamp).collect::<Result<Vec<_>>>()?;
        let mut stamps = self.stamps.lock().unwrap_or_else(PoisonError::into_inner);
        if *stamps != now {
            // What a file has lost cannot be read without a signal.
            let is_cut = |index: &usize| now[*index].0 < self.first_stamps[*index].0;
            if let Some(index) = (0..now.len()).find(is_cut) {
                return Err(self.files[index].cut_short());
            }
            verify()?;
            *stamps = now;
        }
        Ok(())
    }

    /// Not without huge pages, nor from files in RAM, where the weights would then lie twice.
    pub fn gains_by_moving(&self) -> bool {
        let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        setting.is_ok_and(|it| !it.contains("[never]")) && !self.files.iter().any(is_in_memory)
    }

    /// Moves these bytes of these files on a thread of its own. Without one, they stay mapped.
    pub fn move_behind(self: Arc<Self>, runs: Vec<(usize, Range<usize>)>) -> Option<Background> {
        Background::start("snugllm-move", move |stop| {
            std::thread::park_timeout(MOVE_DELAY);
            let is_moved = runs.into_iter().all(|(file, bytes)| {
                parts(bytes, self.pages[file].len())
                    .all(|part| !stop.load(Relaxed) && self.replace(file, part).is_some())
            });
            self.is_moved.store(is_moved, Release);
        })
        .ok()
    }

    /// It reads the file and not the mapping, so that one that is cut short raises no signal.
    fn replace(&self, index: usize, bytes: Range<usize>) -> Option<()> {
        let (file, len) = (&self.files[index], bytes.len().next_multiple_of(page_bytes()));
        let copy = Pages::reserve(len).ok()?;
        // SAFETY: the pages are new, and no shorter than the slice.
        let buffer = unsafe { std::slice::from_raw_parts_mut(copy.as_ptr(), bytes.len()) };
        file.plain.read_exact_at(buffer, bytes.start as u64).ok()?;
        stamp(file).ok().filter(|now| *now == self.first_stamps[index])?;
        let target = self.pages[index].as_ptr().wrapping_add(bytes.start);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both ranges are `len` long. The swap is one step, between equal contents, so
        // threads that read meanwhile see no change.
        let moved = unsafe { libc::mremap(copy.as_ptr().cast(), len, len, flags, target) };
        (moved != libc::MAP_FAILED).then(|| copy.drop_around_hole())
    }
}

/// Cuts all that kernels may read around `bytes` into parts that start on pages, most on huge ones.
fn parts(bytes: Range<usize>, file_len: usize) -> impl Iterator<Item = Range<usize>> {
    let start = bytes.start.saturating_sub(SLACK_BYTES) / page_bytes() * page_bytes();
    let end = (bytes.end + SLACK_BYTES).next_multiple_of(page_bytes()).min(file_len);
    let aligned = start.next_multiple_of(HUGE_PAGE_BYTES).min(end);
    let whole = (aligned..end).step_by(MOVED_BYTES).map(move |at| at..end.min(at + MOVED_BYTES));
    (start < aligned).then_some(start..aligned).into_iter().chain(whole)
}

fn stamp(file: &PackedFile) -> Result<Stamp> {
    let found = file.plain.metadata().map(|it| (it.len(), it.ctime(), it.ctime_nsec()));
    found.map_err(|source| Error::Read { path: file.path.clone(), source })
}

fn is_in_memory(file: &PackedFile) -> bool {
    // SAFETY: the struct is plain numbers, and the call only fills it.
    unsafe {
        let mut status: libc::statfs = std::mem::zeroed();
        libc::fstatfs(file.plain.as_raw_fd(), &mut status) == 0
            && IN_MEMORY_TYPES.contains(&(status.f_type as u32))
    }
}

fn map(file: &PackedFile) -> Result<Pages> {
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
    let first = bytes.start - bytes.start % page_bytes();
    let at = pages.as_ptr().wrapping_add(first).cast();
    // SAFETY: the range lies in the mapping, and only its page tables change.
    if unsafe { libc::madvise(at, bytes.end - first, libc::MADV_POPULATE_READ) } == 0 {
        return Ok(());
    }
    // Before Linux 5.14 the advice is unknown, and the pages arrive as they are touched.
    let error = io::Error::last_os_error();
    if error.raw_os_error() == Some(libc::EINVAL) { Ok(()) } else { Err(error) }
}
