//! Moves a sequence's block tables in step across all groups.

use super::pool::BlockPool;
use super::{Attention, BlockId, KvGroup, NO_BLOCK, PoolStats};
use crate::Digest;

/// One sequence's blocks in one group. Entry `i` holds the positions from `i * block_size`.
#[derive(Debug, Default)]
struct Table {
    blocks: Vec<BlockId>,
    /// The entries before this are `NO_BLOCK`.
    first_held: usize,
}

/// A running sequence's blocks.
#[derive(Debug, Default)]
pub(crate) struct Holding {
    tables: Vec<Table>,
    /// Leading blocks that came from the prefix cache or have been offered to it.
    num_published: usize,
}

impl Holding {
    pub fn table(&self, group: usize) -> &[BlockId] {
        self.tables.get(group).map_or(&[], |table| &table.blocks)
    }

    /// Each block that it holds, after its group.
    pub fn blocks(&self) -> impl Iterator<Item = (usize, BlockId)> {
        self.tables.iter().enumerate().flat_map(|(group, table)| {
            table.blocks[table.first_held..].iter().map(move |&id| (group, id))
        })
    }
}

/// What a sequence starts with.
pub(crate) struct Start {
    pub holding: Holding,
    pub num_cached_tokens: usize,
    /// The slots that its encoder must fill, unless they were cached or there are none.
    pub cross_slots: Option<Vec<i32>>,
}

#[derive(Debug)]
struct Group {
    attention: Attention,
    pool: BlockPool,
}

#[derive(Debug)]
pub(crate) struct KvCache {
    groups: Vec<Group>,
    block_size: usize,
    max_chunk: usize,
    /// The latest time that the caller has told of.
    pub now: f64,
}

impl KvCache {
    pub fn new(groups: &[KvGroup], block_size: usize, max_chunk: usize) -> Self {
        let group = |each: &KvGroup| Group {
            attention: each.attention,
            pool: BlockPool::new(each.num_blocks, each.max_cached_blocks),
        };
        Self { groups: groups.iter().map(group).collect(), block_size, max_chunk, now: 0.0 }
    }

    /// Takes the cached blocks of a new sequence, if there is room to compute all `num_tokens`.
    ///
    /// `hashes` are those of the leading blocks that may come from the cache. `root` names its
    /// cross-attention keys, or is `None` if they are not to be shared.
    pub fn start(
        &mut self,
        hashes: &[Digest],
        root: Option<&Digest>,
        num_tokens: usize,
    ) -> Option<Start> {
        let block_size = self.block_size;
        let num_hits = self.longest_hit(hashes);
        let mut tables = Vec::with_capacity(self.groups.len());
        for Group { attention, pool } in &self.groups {
            let peak = attention.blocks_needed(block_size, num_tokens, self.max_chunk, 1);
            let (table, final_len) = if attention.is_cross() {
                let find = |index| pool.find(&cross_hash(root?, index));
                let blocks: Option<Vec<_>> = (0..peak).map(find).collect();
                let table = Table { blocks: blocks.unwrap_or_default(), first_held: 0 };
                (table, peak)
            } else {
                let first_held = attention.first_visible(num_hits * block_size) / block_size;
                let mut blocks = vec![NO_BLOCK; first_held];
                let hits = &hashes[first_held..num_hits];
                blocks.extend(hits.iter().filter_map(|hash| pool.find(hash)));
                (Table { blocks, first_held }, num_tokens.div_ceil(block_size))
            };
            let held = &table.blocks[table.first_held..];
            let revived = held.iter().filter(|&&id| !pool.is_used(id)).count();
            if (revived + final_len - table.blocks.len()).min(peak) > pool.available() {
                return None;
            }
            tables.push(table);
        }

        let mut cross_slots = None;
        for (Group { attention, pool }, table) in self.groups.iter_mut().zip(&mut tables) {
            for &id in &table.blocks[table.first_held..] {
                pool.share(id);
            }
            if let Attention::Cross(num_keys) = *attention
                && table.blocks.is_empty()
            {
                for index in 0..num_keys.div_ceil(block_size) {
                    let id = pool.allocate();
                    table.blocks.push(id);
                    if let Some(root) = root {
                        pool.publish(id, cross_hash(root, index));
                    }
                }
                cross_slots = Some(slots(&table.blocks, block_size, 0..num_keys).collect());
            }
        }
        Some(Start {
            holding: Holding { tables, num_published: num_hits },
            num_cached_tokens: num_hits * block_size,
            cross_slots,
        })
    }

    /// Whether all the cross-attention keys that `root` names are cached.
    pub fn has_cross_keys(&self, root: &Digest) -> bool {
        self.groups.iter().all(|Group { attention, pool }| match *attention {
            Attention::Cross(num_keys) => (0..num_keys.div_ceil(self.block_size))
                .all(|index| pool.find(&cross_hash(root, index)).is_some()),
            _ => true,
        })
    }

    /// The most leading blocks after which every group has all that the next query sees.
    pub fn longest_hit(&self, hashes: &[Digest]) -> usize {
        let mut length = hashes.len();
        loop {
            let before = length;
            for Group { attention, pool } in &self.groups {
                let first = |length| attention.first_visible(length * self.block_size);
                let mut index = if attention.is_cross() { 0 } else { length };
                while index > first(length) / self.block_size {
                    index -= 1;
                    if pool.find(&hashes[index]).is_none() {
                        length = index;
                    }
                }
            }
            // A shorter prefix moves the windows, so the groups that agreed must look again.
            if length == before {
                return length;
            }
        }
    }

    pub fn can_grow(&self, holding: &Holding, num_tokens: usize) -> bool {
        self.can_spare(holding, num_tokens, 0)
    }

    /// Whether it can grow, and take none of each pool's last `num_kept` blocks.
    pub fn can_spare(&self, holding: &Holding, num_tokens: usize, num_kept: usize) -> bool {
        let length = num_tokens.div_ceil(self.block_size);
        let mut pairs = self.groups.iter().zip(&holding.tables);
        pairs.all(|(group, table)| {
            let spare = group.pool.available().saturating_sub(num_kept);
            group.attention.is_cross() || length <= table.blocks.len() + spare
        })
    }

    /// Lets go of the blocks after those of the first `num_tokens`. None of them is published.
    pub fn truncate(&mut self, holding: &mut Holding, num_tokens: usize) {
        let length = num_tokens.div_ceil(self.block_size);
        for (group, table) in self.groups.iter_mut().zip(&mut holding.tables) {
            if !group.attention.is_cross() && length < table.blocks.len() {
                table.blocks.drain(length..).for_each(|id| group.pool.let_go(id, self.now));
            }
        }
    }

    /// Adds the blocks for `positions`, which `can_grow` allowed, and appends their slots.
    pub fn grow(
        &mut self,
        holding: &mut Holding,
        positions: std::ops::Range<usize>,
        group_slots: &mut [Vec<i32>],
    ) {
        let length = positions.end.div_ceil(self.block_size);
        let pairs = self.groups.iter_mut().zip(&mut holding.tables);
        for ((group, table), out) in pairs.zip(group_slots) {
            if !group.attention.is_cross() {
                table.blocks.resize_with(length, || group.pool.allocate());
                out.extend(slots(&table.blocks, self.block_size, positions.clone()));
            }
        }
    }

    /// Offers the prefix cache the leading blocks, one for each hash.
    ///
    /// With `replace`, a block takes the place of an unused one with the same content.
    pub fn publish(&mut self, holding: &mut Holding, hashes: &[Digest], replace: bool) {
        for (index, hash) in hashes.iter().enumerate().skip(holding.num_published) {
            for (group, table) in self.groups.iter_mut().zip(&holding.tables) {
                if !group.attention.is_cross() && index >= table.first_held {
                    let twin = replace.then(|| group.pool.find(hash)).flatten();
                    if let Some(twin) = twin.filter(|&id| !group.pool.is_used(id)) {
                        group.pool.unpublish(twin);
                    }
                    group.pool.publish(table.blocks[index], *hash);
                }
            }
            holding.num_published = index + 1;
        }
    }

    /// Withdraws the blocks from the one that holds `position`. `None` withdraws every block.
    pub fn unpublish(&mut self, holding: &Holding, position: Option<usize>) {
        let first = position.map_or(0, |position| position / self.block_size);
        for (group, table) in self.groups.iter_mut().zip(&holding.tables) {
            if position.is_none() || !group.attention.is_cross() {
                for &id in table.blocks.iter().skip(first.max(table.first_held)) {
                    group.pool.unpublish(id);
                }
            }
        }
    }

    /// Makes sure that no lookup finds a block, whoever holds it.
    pub fn withdraw(&mut self, group: usize, id: BlockId) {
        self.groups[group].pool.unpublish(id);
    }

    /// Lets go of the blocks that no query from `position` onwards sees.
    pub fn slide(&mut self, holding: &mut Holding, position: usize) {
        for (group, table) in self.groups.iter_mut().zip(&mut holding.tables) {
            let first_visible = group.attention.first_visible(position);
            while (table.first_held + 1) * self.block_size <= first_visible {
                let id = std::mem::replace(&mut table.blocks[table.first_held], NO_BLOCK);
                group.pool.let_go(id, self.now);
                table.first_held += 1;
            }
        }
    }

    pub fn free(&mut self, holding: Holding) {
        for (group, table) in self.groups.iter_mut().zip(holding.tables) {
            // Last first, so that a prefix outlives what follows it.
            for &id in table.blocks[table.first_held..].iter().rev() {
                group.pool.let_go(id, self.now);
            }
        }
    }

    pub fn unpublish_all(&mut self) {
        for group in &mut self.groups {
            group.pool.unpublish_all();
        }
    }

    pub fn release(&mut self, cutoff: f64) -> Vec<Vec<BlockId>> {
        let groups = self.groups.iter_mut();
        groups.map(|group| group.pool.release(cutoff)).collect()
    }

    pub fn idle_since(&self) -> Option<f64> {
        let times = self.groups.iter().filter_map(|each| each.pool.idle_since());
        times.reduce(f64::min)
    }

    pub fn stats(&self) -> Vec<PoolStats> {
        self.groups.iter().map(|group| group.pool.stats()).collect()
    }
}

fn cross_hash(root: &Digest, index: usize) -> Digest {
    Digest::of(&[&root.0, &(index as u64).to_le_bytes()])
}

fn slots(
    table: &[BlockId],
    block_size: usize,
    positions: std::ops::Range<usize>,
) -> impl Iterator<Item = i32> {
    positions.map(move |at| table[at / block_size] * block_size as i32 + (at % block_size) as i32)
}
