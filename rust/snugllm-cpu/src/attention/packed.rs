//! An encoder's attention, within segments that lie end to end in one batch.
//!
//! A key's lane and chunk decide where it enters each sum. So every segment numbers its keys from
//! zero and starts a tile of its own, and its result is the same whatever it is packed with.

use std::ops::Range;

use super::cache::Tiles;
use super::{Attention, Visibility};
use crate::kernels::Context;
use crate::simd::LANES;
use crate::view::View;

/// Each view has the same rows. Neighbouring query heads may share a KV head.
pub(crate) struct Packed {
    pub queries: View,
    pub keys: View,
    pub values: View,
    pub head_size: usize,
    pub scale: f32,
    /// How many rows a query sees behind it and ahead of it, if not all of its segment.
    pub reach: [Option<usize>; 2],
    pub out: View,
}

impl Packed {
    /// The segments must cover the rows in order.
    pub fn run(&self, context: &mut Context, segments: impl Iterator<Item = Range<usize>>) {
        let mut context = Context { pool: context.pool, ..*context };
        let tiles = Tiles::in_scratch(&mut context.shared, self.keys, self.head_size);
        let [behind, ahead] = self.reach.map(|rows| rows.unwrap_or(usize::MAX).min(self.keys.rows));
        let mut segments = segments.filter(|segment| !segment.is_empty()).peekable();
        // The tiles hold the rows without padding. Any one segment fits, but all may need turns.
        while let Some(first_row) = segments.peek().map(|segment| segment.start) {
            let (mut query_starts, mut first_tiles, mut used) = (vec![0], Vec::new(), 0);
            let (mut seen, mut slots) = (Vec::new(), Vec::new());
            while let Some(segment) =
                segments.next_if(|segment| used + segment.len().div_ceil(LANES) <= tiles.count)
            {
                let keys =
                    |row: usize| row.saturating_sub(behind)..segment.len().min(row + ahead + 1);
                seen.extend((0..segment.len()).map(keys));
                slots.extend(used * LANES..used * LANES + segment.len());
                query_starts.push(slots.len() as i32);
                first_tiles.push(used);
                used += segment.len().div_ceil(LANES);
            }
            assert!(used > 0, "a segment is longer than the batch");
            let [queries, keys, values, out] = [self.queries, self.keys, self.values, self.out]
                .map(|view| view.slice_rows(first_row, slots.len()));
            tiles.write(&mut context, keys, values, &|row| slots[row]);
            let locate = Box::new(|segment: usize, tile| first_tiles[segment] + tile);
            let visibility = &Visibility { query_starts: query_starts.into(), keys: seen, locate };
            Attention { tiles, visibility, queries, scale: self.scale, sinks: None, out }
                .run(&mut context);
        }
    }
}
