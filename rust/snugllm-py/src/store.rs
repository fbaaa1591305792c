//! Binds packed files: their extents, their pager, and the panels that go into them and come out.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use snugllm_store::Extent;

use crate::convert::contiguous;
use crate::executor::detached;
use crate::formats::{FormatFields, SlabFields};

pyo3::create_exception!(snugllm._native, StoreError, pyo3::exceptions::PyOSError);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("StoreError", module.py().get_type::<StoreError>())?;
    module.add_class::<Pager>()?;
    module.add_class::<Panels>()?;
    module.add_function(wrap_pyfunction!(pack_panels, module)?)?;
    module.add_function(wrap_pyfunction!(unpack_panels, module)?)
}

/// Python's `Extent`.
#[derive(FromPyObject)]
pub struct ExtentFields {
    file: usize,
    offset: u64,
    num_bytes: usize,
    piece_bytes: usize,
    checksums: Vec<u32>,
}

impl ExtentFields {
    pub fn extent(self, is_paged: bool) -> Extent {
        let Self { file, offset, num_bytes: len, piece_bytes, checksums } = self;
        Extent { file, offset, len, piece_bytes, checksums, is_paged }
    }
}

#[pyclass(frozen, module = "snugllm._native")]
pub struct Pager(pub snugllm_store::Pager);

#[pymethods]
impl Pager {
    fn borrow_spare(&self, py: Python, num_bytes: usize) {
        py.detach(|| self.0.borrow_spare(num_bytes));
    }
}

#[pyclass(frozen, module = "snugllm._native")]
pub struct Panels(pub snugllm_cpu::Panels);

#[pymethods]
impl Panels {
    fn read<'py>(&self, py: Python<'py>, start: usize, most_bytes: usize) -> Bound<'py, PyBytes> {
        let rest = self.0.bytes().get(start..).unwrap_or_default();
        PyBytes::new(py, &rest[..rest.len().min(most_bytes)])
    }
}

#[pyfunction]
fn pack_panels<'py>(
    py: Python<'py>,
    form: FormatFields,
    shape: [usize; 2],
    slab: SlabFields,
) -> PyResult<Bound<'py, PyBytes>> {
    let (format, slab) = (form.format()?, slab.view()?);
    PyBytes::new_with(py, format.matrix_bytes(shape), |out| {
        detached(py, || format.pack(shape, slab, out))
    })
}

#[pyfunction]
fn unpack_panels<'py>(
    form: FormatFields,
    shape: [usize; 2],
    panels: PyReadonlyArray1<'py, u8>,
) -> PyResult<[Bound<'py, PyArray1<u8>>; 5]> {
    let (py, format, panels) = (panels.py(), form.format()?, contiguous(&panels, "panels")?);
    let rows = detached(py, || format.unpack(shape, panels))?;
    let parts = [rows.values, rows.scales, rows.zeros, rows.offsets, rows.multipliers];
    Ok(parts.map(|part| part.into_pyarray(py)))
}
