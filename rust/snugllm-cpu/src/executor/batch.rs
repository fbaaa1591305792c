//! Checks what the caller says about sequences, and works out what each query sees.

use std::ops::Range;

use crate::attention::Visibility;
use crate::error::ensure;
use crate::simd::LANES;
use crate::{KvGroup, Result};

/// One step's sequences, as the scheduler gives them.
#[derive(Clone, Copy, Default)]
pub struct Batch<'a> {
    /// Each row's index in its sequence.
    pub positions: &'a [i32],
    /// The last key that each row sees.
    pub last_visible: &'a [i32],
    /// Where each sequence's rows start, and the last one's end.
    pub query_starts: &'a [i32],
    /// Each sequence's blocks in the first KV group, then each one's in the second, and so on.
    pub block_tables: &'a [&'a [i32]],
}

/// The runs between offsets, which must rise from 0 to `rows`.
pub(super) fn runs(offsets: &[i32], rows: usize) -> Result<impl Iterator<Item = Range<usize>>> {
    let covers = offsets.first() == Some(&0) && offsets.last() == Some(&(rows as i32));
    ensure!(covers && offsets.is_sorted(), "the offsets do not rise from 0 to {rows}");
    Ok(offsets.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize))
}

impl<'a> Batch<'a> {
    pub(super) fn visibility(
        &self,
        index: usize,
        group: KvGroup,
        rows: usize,
    ) -> Result<Visibility<'a>> {
        ensure!(
            self.positions.len() == rows && self.last_visible.len() == rows,
            "the batch does not have {rows} rows"
        );
        let (sequences, count) = (runs(self.query_starts, rows)?, self.query_starts.len() - 1);
        ensure!(
            (index + 1) * count <= self.block_tables.len(),
            "KV group {index} has no block table"
        );
        let tables = &self.block_tables[index * count..][..count];
        let mut keys = Vec::with_capacity(rows);
        for (sequence, tokens) in sequences.enumerate().filter(|(_, tokens)| !tokens.is_empty()) {
            let (mut first, mut end) = (usize::MAX, 0);
            for token in tokens {
                let (position, last) = (self.positions[token], self.last_visible[token]);
                ensure!(
                    0 <= position && position <= last,
                    "position {position} cannot see up to {last}"
                );
                let start =
                    group.window.map_or(0, |window| (position as usize + 1).saturating_sub(window));
                let seen = group.cross_tokens.map_or(start..last as usize + 1, |count| 0..count);
                (first, end) = (first.min(seen.start), end.max(seen.end));
                keys.push(seen);
            }
            let blocks =
                tables[sequence].get(first / group.block_size..end.div_ceil(group.block_size));
            let held = blocks.is_some_and(|blocks| {
                blocks.iter().all(|&block| (block as usize) < group.num_blocks)
            });
            ensure!(held, "sequence {sequence} has no blocks for keys {first}..{end}");
        }
        let tiles = group.block_size / LANES;
        let locate: Box<dyn Fn(usize, usize) -> usize + Sync> = match tiles {
            1 => Box::new(move |sequence, tile| tables[sequence][tile] as usize),
            _ => Box::new(move |sequence, tile| {
                tables[sequence][tile / tiles] as usize * tiles + tile % tiles
            }),
        };
        Ok(Visibility { query_starts: self.query_starts.into(), keys, locate })
    }
}
