//! Deals out items so that each thread goes through one long stretch of them, in order.
//!
//! A thread claims runs from the front of its own stretch. Once that is used up it takes from the
//! backs of the others, so a slow or absent thread delays nobody.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What one thread has claimed.
pub(crate) struct Run {
    pub items: Range<usize>,
    /// Includes `items`. The thread has just done what precedes them, and will probably do the rest.
    pub stretch: Range<usize>,
}

impl Run {
    /// Its share of each of some lists that lie end to end, counted from that list's start.
    pub fn cut(&self, lens: impl Iterator<Item = usize>) -> impl Iterator<Item = Run> {
        lens.scan(0, |next, len| {
            let first = std::mem::replace(next, *next + len);
            let place = |item: usize| item.saturating_sub(first).min(len);
            let within = |range: &Range<usize>| place(range.start)..place(range.end);
            Some(Run { items: within(&self.items), stretch: within(&self.stretch) })
        })
    }
}

/// The first and the end of a stretch's unclaimed items. Intel's caches fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Unclaimed(AtomicU64);

impl Unclaimed {
    fn pack(items: Range<usize>) -> u64 {
        (items.start as u64) << 32 | items.end as u64
    }

    /// Half of them, within `grain` as far as there are any.
    fn claim(&self, grain: &Range<usize>, from_back: bool) -> Option<Range<usize>> {
        let mut taken = 0..0;
        let take = |packed: u64| {
            let (start, end) = ((packed >> 32) as usize, packed as u32 as usize);
            let len = ((end - start) / 2).min(grain.end).max(grain.start).max(1).min(end - start);
            let cut = if from_back { end - len } else { start + len };
            let left;
            (taken, left) = if from_back { (cut..end, start..cut) } else { (start..cut, cut..end) };
            (len > 0).then(|| Self::pack(left))
        };
        self.0.fetch_update(Relaxed, Relaxed, take).ok().map(|_| taken)
    }
}

pub(crate) struct Stretches {
    unclaimed: Box<[Unclaimed]>,
    num_items: usize,
}

impl Stretches {
    pub fn new(num_threads: usize) -> Self {
        Self { unclaimed: (0..num_threads).map(|_| Unclaimed::default()).collect(), num_items: 0 }
    }

    pub fn deal(&mut self, num_items: usize) {
        assert!(u32::try_from(num_items).is_ok());
        self.num_items = num_items;
        for thread in 0..self.unclaimed.len() {
            *self.unclaimed[thread].0.get_mut() = Unclaimed::pack(self.of(thread));
        }
    }

    fn of(&self, thread: usize) -> Range<usize> {
        let start = |thread: usize| (thread * self.num_items).div_ceil(self.unclaimed.len());
        start(thread)..start(thread + 1)
    }

    /// Claims runs of `grain.end` at most, until no item is left. Those from other threads'
    /// stretches have `grain.start` at least, where as many remain.
    pub fn runs(&self, thread: usize, grain: &Range<usize>, mut work: impl FnMut(Run)) {
        while let Some(items) = self.unclaimed[thread].claim(&(1..grain.end), false) {
            work(Run { items, stretch: self.of(thread) });
        }
        let (before, after) = self.unclaimed.split_at(thread);
        for other in after[1..].iter().chain(before) {
            while let Some(items) = other.claim(grain, true) {
                work(Run { stretch: items.clone(), items });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs_of(
        stretches: &Stretches,
        thread: usize,
        grain: Range<usize>,
    ) -> Vec<[Range<usize>; 2]> {
        let mut runs = Vec::new();
        stretches.runs(thread, &grain, |run| runs.push([run.items, run.stretch]));
        runs
    }

    #[test]
    fn a_thread_goes_through_its_own_stretch_and_then_takes_from_the_backs_of_others() {
        let mut stretches = Stretches::new(3);
        stretches.deal(17);
        let own = [6..9, 9..10, 10..11, 11..12].map(|items| [items, 6..12]);
        let others = [15..17, 13..15, 12..13, 3..6, 1..3, 0..1].map(|it| [it.clone(), it]);
        assert_eq!(runs_of(&stretches, 1, 2..99), [&own[..], &others].concat());
        assert!(runs_of(&stretches, 0, 2..99).is_empty());
    }

    #[test]
    fn a_run_is_cut_where_its_lists_end() {
        let run = Run { items: 4..7, stretch: 1..9 };
        let cut =
            Vec::from_iter(run.cut([3, 2, 0, 6].into_iter()).map(|it| [it.items, it.stretch]));
        assert_eq!(cut, [[3..3, 1..3], [1..2, 0..2], [0..0, 0..0], [0..2, 0..4]]);
    }

    #[test]
    fn no_run_passes_the_grain() {
        let mut stretches = Stretches::new(2);
        stretches.deal(100);
        let lens = runs_of(&stretches, 0, 1..4).into_iter().map(|[items, _]| items.len());
        assert_eq!(lens.max(), Some(4));
    }
}
