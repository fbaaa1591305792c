//! The CPU executor. Every call that computes releases the GIL.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::Duration;

use numpy::{Element, IntoPyArray, PyReadonlyArrayDyn, PyReadwriteArrayDyn};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use snugllm_cpu::{
    Adapter, Batch, Error, Factors, Hooks, Inputs, Isa, KvGroup, KvType, Pool, Precision, ceilings,
};
use snugllm_store::Store;

use crate::formats::{FormatFields, SlabFields};
use crate::program::{Lowered, unknown};
use crate::store::{ExtentFields, Pager, Panels, StoreError};

pub type Floats<'py> = PyReadonlyArrayDyn<'py, f32>;
pub type Ints<'py> = PyReadonlyArrayDyn<'py, i32>;

/// Runs `work` without the GIL, and turns its errors and panics into exceptions.
pub fn detached<T: Send, E: Into<snugllm::Error> + Send>(
    py: Python,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    match py.detach(|| catch_unwind(AssertUnwindSafe(work))) {
        Ok(result) => result.map_err(exception),
        Err(_) => Err(PyRuntimeError::new_err("snugllm's CPU backend hit a bug; please report it")),
    }
}

/// The fault of an op carries the op's number, and then the program's if the caller cannot know it.
fn exception(error: impl Into<snugllm::Error>) -> PyErr {
    use snugllm::Error::{Cpu, Program};
    match error.into() {
        Cpu(Error::Op { op, reason }) => PyValueError::new_err((reason, op)),
        Program { program, source: Error::Op { op, reason } } => {
            PyValueError::new_err((reason, op, program))
        }
        Program { source, .. } => exception(source),
        Cpu(Error::Store(error)) if !matches!(error, snugllm_store::Error::System { .. }) => {
            StoreError::new_err(error.to_string())
        }
        Cpu(error @ (Error::System { .. } | Error::Store(_))) => {
            PyMemoryError::new_err(error.to_string())
        }
        other => PyValueError::new_err(other.to_string()),
    }
}

pub fn flat<'a, T: Element>(array: &'a PyReadonlyArrayDyn<T>) -> PyResult<&'a [T]> {
    array.as_array().to_slice().ok_or_else(|| PyValueError::new_err("arrays must be C-contiguous"))
}

pub fn all_flat<'a, T: Element>(arrays: &'a [PyReadonlyArrayDyn<T>]) -> PyResult<Vec<&'a [T]>> {
    arrays.iter().map(flat).collect()
}

fn find_isa(name: &str) -> PyResult<Isa> {
    Isa::available()
        .into_iter()
        .find(|isa| isa.name() == name)
        .ok_or_else(|| unknown("instruction set", name))
}

#[pyfunction]
fn instruction_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
}

#[pyfunction]
fn read_bandwidth(py: Python, num_threads: usize, probe_bytes: usize) -> PyResult<f64> {
    detached(py, || {
        ceilings::read_bandwidth(Isa::best(), &mut Pool::new(num_threads, &[], true)?, probe_bytes)
    })
}

#[pyfunction]
fn fma_rate(py: Python, num_threads: usize) -> PyResult<f64> {
    detached(py, || {
        Pool::new(num_threads, &[], true).map(|mut pool| ceilings::fma_rate(Isa::best(), &mut pool))
    })
}

#[derive(FromPyObject)]
struct GroupFields {
    num_layers: usize,
    num_kv_heads: usize,
    head_size: usize,
    window: Option<usize>,
    cross_tokens: Option<usize>,
}

#[derive(FromPyObject)]
pub struct BatchFields<'py> {
    positions: Ints<'py>,
    last_visible: Ints<'py>,
    query_starts: Ints<'py>,
    block_tables: Vec<Ints<'py>>,
}

impl BatchFields<'_> {
    /// Each sequence's row of the padded tables, group by group.
    pub fn table_rows(&self) -> PyResult<Vec<&[i32]>> {
        let count = flat(&self.query_starts)?.len().saturating_sub(1);
        let tables = all_flat(&self.block_tables)?;
        let rows = tables.into_iter().flat_map(|table| {
            (0..count).map(move |row| &table[row * (table.len() / count)..][..table.len() / count])
        });
        Ok(rows.collect())
    }

    pub fn view<'a>(&'a self, block_tables: &'a [&'a [i32]]) -> PyResult<Batch<'a>> {
        Ok(Batch {
            positions: flat(&self.positions)?,
            last_visible: flat(&self.last_visible)?,
            query_starts: flat(&self.query_starts)?,
            block_tables,
        })
    }
}

pub struct Callbacks {
    exchange: Option<Py<PyAny>>,
    observe: Option<Py<PyAny>>,
    pub failure: Option<PyErr>,
}

impl Callbacks {
    pub fn new(exchange: Option<Py<PyAny>>, observe: Option<Py<PyAny>>) -> Self {
        Self { exchange, observe, failure: None }
    }

    fn keep<T>(&mut self, result: PyResult<T>) -> snugllm_cpu::Result<T> {
        result.map_err(|error| {
            self.failure = Some(error);
            Error::Stopped
        })
    }
}

impl Hooks for Callbacks {
    fn exchange(&mut self, op: usize, x: Vec<f32>) -> snugllm_cpu::Result<Vec<f32>> {
        let Some(exchange) = &self.exchange else { return ().exchange(op, x) };
        let result = Python::attach(|py| {
            let result: Floats = exchange.bind(py).call1((op, x.into_pyarray(py)))?.extract()?;
            flat(&result).map(<[f32]>::to_vec)
        });
        self.keep(result)
    }

    fn observing(&self) -> bool {
        self.observe.is_some()
    }

    fn observe(&mut self, op: usize, took: Duration, result: Vec<f32>) -> snugllm_cpu::Result<()> {
        let Some(observe) = &self.observe else { return Ok(()) };
        let result = Python::attach(|py| {
            observe.call1(py, (op, took.as_secs_f64(), result.into_pyarray(py))).map(drop)
        });
        self.keep(result)
    }
}

#[pyclass(module = "snugllm._native")]
pub struct Executor(pub snugllm_cpu::Executor);

#[pymethods]
impl Executor {
    #[new]
    #[pyo3(signature = (kv_groups, num_blocks, *, kv_type, block_size, matrix_bytes, instruction_set, num_threads, cores, spin))]
    #[allow(clippy::too_many_arguments)] // They are Python's keywords.
    fn new(
        kv_groups: Vec<GroupFields>,
        num_blocks: Vec<usize>,
        kv_type: &str,
        block_size: usize,
        matrix_bytes: usize,
        instruction_set: &str,
        num_threads: usize,
        cores: Vec<usize>,
        spin: bool,
    ) -> PyResult<Self> {
        let kind = match kv_type {
            "float32" => KvType::F32,
            "float16" => KvType::F16,
            "bfloat16" => KvType::Bf16,
            "fp8_e4m3" => KvType::Fp8E4m3,
            "fp8_e5m2" => KvType::Fp8E5m2,
            "int8" => KvType::Int8,
            other => return Err(unknown("KV type", other)),
        };
        let groups = kv_groups.into_iter().zip(num_blocks).map(|(group, num_blocks)| {
            let GroupFields {
                num_layers,
                num_kv_heads: num_heads,
                head_size,
                window,
                cross_tokens,
            } = group;
            KvGroup {
                kind,
                num_layers,
                num_heads,
                head_size,
                block_size,
                num_blocks,
                window,
                cross_tokens,
            }
        });
        let (isa, groups) = (find_isa(instruction_set)?, groups.collect::<Vec<_>>());
        let pool = Pool::new(num_threads, &cores, spin).map_err(exception)?;
        snugllm_cpu::Executor::new(isa, pool, matrix_bytes, &groups).map(Self).map_err(exception)
    }

    #[getter]
    fn pinning_refused(&mut self) -> bool {
        self.0.pool().pinning_refused()
    }

    fn attach(
        &mut self,
        py: Python,
        paths: Vec<PathBuf>,
        extents: Vec<(ExtentFields, bool)>,
        pool_bytes: usize,
        stay_shared: bool,
    ) -> PyResult<()> {
        let extents = extents.into_iter().map(|(each, is_paged)| each.extent(is_paged)).collect();
        let num_threads = self.0.pool().num_threads();
        detached(py, || {
            self.0.attach(Store::open(&paths, extents, pool_bytes, num_threads, stay_shared)?)
        })
    }

    fn lend_idle_memory(&mut self, arena_bytes: usize, most_spare_bytes: usize) -> PyResult<()> {
        self.0.lend_idle_memory(arena_bytes, most_spare_bytes).map_err(exception)
    }

    fn pager(&self) -> Option<Pager> {
        self.0.store()?.pager.clone().map(Pager)
    }

    fn traffic(&self) -> (u64, u64, u64, u64) {
        let pager = self.0.store().and_then(|store| store.pager.as_ref());
        let traffic = pager.map(|pager| pager.traffic()).unwrap_or_default();
        (traffic.queries, traffic.hits, traffic.foreseen, traffic.bytes_read)
    }

    fn panels(&mut self, matrix: usize) -> PyResult<Panels> {
        self.0.panels(matrix).map(Panels).map_err(exception)
    }

    #[pyo3(signature = (form, shape, order, stored=None))]
    fn add_matrix(
        &mut self,
        form: FormatFields,
        shape: [usize; 2],
        order: Option<Ints>,
        stored: Option<(usize, usize)>,
    ) -> PyResult<usize> {
        let order = order.map(|order| order.as_array().iter().map(|&input| input as u32).collect());
        let added = match stored {
            Some(at) => self.0.add_stored_matrix(form.format()?, shape, order, at),
            None => self.0.add_matrix(form.format()?, shape, order),
        };
        added.map_err(exception)
    }

    fn write_rows(&mut self, py: Python, matrix: usize, slab: SlabFields) -> PyResult<()> {
        let slab = slab.view()?;
        detached(py, || self.0.write_rows(matrix, slab))
    }

    fn add_vector(&mut self, values: Floats) -> usize {
        self.0.add_vector(values.as_array().iter().copied().collect())
    }

    fn load_adapter(
        &mut self,
        slot: u16,
        factors: Bound<PyAny>,
        num_sites: usize,
        num_bytes: usize,
        element_bytes: usize,
    ) -> PyResult<()> {
        self.0.set_adapter(slot.into(), None);
        let precision = match element_bytes {
            1 => Precision::I8,
            2 => Precision::F16,
            _ => Precision::F32,
        };
        let mut adapter = Adapter::new(num_sites, num_bytes, precision).map_err(exception)?;
        for each in factors.try_iter()? {
            let (site, down, up, scale): (usize, Floats, Floats, f32) = each?.extract()?;
            let rank = down.as_array().shape().first().copied().unwrap_or(0);
            let given = Factors { rank, down: flat(&down)?, up: flat(&up)?, scale };
            detached(factors.py(), || adapter.add(site, given))?;
        }
        self.0.set_adapter(slot.into(), Some(adapter));
        Ok(())
    }

    fn add_program(&mut self, program: Lowered) -> PyResult<usize> {
        self.0.add_program(program.into_program()?).map_err(exception)
    }

    #[allow(clippy::too_many_arguments)] // Separate arguments are the cheapest to pass each step.
    fn run(
        &mut self,
        py: Python,
        program: usize,
        row_counts: Vec<usize>,
        floats: Vec<Floats>,
        indices: Vec<Ints>,
        batch: Option<BatchFields>,
        mut out: PyReadwriteArrayDyn<f32>,
        exchange: Option<Py<PyAny>>,
        observe: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let block_tables = batch.as_ref().map_or(Ok(Vec::new()), BatchFields::table_rows)?;
        let batch = batch.as_ref().map_or(Ok(Batch::default()), |it| it.view(&block_tables))?;
        let inputs = Inputs {
            row_counts: &row_counts,
            floats: &all_flat(&floats)?,
            indices: &all_flat(&indices)?,
            batch,
        };
        let (out, mut callbacks) = (out.as_slice_mut()?, Callbacks::new(exchange, observe));
        let result = detached(py, || self.0.run(program, inputs, out, &mut callbacks));
        callbacks.failure.map_or(result, Err)
    }

    fn release_blocks(&mut self, py: Python, group: usize, blocks: Ints) -> PyResult<()> {
        let blocks = flat(&blocks)?;
        detached(py, || self.0.release_blocks(group, blocks))
    }

    fn reserve_states(&mut self, num_slots: usize, slot_floats: usize) -> PyResult<()> {
        self.0.reserve_states(num_slots, slot_floats).map_err(exception)
    }

    fn release_states(&mut self, py: Python, slots: Ints) -> PyResult<()> {
        let slots = flat(&slots)?;
        py.detach(|| self.0.release_states(slots));
        Ok(())
    }

    fn rest(&mut self) {
        self.0.pool().rest();
    }

    fn trim(&mut self) {
        self.0.trim();
    }

    fn usage(&self) -> (usize, usize, usize) {
        let usage = self.0.usage();
        (usage.weights_bytes, usage.kv_cache_bytes, usage.arena_bytes)
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Executor>()?;
    module.add_function(wrap_pyfunction!(instruction_sets, module)?)?;
    module.add_function(wrap_pyfunction!(read_bandwidth, module)?)?;
    module.add_function(wrap_pyfunction!(fma_rate, module)?)
}
