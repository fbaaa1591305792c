//! All of a model's weights. Matrices share one reservation, so small ones get huge pages too.

use std::sync::Arc;

use crate::Result;
use crate::matrix::{Format, Matrix};
use crate::pages::Pages;

pub(crate) struct Weights {
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vec<f32>>,
    pages: Arc<Pages>,
    used: usize,
}

impl Weights {
    pub fn reserve(matrix_bytes: usize) -> Result<Self> {
        Ok(Self {
            matrices: Vec::new(),
            vectors: Vec::new(),
            pages: Arc::new(Pages::reserve(matrix_bytes)?),
            used: 0,
        })
    }

    pub fn add_matrix(
        &mut self,
        format: Format,
        shape: [usize; 2],
        order: Option<Vec<u32>>,
    ) -> Result<usize> {
        let matrix = Matrix::new(&self.pages, self.used, format, shape, order)?;
        self.used += matrix.bytes();
        self.matrices.push(matrix);
        Ok(self.matrices.len() - 1)
    }

    pub fn bytes(&self) -> usize {
        let orders = self.matrices.iter().filter_map(|matrix| matrix.order.as_ref().map(Vec::len));
        self.used + 4 * self.vectors.iter().map(Vec::len).chain(orders).sum::<usize>()
    }
}
