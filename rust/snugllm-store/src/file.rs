//! Reads the pieces of a packed file, around the page cache where the file system allows.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::{Error, Pages, Result};

/// What direct reads ask of offsets, lengths and buffers.
pub const ALIGNMENT: usize = 4096;

/// A run of bytes in one of a model's files.
#[derive(Clone, Debug)]
pub struct Extent {
    pub file: usize,
    pub offset: u64,
    pub len: usize,
    /// Of each piece but the last.
    pub piece_bytes: usize,
    pub checksums: Vec<u32>,
    /// Whether it stays on disk until it is needed.
    pub is_paged: bool,
}

/// What is read and checked at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub file: usize,
    pub offset: u64,
    pub len: usize,
    checksum: u32,
}

impl Extent {
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.checksums.iter().enumerate().map(|(index, &checksum)| {
            let start = index * self.piece_bytes;
            let (offset, len) =
                (self.offset + start as u64, self.piece_bytes.min(self.len - start));
            Piece { file: self.file, offset, len, checksum }
        })
    }
}

impl Piece {
    /// How far past an aligned offset it starts.
    pub fn lead(self) -> usize {
        (self.offset % ALIGNMENT as u64) as usize
    }

    /// The aligned read that covers it.
    pub fn read_bytes(self) -> usize {
        (self.lead() + self.len).next_multiple_of(ALIGNMENT)
    }
}

pub(crate) struct PackedFile {
    pub path: PathBuf,
    pub plain: File,
    pub len: u64,
    pub direct: Option<File>,
}

impl PackedFile {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |source| Error::Read { path: path.into(), source };
        let plain = File::open(path).map_err(failed)?;
        let len = plain.metadata().map_err(failed)?.len();
        // A file system may open for direct reads and then refuse them.
        let probe = Pages::reserve(ALIGNMENT)?;
        // SAFETY: the pages are new, and as long as the slice.
        let block = unsafe { std::slice::from_raw_parts_mut(probe.as_ptr(), ALIGNMENT) };
        let direct = open_direct(path).filter(|file| read_at(file, block, 0).is_ok());
        Ok(Self { path: path.into(), plain, len, direct })
    }

    /// Fills `buffer`. It, its length and the offset must be aligned.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let (file, mut done) = (self.direct.as_ref().unwrap_or(&self.plain), 0);
        let failed = |source| Error::Read { path: self.path.clone(), source };
        while done < buffer.len() {
            match read_at(file, &mut buffer[done..], offset + done as u64) {
                Ok(0) => return Err(self.cut_short()),
                Ok(count) => done += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(failed(error)),
            }
        }
        if self.direct.is_none() {
            self.forget(offset, buffer.len());
        }
        Ok(())
    }

    pub fn cut_short(&self) -> Error {
        let source = io::Error::other("the file has been cut short");
        Error::Read { path: self.path.clone(), source }
    }

    pub fn verify(&self, piece: Piece, checksum: u32) -> Result<()> {
        if checksum == piece.checksum {
            return Ok(());
        }
        Err(Error::Damaged { path: self.path.clone(), offset: piece.offset })
    }

    /// Drops the page cache's copy of what was just read.
    fn forget(&self, _offset: u64, _len: usize) {
        #[cfg(target_os = "linux")]
        // SAFETY: this is only advice, on a descriptor that we hold.
        unsafe {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&self.plain);
            libc::posix_fadvise(descriptor, _offset as _, _len as _, libc::POSIX_FADV_DONTNEED);
        }
    }
}

#[cfg(target_os = "linux")]
fn open_direct(path: &Path) -> Option<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path).ok()
}

#[cfg(not(target_os = "linux"))]
fn open_direct(_: &Path) -> Option<File> {
    None
}

fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, buffer, offset);
}
