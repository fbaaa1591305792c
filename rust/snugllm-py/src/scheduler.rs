//! `Scheduler`, and the arrays and records that it returns. `_native.pyi` documents them.

use std::ops::Range;

use numpy::{IntoPyArray, PyArray1, PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyList;
use snugllm_core as core;
use snugllm_core::{Attention, Digest, FinishReason, KvGroup, MediaItem, Request, SchedulerConfig};

use crate::convert::{Int, indices, value_error, values};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(blocks_needed, module)?)?;
    module.add_class::<Scheduler>()?;
    module.add_class::<Batch>()?;
    module.add_class::<Released>()?;
    module.add_class::<SchedulerStats>()
}

/// The fields of Python's `KVGroup` that decide which blocks it holds.
#[derive(FromPyObject)]
struct Group {
    window: Option<Int<usize>>,
    cross_tokens: Option<Int<usize>>,
}

impl Group {
    fn attention(&self) -> Attention {
        match (self.cross_tokens, self.window) {
            (Some(Int(keys)), _) => Attention::Cross(keys),
            (None, Some(Int(window))) => Attention::Window(window),
            (None, None) => Attention::Full,
        }
    }
}

#[pyfunction]
#[pyo3(signature = (group, *, block_size, num_tokens, max_num_batched_tokens, num_seqs = Int(1)))]
fn blocks_needed(
    group: Group,
    block_size: Int<usize>,
    num_tokens: Int<usize>,
    max_num_batched_tokens: Int<usize>,
    num_seqs: Int<usize>,
) -> usize {
    let step = max_num_batched_tokens.0;
    (group.attention()).blocks_needed(block_size.0, num_tokens.0, step, num_seqs.0)
}

#[pyclass(module = "snugllm._native")]
pub struct Scheduler(pub core::Scheduler);

#[pymethods]
impl Scheduler {
    #[new]
    #[pyo3(signature = (
        kv_groups, num_blocks, *, block_size, max_model_len, max_num_seqs, max_num_batched_tokens,
        mixed_prefill_tokens = None, enable_chunked_prefill = true, enable_prefix_caching = true,
        max_cached_blocks = None, state_slots = Int(0), max_snapshots = None,
        encoder_cache_rows = Int(0), awaits_media = false,
        num_position_axes = Int(1), long_after = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python keywords")]
    fn new(
        kv_groups: Vec<Group>,
        num_blocks: Vec<Int<usize>>,
        block_size: Int<usize>,
        max_model_len: Int<usize>,
        max_num_seqs: Int<usize>,
        max_num_batched_tokens: Int<usize>,
        mixed_prefill_tokens: Option<Int<usize>>,
        enable_chunked_prefill: bool,
        enable_prefix_caching: bool,
        max_cached_blocks: Option<Vec<Int<usize>>>,
        state_slots: Int<usize>,
        max_snapshots: Option<Int<usize>>,
        encoder_cache_rows: Int<usize>,
        awaits_media: bool,
        num_position_axes: Int<usize>,
        long_after: Option<Int<usize>>,
    ) -> PyResult<Self> {
        let max_cached_blocks = max_cached_blocks.as_ref().unwrap_or(&num_blocks);
        if [num_blocks.len(), max_cached_blocks.len()] != [kv_groups.len(); 2] {
            return Err(PyValueError::new_err(
                "num_blocks and max_cached_blocks must have one entry for each KV group",
            ));
        }
        let group = |index: usize| {
            let mut group = KvGroup::new(kv_groups[index].attention(), num_blocks[index].0);
            group.max_cached_blocks = max_cached_blocks[index].0;
            group
        };
        let groups = (0..kv_groups.len()).map(group).collect();
        let mut config = SchedulerConfig::new(groups, block_size.0, max_model_len.0);
        config.max_num_seqs = max_num_seqs.0;
        config.max_num_batched_tokens = max_num_batched_tokens.0;
        config.mixed_prefill_tokens = mixed_prefill_tokens.map(|tokens| tokens.0);
        config.chunked_prefill = enable_chunked_prefill;
        config.prefix_caching = enable_prefix_caching;
        config.state_slots = state_slots.0;
        config.max_snapshots = max_snapshots.map_or(state_slots.0, |count| count.0);
        config.encoder_cache_rows = encoder_cache_rows.0;
        config.awaits_media = awaits_media;
        config.num_position_axes = num_position_axes.0;
        config.long_after = long_after.map(|tokens| tokens.0);
        core::Scheduler::new(config).map(Self).map_err(value_error)
    }

    #[pyo3(signature = (
        sequence, prompt_token_ids, *, max_tokens, stop_token_ids = Vec::new(), priority = Int(0),
        cache_salt = None, score_prompt = false, media = Vec::new(), rotary_positions = None,
        cross_key = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python keywords")]
    fn add(
        &mut self,
        sequence: Int<u64>,
        prompt_token_ids: PyReadonlyArrayDyn<'_, i32>,
        max_tokens: Int<usize>,
        stop_token_ids: Vec<Int<u32>>,
        priority: Int<i64>,
        cache_salt: Option<String>,
        score_prompt: bool,
        media: Vec<(Vec<u8>, PyReadonlyArrayDyn<'_, i32>, bool)>,
        rotary_positions: Option<PyReadonlyArrayDyn<'_, i32>>,
        cross_key: Option<&[u8]>,
    ) -> PyResult<()> {
        let prompt = indices(&prompt_token_ids, "prompt_token_ids")?;
        let mut request = Request::new(sequence.0, prompt, max_tokens.0);
        request.stop_token_ids = values(stop_token_ids);
        request.priority = priority.0;
        request.cache_salt = cache_salt.map(String::into_bytes);
        request.score_prompt = score_prompt;
        for (key, positions, bidirectional) in media {
            let spans = runs(&indices(&positions, "media positions")?);
            let mut item = MediaItem::new(Digest::of(&[&key]), spans);
            item.bidirectional = bidirectional;
            request.media.push(item);
        }
        let rotary = rotary_positions.map(|each| indices(&each, "rotary_positions"));
        request.rotary_positions = rotary.transpose()?;
        request.cross_key = cross_key.map(|key| Digest::of(&[key]));
        self.0.add(request).map_err(value_error)
    }

    fn abort(&mut self, sequence: Int<u64>) -> bool {
        self.0.abort(sequence.0)
    }

    fn set_paused(&mut self, sequence: Int<u64>, is_paused: bool) -> bool {
        self.0.set_paused(sequence.0, is_paused)
    }

    fn propose(&mut self, sequence: Int<u64>, drafts: Vec<Int<u32>>) {
        self.0.propose(sequence.0, &values(drafts));
    }

    fn steer(&mut self, sequence: Int<u64>, token_ids: Vec<Int<u32>>) -> bool {
        self.0.steer(sequence.0, &values(token_ids))
    }

    fn abort_media(&mut self, key: &[u8]) -> Vec<u64> {
        self.0.abort_media(&Digest::of(&[key]))
    }

    #[getter]
    fn awaited_media(&self) -> Option<(u64, Option<usize>)> {
        self.0.awaited_media().map(|run| (run.sequence, run.item))
    }

    fn offer_media(&mut self) {
        self.0.offer_media();
    }

    fn schedule(&mut self, py: Python<'_>) -> PyResult<Option<Batch>> {
        let batch = self.0.schedule().map_err(value_error)?;
        batch.map(|each| Batch::new(py, each)).transpose()
    }

    #[pyo3(signature = (token_ids, now = 0.0))]
    fn update(&mut self, token_ids: Vec<Int<i32>>, now: f64) -> PyResult<Vec<(u64, &'static str)>> {
        let samples: Vec<_> = token_ids.iter().map(|id| id.0.try_into().ok()).collect();
        self.0.update(&samples, now).map(endings).map_err(value_error)
    }

    fn __contains__(&self, sequence: Int<u64>) -> bool {
        self.0.contains(sequence.0)
    }

    fn roll_back(&mut self) -> Vec<u64> {
        self.0.roll_back()
    }

    fn restart(&mut self) {
        self.0.restart();
    }

    fn release_idle(&mut self, py: Python<'_>, cutoff: f64) -> PyResult<Released> {
        Released::new(py, self.0.release_idle(cutoff))
    }

    fn reset_prefix_cache(&mut self, py: Python<'_>) -> PyResult<Released> {
        Released::new(py, self.0.reset_prefix_cache())
    }

    #[getter]
    fn idle_since(&self) -> Option<f64> {
        self.0.idle_since()
    }

    #[getter]
    fn num_unfinished(&self) -> usize {
        self.0.num_unfinished()
    }

    #[getter]
    fn num_in_flight(&self) -> usize {
        self.0.num_in_flight()
    }

    fn stats(&self) -> SchedulerStats {
        let stats = self.0.stats();
        let pools = &stats.pools;
        let shares =
            pools.iter().chain(&stats.states).map(|it| it.used as f64 / it.num_blocks as f64);
        SchedulerStats {
            num_running: stats.num_running,
            num_waiting: stats.num_waiting,
            used_blocks: each(pools, |pool| pool.used),
            cached_blocks: each(pools, |pool| pool.cached),
            resident_blocks: each(pools, |pool| pool.resident),
            kv_cache_usage: shares.fold(0.0, f64::max),
            encoder_cache_rows: stats.encoder_cache_rows,
            num_preemptions: stats.num_preemptions,
            prompt_tokens: stats.prompt_tokens,
            generation_tokens: stats.generation_tokens,
            prefix_cache_queries: stats.prefix_cache_queries,
            prefix_cache_hits: stats.prefix_cache_hits,
        }
    }
}

/// The fields that are read row by row are Python objects already, so that a read copies nothing.
#[pyclass(module = "snugllm._native", frozen, get_all)]
pub struct Batch {
    token_ids: Py<PyArray1<i32>>,
    positions: Py<PyArray1<i32>>,
    rotary_positions: Py<PyArrayDyn<i32>>,
    last_visible: Py<PyArray1<i32>>,
    query_starts: Py<PyArray1<i32>>,
    slots: Py<PyList>,
    block_tables: Py<PyList>,
    state_reads: Py<PyArray1<i32>>,
    state_writes: Py<PyArray1<i32>>,
    sample_rows: Py<PyArray1<i32>>,
    sample_sequences: Py<PyList>,
    sequences: Py<PyList>,
    admitted: Vec<(u64, usize)>,
    preempted: Vec<u64>,
    score_rows: Py<PyArray1<i32>>,
    score_targets: Py<PyArray1<i32>>,
    score_runs: Vec<(u64, usize, usize)>,
    evicted_outputs: Vec<u64>,
    encoder_runs: Vec<(u64, u64, usize)>,
    media_rows: Py<PyArray1<i32>>,
    media_slices: Vec<(u64, usize, usize)>,
    cross_runs: Py<PyList>,
}

impl Batch {
    pub fn new(py: Python<'_>, batch: core::Batch) -> PyResult<Self> {
        let admitted = admissions(&batch);
        let num_axes = batch.rotary_positions.len() / batch.token_ids.len();
        let array = |values: Vec<i32>| values.into_pyarray(py).unbind();
        let rotary_shape = match (batch.token_ids.len(), num_axes) {
            (num_tokens, 1) => vec![num_tokens],
            (num_tokens, _) => vec![num_tokens, num_axes],
        };
        let rotary_positions = batch.rotary_positions.into_pyarray(py);
        let tables = batch.block_tables.into_iter().map(|table| {
            let shape = [batch.sequences.len(), table.width];
            table.blocks.into_pyarray(py).reshape(shape)
        });
        let tables = tables.collect::<PyResult<Vec<_>>>()?;
        let cross_runs = each(batch.cross_runs, |run| (run.sequence, array(run.slots)));
        Ok(Self {
            token_ids: array(batch.token_ids),
            positions: array(batch.positions),
            rotary_positions: rotary_positions.reshape(rotary_shape)?.unbind(),
            last_visible: array(batch.last_visible),
            query_starts: array(batch.query_starts),
            slots: PyList::new(py, each(batch.slots, array))?.unbind(),
            block_tables: PyList::new(py, tables)?.unbind(),
            state_reads: array(batch.state_reads),
            state_writes: array(batch.state_writes),
            sample_rows: array(batch.sample_rows),
            sample_sequences: PyList::new(py, batch.sample_sequences)?.unbind(),
            sequences: PyList::new(py, batch.sequences)?.unbind(),
            admitted,
            preempted: batch.preempted,
            score_rows: array(batch.score_rows),
            score_targets: array(batch.score_targets),
            score_runs: each(batch.score_runs, |run| {
                (run.sequence, run.targets.start, run.targets.len())
            }),
            evicted_outputs: batch.evicted_outputs,
            encoder_runs: each(batch.encoder_runs, |it| (it.output, it.sequence, it.item)),
            media_rows: array(batch.media_rows),
            media_slices: each(batch.media_slices, |slice| {
                (slice.output, slice.rows.start, slice.rows.end)
            }),
            cross_runs: PyList::new(py, cross_runs)?.unbind(),
        })
    }
}

#[pyclass(module = "snugllm._native", frozen, get_all)]
struct Released {
    blocks: Py<PyList>,
    state_slots: Py<PyArray1<i32>>,
    evicted_outputs: Vec<u64>,
}

impl Released {
    fn new(py: Python<'_>, released: core::Released) -> PyResult<Self> {
        let blocks = each(released.blocks, |blocks| blocks.into_pyarray(py));
        Ok(Self {
            blocks: PyList::new(py, blocks)?.unbind(),
            state_slots: released.state_slots.into_pyarray(py).unbind(),
            evicted_outputs: released.evicted_outputs,
        })
    }
}

#[pyclass(module = "snugllm._native", frozen, get_all)]
struct SchedulerStats {
    num_running: usize,
    num_waiting: usize,
    used_blocks: Vec<usize>,
    cached_blocks: Vec<usize>,
    resident_blocks: Vec<usize>,
    kv_cache_usage: f64,
    encoder_cache_rows: usize,
    num_preemptions: u64,
    prompt_tokens: u64,
    generation_tokens: u64,
    prefix_cache_queries: u64,
    prefix_cache_hits: u64,
}

pub fn admissions(batch: &core::Batch) -> Vec<(u64, usize)> {
    each(&batch.admitted, |it| (it.sequence, it.num_cached_tokens))
}

pub fn endings(finished: Vec<core::Finished>) -> Vec<(u64, &'static str)> {
    let name = |reason| match reason {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
        _ => "error",
    };
    each(finished, |it| (it.sequence, name(it.reason)))
}

fn each<T, U>(items: impl IntoIterator<Item = T>, convert: impl FnMut(T) -> U) -> Vec<U> {
    items.into_iter().map(convert).collect()
}

/// Groups consecutive positions.
fn runs(positions: &[u32]) -> Vec<Range<usize>> {
    let chunks = positions.chunk_by(|before, after| before + 1 == *after);
    each(chunks, |run| run[0] as usize..run[0] as usize + run.len())
}
