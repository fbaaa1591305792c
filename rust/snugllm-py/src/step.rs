//! The step and its stages. `_native.pyi` documents them.

use std::collections::HashMap;

use numpy::{IntoPyArray, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use pyo3::{IntoPyObjectExt, intern};
use snugllm::{Decoder, Filled, Input, Model, Output, Rotary, Rows, Runtime, Stepped, Work};

use crate::convert::{Int, contiguous, value_error};
use crate::executor::{BatchFields, Callbacks, Executor, Floats, Ints, all_flat, detached, flat};
use crate::sampler::{self, Sampler};
use crate::scheduler::{Batch, Scheduler, admissions, endings};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(rotary_table, module)?)?;
    module.add_function(wrap_pyfunction!(decoder_inputs, module)?)?;
    module.add_class::<Stepper>()
}

/// Python's `Rotary`.
fn rotary(given: &Bound<'_, PyAny>) -> PyResult<Rotary> {
    let frequencies: Floats = given.getattr("inverse_frequencies")?.extract()?;
    let long: Option<Floats> = given.getattr("long_frequencies")?.extract()?;
    Ok(Rotary {
        inverse_frequencies: flat(&frequencies)?.to_vec(),
        amplitude: given.getattr("amplitude")?.extract()?,
        axes: given.getattr("axes")?.extract::<Option<_>>()?.unwrap_or_default(),
        long_frequencies: long.as_ref().map(flat).transpose()?.unwrap_or_default().to_vec(),
        growth: given.getattr("growth")?.extract()?,
    })
}

/// The input that the decoder of Python's `model` calls `name`.
fn input(model: &Bound<'_, PyAny>, name: &str) -> PyResult<Input> {
    match Input::named(name) {
        Some(input) => Ok(input),
        None => rotary(&model.getattr("rotaries")?.get_item(name)?).map(Input::Rotary),
    }
}

/// The decoder's float inputs, then its index inputs.
fn input_names(model: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    let mut names = Vec::new();
    for kind in ["float_inputs", "index_inputs"] {
        for name in model.getattr("decoder")?.getattr(kind)?.try_iter()? {
            names.push(name?.extract()?);
        }
    }
    Ok(names)
}

#[derive(FromPyObject)]
struct RowFields<'py> {
    token_ids: Ints<'py>,
    positions: Ints<'py>,
    rotary_positions: Ints<'py>,
    slots: Vec<Ints<'py>>,
    #[pyo3(default)]
    state_reads: Option<Ints<'py>>,
    #[pyo3(default)]
    state_writes: Option<Ints<'py>>,
    sample_rows: Ints<'py>,
}

#[derive(FromPyObject)]
struct ScoringFields<'py> {
    rows: Ints<'py>,
    targets: Ints<'py>,
    num_logprobs: Ints<'py>,
}

/// Python's `Step`.
#[derive(FromPyObject)]
struct StepFields<'py> {
    batch: RowFields<'py>,
    media_rows: Option<Ints<'py>>,
    media: Option<Floats<'py>>,
    scoring: Option<ScoringFields<'py>>,
    adapter_slots: Option<Ints<'py>>,
}

impl StepFields<'_> {
    fn rows(&self) -> PyResult<Rows<'_>> {
        Ok(Rows {
            token_ids: flat(&self.batch.token_ids)?,
            positions: flat(&self.batch.positions)?,
            rotary_positions: flat(&self.batch.rotary_positions)?,
            slots: all_flat(&self.batch.slots)?,
            state_reads: self.batch.state_reads.as_ref().map_or(Ok(&[][..]), flat)?,
            state_writes: self.batch.state_writes.as_ref().map_or(Ok(&[][..]), flat)?,
            sample_rows: flat(&self.batch.sample_rows)?,
            score_rows: self.scoring.as_ref().map_or(Ok(&[][..]), |it| flat(&it.rows))?,
            media_rows: self.media_rows.as_ref().map_or(Ok(&[][..]), flat)?,
            media: self.media.as_ref().map_or(Ok(&[][..]), flat)?,
            adapter_slots: self.adapter_slots.as_ref().map_or(Ok(&[][..]), flat)?,
        })
    }
}

#[pyfunction]
fn rotary_table<'py>(given: Bound<'py, PyAny>, positions: Ints) -> PyResult<Bound<'py, PyAny>> {
    let (rotary, shape) = (rotary(&given)?, positions.as_array().shape().to_vec());
    let table = rotary.table(flat(&positions)?, *shape.get(1).unwrap_or(&1));
    let table = table.map_err(value_error)?.into_pyarray(given.py());
    let width = 2 * rotary.inverse_frequencies.len();
    Ok(table.reshape([*shape.first().unwrap_or(&1), width])?.into_any())
}

#[pyfunction]
fn decoder_inputs<'py>(model: Bound<'py, PyAny>, step: StepFields) -> PyResult<Bound<'py, PyDict>> {
    let (py, rows) = (model.py(), step.rows()?);
    let arrays = PyDict::new(py);
    for name in input_names(&model)? {
        let input = input(&model, &name)?;
        let array = match input.fill(&rows).map_err(value_error)? {
            Filled::Indices(values) => values.into_owned().into_pyarray(py).into_any(),
            Filled::Floats(values) => {
                let declared =
                    model.getattr("decoder")?.getattr("float_inputs")?.get_item(&name)?;
                let shape = [input.num_rows(&rows), declared.getattr("width")?.extract()?];
                values.into_owned().into_pyarray(py).reshape(shape)?.into_any()
            }
        };
        arrays.set_item(name, array)?;
    }
    Ok(arrays)
}

/// Python's `Runner`.
#[derive(FromPyObject)]
struct RunnerFields {
    id: usize,
    measuring_inputs: Vec<String>,
    exchange: Option<Py<PyAny>>,
    observe: Option<Py<PyAny>>,
}

#[pyclass(module = "snugllm._native")]
struct Stepper {
    model: Model,
    executor: Py<Executor>,
    sampler: Option<Py<Sampler>>,
    /// The decoder's and the head's.
    hooks: [Callbacks; 2],
}

impl Stepper {
    fn with_runtime<T: Send>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut Model, &mut Runtime) -> snugllm::Result<T> + Send,
    ) -> PyResult<T> {
        let mut executor = self.executor.try_borrow_mut(py)?;
        let mut sampler = self.sampler.as_ref().map(|it| it.try_borrow_mut(py)).transpose()?;
        let [hooks, head_hooks] = &mut self.hooks;
        let sampler = sampler.as_mut().map(|sampler| &mut sampler.inner);
        let mut runtime = Runtime { executor: &mut executor.0, sampler, hooks, head_hooks };
        let result = detached(py, || work(&mut self.model, &mut runtime));
        self.hooks.iter_mut().find_map(|hooks| hooks.failure.take()).map_or(result, Err)
    }
}

#[pymethods]
impl Stepper {
    #[new]
    fn new(
        model: Bound<'_, PyAny>,
        executor: Py<Executor>,
        sampler: Option<Py<Sampler>>,
        decoder: RunnerFields,
        head: RunnerFields,
        logits_rows: Int<usize>,
    ) -> PyResult<Self> {
        let inputs = |names: &[String]| -> PyResult<_> {
            names.iter().map(|name| input(&model, name)).collect()
        };
        let output = model.getattr("decoder")?.getattr("output")?;
        let start: usize = output.getattr("start")?.extract()?;
        let call = Decoder {
            program: decoder.id,
            inputs: inputs(&input_names(&model)?)?,
            measures: inputs(&decoder.measuring_inputs)?,
            output_width: output.getattr("buffer")?.getattr("width")?.extract()?,
            hidden: start..start + output.getattr("width")?.extract::<usize>()?,
        };
        let vocab_size = model.getattr("vocab_size")?.extract()?;
        Ok(Self {
            model: Model::new(call, head.id, vocab_size, logits_rows.0).map_err(value_error)?,
            executor,
            sampler,
            hooks: [decoder, head].map(|runner| Callbacks::new(runner.exchange, runner.observe)),
        })
    }

    fn step<'py>(
        &mut self,
        py: Python<'py>,
        scheduler: &mut Scheduler,
        adapter_slots: HashMap<u64, i32>,
        now: f64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let scheduler = &mut scheduler.0;
        match self.with_runtime(py, |model, runtime| {
            snugllm::step(scheduler, model, runtime, &adapter_slots, now)
        })? {
            Stepped::Idle => Ok(py.None().into_bound(py)),
            Stepped::Scheduled(batch) => Batch::new(py, batch)?.into_bound_py_any(py),
            Stepped::Done { batch, output, finished } => {
                let (token_ids, logprobs) = sampler::samples(py, output.samples);
                let (count, admitted) = (batch.token_ids.len(), admissions(&batch));
                (count, admitted, batch.sample_sequences, token_ids, logprobs, endings(finished))
                    .into_bound_py_any(py)
            }
        }
    }

    fn run<'py>(&mut self, given: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, step) = (given.py(), given.extract::<StepFields>()?);
        let batch = given.getattr(intern!(py, "batch"))?;
        let sample_sequences: Vec<u64> = batch.getattr("sample_sequences")?.extract()?;
        let batch: BatchFields = batch.extract()?;
        let masks: Vec<(usize, PyReadonlyArray1<i32>)> =
            given.getattr("token_masks")?.cast_into::<PyMapping>()?.items()?.extract()?;
        let mut token_masks = HashMap::new();
        for (row, words) in &masks {
            token_masks.insert(*row, bytemuck::cast_slice(contiguous(words, "a token mask")?));
        }
        let (targets, counts) = match &step.scoring {
            Some(scoring) => (flat(&scoring.targets)?, flat(&scoring.num_logprobs)?),
            None => Default::default(),
        };
        let block_tables = batch.table_rows()?;
        let work = Work {
            rows: step.rows()?,
            batch: batch.view(&block_tables)?,
            sample_sequences: &sample_sequences,
            token_masks,
            score_targets: bytemuck::cast_slice(targets),
            score_counts: bytemuck::cast_slice(counts),
        };
        let Output { samples, scores } =
            self.with_runtime(py, |model, runtime| model.run(runtime, &work))?;
        let (token_ids, logprobs) = sampler::samples(py, samples);
        (token_ids, logprobs, sampler::scores(py, scores)).into_bound_py_any(py)
    }

    #[getter]
    fn logits_bytes(&self) -> usize {
        self.model.logits_bytes()
    }

    fn trim(&mut self) {
        self.model.trim();
    }
}
