//! Opens a model's extents: checks those that stay in memory, and hands the rest to a pager.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::background::Background;
use crate::file::{ALIGNMENT, PackedFile, Piece};
#[cfg(target_os = "linux")]
use crate::mapping::{Mapping, populate};
use crate::{Error, Extent, Pager, Pages, Result};

/// A read of resident weights. Several at once keep a drive busy.
const READ_BYTES: usize = 4 << 20;
const FEWEST_READERS: usize = 4;

/// Where an extent's bytes are.
#[derive(Clone)]
pub enum Home {
    Memory {
        pages: Arc<Pages>,
        start: usize,
    },
    /// Its pieces have consecutive numbers in the pager.
    Disk {
        first_piece: usize,
    },
}

/// A model's extents, ready for use.
pub struct Store {
    pub extents: Vec<(Extent, Home)>,
    pub pager: Option<Pager>,
    mover: Option<Background>,
    #[cfg(target_os = "linux")]
    mapping: Option<Arc<Mapping>>,
}

impl Store {
    /// If no extent is paged, the files are mapped, and unless `stay_shared` their bytes then move
    /// to huge pages in the background. Otherwise the rest are read, so that the kernel cannot drop
    /// them and its cache holds no second copy, and the paged ones share `pool_bytes`.
    pub fn open(
        paths: &[PathBuf],
        extents: Vec<Extent>,
        pool_bytes: usize,
        num_threads: usize,
        stay_shared: bool,
    ) -> Result<Self> {
        let files = paths.iter().map(|path| PackedFile::open(path)).collect::<Result<Vec<_>>>()?;
        extents.iter().try_for_each(|extent| check(extent, &files))?;
        let is_paged = extents.iter().any(|extent| extent.is_paged);
        #[cfg(target_os = "linux")]
        if !is_paged {
            return Self::map(files, extents, num_threads, stay_shared);
        }
        let _ = stay_shared;
        let resident = extents.iter().filter(|extent| !extent.is_paged);
        let pages = Arc::new(Pages::reserve(resident.map(padded_len).sum())?);
        let (mut used, mut paged, mut reads) = (0, Vec::new(), Vec::new());
        let mut place = |extent: &Extent| {
            if extent.is_paged {
                let first_piece = paged.len();
                paged.extend(extent.pieces());
                return Home::Disk { first_piece };
            }
            let (start, len) = (used, padded_len(extent));
            for at in (0..len).step_by(READ_BYTES) {
                let bytes = start + at..start + len.min(at + READ_BYTES);
                reads.push((extent.file, extent.offset + at as u64, bytes));
            }
            used += len;
            Home::Memory { pages: pages.clone(), start }
        };
        let extents: Vec<_> = (extents.into_iter())
            .map(|extent| {
                let home = place(&extent);
                (extent, home)
            })
            .collect();
        in_parallel(&reads, num_threads.max(FEWEST_READERS), |(file, offset, bytes)| {
            // SAFETY: the ranges lie apart within the pages, which nothing else uses yet.
            let buffer = unsafe {
                std::slice::from_raw_parts_mut(pages.as_ptr().add(bytes.start), bytes.len())
            };
            files[*file].read(buffer, *offset)
        })?;
        verify(&files, &extents, num_threads, |_, _| Ok(()))?;
        let pager = is_paged.then(|| Pager::new(files, paged, pool_bytes)).transpose()?;
        Ok(Self {
            extents,
            pager,
            mover: None,
            #[cfg(target_os = "linux")]
            mapping: None,
        })
    }

    #[cfg(target_os = "linux")]
    fn map(
        files: Vec<PackedFile>,
        extents: Vec<Extent>,
        num_threads: usize,
        stay_shared: bool,
    ) -> Result<Self> {
        let mapping = Arc::new(Mapping::new(files)?);
        let mut runs: Vec<(usize, Range<usize>)> = Vec::new();
        let mut homed = Vec::new();
        for extent in extents {
            let start = extent.offset as usize;
            let end = start + padded_len(&extent);
            match runs.last_mut() {
                Some((file, run)) if (*file, run.end) == (extent.file, start) => run.end = end,
                _ => runs.push((extent.file, start..end)),
            }
            let pages = mapping.pages[extent.file].clone();
            homed.push((extent, Home::Memory { pages, start }));
        }
        verify(&mapping.files, &homed, num_threads, populate)?;
        let moves = !stay_shared && mapping.gains_by_moving();
        let mover = moves.then(|| mapping.clone().move_behind(runs)).flatten();
        Ok(Self { extents: homed, pager: None, mover, mapping: Some(mapping) })
    }

    /// Fails if a file has been written over while its bytes are still mapped. It is quick until then.
    pub fn recheck(&self) -> Result<()> {
        #[cfg(target_os = "linux")]
        if let Some(mapping) = &self.mapping {
            return mapping.recheck(|| verify(&mapping.files, &self.extents, 1, populate));
        }
        Ok(())
    }

    /// Whether the weights have finished moving to huge pages, or never will.
    pub fn is_settled(&self) -> bool {
        self.mover.as_ref().is_none_or(Background::is_finished)
    }
}

fn padded_len(extent: &Extent) -> usize {
    extent.len.next_multiple_of(ALIGNMENT)
}

fn check(extent: &Extent, files: &[PackedFile]) -> Result<()> {
    let file_len = files.get(extent.file).map_or(0, |file| file.len);
    let end = extent.offset.saturating_add(extent.len as u64);
    let is_sound = extent.offset.is_multiple_of(ALIGNMENT as u64)
        && end <= file_len - file_len % ALIGNMENT as u64
        && extent.len > 0
        && extent.piece_bytes > 0
        && extent.len.div_ceil(extent.piece_bytes) == extent.checksums.len();
    if is_sound {
        return Ok(());
    }
    Err(Error::Invalid(format!("the extent at byte {} does not fit its file", extent.offset)))
}

/// Checks every piece that is in memory, after `prepare` has had its bytes.
fn verify(
    files: &[PackedFile],
    extents: &[(Extent, Home)],
    num_threads: usize,
    prepare: impl Fn(&Pages, Range<usize>) -> std::io::Result<()> + Sync,
) -> Result<()> {
    let mut pieces: Vec<(Piece, &Pages, usize)> = Vec::new();
    for (extent, home) in extents {
        if let Home::Memory { pages, start } = home {
            let at = |piece: Piece| start + (piece.offset - extent.offset) as usize;
            pieces.extend(extent.pieces().map(|piece| (piece, &**pages, at(piece))));
        }
    }
    in_parallel(&pieces, num_threads, |&(piece, pages, start)| {
        let file = &files[piece.file];
        let prepared = prepare(pages, start..start + piece.len);
        prepared.map_err(|source| Error::Read { path: file.path.clone(), source })?;
        // SAFETY: the piece lies within its extent, and so within the pages.
        let bytes = unsafe { std::slice::from_raw_parts(pages.as_ptr().add(start), piece.len) };
        file.verify(piece, crc32fast::hash(bytes))
    })
}

fn in_parallel<T: Sync>(
    items: &[T],
    num_threads: usize,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let claim = || std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed))).try_for_each(&work);
    std::thread::scope(|scope| {
        // Whatever a thread that cannot start would have done falls to the others.
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, claim).ok();
        let others: Vec<_> = (1..num_threads).filter_map(start).collect();
        let own = claim();
        others
            .into_iter()
            .map(|other| other.join().expect("a check panicked"))
            .fold(own, Result::and)
    })
}
