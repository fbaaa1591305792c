//! Binds load-time quantization.

use std::sync::Mutex;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use snugllm_cpu::quantize::{self, Source, Target};
use snugllm_cpu::{Isa, Kind};

use crate::convert::{Int, contiguous, value_error};

type Flat<'py, T> = Bound<'py, PyArray1<T>>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Quantizer>()
}

#[pyclass(frozen, module = "snugllm._native")]
pub struct Quantizer(Mutex<quantize::Quantizer>);

#[pymethods]
impl Quantizer {
    #[new]
    fn new(num_threads: Int<usize>) -> PyResult<Self> {
        let inner = quantize::Quantizer::new(num_threads.0, Isa::best());
        Ok(Self(Mutex::new(inner.map_err(|error| PyRuntimeError::new_err(error.to_string()))?)))
    }

    #[pyo3(signature = (data, dtype, width, kind, *, group_size=Int(0), importance=None, peak=None))]
    #[allow(clippy::too_many_arguments)]
    fn quantize<'py>(
        &self,
        data: PyReadonlyArray1<'py, u8>,
        dtype: &str,
        width: Int<usize>,
        kind: &str,
        group_size: Int<usize>,
        importance: Option<PyReadonlyArray1<'py, f32>>,
        peak: Option<f32>,
    ) -> PyResult<(Flat<'py, u8>, Flat<'py, f32>, Flat<'py, f32>)> {
        let (py, bytes) = (data.py(), contiguous(&data, "data")?);
        let (width, group_size) = (width.0, group_size.0);
        let source = match dtype {
            "float32" => bytemuck::try_cast_slice(bytes).map(Source::Float32),
            "float16" => bytemuck::try_cast_slice(bytes).map(Source::Float16),
            "bfloat16" => bytemuck::try_cast_slice(bytes).map(Source::Bfloat16),
            _ => return Err(value_error(format!("cannot quantize {dtype}"))),
        };
        let source = source.map_err(value_error)?;
        let target = match (Kind::named(kind), &importance) {
            (Some(Kind::Int8), None) => Target::Int8 { group_size },
            (Some(Kind::Fp8), None) => Target::Fp8 { peak },
            (Some(kind), Some(each)) if kind.coding().middle_code > 0 => {
                let (bits, importance) = (kind.coding().bits, contiguous(each, "importance")?);
                Target::Grid { bits, group_size, importance }
            }
            _ => {
                return Err(value_error(format!("cannot quantize to {kind} with these arguments")));
            }
        };
        let out = py.detach(|| {
            let mut inner = self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
            inner.quantize(source, width, target)
        });
        let out = out.map_err(value_error)?;
        Ok((out.codes.into_pyarray(py), out.scales.into_pyarray(py), out.zeros.into_pyarray(py)))
    }
}
