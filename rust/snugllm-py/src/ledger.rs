//! `Ledger` and its claims. `_native.pyi` documents them.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use snugllm_core as core;

use crate::convert::{Int, value_error};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Ledger>()?;
    module.add_class::<Claim>()?;
    module.add_class::<PoolUsage>()?;
    module.add_class::<Shortage>()
}

#[pyclass(module = "snugllm._native", frozen)]
struct Ledger(core::Ledger);

#[pymethods]
impl Ledger {
    #[new]
    fn new(pools: BTreeMap<String, Int<usize>>) -> Self {
        Self(core::Ledger::new(pools.into_iter().map(|(name, bytes)| (name, bytes.0))))
    }

    fn claim(&self, pool: &str) -> PyResult<Claim> {
        self.0.claim(pool).map(Claim).ok_or_else(|| value_error(format!("no pool is named {pool}")))
    }

    fn usage(&self) -> BTreeMap<&str, PoolUsage> {
        let convert = |core::PoolUsage { capacity_bytes, used_bytes, peak_bytes, .. }| PoolUsage {
            capacity_bytes,
            used_bytes,
            peak_bytes,
        };
        self.0.usage().map(|(name, pool)| (name, convert(pool))).collect()
    }
}

/// No method lets go of the GIL, so threads may share one.
#[pyclass(module = "snugllm._native")]
struct Claim(core::Claim);

#[pymethods]
impl Claim {
    #[getter]
    fn held_bytes(&self) -> usize {
        self.0.held_bytes()
    }

    #[pyo3(signature = (num_bytes, headroom_bytes = Int(0)))]
    fn grow(&mut self, num_bytes: Int<usize>, headroom_bytes: Int<usize>) -> Option<Shortage> {
        self.0.grow(num_bytes.0, headroom_bytes.0).err().map(|shortage| Shortage {
            needed_bytes: shortage.needed_bytes,
            limit_bytes: shortage.limit_bytes,
            is_passing: shortage.is_passing(),
        })
    }

    fn shrink(&mut self, num_bytes: Int<usize>) {
        self.0.shrink(num_bytes.0);
    }

    fn release(&mut self) {
        self.0.shrink(usize::MAX);
    }
}

#[pyclass(module = "snugllm._native", frozen, get_all)]
struct PoolUsage {
    capacity_bytes: usize,
    used_bytes: usize,
    peak_bytes: usize,
}

#[pyclass(module = "snugllm._native", frozen, get_all)]
struct Shortage {
    needed_bytes: usize,
    limit_bytes: usize,
    is_passing: bool,
}
