//! Owns one model's weights, KV cache, arena and threads, and runs its programs.

mod adapting;
mod arena;
mod batch;
mod foresight;
mod frame;
mod run;

use std::time::{Duration, Instant};

use arena::Arena;
pub use batch::Batch;
use foresight::Foresight;
use frame::Frame;
use run::Run;
use snugllm_store::Store;

use crate::attention::cache::KvCache;
use crate::error::ensure;
use crate::program::{Checked, Program};
use crate::recurrent::slots::StateSlots;
use crate::weights::Weights;
use crate::{Adapter, Error, Format, Isa, KvGroup, Panels, Pool, Result, Slab};

/// What one run of a program reads. Each list follows the program's own.
#[derive(Clone, Copy, Default)]
pub struct Inputs<'a> {
    pub row_counts: &'a [usize],
    pub floats: &'a [&'a [f32]],
    pub indices: &'a [&'a [i32]],
    /// Needed by paged attention alone.
    pub batch: Batch<'a>,
}

/// How a run calls back. Failing with [`Error::Stopped`] ends the run.
pub trait Hooks {
    /// Performs the collective at `op` on packed rows.
    fn exchange(&mut self, op: usize, _x: Vec<f32>) -> Result<Vec<f32>> {
        Err(Error::Op { op, reason: "a collective needs other ranks".into() })
    }

    /// Whether to go op by op, and call `observe` after each.
    fn observing(&self) -> bool {
        false
    }

    fn observe(&mut self, _op: usize, _took: Duration, _result: Vec<f32>) -> Result<()> {
        Ok(())
    }
}

impl Hooks for () {}

/// Bytes that have been written and not given back.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub weights_bytes: usize,
    /// With the slots of recurrent state.
    pub kv_cache_bytes: usize,
    /// The most that a run has laid out since the arena was last given back.
    pub arena_bytes: usize,
}

pub struct Executor {
    isa: Isa,
    pool: Pool,
    weights: Weights,
    caches: Vec<KvCache>,
    states: StateSlots,
    programs: Vec<Checked>,
    arena: Arena,
    foresight: Foresight,
}

impl Executor {
    /// Reserves room for `matrix_bytes` of packed matrices and for the KV groups. Commits none.
    pub fn new(isa: Isa, pool: Pool, matrix_bytes: usize, groups: &[KvGroup]) -> Result<Self> {
        let caches = groups.iter().map(|&group| KvCache::new(group)).collect::<Result<_>>()?;
        Ok(Self {
            isa,
            pool,
            weights: Weights::reserve(matrix_bytes)?,
            caches,
            states: StateSlots::reserve(0, 0)?,
            programs: Vec::new(),
            arena: Arena::default(),
            foresight: Foresight::default(),
        })
    }

    /// Reserves room for recurrent state, in place of any before. Commits none.
    pub fn reserve_states(&mut self, num_slots: usize, slot_floats: usize) -> Result<()> {
        self.states = StateSlots::reserve(num_slots, slot_floats)?;
        Ok(())
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    /// Adds `[outputs, inputs]` zeros, to be filled by `write_rows`.
    ///
    /// With an `order`, stored column `j` multiplies input `order[j]`.
    pub fn add_matrix(
        &mut self,
        format: Format,
        shape: [usize; 2],
        order: Option<Vec<u32>>,
    ) -> Result<usize> {
        self.weights.add_matrix(format, shape, order, None)
    }

    /// Takes the extents that `add_stored_matrix` then refers to.
    pub fn attach(&mut self, store: Store) -> Result<()> {
        ensure!(self.weights.store.is_none(), "an executor has one store");
        self.weights.store = Some(store);
        Ok(())
    }

    /// Lets paged weights use the memory of KV blocks and state slots until those are written, and
    /// what runs leave of the `arena_bytes` that the longest step takes. It also makes way for
    /// `Pager::borrow_spare`.
    pub fn lend_idle_memory(&mut self, arena_bytes: usize, most_spare_bytes: usize) -> Result<()> {
        if let Some(pager) = self.weights.pager() {
            let caches = idle_cache_bytes(&self.caches, &self.states, &[]);
            pager.allow_borrowing(caches.saturating_add(arena_bytes + most_spare_bytes))?;
            self.arena.lent_bytes = arena_bytes;
        }
        Ok(())
    }

    pub fn store(&self) -> Option<&Store> {
        self.weights.store.as_ref()
    }

    /// Adds the matrix whose panels start at byte `start` of an extent.
    pub fn add_stored_matrix(
        &mut self,
        format: Format,
        shape: [usize; 2],
        order: Option<Vec<u32>>,
        (extent, start): (usize, usize),
    ) -> Result<usize> {
        self.weights.add_matrix(format, shape, order, Some((extent, start)))
    }

    /// Shares a matrix that is in memory. It can no longer be written.
    pub fn panels(&mut self, matrix: usize) -> Result<Panels> {
        let panels = self.weights.matrices.get_mut(matrix).and_then(|matrix| matrix.freeze());
        panels.ok_or_else(|| Error::Invalid(format!("there is no matrix {matrix} in memory")))
    }

    pub fn write_rows(&mut self, matrix: usize, slab: Slab) -> Result<()> {
        ensure!(matrix < self.weights.matrices.len(), "there is no matrix {matrix}");
        self.weights.matrices[matrix].write_rows(&mut self.pool, slab)
    }

    pub fn add_vector(&mut self, values: Vec<f32>) -> usize {
        self.weights.vectors.push(values);
        self.weights.vectors.len() - 1
    }

    /// Fills or empties a slot. Slots count from 1.
    pub fn set_adapter(&mut self, slot: usize, adapter: Option<Adapter>) {
        let slots = &mut self.weights.adapters;
        slots.resize_with(slots.len().max(slot + 1), || None);
        slots[slot] = adapter;
    }

    /// Checks the program against the weights added so far.
    pub fn add_program(&mut self, program: Program) -> Result<usize> {
        self.programs.push(program.check(&self.weights, &self.caches)?);
        Ok(self.programs.len() - 1)
    }

    /// Runs a program. `out` must be exactly as large as its output.
    pub fn run(
        &mut self,
        program: usize,
        inputs: Inputs,
        out: &mut [f32],
        hooks: &mut dyn Hooks,
    ) -> Result<()> {
        ensure!(program < self.programs.len(), "there is no program {program}");
        self.weights.recheck()?;
        let program = &self.programs[program];
        let frame = Frame::lay_out(program, &inputs, out, self.pool.num_threads())?;
        let (arena, idle_arena_bytes) = self.arena.take(frame.bytes())?;
        if let Some(pager) = self.weights.pager() {
            pager.borrow(idle_arena_bytes + idle_cache_bytes(&self.caches, &self.states, &[]));
        }
        let _pinned = self.pool.pin_caller();
        let (views, private, shared) = frame.bind(arena);
        let context =
            crate::kernels::Context { isa: self.isa, pool: &mut self.pool, private, shared };
        let mut run = Run::new(
            context,
            &self.weights,
            &mut self.caches,
            &mut self.states,
            views,
            inputs,
            &mut self.foresight,
        );
        run.idle_arena_bytes = idle_arena_bytes;
        let observing = hooks.observing();
        for (index, needs) in program.needs.iter().enumerate() {
            let started = observing.then(Instant::now);
            run.op(program, index, hooks).map_err(|error| error.in_op(index))?;
            if let Some(took) = started.map(|started| started.elapsed()) {
                let result = needs.written.first().map(|&value| run.packed(value));
                hooks.observe(index, took, result.unwrap_or_default())?;
            }
        }
        self.weights.recheck()
    }

    /// Gives the pages of KV blocks back to the OS. Their contents are lost.
    pub fn release_blocks(&mut self, group: usize, blocks: &[i32]) -> Result<()> {
        ensure!(group < self.caches.len(), "there is no KV group {group}");
        self.caches[group].release(blocks);
        Ok(())
    }

    /// The same for slots of recurrent state.
    pub fn release_states(&mut self, slots: &[i32]) {
        self.states.release(slots);
    }

    /// Gives the arena back until the next run.
    pub fn trim(&mut self) {
        self.arena.trim();
    }

    pub fn usage(&self) -> Usage {
        Usage {
            weights_bytes: self.weights.bytes(),
            kv_cache_bytes: self.caches.iter().map(KvCache::committed_bytes).sum::<usize>()
                + self.states.committed_bytes(),
            arena_bytes: self.arena.used_bytes,
        }
    }
}

/// What lies beyond the blocks and slots that have been written, or are among `state_writes`.
fn idle_cache_bytes(caches: &[KvCache], states: &StateSlots, state_writes: &[i32]) -> usize {
    caches.iter().map(KvCache::idle_bytes).sum::<usize>() + states.idle_bytes(state_writes)
}
