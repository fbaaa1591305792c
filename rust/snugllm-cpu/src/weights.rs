//! All of a model's weights: matrices in a store, and vectors.

use crate::matrix::{Format, Matrix, Store};
use crate::{Adapter, Result};

pub(crate) struct Weights {
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vec<f32>>,
    /// By slot. A row that names slot 0 has none.
    pub adapters: Vec<Option<Adapter>>,
    store: Store,
}

impl Weights {
    pub fn reserve(matrix_bytes: usize) -> Result<Self> {
        Ok(Self {
            matrices: Vec::new(),
            vectors: Vec::new(),
            adapters: Vec::new(),
            store: Store::resident(matrix_bytes)?,
        })
    }

    pub fn add_matrix(
        &mut self,
        format: Format,
        shape: [usize; 2],
        order: Option<Vec<u32>>,
    ) -> Result<usize> {
        self.matrices.push(Matrix::new(&mut self.store, format, shape, order)?);
        Ok(self.matrices.len() - 1)
    }

    pub fn bytes(&self) -> usize {
        let orders = self.matrices.iter().filter_map(|matrix| matrix.order.as_ref().map(Vec::len));
        let adapters: usize = self.adapters.iter().flatten().map(Adapter::bytes).sum();
        self.store.used_bytes()
            + adapters
            + 4 * self.vectors.iter().map(Vec::len).chain(orders).sum::<usize>()
    }
}
