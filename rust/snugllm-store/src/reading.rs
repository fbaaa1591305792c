//! One op's use of the pager: it names its pieces at once, and computes on each as it arrives.

use std::ops::Range;
use std::sync::MutexGuard;

use crate::Result;
use crate::pager::{Crew, Pager, Stage, State};

/// Pieces that are used once may hold this many slots. More would only push experts out.
const MOST_PASSING: usize = 8;

/// Pieces are pinned in the order in which they were named, as far as the slots go. So whoever
/// waits for any of the earliest that are not done makes progress.
///
/// It has the pager to itself until it is dropped. Reads begin only within its calls.
pub struct Reading<'a> {
    state: MutexGuard<'a, State>,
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
        let mut reading = Reading::new(self.lock(), pieces, MOST_PASSING);
        reading.guess(&next[..next.len().min(MOST_PASSING / 2)]);
        reading
    }

    /// Starts to read a step's choice among a layer's experts, each with its weight in the counts.
    pub fn read_experts(&self, layer: Range<usize>, chosen: &[(usize, f32)]) -> Reading<'_> {
        let mut state = self.lock();
        state.slots.count(layer, chosen.iter().copied());
        for &(piece, _) in chosen {
            let status = state.statuses[piece];
            let has_begun = status.stage >= Stage::Reading;
            state.traffic.queries += 1;
            state.traffic.hits += u64::from(has_begun && !status.is_guess);
            state.traffic.foreseen += u64::from(has_begun && status.is_guess);
        }
        Reading::new(state, chosen.iter().map(|each| each.0).collect(), usize::MAX)
    }
}

impl<'a> Reading<'a> {
    fn new(mut state: MutexGuard<'a, State>, wanted: Vec<usize>, most_pinned: usize) -> Self {
        // Whatever was guessed for this op is now either wanted or wrong.
        state.cancel(1);
        for piece in std::mem::take(&mut state.guesses) {
            let status = &mut state.statuses[piece];
            (status.is_expected, status.is_guess) = (false, false);
        }
        state.end_reads(false).expect("nothing is pinned between ops");
        wanted.iter().for_each(|&piece| state.statuses[piece].is_wanted = true);
        let guesses = Vec::new();
        let mut reading =
            Self { state, wanted, num_started: 0, num_pinned: 0, most_pinned, guesses };
        reading.advance();
        reading
    }

    /// Names what the next op will probably need, likeliest first, to be read after this one's.
    pub fn guess(&mut self, pieces: &[usize]) {
        self.guesses = pieces.iter().rev().copied().collect();
        self.advance();
    }

    /// Waits until one of these places in the list has its piece. Gives some that have, with the
    /// pieces' bytes, which last until their places are `done`.
    pub fn any_of(
        &mut self,
        places: &[usize],
        crew: &mut dyn Crew,
    ) -> Result<Vec<(usize, *const u8)>> {
        let mut waits = false;
        loop {
            self.state.end_reads(waits)?;
            self.advance();
            let state = &mut *self.state;
            let mut lent = Vec::new();
            // The caller must be back soon after a read ends, to begin those that are held back.
            let is_holding = state.queued.iter().any(|queue| !queue.is_empty());
            let most = if is_holding { state.in_flight.len().max(2) } else { usize::MAX };
            for &place in places {
                let piece = self.wanted[place];
                let status = state.statuses[piece];
                if status.is_pinned && status.stage >= Stage::Unchecked && lent.len() < most {
                    if status.stage == Stage::Unchecked {
                        state.check(piece, crew)?;
                    }
                    lent.push((place, state.address(piece)));
                }
            }
            if !lent.is_empty() {
                return Ok(lent);
            }
            waits = true;
        }
    }

    /// Waits for the piece at one place.
    pub fn one(&mut self, place: usize, crew: &mut dyn Crew) -> Result<*const u8> {
        Ok(self.any_of(&[place], crew)?[0].1)
    }

    /// Gives a piece back, so that its slot can take another.
    pub fn done(&mut self, place: usize) {
        let status = &mut self.state.statuses[self.wanted[place]];
        self.num_pinned -= usize::from(std::mem::take(&mut status.is_pinned));
        status.is_wanted = false;
        self.advance();
    }

    fn advance(&mut self) {
        self.claim_slots();
        self.state.start_reads();
    }

    fn claim_slots(&mut self) {
        let state = &mut *self.state;
        while self.num_started < self.wanted.len() && self.num_pinned < self.most_pinned {
            let piece = self.wanted[self.num_started];
            // A piece that is wanted later gives way only if nothing else could make room.
            let has_slot = state.statuses[piece].stage != Stage::Absent
                || state.enqueue(piece, 0, false)
                || self.num_pinned < 2 && state.enqueue(piece, 0, true);
            if !has_slot {
                return;
            }
            state.statuses[piece].is_pinned = true;
            (self.num_started, self.num_pinned) = (self.num_started + 1, self.num_pinned + 1);
        }
        while let Some(&piece) =
            self.guesses.last().filter(|_| self.num_started == self.wanted.len())
        {
            if state.statuses[piece].stage == Stage::Absent {
                if !state.enqueue(piece, 1, false) {
                    return;
                }
                state.statuses[piece].is_guess = true;
            }
            state.statuses[piece].is_expected = true;
            state.guesses.push(piece);
            self.guesses.pop();
        }
    }
}

impl State {
    /// Queues a read, if a slot can be had.
    fn enqueue(&mut self, piece: usize, queue: usize, must: bool) -> bool {
        let State { slots, statuses, .. } = self;
        let may_go = |holder: usize| {
            let status = statuses[holder];
            let is_spared = status.is_wanted || status.is_expected;
            status.stage >= Stage::Unchecked && !status.is_pinned && (must || !is_spared)
        };
        let Some(evicted) = slots.place(piece, may_go) else { return false };
        if let Some(evicted) = evicted {
            statuses[evicted].stage = Stage::Absent;
        }
        statuses[piece].stage = Stage::Queued;
        self.queued[queue].push_back(piece);
        true
    }

    pub fn cancel(&mut self, queue: usize) {
        while let Some(piece) = self.queued[queue].pop_front() {
            self.forget(piece);
        }
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.state.cancel(0);
        for &piece in &self.wanted {
            let status = &mut self.state.statuses[piece];
            (status.is_pinned, status.is_wanted) = (false, false);
        }
    }
}
