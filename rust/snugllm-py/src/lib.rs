//! The `snugllm._native` extension module.

mod checksum;
mod convert;
mod executor;
mod formats;
mod ledger;
mod media_cache;
mod program;
mod quantize;
mod sampler;
mod scheduler;
mod step;
mod store;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    checksum::register(module)?;
    executor::register(module)?;
    formats::register(module)?;
    ledger::register(module)?;
    media_cache::register(module)?;
    quantize::register(module)?;
    store::register(module)?;
    sampler::register(module)?;
    scheduler::register(module)?;
    step::register(module)
}
