//! `Sampler`, which computes without the GIL. `_native.pyi` documents it.

use std::collections::HashMap;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use snugllm_cpu::{Isa, Logprobs, Pool, Sample, SamplerSettings};

use crate::convert::{Int, contiguous, indices, value_error, values};
use crate::executor::{Executor, detached};

type Ints<'py> = PyReadonlyArray1<'py, i32>;
pub type TokenLogprobs<'py> = (Bound<'py, PyArray1<i32>>, Bound<'py, PyArray1<f32>>, usize);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Sampler>()
}

/// Python's `SamplerSettings`.
struct Settings<'py>(Bound<'py, PyAny>);

impl<'py> Settings<'py> {
    fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<T> {
        self.0.getattr(name)?.extract().map_err(Into::into)
    }

    fn convert(&self) -> PyResult<SamplerSettings> {
        let logit_bias: Vec<(Int<u32>, f64)> =
            self.get::<Bound<PyMapping>>("logit_bias")?.items()?.extract()?;
        let bad_words: Vec<_> = self.get("bad_words")?;
        Ok(SamplerSettings {
            prompt_token_ids: indices(&self.get::<Ints>("prompt_token_ids")?, "prompt_token_ids")?,
            output_token_ids: values(self.get("output_token_ids")?),
            seed: self.get::<Int<_>>("seed")?.0,
            temperature: self.get("temperature")?,
            top_p: self.get("top_p")?,
            // As a float, so that -1 saturates to "off", and so does a huge one.
            top_k: self.get::<f64>("top_k")? as usize,
            min_p: self.get("min_p")?,
            presence_penalty: self.get("presence_penalty")?,
            frequency_penalty: self.get("frequency_penalty")?,
            repetition_penalty: self.get("repetition_penalty")?,
            min_tokens: self.get::<Int<_>>("min_tokens")?.0,
            stop_token_ids: values(self.get("stop_token_ids")?),
            logit_bias: logit_bias.into_iter().map(|(id, bias)| (id.0, bias)).collect(),
            allowed_token_ids: self.get::<Option<_>>("allowed_token_ids")?.map(values),
            bad_words: bad_words.into_iter().map(values).collect(),
            pooled_from: self.get::<Option<Int<_>>>("pooled_from")?.map(|id| id.0),
            num_logprobs: self.get::<Option<Int<_>>>("num_logprobs")?.map(|count| count.0),
            logprob_token_ids: values(self.get("logprob_token_ids")?),
        })
    }
}

#[pyclass(module = "snugllm._native")]
pub struct Sampler {
    pub inner: snugllm_cpu::Sampler,
    /// The calling thread alone, for when no executor lends its threads.
    serial: Pool,
}

impl Sampler {
    fn rows<'a>(&self, logits: &'a PyReadonlyArray2<'_, f32>) -> PyResult<&'a [f32]> {
        let (width, vocab_size) = (logits.shape()[1], self.inner.vocab_size());
        if width != vocab_size {
            return Err(value_error(format!("got rows of {width} logits for {vocab_size} tokens")));
        }
        contiguous(logits, "logits")
    }
}

#[pymethods]
impl Sampler {
    #[new]
    fn new(vocab_size: Int<usize>) -> PyResult<Self> {
        Ok(Self {
            inner: snugllm_cpu::Sampler::new(Isa::best(), vocab_size.0).map_err(value_error)?,
            serial: Pool::new(1, &[], false).map_err(value_error)?,
        })
    }

    fn add(&mut self, sequence: Int<u64>, settings: Bound<'_, PyAny>) -> PyResult<()> {
        self.inner.add(sequence.0, Settings(settings).convert()?).map_err(value_error)
    }

    fn remove(&mut self, sequence: Int<u64>) {
        self.inner.remove(sequence.0);
    }

    #[pyo3(signature = (logits, sequences, token_masks, executor = None))]
    fn sample<'py>(
        &mut self,
        logits: PyReadonlyArray2<'py, f32>,
        sequences: Vec<Int<u64>>,
        token_masks: Bound<'py, PyMapping>,
        executor: Option<&mut Executor>,
    ) -> PyResult<(Vec<i64>, HashMap<usize, TokenLogprobs<'py>>)> {
        let (py, logits, sequences) = (logits.py(), self.rows(&logits)?, values(sequences));
        let arrays: Vec<(Int<usize>, Ints)> = token_masks.items()?.extract()?;
        let mut masks = HashMap::new();
        for (row, words) in &arrays {
            masks.insert(row.0, bytemuck::cast_slice(contiguous(words, "a token mask")?));
        }
        let pool = executor.map_or(&mut self.serial, |executor| executor.0.pool());
        Ok(samples(py, detached(py, || self.inner.sample(pool, logits, &sequences, &masks))?))
    }

    #[pyo3(signature = (logits, targets, num_logprobs, executor = None))]
    fn score<'py>(
        &mut self,
        logits: PyReadonlyArray2<'py, f32>,
        targets: Ints<'py>,
        num_logprobs: Ints<'py>,
        executor: Option<&mut Executor>,
    ) -> PyResult<Vec<TokenLogprobs<'py>>> {
        let (py, logits) = (logits.py(), self.rows(&logits)?);
        let targets = indices(&targets, "targets")?;
        let counts = indices(&num_logprobs, "num_logprobs")?;
        let pool = executor.map_or(&mut self.serial, |executor| executor.0.pool());
        Ok(scores(py, detached(py, || self.inner.score(pool, logits, &targets, &counts))?))
    }

    fn trim(&mut self) {
        self.inner.trim();
    }
}

/// Each row's token, or -1, and the logprobs by row.
pub fn samples(
    py: Python<'_>,
    samples: Vec<Option<Sample>>,
) -> (Vec<i64>, HashMap<usize, TokenLogprobs<'_>>) {
    let token_ids =
        samples.iter().map(|each| each.as_ref().map_or(-1, |it| it.token_id.into())).collect();
    let rows = samples.into_iter().enumerate();
    let logprobs = rows.filter_map(|(row, each)| Some((row, to_python(py, each?.logprobs?))));
    (token_ids, logprobs.collect())
}

pub fn scores(py: Python<'_>, scores: Vec<Logprobs>) -> Vec<TokenLogprobs<'_>> {
    scores.into_iter().map(|each| to_python(py, each)).collect()
}

fn to_python(py: Python<'_>, logprobs: Logprobs) -> TokenLogprobs<'_> {
    let token_ids = PyArray1::from_slice(py, bytemuck::cast_slice(&logprobs.token_ids));
    (token_ids, logprobs.values.into_pyarray(py), logprobs.rank)
}
