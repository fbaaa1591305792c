//! Measures what the hardware allows, for the plan's estimate and for benchmarks.

use std::hint::black_box;
use std::time::Instant;

use crate::kernels::fetch::{Fetch, span_pages};
use crate::matrix::Kind;
use crate::simd::{LANES, Simd, dispatch, prefetch, vectorized};
use crate::{Isa, Pool, Result};
use snugllm_store::Pages;

const REPEATS: usize = 5;

/// The best rate, in units a second, at which the pool's threads each do `units` of `work`.
fn best_rate(pool: &mut Pool, units: usize, work: impl Fn(usize) + Sync) -> f64 {
    let threads = pool.num_threads();
    let rates = (0..REPEATS).map(|_| {
        let started = Instant::now();
        pool.split(threads, 1..1, |_, shares| shares.for_each(&work));
        (threads * units) as f64 / started.elapsed().as_secs_f64()
    });
    rates.fold(0.0, f64::max)
}

/// Bytes a second read from RAM: the best of up to four streams a thread, prefetched from near
/// or as the kernels do it. The probe takes about `probe_bytes` of memory.
pub fn read_bandwidth(isa: Isa, pool: &mut Pool, probe_bytes: usize) -> Result<f64> {
    fn read<S: Simd, const STREAMS: usize, const FAR: bool>(s: S, floats: &[f32]) -> f32 {
        vectorized!(s, {
            let (len, mut sums) = (floats.len() / STREAMS, [s.splat(0.0); STREAMS]);
            let pages = span_pages(Kind::Int8, 1);
            let fetch = Fetch::of_stream(s, Kind::Int8, 1, 4 * len);
            let streams: [_; STREAMS] = std::array::from_fn(|it| &floats[it * len..][..len]);
            let starts = streams.map(|stream| stream.as_ptr().cast());
            for first in (0..len).step_by(4 * LANES) {
                let wanted = FAR.then(|| fetch.lines(s, starts, fetch.offset(4 * first), 4, pages));
                for line in 0..4 {
                    for (stream, sum) in sums.iter_mut().enumerate() {
                        let floats = &streams[stream][first + line * LANES..][..LANES];
                        match &wanted {
                            Some(wanted) => wanted.ask(s, stream, line),
                            None => prefetch(floats.as_ptr().wrapping_byte_add(1024).cast()),
                        }
                        *sum = s.add(*sum, s.read(floats));
                    }
                }
            }
            sums.into_iter().map(|sum| s.sum_lanes(sum)).sum()
        })
    }
    // Whole steps, for any number of streams.
    let bytes = (probe_bytes / pool.num_threads() / 3072).max(1) * 3072;
    let pages = Pages::reserve(bytes * pool.num_threads())?;
    // SAFETY: the pages are ours alone, and outlive the slice.
    let floats: &mut [f32] =
        unsafe { std::slice::from_raw_parts_mut(pages.as_ptr().cast(), pages.len() / 4) };
    floats.fill(1.0);
    let share = |index: usize| &floats[index * bytes / 4..][..bytes / 4];
    macro_rules! rate {
        ($streams:literal, $far:literal) => {
            best_rate(pool, bytes, |index| {
                _ = black_box(dispatch!(isa, s => read::<_, $streams, $far>(s, share(index))))
            })
        };
    }
    let near = [rate!(1, false), rate!(2, false), rate!(4, false)];
    let far = [rate!(1, true), rate!(2, true), rate!(3, true)];
    Ok(near.into_iter().chain(far).fold(0.0, f64::max))
}

/// Float32 operations a second, from fused multiply-adds that stay in registers.
pub fn fma_rate(isa: Isa, pool: &mut Pool) -> f64 {
    const ROUNDS: usize = 1 << 23;
    fn spin<S: Simd, const SUMS: usize>(s: S) {
        vectorized!(s, {
            let (half, mut sums) = (s.splat(black_box(0.5)), black_box([s.splat(1.0); SUMS]));
            for _ in 0..ROUNDS * 12 / SUMS {
                for sum in &mut sums {
                    *sum = s.fma(*sum, half, half);
                }
            }
            black_box(sums);
        })
    }
    fn spin_all<S: Simd>(s: S) {
        if S::WIDE { spin::<S, 12>(s) } else { spin::<S, 6>(s) }
    }
    best_rate(pool, ROUNDS * 12 * LANES * 2, |_| dispatch!(isa, s => spin_all(s)))
}
