//! The memory that runs lay their buffers out in, and how much of its planned room is idle.

use snugllm_store::Pages;

use crate::Result;

/// What a long step has committed is lent again after so many short runs in a row.
const SHORT_RUNS: usize = 16;
/// A run is short if it leaves this much unused, which is worth faulting in again.
const UNUSED_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Arena {
    pages: Option<Pages>,
    /// The most that a run has laid out since the last `trim`.
    pub used_bytes: usize,
    /// The room that is lent while no run has committed it.
    pub lent_bytes: usize,
    num_short_runs: usize,
}

impl Arena {
    /// Readies `num_bytes`, which it does not write. Gives them, and the idle part of the lent room.
    pub fn take(&mut self, num_bytes: usize) -> Result<(&mut Pages, usize)> {
        let is_short = num_bytes + UNUSED_BYTES <= self.used_bytes.min(self.lent_bytes);
        self.num_short_runs = if is_short { self.num_short_runs + 1 } else { 0 };
        let is_outgrown = self.pages.as_ref().is_some_and(|pages| pages.len() < num_bytes);
        if is_outgrown || self.num_short_runs == SHORT_RUNS {
            self.trim();
        }
        let pages = match &mut self.pages {
            Some(pages) => pages,
            // Spare address space costs nothing, and saves faulting pages in again.
            none => none.insert(Pages::reserve(num_bytes.saturating_mul(2))?),
        };
        self.used_bytes = self.used_bytes.max(num_bytes);
        let committed = pages.len() - pages.untouched_bytes(self.used_bytes);
        Ok((pages, self.lent_bytes.saturating_sub(committed)))
    }

    pub fn trim(&mut self) {
        (self.pages, self.used_bytes, self.num_short_runs) = (None, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_long_steps_room_is_lent_again_once_only_short_runs_follow() {
        let mut arena = Arena { lent_bytes: 20 * MIB, ..Arena::default() };
        let mut idle = |mib| arena.take(mib * MIB).unwrap().1 / MIB;
        assert_eq!(idle(1), 18);
        // A prompt's chunks take turns with the head.
        assert!((0..3 * SHORT_RUNS).all(|run| idle([15, 1][run % 2]) == 4));
        assert!((2..SHORT_RUNS).all(|_| idle(1) == 4));
        assert_eq!([idle(1), idle(30)], [18, 0]);
    }

    #[test]
    fn an_arena_that_lends_nothing_keeps_its_pages() {
        let mut arena = Arena::default();
        for mib in [30].into_iter().chain([1; 2 * SHORT_RUNS]) {
            assert_eq!(arena.take(mib * MIB).unwrap().1, 0);
        }
        assert_eq!(arena.used_bytes, 30 * MIB);
    }
}
