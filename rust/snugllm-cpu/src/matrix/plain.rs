//! Between slabs and panels, for a file that holds panels.

use std::sync::Arc;

use snugllm_store::Pages;

use super::unpack::{code, group_grid, unit};
use super::{Format, Kind, Matrix, Place, Slab};
use crate::error::ensure;
use crate::simd::LANES;
use crate::{Pool, Result};

/// The parts of a [`Slab`], owned.
#[derive(Default)]
pub struct PlainRows {
    pub values: Vec<u8>,
    pub scales: Vec<f32>,
    pub zeros: Vec<f32>,
    pub offsets: Vec<f32>,
    pub multipliers: Vec<u8>,
}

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

    /// The reverse of `pack`.
    pub fn unpack(self, shape @ [rows, inputs]: [usize; 2], panels: &[u8]) -> Result<PlainRows> {
        ensure!(panels.len() == self.matrix_bytes(shape), "the panels do not fit {shape:?}");
        let Matrix { group_len, panel_bytes, .. } =
            Matrix::new(self, shape, None, |_| Ok(Place::lent(panels.as_ptr())))?;
        let group_bytes = self.header_bytes() + group_len * self.bytes_per_input();
        let mut out = PlainRows::default();
        for row in 0..rows {
            let (panel, lane) = (&panels[row / LANES * panel_bytes..][..panel_bytes], row % LANES);
            for (first, group) in (0..inputs).step_by(group_len).zip(panel.chunks(group_bytes)) {
                let (header, codes) = group.split_at(self.header_bytes());
                if self.quantized() {
                    let grid = group_grid(self, header, lane);
                    out.scales.push(grid.scale);
                    out.zeros.extend(self.has_zeros.then_some(grid.zero));
                    out.offsets.extend(self.has_offsets.then_some(grid.offset));
                    let lines = header[self.multipliers_start()..].chunks(LANES);
                    out.multipliers.extend(lines.map(|line| line[lane]));
                }
                for k in 0..group_len.min(inputs - first) {
                    match self.kind {
                        Kind::F32 => out.values.extend(unit::<4>(codes, k, lane)),
                        Kind::F16 => out.values.extend(unit::<2>(codes, k, lane)),
                        Kind::Bf16 => {
                            out.values.extend(&unit::<4>(codes, k / 2, lane)[k % 2 * 2..][..2])
                        }
                        kind => out.values.push(code(kind, codes, lane, k)),
                    }
                }
            }
        }
        Ok(out)
    }
}
