//! Reads a program from the JSON that `snugllm.backends.cpu.lowering` writes.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use snugllm_cpu::program::Program;

#[derive(FromPyObject)]
pub struct Lowered {
    json: String,
}

impl Lowered {
    pub fn into_program(self) -> PyResult<Program> {
        serde_json::from_str(&self.json)
            .map_err(|error| PyValueError::new_err(format!("cannot read the program: {error}")))
    }
}

pub fn unknown(what: &str, name: &str) -> PyErr {
    PyValueError::new_err(format!("unknown {what} {name:?}"))
}
