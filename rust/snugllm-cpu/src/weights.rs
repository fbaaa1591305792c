//! All of a model's weights: matrices in memory or in a store, and vectors.

use snugllm_store::{Home, Pager, Store};

use crate::error::ensure;
use crate::matrix::{Format, Matrix, Place, Room};
use crate::{Adapter, Error, Result};

pub(crate) struct Weights {
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vec<f32>>,
    /// By slot. A row that names slot 0 has none.
    pub adapters: Vec<Option<Adapter>>,
    pub store: Option<Store>,
    room: Room,
}

impl Weights {
    pub fn reserve(matrix_bytes: usize) -> Result<Self> {
        let room = Room::reserve(matrix_bytes)?;
        Ok(Self {
            matrices: Vec::new(),
            vectors: Vec::new(),
            adapters: Vec::new(),
            store: None,
            room,
        })
    }

    pub fn pager(&self) -> Option<&Pager> {
        self.store.as_ref()?.pager.as_ref()
    }

    pub fn recheck(&self) -> Result<()> {
        Ok(self.store.as_ref().map_or(Ok(()), Store::recheck)?)
    }

    /// With `stored`, its panels start at that byte of that extent of the store.
    pub fn add_matrix(
        &mut self,
        format: Format,
        shape: [usize; 2],
        order: Option<Vec<u32>>,
        stored: Option<(usize, usize)>,
    ) -> Result<usize> {
        let matrix = Matrix::new(format, shape, order, |len| match stored {
            None => self.room.take(len),
            Some(at) => find(self.store.as_ref(), at, len, format.panel_bytes(shape[1])),
        })?;
        self.matrices.push(matrix);
        Ok(self.matrices.len() - 1)
    }

    /// Those in memory, slots included.
    pub fn bytes(&self) -> usize {
        let orders = self.matrices.iter().filter_map(|matrix| Some(matrix.order.as_ref()?.len()));
        let resident = self.matrices.iter().filter(|matrix| !matrix.is_paged());
        resident.map(Matrix::bytes).sum::<usize>()
            + self.pager().map_or(0, |pager| pager.traffic().slot_bytes)
            + self.adapters.iter().flatten().map(Adapter::bytes).sum::<usize>()
            + 4 * self.vectors.iter().map(Vec::len).chain(orders).sum::<usize>()
    }
}

fn find(
    store: Option<&Store>,
    (index, start): (usize, usize),
    len: usize,
    panel_bytes: usize,
) -> Result<Place> {
    let found = store.and_then(|store| store.extents.get(index));
    let (extent, home) =
        found.ok_or_else(|| Error::Invalid(format!("there is no extent {index}")))?;
    ensure!(start.saturating_add(len) <= extent.len, "a matrix overruns extent {index}");
    Ok(match *home {
        Home::Memory { ref pages, start: first } => {
            let start = pages.as_ptr().wrapping_add(first + start);
            Place::Memory { start, pages: Some(pages.clone()), is_writable: false }
        }
        Home::Disk { first_piece: piece } if extent.len <= extent.piece_bytes => {
            Place::Disk { piece, start, num_panels: len / panel_bytes }
        }
        Home::Disk { first_piece: piece } => {
            let is_cut_evenly = start == 0 && extent.piece_bytes.is_multiple_of(panel_bytes);
            ensure!(is_cut_evenly, "the pieces of extent {index} are not whole panels");
            Place::Disk { piece, start, num_panels: extent.piece_bytes / panel_bytes }
        }
    })
}
