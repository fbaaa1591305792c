//! Lets Python ask the table of weight formats.

use numpy::{Element, PyReadonlyArrayDyn};
use pyo3::prelude::*;
use snugllm_cpu::{Format, Kind, ScaleType, Slab};

use crate::convert::{Int, value_error};
use crate::executor::{Floats, flat};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(weight_codings, module)?)?;
    module.add_function(wrap_pyfunction!(multiplier_bytes, module)?)?;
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
    has_offsets: bool,
    subgroup_size: usize,
    table: Option<[i8; 16]>,
}

impl FormatFields {
    pub fn format(&self) -> PyResult<Format> {
        let unknown = || value_error(format!("unknown weight format {:?}", self.kind));
        let format = Format {
            kind: Kind::named(&self.kind).ok_or_else(unknown)?,
            group_size: self.group_size,
            scale_type: ScaleType::named(&self.scale_type).ok_or_else(unknown)?,
            has_zeros: self.has_zeros,
            has_offsets: self.has_offsets,
            subgroup_size: self.subgroup_size,
            table: self.table.unwrap_or_default(),
        };
        format.check().map_err(value_error)?;
        Ok(format)
    }
}

/// Python's `Slab`.
#[derive(FromPyObject)]
pub struct SlabFields<'py> {
    first_row: usize,
    value_bytes: PyReadonlyArrayDyn<'py, u8>,
    scales: Option<Floats<'py>>,
    zeros: Option<Floats<'py>>,
    offsets: Option<Floats<'py>>,
    multipliers: Option<PyReadonlyArrayDyn<'py, u8>>,
}

impl SlabFields<'_> {
    pub fn view(&self) -> PyResult<Slab<'_>> {
        fn or_empty<'a, T: Element>(array: &'a Option<PyReadonlyArrayDyn<T>>) -> PyResult<&'a [T]> {
            array.as_ref().map_or(Ok(&[]), flat)
        }
        Ok(Slab {
            first_row: self.first_row,
            values: flat(&self.value_bytes)?,
            scales: or_empty(&self.scales)?,
            zeros: or_empty(&self.zeros)?,
            offsets: or_empty(&self.offsets)?,
            multipliers: or_empty(&self.multipliers)?,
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

#[pyfunction]
fn multiplier_bytes(form: FormatFields) -> PyResult<usize> {
    Ok(form.format()?.multiplier_bytes())
}
