//! What can go wrong.

use std::io;
use std::path::PathBuf;

/// An error of the store.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The extents do not describe their files.
    #[error("{0}")]
    Invalid(String),
    /// The operating system refused address space or a thread.
    #[error("the operating system refused {what}: {source}")]
    System { what: String, source: io::Error },
    /// A file could not be opened or read.
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    /// A file's bytes are not those that were written.
    #[error("{} is damaged: the piece at byte {offset} fails its checksum", path.display())]
    Damaged { path: PathBuf, offset: u64 },
}

pub type Result<T> = std::result::Result<T, Error>;
