//! The prefetching of weights, and how the tiles of a block share it.
//!
//! A tile walks its panels in steps of a few cache lines, and asks for as many further on. With
//! `Simd::SPLITS_STREAMS`, one that waits on RAM takes those from several pages in turn: a
//! stream is cut into spans of two or four pages, and each step takes the next lines of them all.

use crate::matrix::Kind;
use crate::simd::{PAGE_BYTES, Simd};

/// The next panels are fetched during this many tiles, so that no one of them waits on RAM.
const FETCHING_TILES: usize = 4;

/// The pages of a span, which share a step's lines evenly.
///
/// Beside the inputs of many rows, the longer lead of four would not stay in the first-level cache.
pub(crate) const fn span_pages(kind: Kind, rows: usize) -> usize {
    if rows <= 6 && matches!(kind, Kind::Int8 | Kind::F16 | Kind::Bf16 | Kind::F32) { 4 } else { 2 }
}

/// The lines to ask for where `count` are read: a split stream takes as many from each page.
pub(super) const fn lines_to_ask<S: Simd>(count: usize, pages: usize) -> usize {
    if S::SPLITS_STREAMS { count.next_multiple_of(pages) } else { count }
}

/// A span's first page is fetched the most slowly, so more pages need a longer lead.
const fn lead_bytes<S: Simd>(kind: Kind, rows: usize) -> usize {
    let lead = if rows > 2 { S::BUSY_FETCH_AHEAD_BYTES } else { S::FETCH_AHEAD_BYTES };
    lead + if S::SPLITS_STREAMS { (span_pages(kind, rows) - 2) * 3 * PAGE_BYTES / 4 } else { 0 }
}

/// What a tile prefetches as it walks its panels.
///
/// Pass it by reference. A copy of fresh fields waits for every earlier store, and the last tile's
/// outputs miss the cache.
#[derive(Clone, Copy)]
pub(crate) struct Fetch {
    /// From the panel's start.
    first_byte: usize,
    /// Bytes fetched for each 64 that are read.
    pace: usize,
    /// Where a split stream stops, since what follows is in cache or is another thread's.
    end_byte: usize,
}

/// The lines that one step is to ask for, in each of `P` panels.
#[derive(Clone, Copy)]
pub(crate) struct Lines<const P: usize> {
    starts: [*const u8; P],
    pages: usize,
    is_split: bool,
}

impl Fetch {
    /// Asks at once for the start of a run of `run_bytes`, which no tile before has fetched.
    pub fn begin<S: Simd>(s: S, kind: Kind, rows: usize, panel: *const u8, run_bytes: usize) {
        let fetch = Self { first_byte: 0, pace: 64, end_byte: run_bytes };
        for at in (0..lead_bytes::<S>(kind, rows)).step_by(4 * 64) {
            fetch.lines(s, [panel], at, 4, span_pages(kind, rows)).ask_for_all(s, 0..4);
        }
    }

    /// For a tile that reads `run_bytes` from RAM.
    #[inline(always)]
    pub fn of_stream<S: Simd>(_: S, kind: Kind, rows: usize, run_bytes: usize) -> Self {
        Self { first_byte: lead_bytes::<S>(kind, rows), pace: 64, end_byte: run_bytes }
    }

    /// For tile number `index` of `count`, which all read the same panels, of `run_bytes` to come.
    ///
    /// Those are in cache after the first tile, so the last few share the fetching of the next.
    pub fn of_tile<S: Simd>(
        s: S,
        kind: Kind,
        rows: usize,
        index: usize,
        count: usize,
        [panel_bytes, run_bytes]: [usize; 2],
        cold: bool,
    ) -> Self {
        let sharing = FETCHING_TILES.min(count - usize::from(cold));
        match (index + sharing).checked_sub(count) {
            Some(share) if count > 1 => Self {
                first_byte: panel_bytes + share * panel_bytes / sharing,
                pace: 64usize.div_ceil(sharing),
                end_byte: run_bytes,
            },
            _ => {
                let waits = count == 1 || cold && index == 0;
                Self::of_stream(s, kind, rows, if waits { run_bytes } else { 0 })
            }
        }
    }

    /// For a step that reads `count` lines, and fetches from `offset`.
    #[inline(always)]
    pub fn lines<S: Simd, const P: usize>(
        self,
        s: S,
        panels: [*const u8; P],
        offset: usize,
        count: usize,
        pages: usize,
    ) -> Lines<P> {
        let (mut starts, is_due) = (panels, S::SPLITS_STREAMS && offset < self.end_byte);
        for p in 0..P {
            starts[p] = panels[p].wrapping_add(offset);
        }
        let is_split = is_due && self.pace == 64;
        if is_split {
            for p in 0..P {
                starts[p] = s.split(starts[p], pages);
            }
        } else if is_due {
            // The pace is a half at most.
            for line in 0..count.div_ceil(2) {
                for p in 0..P {
                    s.fetch(starts[p].wrapping_add(64 * line));
                }
            }
        }
        Lines { starts, pages, is_split }
    }

    /// Where to prefetch once `read_bytes` of the panel have been read.
    #[inline(always)]
    pub fn offset(self, read_bytes: usize) -> usize {
        self.first_byte + self.step(read_bytes)
    }

    #[inline(always)]
    pub fn step(self, read_bytes: usize) -> usize {
        (read_bytes * self.pace).div_ceil(64)
    }
}

impl<const P: usize> Lines<P> {
    /// A tile spreads these calls over its step, since a burst would fill the core's buffers.
    #[inline(always)]
    pub fn ask<S: Simd>(&self, s: S, p: usize, line: usize) {
        if !S::SPLITS_STREAMS {
            s.fetch(self.starts[p].wrapping_add(64 * line));
        } else if self.is_split {
            let (page, column) = (line % self.pages, line / self.pages);
            s.fetch_split(self.starts[p].wrapping_add(64 * column), page);
        }
    }

    #[inline(always)]
    pub fn ask_for_all<S: Simd>(&self, s: S, lines: std::ops::Range<usize>) {
        for line in lines {
            for p in 0..P {
                self.ask(s, p, line);
            }
        }
    }
}
