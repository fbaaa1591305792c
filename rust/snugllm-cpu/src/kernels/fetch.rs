//! The prefetching of weights, and how the tiles of a block share it.

use crate::simd::Simd;

/// The next panels are fetched during this many tiles, so that no one of them waits on RAM.
const FETCHING_TILES: usize = 4;

/// What a tile prefetches as it walks its panels.
#[derive(Clone, Copy)]
pub(super) struct Fetch {
    /// From the panel's start.
    first_byte: usize,
    /// Bytes fetched for each 64 that are read.
    pace: usize,
    /// Where `lines` stops, since what follows is in cache or is another thread's.
    end_byte: usize,
}

impl Fetch {
    /// Asks at once for the start of a run of `run_bytes`, which no tile before has fetched.
    pub fn begin<S: Simd>(s: S, panel: *const u8, run_bytes: usize) {
        if S::SPLITS_STREAMS {
            let starts = (0..S::FETCH_AHEAD_BYTES.min(run_bytes)).step_by(512);
            starts.for_each(|at| s.fetch_split(panel.wrapping_add(at), 8));
        } else {
            (0..S::FETCH_AHEAD_BYTES).step_by(64).for_each(|at| s.fetch(panel.wrapping_add(at)));
        }
    }

    /// For tile number `index` of `count`, which all read the same panels, of `run_bytes` to come.
    ///
    /// Those are in cache after the first tile, so the last few share the fetching of the next.
    pub fn of_tile<S: Simd>(
        _: S,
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
                let end_byte = if waits { run_bytes } else { 0 };
                Self { first_byte: S::FETCH_AHEAD_BYTES, pace: 64, end_byte }
            }
        }
    }

    /// With `Simd::SPLITS_STREAMS`, asks for so many lines of each panel, from an `offset`.
    /// Other sets ask for each with `line`.
    #[inline(always)]
    pub fn lines<S: Simd>(self, s: S, panels: &[*const u8], offset: usize, count: usize) {
        if !S::SPLITS_STREAMS || offset >= self.end_byte {
            return;
        }
        if self.pace == 64 {
            for panel in panels {
                s.fetch_split(panel.wrapping_add(offset), count);
            }
        } else {
            // The pace is a half at most.
            for panel in panels {
                for line in 0..count.div_ceil(2) {
                    s.fetch(panel.wrapping_add(offset + 64 * line));
                }
            }
        }
    }

    #[inline(always)]
    pub fn line<S: Simd>(s: S, at: *const u8) {
        if !S::SPLITS_STREAMS {
            s.fetch(at);
        }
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
