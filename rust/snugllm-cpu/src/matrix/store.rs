//! Where packed weights lie. A matrix knows only its extent, not what kind of memory that is.

use std::sync::Arc;

use crate::Result;
use crate::error::ensure;
use crate::pages::Pages;

/// Hands out extents that never overlap, one after another.
pub(crate) struct Store {
    pages: Arc<Pages>,
    used: usize,
}

impl Store {
    /// Zeroed anonymous memory in one reservation, so that small matrices get huge pages too.
    pub fn resident(bytes: usize) -> Result<Self> {
        Ok(Self { pages: Arc::new(Pages::reserve(bytes)?), used: 0 })
    }

    pub fn take(&mut self, len: usize) -> Result<Extent> {
        let (start, room) = (self.used, self.pages.len());
        ensure!(len <= room - start, "the weights outgrow their {room} bytes");
        self.used += len;
        Ok(Extent { pages: self.pages.clone(), start })
    }

    pub fn used_bytes(&self) -> usize {
        self.used
    }
}

/// The only handle to the bytes that `Store::take` was asked for. It keeps them alive.
pub(crate) struct Extent {
    pages: Arc<Pages>,
    start: usize,
}

impl Extent {
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut u8 {
        self.pages.as_ptr().wrapping_add(self.start)
    }
}
