//! One op's use of the pager: it names its pieces at once, and computes on each as it arrives.

use std::ops::Range;
use std::sync::PoisonError;

use crate::Result;
use crate::pager::{Pager, Shared, Stage, State};

/// Pieces that are used once may hold this many slots. More would only push experts out.
const MOST_PASSING: usize = 8;

/// Pieces are pinned in the order in which they were named, as far as the slots go. So whoever
/// waits for any of the earliest that are not done makes progress.
pub struct Reading<'a> {
    shared: &'a Shared,
    wanted: Vec<usize>,
    /// How many of `wanted` have been pinned at some time.
    num_started: usize,
    num_pinned: usize,
    most_pinned: usize,
    /// What a later op will probably need, with the likeliest last.
    guesses: Vec<usize>,
}

impl Pager {
    /// Starts to read distinct pieces that will not be needed again soon, and then `next`.
    pub fn read_passing(&self, pieces: Vec<usize>, next: &[usize]) -> Reading<'_> {
        Reading::new(self, pieces, MOST_PASSING, next.iter().take(MOST_PASSING / 2))
    }

    /// Starts to read a step's choice among a layer's experts, each with its weight in the counts.
    ///
    /// `guesses` follow, likeliest first, while no more than `most_guesses` of them need a read.
    pub fn read_experts(
        &self,
        layer: Range<usize>,
        chosen: &[(usize, f32)],
        guesses: &[usize],
        most_guesses: usize,
    ) -> Reading<'_> {
        let mut state = self.shared.lock();
        state.slots.count(layer, chosen.iter().copied());
        for &(piece, _) in chosen {
            let status = state.pieces[piece];
            let has_begun = matches!(status.stage, Stage::Reading | Stage::Ready);
            state.traffic.queries += 1;
            state.traffic.hits += u64::from(has_begun && !status.is_guess);
            state.traffic.foreseen += u64::from(has_begun && status.is_guess);
        }
        let absent = guesses.iter().filter(|&&piece| state.pieces[piece].stage == Stage::Absent);
        let guesses: Vec<_> = absent.take(most_guesses).copied().collect();
        drop(state);
        Reading::new(self, chosen.iter().map(|each| each.0).collect(), usize::MAX, guesses.iter())
    }
}

impl<'a> Reading<'a> {
    fn new<'b>(
        pager: &'a Pager,
        wanted: Vec<usize>,
        most_pinned: usize,
        guesses: impl DoubleEndedIterator<Item = &'b usize>,
    ) -> Self {
        let (shared, guesses) = (&*pager.shared, guesses.rev().copied().collect());
        let mut state = shared.lock();
        assert!(!std::mem::replace(&mut state.is_busy, true), "one op reads at a time");
        // Whatever was guessed for this op is now either wanted or wrong.
        state.cancel(1);
        for piece in std::mem::take(&mut state.guesses) {
            state.pieces[piece].is_guess = false;
        }
        wanted.iter().for_each(|&piece| state.pieces[piece].is_wanted = true);
        let mut reading =
            Self { shared, wanted, num_started: 0, num_pinned: 0, most_pinned, guesses };
        reading.advance(&mut state);
        reading
    }

    /// Waits until one of these places in the list has its piece. Gives each that has, with the
    /// piece's bytes, which last until its place is `done`.
    pub fn any_of(&mut self, places: &[usize]) -> Result<Vec<(usize, *const u8)>> {
        let mut state = self.shared.lock();
        loop {
            if let Some(error) = state.failure.take() {
                return Err(error);
            }
            self.advance(&mut state);
            let lend = |&place: &usize| {
                let piece = self.wanted[place];
                let status = state.pieces[piece];
                let slot = state.slots.slot_of(piece)?;
                (status.is_pinned && status.stage == Stage::Ready)
                    .then(|| (place, self.shared.address(piece, slot).cast_const()))
            };
            let ready: Vec<_> = places.iter().filter_map(lend).collect();
            if !ready.is_empty() {
                return Ok(ready);
            }
            state = self.shared.arrived.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Waits for the piece at one place.
    pub fn one(&mut self, place: usize) -> Result<*const u8> {
        Ok(self.any_of(&[place])?[0].1)
    }

    /// Gives a piece back, so that its slot can take another.
    pub fn done(&mut self, place: usize) {
        let mut state = self.shared.lock();
        let status = &mut state.pieces[self.wanted[place]];
        self.num_pinned -= usize::from(std::mem::take(&mut status.is_pinned));
        status.is_wanted = false;
        self.advance(&mut state);
    }

    fn advance(&mut self, state: &mut State) {
        while self.num_started < self.wanted.len() && self.num_pinned < self.most_pinned {
            let piece = self.wanted[self.num_started];
            // A piece that is wanted later gives way only if nothing else could make room.
            let has_slot = state.pieces[piece].stage != Stage::Absent
                || self.fetch(state, piece, 0, false)
                || self.num_pinned < 2 && self.fetch(state, piece, 0, true);
            if !has_slot {
                return;
            }
            state.pieces[piece].is_pinned = true;
            (self.num_started, self.num_pinned) = (self.num_started + 1, self.num_pinned + 1);
        }
        while let Some(&piece) =
            self.guesses.last().filter(|_| self.num_started == self.wanted.len())
        {
            if state.pieces[piece].stage == Stage::Absent && !self.fetch(state, piece, 1, false) {
                return;
            }
            state.pieces[piece].is_guess = true;
            state.guesses.push(piece);
            self.guesses.pop();
        }
    }

    /// Queues a read, if a slot can be had.
    fn fetch(&self, state: &mut State, piece: usize, queue: usize, must: bool) -> bool {
        let State { slots, pieces, .. } = state;
        let may_go = |holder: usize| {
            let status = pieces[holder];
            let is_spared = status.is_wanted || status.is_guess;
            status.stage == Stage::Ready && !status.is_pinned && (must || !is_spared)
        };
        let Some(evicted) = slots.place(piece, may_go) else { return false };
        if let Some(evicted) = evicted {
            pieces[evicted].stage = Stage::Absent;
        }
        pieces[piece].stage = Stage::Queued;
        state.queues[queue].push_back(piece);
        self.shared.queued.notify_one();
        true
    }
}

impl State {
    /// Forgets the reads in a queue, none of which has begun.
    fn cancel(&mut self, queue: usize) {
        while let Some(piece) = self.queues[queue].pop_front() {
            self.pieces[piece].stage = Stage::Absent;
            self.slots.vacate(piece);
        }
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.cancel(0);
        for &piece in &self.wanted {
            (state.pieces[piece].is_pinned, state.pieces[piece].is_wanted) = (false, false);
        }
        (state.failure, state.is_busy) = (None, false);
    }
}
