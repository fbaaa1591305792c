//! Where a matrix's panels lie.

use std::sync::Arc;

use snugllm_store::Pages;

use crate::Result;
use crate::error::ensure;

#[derive(Clone)]
pub(crate) enum Place {
    /// At an address that `pages` keeps alive, or without them, that a pager has lent.
    Memory { start: *mut u8, pages: Option<Arc<Pages>>, is_writable: bool },
    /// From byte `start` of a piece, and then `num_panels` in each of the pieces that follow.
    Disk { piece: usize, start: usize, num_panels: usize },
}

// SAFETY: the bytes are written only through `&mut Matrix`, by the one matrix that they are for.
unsafe impl Send for Place {}
// SAFETY: as above.
unsafe impl Sync for Place {}

impl Place {
    /// Bytes that the caller keeps in place for as long as the matrix lives.
    pub fn lent(start: *const u8) -> Self {
        Self::Memory { start: start.cast_mut(), pages: None, is_writable: false }
    }
}

/// Zeroed anonymous memory in one reservation, so that small matrices get huge pages too.
pub(crate) struct Room {
    pages: Arc<Pages>,
    used: usize,
}

impl Room {
    pub fn reserve(bytes: usize) -> Result<Self> {
        Ok(Self { pages: Arc::new(Pages::reserve(bytes)?), used: 0 })
    }

    /// Places never overlap.
    pub fn take(&mut self, len: usize) -> Result<Place> {
        let (start, room) = (self.pages.as_ptr().wrapping_add(self.used), self.pages.len());
        ensure!(len <= room - self.used, "the weights outgrow their {room} bytes");
        self.used += len;
        Ok(Place::Memory { start, pages: Some(self.pages.clone()), is_writable: true })
    }
}
