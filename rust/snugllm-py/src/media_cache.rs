//! `MediaCache` and its key function. `_native.pyi` documents them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use numpy::ndarray::ArrayView1;
use numpy::{PyArray1, PyReadonlyArrayDyn};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use snugllm_core::{self as core, Digest, Payload, Reservation};

use crate::convert::{Int, contiguous, value_error};

type Bytes<'py> = Bound<'py, PyArray1<u8>>;

/// An entry is the payload, the header, then the payload's length in this many bytes.
const LENGTH_BYTES: usize = size_of::<usize>();

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(media_key, module)?)?;
    module.add_class::<MediaCache>()?;
    module.add_class::<MediaCacheStats>()
}

#[derive(FromPyObject)]
enum Part<'py> {
    #[pyo3(annotation = "bytes")]
    Bytes(Bound<'py, PyBytes>),
    #[pyo3(annotation = "NDArray[uint8]")]
    Array(PyReadonlyArrayDyn<'py, u8>),
}

#[pyfunction]
#[pyo3(signature = (*parts))]
fn media_key<'py>(py: Python<'py>, parts: Vec<Part<'py>>) -> PyResult<Bound<'py, PyBytes>> {
    let slices = parts.iter().map(|part| match part {
        Part::Bytes(bytes) => Ok(bytes.as_bytes()),
        Part::Array(array) => contiguous(array, "an array to hash"),
    });
    let slices = slices.collect::<PyResult<Vec<_>>>()?;
    Ok(PyBytes::new(py, &py.detach(|| Digest::of(&slices)).0))
}

/// The `base` of an array, which keeps its memory alive. Exactly one field is set.
#[pyclass(module = "snugllm._native")]
struct MediaBuffer {
    reservation: Option<Reservation>,
    pin: Option<Payload>,
}

#[pyclass(module = "snugllm._native", frozen)]
struct MediaCache(Mutex<core::MediaCache>);

impl MediaCache {
    /// Whoever holds the lock never waits for the GIL, so it is safe to wait for it with the GIL.
    fn lock(&self) -> MutexGuard<'_, core::MediaCache> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl MediaCache {
    #[new]
    fn new(capacity_bytes: Int<usize>) -> Self {
        Self(Mutex::new(core::MediaCache::new(capacity_bytes.0)))
    }

    fn get<'py>(
        &self,
        py: Python<'py>,
        key: &[u8],
    ) -> PyResult<Option<(Bytes<'py>, Bound<'py, PyBytes>)>> {
        let Some(entry) = self.lock().get(&Digest::of(&[key])) else {
            return Ok(None);
        };
        let (content, length) = entry.split_last_chunk().expect("`reserve` wrote a length");
        let (payload, header) = content.split_at(usize::from_ne_bytes(*length));
        let buffer = MediaBuffer { reservation: None, pin: Some(entry.clone()) };
        let base = Bound::new(py, buffer)?.into_any();
        // SAFETY: `base` shares the allocation, which never moves, and lives as long as the array.
        let array = unsafe { PyArray1::borrow_from_array(&ArrayView1::from(payload), base) };
        array.call_method1("setflags", (false,))?;
        Ok(Some((array, PyBytes::new(py, header))))
    }

    #[pyo3(signature = (num_bytes, header = b"".as_slice()))]
    fn reserve<'py>(
        &self,
        py: Python<'py>,
        num_bytes: Int<usize>,
        header: &[u8],
    ) -> PyResult<Option<Bytes<'py>>> {
        let Int(num_bytes) = num_bytes;
        let total_bytes = num_bytes.saturating_add(header.len() + LENGTH_BYTES);
        let Some(mut reservation) = py.detach(|| self.lock().reserve(total_bytes)) else {
            return Ok(None);
        };
        reservation[num_bytes..].copy_from_slice(&[header, &num_bytes.to_ne_bytes()].concat());
        let start = reservation.as_mut_ptr();
        let buffer = MediaBuffer { reservation: Some(reservation), pin: None };
        let base = Bound::new(py, buffer)?.into_any();
        // SAFETY: `base` owns the allocation, which does not move when it is committed, and lives
        // as long as the array. Rust never reads or writes these `num_bytes` again.
        let array = unsafe {
            PyArray1::borrow_from_array(&ArrayView1::from_shape_ptr(num_bytes, start), base)
        };
        Ok(Some(array))
    }

    fn commit(&self, key: &[u8], payload: Bytes<'_>) -> PyResult<()> {
        let misuse = || value_error("commit takes an array from reserve, and takes it only once");
        let base = payload.getattr("base")?.cast_into::<MediaBuffer>();
        let mut buffer = base.map_err(|_| misuse())?.try_borrow_mut()?;
        let reservation = buffer.reservation.take().ok_or_else(misuse)?;
        buffer.pin = Some(self.lock().insert(Digest::of(&[key]), reservation));
        payload.call_method1("setflags", (false,)).map(drop)
    }

    fn __contains__(&self, key: &[u8]) -> bool {
        self.lock().contains(&Digest::of(&[key]))
    }

    fn shrink(&self, num_bytes: Int<usize>) {
        self.lock().shrink(num_bytes.0);
    }

    fn clear(&self) {
        self.lock().clear();
    }

    fn stats(&self) -> MediaCacheStats {
        let stats = self.lock().stats();
        MediaCacheStats {
            hits: stats.hits,
            misses: stats.misses,
            evictions: stats.evictions,
            num_entries: stats.num_entries,
            used_bytes: stats.used_bytes,
            capacity_bytes: stats.capacity_bytes,
        }
    }
}

#[pyclass(module = "snugllm._native", frozen, get_all)]
struct MediaCacheStats {
    hits: u64,
    misses: u64,
    evictions: u64,
    num_entries: usize,
    used_bytes: usize,
    capacity_bytes: usize,
}
