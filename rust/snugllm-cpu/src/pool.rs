//! A persistent thread pool for jobs that last microseconds.
//!
//! Workers spin between the jobs of a step and sleep between requests. All work is claimed from a
//! counter, and the caller waits only for workers that joined, so one that is asleep or
//! descheduled delays nobody.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use snugllm_store::Crew;

use crate::affinity::Pinned;
use crate::error::ensure;
use crate::simd::prefetch_outer;
use crate::stretches::{Run, Stretches};
use crate::{Error, Result};

/// Long enough to bridge the Python between two steps.
const SPIN: Duration = Duration::from_micros(600);

/// What an idle worker fetches ahead should stay in cache.
const MOST_WARMED_BYTES: usize = 768 << 10;
/// Fetched between two looks for a job.
const WARMED_STEP_BYTES: usize = 512;

// `Shared::state` packs a job number, whether the job may still be joined, and the workers in it.
const JOINED: u64 = 0xFFFF;
const OPEN: u64 = 1 << 16;
const JOB: u64 = 1 << 17;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

struct Shared {
    state: AtomicU64,
    job: UnsafeCell<Job<'static>>,
    /// The address and length of what will be read next. Only a hint, so the two may tear.
    upcoming: [AtomicUsize; 2],
    num_threads: usize,
    num_asleep: AtomicUsize,
    panicked: AtomicBool,
    stop: AtomicBool,
    /// Until the next job, workers sleep rather than spin.
    resting: AtomicBool,
    spin: Duration,
}

// SAFETY: `job` is written only while the job is closed and empty, and read only after joining.
unsafe impl Sync for Shared {}

/// The calling thread, which is number 0, and its workers.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    stretches: Stretches,
    caller_core: Option<usize>,
    pinning_refused: bool,
    process: u32,
}

impl Pool {
    /// `cores` is empty, or has one core for each thread. Without `spin`, idle workers sleep at once.
    pub fn new(num_threads: usize, cores: &[usize], spin: bool) -> Result<Self> {
        ensure!((1..=JOINED as usize).contains(&num_threads), "cannot run {num_threads} threads");
        ensure!(cores.is_empty() || cores.len() == num_threads, "each thread needs one core");
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: UnsafeCell::new(&|_| {}),
            upcoming: Default::default(),
            num_threads,
            num_asleep: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            stop: AtomicBool::new(false),
            resting: AtomicBool::new(false),
            spin: if spin { SPIN } else { Duration::ZERO },
        });
        let caller_core = cores.first().copied();
        let mut pool = Self {
            shared,
            workers: Vec::new(),
            stretches: Stretches::new(num_threads),
            caller_core,
            pinning_refused: caller_core.is_some_and(|core| Pinned::to(core).is_none()),
            process: std::process::id(),
        };
        let (report, refusals) = mpsc::channel();
        for index in 1..num_threads {
            let (shared, core, report) =
                (pool.shared.clone(), cores.get(index).copied(), report.clone());
            let worker = thread::Builder::new().name(format!("snugllm-{index}")).spawn(move || {
                let pinned = core.map(Pinned::to);
                let _ = report.send(matches!(pinned, Some(None)));
                drop(report);
                shared.serve(index);
            });
            pool.workers
                .push(worker.map_err(|source| Error::System { what: "a thread".into(), source })?);
        }
        drop(report);
        pool.pinning_refused |= refusals.iter().any(|refused| refused);
        Ok(pool)
    }

    pub fn num_threads(&self) -> usize {
        self.workers.len() + 1
    }

    pub fn pinning_refused(&self) -> bool {
        self.pinning_refused
    }

    /// Sends the workers to sleep until the next job, so that their cores are free for others.
    pub fn rest(&self) {
        self.shared.resting.store(true, Relaxed);
    }

    /// The caller's thread is not ours, so it is pinned only while the guard lives.
    pub(crate) fn pin_caller(&self) -> Option<Pinned> {
        self.caller_core.and_then(Pinned::to)
    }

    /// Has workers prefetch these bytes between jobs, when the memory bus would otherwise rest.
    pub(crate) fn warm_when_idle(&self, start: *const u8, len: usize) {
        self.shared.upcoming[0].store(start.expose_provenance(), Relaxed);
        self.shared.upcoming[1].store(len, Relaxed);
    }

    /// Calls `work(thread, items)` on runs that cover `0..num_items` once.
    ///
    /// Runs start long and shrink towards `grain.start`, so that threads stream through memory and
    /// still finish together. All but the last are multiples of it, and about `grain.end` at most.
    pub fn split(
        &mut self,
        num_items: usize,
        grain: Range<usize>,
        work: impl Fn(usize, Range<usize>) + Sync,
    ) {
        let shortest = grain.start.max(1);
        let longest = grain.end.max(shortest);
        let shares = 2 * self.num_threads() - 1;
        let end_of = |start: usize| {
            let len = ((num_items - start) / shares).clamp(shortest, longest);
            num_items.min(start + len.next_multiple_of(shortest))
        };
        let next = AtomicUsize::new(0);
        let claim = |thread| {
            while let Ok(start) =
                next.fetch_update(Relaxed, Relaxed, |at| (at < num_items).then(|| end_of(at)))
            {
                work(thread, start..end_of(start));
            }
        };
        if self.workers.is_empty() || num_items <= shortest {
            claim(0);
        } else {
            self.share(&|thread, _| claim(thread));
        }
    }

    /// As `split`, for items that cost less if they follow their neighbour: see `Stretches`.
    pub(crate) fn stream(
        &mut self,
        num_items: usize,
        grain: Range<usize>,
        work: impl Fn(usize, Run) + Sync,
    ) {
        if self.workers.is_empty() || num_items <= grain.start {
            return work(0, Run { items: 0..num_items, stretch: 0..num_items });
        }
        self.stretches.deal(num_items);
        self.share(&|thread, stretches| stretches.runs(thread, &grain, |run| work(thread, run)));
    }

    /// Runs `job` here, and on each worker that turns up before it ends.
    fn share(&mut self, job: &(dyn Fn(usize, &Stretches) + Sync)) {
        let (shared, stretches) = (&*self.shared, &self.stretches);
        let job: Job = &|thread| job(thread, stretches);
        // SAFETY: the last job is closed and empty, so nobody reads the cell. The borrow outlives
        // its use, because this function does not return or unwind while a worker is in the job.
        unsafe { *shared.job.get() = std::mem::transmute::<Job, Job<'static>>(job) };
        shared.resting.store(false, Relaxed);
        shared.state.fetch_add(JOB + OPEN, SeqCst);
        if shared.num_asleep.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));
        shared.state.fetch_sub(OPEN, Relaxed);
        let mut patience = if shared.spin.is_zero() { 0 } else { 4096 };
        while shared.state.load(Acquire) & JOINED != 0 {
            if patience > 0 {
                patience -= 1;
                std::hint::spin_loop();
            } else {
                thread::yield_now();
            }
        }
        let worker_panicked = shared.panicked.swap(false, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!worker_panicked, "a worker thread panicked");
    }
}

impl Crew for Pool {
    fn num_threads(&self) -> usize {
        self.num_threads()
    }

    fn share_out(&mut self, count: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        self.split(count, 1..usize::MAX, |_, run| work(run));
    }

    fn rest(&self) {
        self.rest();
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let (mut last_job, mut last_start, mut unwarmed) = (0, 0, 0..0);
        while let Some(state) = self.await_job(last_job, &mut unwarmed) {
            if self.state.compare_exchange(state, state + 1, Acquire, Relaxed).is_ok() {
                last_job = state / JOB;
                // SAFETY: we joined while the job was open, so the caller keeps it alive.
                let job = unsafe { *self.job.get() };
                if catch_unwind(AssertUnwindSafe(|| job(index))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                let [start, len] = [0, 1].map(|at| self.upcoming[at].load(Relaxed));
                self.state.fetch_sub(1, Release);
                if start != last_start {
                    // About where this worker's stretch will begin.
                    let skipped = len / self.num_threads * index;
                    let first = start.saturating_add(skipped);
                    unwarmed = first..first.saturating_add(MOST_WARMED_BYTES.min(len - skipped));
                    last_start = start;
                }
            }
        }
    }

    /// The state of an open job other than `last_job`, or `None` once the pool stops.
    fn await_job(&self, last_job: u64, unwarmed: &mut Range<usize>) -> Option<u64> {
        let fresh = || {
            Some(self.state.load(SeqCst))
                .filter(|state| state & OPEN != 0 && state / JOB != last_job)
        };
        let mut idle_since = None;
        while !self.stop.load(SeqCst) {
            for _ in 0..64 {
                if let Some(state) = fresh() {
                    return Some(state);
                }
                if Range::is_empty(unwarmed) {
                    std::hint::spin_loop();
                } else {
                    let first = std::ptr::with_exposed_provenance::<u8>(unwarmed.start);
                    (0..WARMED_STEP_BYTES)
                        .step_by(64)
                        .for_each(|at| prefetch_outer(first.wrapping_add(at)));
                    unwarmed.start += WARMED_STEP_BYTES;
                }
            }
            let has_spun = idle_since.get_or_insert_with(Instant::now).elapsed() >= self.spin;
            if has_spun || self.resting.load(Relaxed) {
                // Either the caller sees us asleep and unparks us, or we see its job.
                self.num_asleep.fetch_add(1, SeqCst);
                if fresh().is_none() {
                    thread::park();
                }
                self.num_asleep.fetch_sub(1, SeqCst);
                idle_since = None;
            }
        }
        None
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            // A forked child has no workers to wait for.
            if self.process == std::process::id() {
                worker.thread().unpark();
                let _ = worker.join();
            } else {
                std::mem::forget(worker);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_visited_once() {
        for (num_threads, spin) in [(1, true), (2, true), (5, false)] {
            let mut pool = Pool::new(num_threads, &[], spin).unwrap();
            for num_items in 0..200 {
                let visits: Vec<_> = (0..num_items).map(|_| AtomicUsize::new(0)).collect();
                pool.split(num_items, 2..9, |thread, items| {
                    assert!(thread < num_threads && items.start % 2 == 0);
                    visits[items].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
                });
                assert!(visits.iter().all(|count| count.load(Relaxed) == 1));
                pool.stream(num_items, 2..9, |thread, Run { items, stretch }| {
                    assert!(thread < num_threads);
                    assert!(stretch.start <= items.start && items.end <= stretch.end);
                    visits[items].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
                });
                assert!(visits.iter().all(|count| count.load(Relaxed) == 2));
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_survives() {
        let mut pool = Pool::new(3, &[], true).unwrap();
        let failing =
            AssertUnwindSafe(|| pool.split(64, 1..1, |_, items| assert_ne!(items.start, 40)));
        assert!(catch_unwind(failing).is_err());
        let total = AtomicUsize::new(0);
        pool.split(64, 1..1, |_, items| _ = total.fetch_add(items.len(), Relaxed));
        assert_eq!(total.into_inner(), 64);
    }

    #[test]
    fn a_core_that_cannot_be_used_is_reported() {
        assert!(Pool::new(2, &[100_000, 100_001], true).unwrap().pinning_refused());
        assert!(!Pool::new(2, &[], true).unwrap().pinning_refused());
    }
}
