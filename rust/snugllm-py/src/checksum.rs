//! Binds a CRC-32 that keeps up with the page cache, which zlib's may not.

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use crate::convert::contiguous;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(crc32, module)?)
}

#[pyfunction]
fn crc32(data: PyReadonlyArray1<'_, u8>, so_far: u32) -> PyResult<u32> {
    let mut hasher = crc32fast::Hasher::new_with_initial(so_far);
    hasher.update(contiguous(&data, "data")?);
    Ok(hasher.finalize())
}
