//! Panels for a file, from a slab or from a matrix in memory.

use std::sync::Arc;

use snugllm_store::Pages;

use super::{Format, Matrix, Place, Slab};
use crate::error::ensure;
use crate::{Pool, Result};

/// A matrix's panels in memory. They outlive its executor, and any thread may read them.
pub struct Panels {
    pages: Arc<Pages>,
    start: usize,
    len: usize,
}

impl Panels {
    /// Call only once the matrix has been written.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the pages hold the range, and `Matrix::freeze` has ended all writing.
        unsafe { std::slice::from_raw_parts(self.pages.as_ptr().add(self.start), self.len) }
    }
}

impl Matrix {
    /// Ends writing, and shares the panels. `None` if they are not in memory of their own.
    pub(crate) fn freeze(&mut self) -> Option<Panels> {
        let len = self.bytes();
        let Place::Memory { start, pages: Some(pages), is_writable } = &mut self.place else {
            return None;
        };
        *is_writable = false;
        Some(Panels { pages: pages.clone(), start: start.addr() - pages.as_ptr().addr(), len })
    }
}

impl Format {
    /// Writes the panels of a slab of `shape` into `out`, which must be zeros of `matrix_bytes`.
    pub fn pack(self, shape: [usize; 2], slab: Slab, out: &mut [u8]) -> Result<()> {
        ensure!(out.len() == self.matrix_bytes(shape), "{} bytes do not fit {shape:?}", out.len());
        let place = Place::Memory { start: out.as_mut_ptr(), pages: None, is_writable: true };
        let mut matrix = Matrix::new(self, shape, None, |_| Ok(place))?;
        matrix.write_rows(&mut Pool::new(1, &[], false)?, Slab { first_row: 0, ..slab })
    }
}
