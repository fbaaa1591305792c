//! Where keys and values lie, and how they are written.
//!
//! The unit is a tile: 16 tokens of one head, as keys `[head_size][16]`, values `[16][head_size]`
//! and, for int8, 16 key scales and 16 value scales. Keys lie across lanes and values along them,
//! so both products of attention are the matrix kernel's own. Tiles are ordered
//! `[16 slots][layer][head]`: a block is contiguous, and a short sequence commits few pages.

use std::marker::PhantomData;

use crate::Result;
use crate::error::ensure;
use crate::kernels::Context;
use crate::simd::element::Storable;
use crate::simd::{LANES, Simd, dispatch, vectorized};
use crate::view::{Scratch, View};
use snugllm_store::Pages;

pub(crate) const LARGEST_HEAD: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KvType {
    F32,
    F16,
    Bf16,
    /// Unscaled, saturating at 448.
    Fp8E4m3,
    Fp8E5m2,
    /// With a scale for each token and head.
    Int8,
}

/// Evaluates `$body` with `$element` naming the [`Storable`] of a [`KvType`].
macro_rules! with_element {
    ($kind:expr, $element:ident => $body:expr) => {
        with_element!($kind, $element => $body, F32 F32, F16 F16, Bf16 Bf16, Fp8E4m3 E4m3, Fp8E5m2 E5m2, Int8 I8)
    };
    ($kind:expr, $element:ident => $body:expr, $($variant:ident $stored:ident),*) => {
        match $kind {
            $($crate::KvType::$variant => {
                type $element = $crate::simd::element::$stored;
                $body
            })*
        }
    };
}
pub(super) use with_element;

impl KvType {
    fn tile_bytes(self, head_size: usize) -> usize {
        fn of<E: Storable>(head_size: usize) -> usize {
            2 * LANES * (head_size * E::BYTES + 4 * usize::from(E::SCALED))
        }
        with_element!(self, E => of::<E>(head_size))
    }
}

/// Layers that share a block table.
#[derive(Clone, Copy, Debug)]
pub struct KvGroup {
    pub kind: KvType,
    pub num_layers: usize,
    pub num_heads: usize,
    pub head_size: usize,
    /// A multiple of 16.
    pub block_size: usize,
    pub num_blocks: usize,
    /// How many tokens a query sees, itself included.
    pub window: Option<usize>,
    /// For cross attention: how many keys every query sees.
    pub cross_tokens: Option<usize>,
}

pub(crate) struct KvCache {
    pub group: KvGroup,
    block_bytes: usize,
    pages: Pages,
    /// Whether each block has been written since its release. Grows with use.
    written: Vec<bool>,
}

impl KvCache {
    pub fn new(group: KvGroup) -> Result<Self> {
        let KvGroup { block_size, head_size, .. } = group;
        ensure!(
            block_size > 0 && block_size.is_multiple_of(LANES),
            "block_size is {block_size}, but the CPU backend needs a multiple of 16"
        );
        ensure!(
            (1..=LARGEST_HEAD).contains(&head_size),
            "attention heads of size {head_size} are not supported; the most is {LARGEST_HEAD}"
        );
        ensure!(
            group.window != Some(0) && group.cross_tokens != Some(0),
            "a query must see at least one key"
        );
        let counts = [block_size / LANES, group.num_layers, group.num_heads];
        let block_bytes =
            counts.into_iter().fold(group.kind.tile_bytes(head_size), usize::saturating_mul);
        ensure!(block_bytes > 0, "a KV group needs layers and heads");
        let pages = Pages::reserve(block_bytes.saturating_mul(group.num_blocks))?;
        Ok(Self { group, block_bytes, pages, written: Vec::new() })
    }

    pub fn layer(&self, layer: usize) -> Tiles<'_> {
        let KvGroup { kind, num_layers, num_heads, head_size, .. } = self.group;
        assert!(layer < num_layers);
        let layer_bytes = num_heads * kind.tile_bytes(head_size);
        Tiles {
            kind,
            num_heads,
            head_size,
            start: self.pages.as_ptr().wrapping_add(layer * layer_bytes),
            count: self.group.num_blocks * (self.group.block_size / LANES),
            tile_stride: num_layers * layer_bytes,
            head_stride: kind.tile_bytes(head_size),
            memory: PhantomData,
        }
    }

    /// Checks that the slots exist and differ, and counts their blocks as committed.
    pub fn claim(&mut self, slots: &[i32]) -> Result<()> {
        let mut sorted = slots.to_vec();
        sorted.sort_unstable();
        for &slot in sorted.first().into_iter().chain(sorted.last()) {
            ensure!(
                slot >= 0 && slot as usize / self.group.block_size < self.group.num_blocks,
                "slot {slot} is outside the KV cache"
            );
        }
        for pair in sorted.windows(2) {
            ensure!(pair[0] != pair[1], "two rows write to KV slot {}", pair[0]);
        }
        for slot in sorted {
            let block = slot as usize / self.group.block_size;
            if block >= self.written.len() {
                self.written.resize(block + 1, false);
            }
            self.written[block] = true;
        }
        Ok(())
    }

    pub fn release(&mut self, blocks: &[i32]) {
        self.pages.release_units(self.block_bytes, &mut self.written, blocks);
    }

    /// What lies beyond the last block that has been written.
    pub fn idle_bytes(&self) -> usize {
        let end = self.written.iter().rposition(|&written| written).map_or(0, |last| last + 1);
        self.pages.untouched_bytes(end * self.block_bytes)
    }

    pub fn committed_bytes(&self) -> usize {
        self.written.iter().filter(|&&written| written).count() * self.block_bytes
    }
}

/// One layer's tiles.
#[derive(Clone, Copy)]
pub(crate) struct Tiles<'a> {
    pub kind: KvType,
    pub num_heads: usize,
    pub head_size: usize,
    /// For each head.
    pub count: usize,
    start: *mut u8,
    tile_stride: usize,
    head_stride: usize,
    memory: PhantomData<&'a Pages>,
}

// SAFETY: an op either writes tiles, each slot of a head from one thread, or only reads them.
unsafe impl Sync for Tiles<'_> {}

impl Tiles<'_> {
    pub fn bytes_in_scratch(num_tokens: usize, width: usize) -> usize {
        8 * num_tokens.next_multiple_of(LANES) * width
    }

    /// Float tiles for keys of the shape of `keys`, with each head's together.
    pub fn in_scratch(scratch: &mut Scratch, keys: View, head_size: usize) -> Self {
        let (kind, count) = (KvType::F32, keys.rows.div_ceil(LANES));
        let start = scratch.take(Self::bytes_in_scratch(keys.rows, keys.width)).as_ptr();
        // A ragged head's last value is read as a whole vector, so what follows must not be handed
        // to another thread. This comes out of the pooled scratch that every op has.
        scratch.take(4 * LANES);
        let tile_stride = kind.tile_bytes(head_size);
        Self {
            kind,
            num_heads: keys.width / head_size,
            head_size,
            start,
            count,
            tile_stride,
            head_stride: count * tile_stride,
            memory: PhantomData,
        }
    }

    #[inline(always)]
    pub fn at(&self, tile: usize, head: usize) -> *mut u8 {
        assert!(tile < self.count && head < self.num_heads);
        self.start.wrapping_add(tile * self.tile_stride + head * self.head_stride)
    }

    /// Stores each row of `keys` and `values` at the slot that `slot_of` gives for it.
    ///
    /// No two rows may have the same slot, which `KvCache::claim` checks.
    pub fn write(
        &self,
        context: &mut Context,
        keys: View,
        values: View,
        slot_of: &(dyn Fn(usize) -> usize + Sync),
    ) {
        let (isa, size) = (context.isa, self.head_size);
        // One item is one tile's rows of one head, so threads share no cache line. A decode step's
        // items are in the order of its attention, which then finds them in the same core's cache.
        let is_first = |&row: &usize| row == 0 || slot_of(row) / LANES != slot_of(row - 1) / LANES;
        let starts = Vec::from_iter((0..keys.rows).filter(is_first).chain([keys.rows]));
        let num_items = (starts.len() - 1) * self.num_heads;
        let fewest = (512 * (starts.len() - 1)).div_ceil(keys.rows.max(1) * size);
        context.pool.stream(num_items, fewest..usize::MAX, |_, claimed| {
            for item in claimed.items {
                let (run, head) = (item / self.num_heads, item % self.num_heads);
                for row in starts[run]..starts[run + 1] {
                    let (key, value) = (&keys.row(row)[head * size..][..size], &values.row(row)[head * size..][..size]);
                    let slot = slot_of(row);
                    let (tile, lane) = (self.at(slot / LANES, head), slot % LANES);
                    // SAFETY: `at` checked the tile, and the rows have distinct slots.
                    dispatch!(isa, s => with_element!(self.kind, E => unsafe { write_token::<_, E>(s, tile, lane, key, value) }));
                }
            }
        });
    }
}

/// # Safety
/// `tile` must be a tile of `E` for heads as long as `key` and `value`, and `lane` below 16.
unsafe fn write_token<S: Simd, E: Storable>(
    s: S,
    tile: *mut u8,
    lane: usize,
    key: &[f32],
    value: &[f32],
) {
    let (head_bytes, half_bytes) = (key.len() * E::BYTES, LANES * key.len() * E::BYTES);
    assert!(key.len() <= LARGEST_HEAD);
    let mut staged = std::mem::MaybeUninit::<[f32; LARGEST_HEAD]>::uninit();
    let staged = staged.as_mut_ptr().cast::<u8>();
    // SAFETY: the offsets follow the layout above, and `staged` holds the largest head.
    vectorized!(s, unsafe {
        let key_scale = encode::<S, E>(s, key, staged);
        let copy = |i: usize| {
            tile.add((i * LANES + lane) * E::BYTES)
                .copy_from_nonoverlapping(staged.add(i * E::BYTES), E::BYTES)
        };
        // Left to itself, the compiler would work out the addresses in vectors.
        for first in (0..key.len() / 8).map(|it| std::hint::black_box(8 * it)) {
            (0..8).for_each(|i| copy(first + i));
        }
        (key.len() / 8 * 8..key.len()).for_each(copy);
        let value_scale = encode::<S, E>(s, value, staged);
        tile.add(half_bytes + lane * head_bytes).copy_from_nonoverlapping(staged, head_bytes);
        if E::SCALED {
            let scales = tile.add(2 * half_bytes).cast::<f32>();
            (*scales.add(lane), *scales.add(LANES + lane)) = (key_scale, value_scale);
        }
    })
}

/// Returns the scale.
///
/// # Safety
/// `out` must hold the head, rounded up to 16 elements.
#[inline(always)]
unsafe fn encode<S: Simd, E: Storable>(s: S, head: &[f32], out: *mut u8) -> f32 {
    let mut scale = 1.0;
    if E::SCALED {
        let mut sizes = s.splat(1e-30);
        for part in head.chunks(LANES) {
            sizes = s.max(sizes, s.abs(s.read(part)));
        }
        scale = s.max_lanes(sizes) / 127.0;
    }
    for (index, part) in head.chunks(LANES).enumerate() {
        let x = if E::SCALED { s.mul(s.read(part), s.splat(1.0 / scale)) } else { s.read(part) };
        // SAFETY: passed on to the caller.
        unsafe { E::store(s, out.add(index * LANES * E::BYTES), x) };
    }
    scale
}

#[test]
fn scratch_that_is_left_lies_beyond_what_attention_reads() {
    let (pages, rows, head_size) = (Pages::reserve(1 << 16).unwrap(), 32, 20);
    // SAFETY: the pages outlive both, and nothing is read or written through either.
    let (mut scratch, keys) = unsafe {
        let keys = View::new(pages.as_ptr().cast(), rows, 2 * head_size, 2 * head_size);
        (Scratch::new(pages.as_ptr(), pages.len()), keys)
    };
    let tiles = Tiles::in_scratch(&mut scratch, keys, head_size);
    let last_value = tiles.at(1, 1).addr() + 4 * (2 * LANES - 1) * head_size;
    assert!(last_value + 4 * head_size.next_multiple_of(LANES) <= scratch.as_ptr().addr());
}
