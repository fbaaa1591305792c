//! One group's reference-counted blocks, and the prefix cache over them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::BlockId;
use crate::Digest;

/// How one group's blocks are spent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The ceiling.
    pub num_blocks: usize,
    /// Held by sequences.
    pub used: usize,
    /// Held only by the prefix cache.
    pub cached: usize,
    /// Handed out and not released since: used, cached or free.
    pub resident: usize,
}

#[derive(Debug, Default)]
struct Block {
    references: u32,
    hash: Option<Digest>,
    /// Its key in `cached`, while it is there.
    tick: u64,
    last_used: f64,
}

/// A block without references is in exactly one of `cached`, `free` and `released`.
#[derive(Debug, Default)]
pub(crate) struct BlockPool {
    capacity: usize,
    max_cached: usize,
    /// Reaches only as far as the highest resident block.
    blocks: Vec<Block>,
    by_hash: HashMap<Digest, BlockId>,
    /// Least recently used first.
    cached: BTreeMap<u64, BlockId>,
    /// Holding nothing, with their pages still resident.
    free: BTreeSet<BlockId>,
    released: BTreeSet<BlockId>,
    tick: u64,
}

impl BlockPool {
    pub fn new(capacity: usize, max_cached: usize) -> Self {
        Self { capacity, max_cached, ..Self::default() }
    }

    pub fn stats(&self) -> PoolStats {
        let resident = self.blocks.len() - self.released.len();
        PoolStats {
            num_blocks: self.capacity,
            used: resident - self.free.len() - self.cached.len(),
            cached: self.cached.len(),
            resident,
        }
    }

    pub fn available(&self) -> usize {
        self.capacity - self.stats().used
    }

    /// Takes one of the `available` blocks.
    pub fn allocate(&mut self) -> BlockId {
        let untouched = self.capacity - self.blocks.len() + self.released.len();
        if self.free.is_empty() && untouched == 0 {
            self.evict_oldest();
        }
        let reused = self.free.pop_first().or_else(|| self.released.pop_first());
        let id = reused.unwrap_or_else(|| {
            debug_assert!(self.blocks.len() < self.capacity);
            self.blocks.push(Block::default());
            (self.blocks.len() - 1) as BlockId
        });
        self.blocks[id as usize].references = 1;
        id
    }

    pub fn find(&self, hash: &Digest) -> Option<BlockId> {
        self.by_hash.get(hash).copied()
    }

    /// Blocks that `find` can return, used or not.
    pub fn num_published(&self) -> usize {
        self.by_hash.len()
    }

    /// Rises each time that a block is left to the cache.
    pub fn tick(&self) -> u64 {
        self.tick
    }

    /// When the block that would be evicted first was left to the cache.
    pub fn oldest_tick(&self) -> Option<u64> {
        self.cached.keys().next().copied()
    }

    pub fn is_used(&self, id: BlockId) -> bool {
        self.blocks[id as usize].references > 0
    }

    /// Adds a reference to a block that `find` returned.
    pub fn share(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.references == 0 {
            self.cached.remove(&block.tick);
        }
        block.references += 1;
    }

    pub fn let_go(&mut self, id: BlockId, now: f64) {
        let block = &mut self.blocks[id as usize];
        block.references -= 1;
        if block.references > 0 {
            return;
        }
        block.last_used = now;
        if block.hash.is_none() {
            self.free.insert(id);
            return;
        }
        self.tick += 1;
        block.tick = self.tick;
        self.cached.insert(self.tick, id);
        if self.cached.len() > self.max_cached {
            self.evict_oldest();
        }
    }

    /// Lets `find` return a used block, unless another with that content is there already.
    pub fn publish(&mut self, id: BlockId, hash: Digest) {
        if let Entry::Vacant(entry) = self.by_hash.entry(hash) {
            entry.insert(id);
            self.blocks[id as usize].hash = Some(hash);
        }
    }

    /// Stops `find` from returning a block. One that only the cache held becomes free.
    pub fn unpublish(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if let Some(hash) = block.hash.take() {
            self.by_hash.remove(&hash);
            if block.references == 0 {
                self.cached.remove(&block.tick);
                self.free.insert(id);
            }
        }
    }

    pub fn unpublish_all(&mut self) {
        self.free.extend(std::mem::take(&mut self.cached).into_values());
        self.by_hash = HashMap::new();
        self.blocks.iter_mut().for_each(|block| block.hash = None);
    }

    pub fn idle_since(&self) -> Option<f64> {
        let idle = self.free.iter().chain(self.cached.values().next());
        idle.map(|&id| self.last_used(id)).reduce(f64::min)
    }

    /// Returns, in rising order, the blocks that have lain unused since `cutoff` or earlier.
    pub fn release(&mut self, cutoff: f64) -> Vec<BlockId> {
        while (self.cached.values().next()).is_some_and(|&id| self.last_used(id) <= cutoff) {
            self.evict_oldest();
        }
        let free = self.free.iter().copied();
        let idle: Vec<_> = free.filter(|&id| self.last_used(id) <= cutoff).collect();
        if idle.is_empty() {
            return idle;
        }
        for id in &idle {
            self.free.remove(id);
            self.released.insert(*id);
        }
        while self.released.remove(&(self.blocks.len() as BlockId - 1)) {
            self.blocks.pop();
        }
        self.blocks.shrink_to_fit();
        self.by_hash.shrink_to_fit();
        idle
    }

    fn last_used(&self, id: BlockId) -> f64 {
        self.blocks[id as usize].last_used
    }

    pub fn evict_oldest(&mut self) {
        if let Some((_, &id)) = self.cached.first_key_value() {
            self.unpublish(id);
        }
    }
}
