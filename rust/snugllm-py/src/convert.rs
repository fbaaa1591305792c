//! Turns Python's values into Rust's, so that one out of range is always a `ValueError`.

use std::fmt::Display;

use numpy::ndarray::Dimension;
use numpy::{Element, PyReadonlyArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;

/// An integer argument. A bare one would raise `OverflowError`.
#[derive(Clone, Copy)]
pub struct Int<T>(pub T);

impl<'a, 'py, T: FromPyObject<'a, 'py>> FromPyObject<'a, 'py> for Int<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        object.extract().map(Self).map_err(|error: T::Error| {
            let error: PyErr = error.into();
            if !error.is_instance_of::<PyOverflowError>(object.py()) {
                return error;
            }
            let kind = std::any::type_name::<T>();
            value_error(format!("{} is outside the range of {kind}", *object))
        })
    }
}

pub fn values<T>(integers: Vec<Int<T>>) -> Vec<T> {
    integers.into_iter().map(|each| each.0).collect()
}

pub fn value_error(error: impl Display) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// An array's elements without a copy, which needs them aligned and in row-major order.
pub fn contiguous<'a, T: Element, D: Dimension>(
    array: &'a PyReadonlyArray<'_, T, D>,
    name: &str,
) -> PyResult<&'a [T]> {
    let elements = array.as_slice().ok().filter(|_| array.is_c_contiguous());
    elements.ok_or_else(|| value_error(format!("{name} must be aligned and C-contiguous")))
}

/// A row-major copy of an array of any layout, whose elements must not be negative.
pub fn indices<D: Dimension>(
    array: &PyReadonlyArray<'_, i32, D>,
    name: &str,
) -> PyResult<Vec<u32>> {
    let convert = |elements: &[i32]| {
        if let Some(negative) = elements.iter().find(|&&each| each < 0) {
            return Err(value_error(format!("{name} holds {negative}, below 0")));
        }
        Ok(elements.iter().map(|&each| each as u32).collect())
    };
    if let Ok(elements) = contiguous(array, name) {
        return convert(elements);
    }
    let copy: PyReadonlyArray<'_, i32, D> = array.call_method1("copy", ("C",))?.extract()?;
    convert(contiguous(&copy, name)?)
}
