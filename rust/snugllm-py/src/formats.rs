//! Lets Python ask the table of weight formats.

use pyo3::prelude::*;
use snugllm_cpu::{Format, Kind};

use crate::convert::{Int, value_error};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(weight_codings, module)?)?;
    module.add_function(wrap_pyfunction!(matrix_bytes, module)?)
}

/// Python's `WeightFormat`.
#[derive(FromPyObject)]
pub struct FormatFields {
    kind: String,
    group_size: usize,
    scale_type: String,
    has_zeros: bool,
    reordered: bool,
}

impl FormatFields {
    pub fn format(&self) -> PyResult<Format> {
        let unknown = || value_error(format!("unknown weight format {:?}", self.kind));
        Ok(Format {
            kind: Kind::named(&self.kind).ok_or_else(unknown)?,
            group_size: self.group_size,
            half_scales: self.scale_type == "float16",
            has_zeros: self.has_zeros,
        })
    }
}

#[pyfunction]
fn weight_codings() -> Vec<(&'static str, usize, bool, u8, u8)> {
    let codings = Kind::ALL.into_iter().map(Kind::coding);
    codings.map(|c| (c.name, c.bits, c.quantized, c.middle_code, c.zero_steps)).collect()
}

#[pyfunction]
fn matrix_bytes(form: FormatFields, shape: [Int<usize>; 2]) -> PyResult<usize> {
    let shape = shape.map(|each| each.0);
    let order_bytes = shape[1].saturating_mul(size_of::<u32>() * usize::from(form.reordered));
    Ok(form.format()?.matrix_bytes(shape).saturating_add(order_bytes))
}
