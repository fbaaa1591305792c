//! Decides which encoder outputs the caller keeps. The rows themselves never come here.

use std::collections::HashMap;

use lru::LruCache;

use crate::{Digest, MediaItem, OutputId};

/// The row count is part of the key, so that a reused digest cannot cause a read out of bounds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct OutputKey {
    pub digest: Digest,
    num_rows: usize,
}

impl OutputKey {
    pub fn of(item: &MediaItem) -> Self {
        Self { digest: item.key, num_rows: item.num_rows() }
    }
}

#[derive(Debug)]
struct Pinned {
    id: OutputId,
    num_pins: usize,
}

#[derive(Debug)]
struct Idle {
    id: OutputId,
    last_used: f64,
}

#[derive(Debug)]
pub(super) struct EncoderCache {
    capacity_rows: usize,
    pinned: HashMap<OutputKey, Pinned>,
    pinned_rows: usize,
    idle: LruCache<OutputKey, Idle>,
    idle_rows: usize,
    next_id: OutputId,
    /// Those that the caller has not been told of.
    pub evicted: Vec<OutputId>,
}

impl EncoderCache {
    pub fn new(capacity_rows: usize) -> Self {
        Self {
            capacity_rows,
            pinned: HashMap::new(),
            pinned_rows: 0,
            idle: LruCache::unbounded(),
            idle_rows: 0,
            next_id: 0,
            evicted: Vec::new(),
        }
    }

    pub fn num_rows(&self) -> usize {
        self.pinned_rows + self.idle_rows
    }

    pub fn contains(&self, key: &OutputKey) -> bool {
        self.pinned.contains_key(key) || self.idle.contains(key)
    }

    pub fn pinned_id(&self, key: &OutputKey) -> Option<OutputId> {
        self.pinned.get(key).map(|entry| entry.id)
    }

    /// The output's id and whether it must be computed, or `None` if other pins leave no room.
    pub fn pin(&mut self, key: OutputKey) -> Option<(OutputId, bool)> {
        if let Some(entry) = self.pinned.get_mut(&key) {
            entry.num_pins += 1;
            return Some((entry.id, false));
        }
        if key.num_rows > self.capacity_rows - self.pinned_rows {
            return None;
        }
        let kept = self.take_idle(&key);
        while key.num_rows > self.capacity_rows - self.num_rows() {
            self.evict_oldest();
        }
        let id = kept.unwrap_or_else(|| {
            self.next_id += 1;
            self.next_id
        });
        self.pinned.insert(key, Pinned { id, num_pins: 1 });
        self.pinned_rows += key.num_rows;
        Some((id, kept.is_none()))
    }

    pub fn unpin(&mut self, key: OutputKey, now: f64) {
        let Some(entry) = self.pinned.get_mut(&key) else {
            return;
        };
        entry.num_pins -= 1;
        if entry.num_pins == 0 {
            let id = entry.id;
            self.pinned.remove(&key);
            self.pinned_rows -= key.num_rows;
            self.idle.put(key, Idle { id, last_used: now });
            self.idle_rows += key.num_rows;
        }
    }

    /// Evicts one output, unless it is pinned.
    pub fn evict(&mut self, key: &OutputKey) {
        let id = self.take_idle(key);
        self.evicted.extend(id);
    }

    pub fn evict_idle(&mut self, cutoff: f64) {
        while self.idle_since().is_some_and(|time| time <= cutoff) {
            self.evict_oldest();
        }
    }

    pub fn idle_since(&self) -> Option<f64> {
        self.idle.peek_lru().map(|(_, entry)| entry.last_used)
    }

    fn evict_oldest(&mut self) {
        if let Some((&key, _)) = self.idle.peek_lru() {
            self.evict(&key);
        }
    }

    fn take_idle(&mut self, key: &OutputKey) -> Option<OutputId> {
        let entry = self.idle.pop(key)?;
        self.idle_rows -= key.num_rows;
        Some(entry.id)
    }
}
