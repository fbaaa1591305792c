//! Preprocessed media, in an LRU that is bounded by bytes.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lru::LruCache;

use crate::Digest;

/// Charged for each entry's key, links and allocations, so that tiny entries are bounded too.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// Room in a [`MediaCache`], and the bytes to fill. Dropping it gives the room back.
#[derive(Debug)]
pub struct Reservation {
    bytes: Vec<u8>,
    /// The cache's total, which counts these bytes for exactly as long as they exist.
    used_bytes: Arc<AtomicUsize>,
}

impl Reservation {
    fn cost(&self) -> usize {
        self.bytes.len() + ENTRY_OVERHEAD_BYTES
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let cost = self.cost();
        self.bytes = Vec::new();
        self.used_bytes.fetch_sub(cost, Ordering::SeqCst);
    }
}

impl Deref for Reservation {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Reservation {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

/// An entry's bytes, shared without a copy. The entry is pinned while any clone lives.
#[derive(Debug, Clone)]
pub struct Payload(Arc<Reservation>);

impl Payload {
    /// For the cache's own clone.
    fn is_pinned(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Deref for Payload {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// A cache's present size, and totals since the start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MediaCacheStats {
    /// Lookups that found their entry.
    pub hits: u64,
    /// Lookups that did not.
    pub misses: u64,
    /// Entries that were dropped to make room.
    pub evictions: u64,
    /// Entries now.
    pub num_entries: usize,
    /// Every live payload and reservation, with 256 bytes each for bookkeeping.
    pub used_bytes: usize,
    /// What `used_bytes` never passes.
    pub capacity_bytes: usize,
}

/// An LRU of byte payloads that never passes its capacity, even briefly.
///
/// Room is reserved before a payload exists, and the payload is then written in place.
///
/// ```
/// use snugllm_core::{Digest, MediaCache};
///
/// let mut cache = MediaCache::new(1 << 20);
/// let key = Digest::of(&[b"the file's bytes", b"max_pixels=1024"]);
///
/// let mut pixels = cache.reserve(600_000).expect("the cache is empty");
/// pixels.fill(7);
/// let pinned = cache.insert(key, pixels);
/// assert!(cache.reserve(600_000).is_none(), "an entry in use is never evicted");
///
/// drop(pinned);
/// assert_eq!(cache.get(&key).map(|payload| payload[0]), Some(7));
/// assert!(cache.reserve(600_000).is_some());
/// assert!(!cache.contains(&key));
/// ```
#[derive(Debug)]
pub struct MediaCache {
    entries: LruCache<Digest, Payload>,
    used_bytes: Arc<AtomicUsize>,
    totals: MediaCacheStats,
}

impl MediaCache {
    /// An empty cache, which takes no memory until it is filled. A capacity of 0 keeps nothing.
    pub fn new(capacity_bytes: usize) -> Self {
        Self {
            entries: LruCache::unbounded(),
            used_bytes: Arc::default(),
            totals: MediaCacheStats { capacity_bytes, ..MediaCacheStats::default() },
        }
    }

    /// Looks up an entry, and counts a hit or a miss.
    pub fn get(&mut self, key: &Digest) -> Option<Payload> {
        let found = self.entries.get(key).cloned();
        match found {
            Some(_) => self.totals.hits += 1,
            None => self.totals.misses += 1,
        }
        found
    }

    /// Whether there is such an entry. It is neither counted nor refreshed.
    pub fn contains(&self, key: &Digest) -> bool {
        self.entries.contains(key)
    }

    /// Evicts as much as needed, and returns `num_bytes` of zeros.
    ///
    /// `None`, with nothing evicted, if they cannot fit beside what is pinned or reserved. Also
    /// `None` if the system has no memory for them.
    pub fn reserve(&mut self, num_bytes: usize) -> Option<Reservation> {
        let cost = num_bytes.checked_add(ENTRY_OVERHEAD_BYTES)?;
        let room = self.totals.capacity_bytes.checked_sub(cost)?;
        let (victims, left_bytes) = self.choose_victims(room);
        if left_bytes > room {
            return None;
        }
        self.evict(&victims);
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(num_bytes).ok()?;
        bytes.resize(num_bytes, 0);
        self.used_bytes.fetch_add(cost, Ordering::SeqCst);
        Some(Reservation { bytes, used_bytes: Arc::clone(&self.used_bytes) })
    }

    /// Makes an entry of a filled reservation, in place of any that has the same key.
    ///
    /// A reservation from another cache stays charged to that one, and is not kept here.
    pub fn insert(&mut self, key: Digest, reservation: Reservation) -> Payload {
        let is_ours = Arc::ptr_eq(&reservation.used_bytes, &self.used_bytes);
        let payload = Payload(Arc::new(reservation));
        if is_ours {
            self.entries.put(key, payload.clone());
        }
        payload
    }

    /// Evicts until at most `num_bytes` are used, or only pinned entries are left.
    pub fn shrink(&mut self, num_bytes: usize) {
        let (victims, _) = self.choose_victims(num_bytes);
        self.evict(&victims);
    }

    /// Forgets every entry. A pinned one counts as used until its last [`Payload`] is dropped.
    pub fn clear(&mut self) {
        self.entries = LruCache::unbounded();
    }

    /// Its present size, and totals since the start.
    pub fn stats(&self) -> MediaCacheStats {
        MediaCacheStats {
            num_entries: self.entries.len(),
            used_bytes: self.used_bytes.load(Ordering::SeqCst),
            ..self.totals
        }
    }

    /// The oldest unpinned entries that bring the total to `target_bytes`, and the total then.
    fn choose_victims(&self, target_bytes: usize) -> (Vec<Digest>, usize) {
        // Other threads can only drop payloads meanwhile, so this errs on the high side.
        let mut left_bytes = self.used_bytes.load(Ordering::SeqCst);
        let mut victims = Vec::new();
        for (key, payload) in self.entries.iter().rev() {
            if left_bytes <= target_bytes {
                break;
            }
            if !payload.is_pinned() {
                left_bytes -= payload.0.cost();
                victims.push(*key);
            }
        }
        (victims, left_bytes)
    }

    fn evict(&mut self, victims: &[Digest]) {
        for key in victims {
            self.entries.pop(key);
        }
        self.totals.evictions += victims.len() as u64;
    }
}
