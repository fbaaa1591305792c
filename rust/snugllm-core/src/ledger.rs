//! Memory that work reserves before it allocates.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// How one of a [`Ledger`]'s pools is spent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// The ceiling.
    pub capacity_bytes: usize,
    /// Held by claims now.
    pub used_bytes: usize,
    /// The most that claims have held at once.
    pub peak_bytes: usize,
}

/// Why a [`Claim`] could not grow. It holds what it held before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{needed_bytes} bytes are needed, and {free_bytes} of {limit_bytes} are free for them")]
#[non_exhaustive]
pub struct Shortage {
    /// What the claim would have held.
    pub needed_bytes: usize,
    /// What other claims leave of the limit.
    pub free_bytes: usize,
    /// The pool's capacity, less the headroom that was asked for.
    pub limit_bytes: usize,
}

impl Shortage {
    /// Whether the claim would fit once others have been given back.
    pub fn is_passing(&self) -> bool {
        self.needed_bytes <= self.limit_bytes
    }
}

type Pool = Arc<Mutex<PoolUsage>>;

fn lock(pool: &Pool) -> MutexGuard<'_, PoolUsage> {
    // No update can panic half way.
    pool.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Named pools of bytes, which the claims on them never pass. Clones share the pools.
///
/// ```
/// use snugllm_core::Ledger;
///
/// let ledger = Ledger::new([("queue", 100)]);
/// let (mut first, mut second) = (ledger.claim("queue").unwrap(), ledger.claim("queue").unwrap());
/// first.grow(70, 0).unwrap();
/// assert!(second.grow(40, 0).unwrap_err().is_passing());
/// drop(first);
/// second.grow(40, 0).unwrap();
/// ```
#[derive(Debug, Clone)]
pub struct Ledger {
    pools: BTreeMap<String, Pool>,
}

impl Ledger {
    /// A ledger with these pools' names and capacities, and nothing claimed.
    pub fn new<Name: Into<String>>(pools: impl IntoIterator<Item = (Name, usize)>) -> Self {
        let pool = |(name, capacity_bytes): (Name, usize)| {
            (name.into(), Arc::new(PoolUsage { capacity_bytes, ..PoolUsage::default() }.into()))
        };
        Self { pools: pools.into_iter().map(pool).collect() }
    }

    /// An empty claim on a pool. `None` if there is no pool of that name.
    pub fn claim(&self, pool: &str) -> Option<Claim> {
        Some(Claim { pool: self.pools.get(pool)?.clone(), held_bytes: 0 })
    }

    /// Each pool's name and state.
    pub fn usage(&self) -> impl Iterator<Item = (&str, PoolUsage)> {
        self.pools.iter().map(|(name, pool)| (name.as_str(), *lock(pool)))
    }
}

/// One holder's share of a pool. Dropping it gives the share back.
#[derive(Debug)]
pub struct Claim {
    pool: Pool,
    held_bytes: usize,
}

impl Claim {
    /// Its size.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Takes `bytes` more, if that leaves `headroom_bytes` of the pool free for others.
    ///
    /// # Errors
    /// A [`Shortage`] if it does not.
    pub fn grow(&mut self, bytes: usize, headroom_bytes: usize) -> Result<(), Shortage> {
        let mut pool = lock(&self.pool);
        let limit_bytes = pool.capacity_bytes.saturating_sub(headroom_bytes);
        let free_bytes = limit_bytes.saturating_sub(pool.used_bytes - self.held_bytes);
        let needed_bytes = self.held_bytes.checked_add(bytes);
        if bytes > 0 && needed_bytes.is_none_or(|needed| needed > free_bytes) {
            let needed_bytes = needed_bytes.unwrap_or(usize::MAX);
            return Err(Shortage { needed_bytes, free_bytes, limit_bytes });
        }
        self.held_bytes += bytes;
        pool.used_bytes += bytes;
        pool.peak_bytes = pool.peak_bytes.max(pool.used_bytes);
        Ok(())
    }

    /// Gives back `bytes`, or all that it holds if that is less.
    pub fn shrink(&mut self, bytes: usize) {
        let bytes = bytes.min(self.held_bytes);
        self.held_bytes -= bytes;
        lock(&self.pool).used_bytes -= bytes;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shrink(self.held_bytes);
    }
}
