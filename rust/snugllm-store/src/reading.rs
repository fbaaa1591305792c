//! One op's use of the pager: it names its pieces at once, and computes on each as it arrives.

use std::ops::Range;
use std::sync::MutexGuard;
use std::time::Instant;

use crate::Result;
use crate::crew::{Crew, checksum};
use crate::pager::{Pager, Stage, State};
use crate::queue::MOST_IN_FLIGHT;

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
    /// Each piece serves one row, so the time that it will take is known.
    is_even: bool,
    /// The guesses that are still on disk, each with its chance. The likeliest is last.
    guesses: Vec<(usize, f32)>,
}

/// Pieces that have been read and checked.
pub struct Loan {
    /// Each one's place in the list, and its bytes, which last until that place is `done`.
    pub pieces: Vec<(usize, *const u8)>,
    /// The disk is so far behind that the workers have been sent to sleep, and the caller should
    /// compute on these alone. A virtual disk may need the CPU time that this leaves.
    pub is_unhurried: bool,
}

impl Pager {
    /// Starts to read distinct pieces that will not be needed again soon, and then `next`.
    pub fn read_passing(&self, pieces: Vec<usize>, next: &[usize]) -> Reading<'_> {
        let mut reading = Reading::new(self.lock(), pieces, MOST_PASSING);
        reading.guess(next.iter().take(MOST_PASSING / 2).map(|&piece| (piece, 1.0)));
        reading
    }

    /// Starts to read a step's choice among a layer's experts, each with its weight in the counts.
    /// That is 1 for a lone row.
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
        let mut reading = Reading::new(state, chosen.iter().map(|it| it.0).collect(), usize::MAX);
        reading.is_even = chosen.iter().all(|it| it.1 == 1.0);
        reading
    }
}

impl<'a> Reading<'a> {
    fn new(mut state: MutexGuard<'a, State>, wanted: Vec<usize>, most_pinned: usize) -> Self {
        // Whatever was guessed for this op is now either wanted or wrong.
        let is_foretold = !state.guesses.is_empty();
        state.pace.begin_op(Instant::now(), is_foretold);
        for piece in std::mem::take(&mut state.guesses) {
            let status = &mut state.statuses[piece];
            (status.is_expected, status.is_guess) = (false, false);
        }
        state.end_reads(false).expect("nothing is pinned between ops");
        wanted.iter().for_each(|&piece| state.statuses[piece].is_wanted = true);
        let (is_even, guesses) = (false, Vec::new());
        let mut reading =
            Self { state, wanted, num_started: 0, num_pinned: 0, most_pinned, is_even, guesses };
        reading.advance();
        reading
    }

    /// Names the pieces that the next op may need, each with its chance. Those in slots keep
    /// them. The others are read after this op's, as far as the disk would otherwise idle.
    pub fn guess(&mut self, pieces: impl IntoIterator<Item = (usize, f32)>) {
        for (piece, chance) in pieces {
            self.state.statuses[piece].is_expected = true;
            self.state.guesses.push(piece);
            if self.lacks(piece) {
                self.guesses.push((piece, chance));
            }
        }
        // Of equal chances, the one that was named first goes first.
        self.guesses.reverse();
        self.guesses.sort_by(|a, b| a.1.total_cmp(&b.1));
        self.advance();
    }

    /// Whether a piece has no slot.
    pub fn lacks(&self, piece: usize) -> bool {
        self.state.statuses[piece].stage == Stage::Absent
    }

    /// Waits until one of these places in the list has its piece, and lends some that have.
    pub fn any_of(&mut self, places: &[usize], crew: &mut dyn Crew) -> Result<Loan> {
        let arrived = self.wait_for(places, crew)?;
        let (state, now) = (&mut *self.state, Instant::now());
        // However many work, some pieces must wait for the reads in flight: the last of those,
        // and any that are held back.
        let num_others = self.num_pinned.saturating_sub(arrived.len() + state.queued.len() + 1);
        let is_unhurried = self.is_even
            && state.num_awaited() > 0
            && state.pace.allows_rest(now, arrived.len(), num_others);
        if is_unhurried {
            crew.rest();
        }
        state.pace.employ(now, if is_unhurried { 1 } else { crew.num_threads() });
        let mut pieces = Vec::new();
        for place in arrived {
            let piece = self.wanted[place];
            if state.statuses[piece].stage == Stage::Unchecked {
                state.check(piece, |bytes| {
                    if is_unhurried { crc32fast::hash(bytes) } else { checksum(bytes, crew) }
                })?;
            }
            pieces.push((place, state.address(piece)));
        }
        Ok(Loan { pieces, is_unhurried })
    }

    /// Waits for the piece at one place.
    pub fn one(&mut self, place: usize, crew: &mut dyn Crew) -> Result<*const u8> {
        Ok(self.any_of(&[place], crew)?.pieces[0].1)
    }

    /// At least one of these places, whose pieces have been read.
    fn wait_for(&mut self, places: &[usize], crew: &dyn Crew) -> Result<Vec<usize>> {
        let mut waits = false;
        loop {
            self.state.end_reads(waits)?;
            self.advance();
            let state = &mut *self.state;
            // The caller must be back soon after a read ends, to begin those that are held back.
            let is_holding =
                !state.queued.is_empty() || !self.guesses.is_empty() && state.num_awaited() > 0;
            let most = if is_holding { state.in_flight.len().max(2) } else { usize::MAX };
            let has_arrived = |place: &usize| {
                let status = state.statuses[self.wanted[*place]];
                status.is_pinned && status.stage >= Stage::Unchecked
            };
            let arrived = Vec::from_iter(places.iter().copied().filter(has_arrived).take(most));
            if !arrived.is_empty() {
                return Ok(arrived);
            }
            let now = Instant::now();
            state.pace.employ(now, 0);
            if state.pace.allows_rest(now, 0, 0) {
                crew.rest();
            }
            waits = true;
        }
    }

    /// Gives a piece back, so that its slot can take another.
    pub fn done(&mut self, place: usize) {
        let status = &mut self.state.statuses[self.wanted[place]];
        self.num_pinned -= usize::from(std::mem::take(&mut status.is_pinned));
        status.is_wanted = false;
        self.advance();
    }

    /// Begins the reads whose turn has come.
    ///
    /// Some disks, virtual ones above all, answer only once all their reads are done. So the last
    /// third of an op's are held back, to be read while the rest are computed on, and guesses wait
    /// for all. A disk that answers one by one is topped up before it runs dry.
    fn advance(&mut self) {
        self.claim_slots();
        let (held, awaited) = (self.state.queued.len(), self.state.num_awaited());
        if held + awaited == 0 && self.num_started == self.wanted.len() {
            self.queue_guesses();
            self.state.start_reads(usize::MAX);
        } else {
            let due = (2 * (held + awaited)).div_ceil(3);
            self.state.start_reads(due.saturating_sub(awaited));
        }
    }

    fn queue_guesses(&mut self) {
        let state = &mut *self.state;
        let mut idle = state.pace.idle_seconds(Instant::now(), self.num_pinned);
        while let Some(&(piece, chance)) = self.guesses.last() {
            let seconds = state.pace.read_seconds(state.read_bytes(piece));
            // A read cannot be called back. If the guess is right it gains the idle time, and if it
            // is wrong the rest of its own time delays the next op's reads.
            let pays = idle.max(0.0) >= (1.0 - chance) * seconds;
            let has_room = state.in_flight.len() + state.queued.len() < MOST_IN_FLIGHT;
            if state.statuses[piece].stage == Stage::Absent {
                if !(pays && has_room && state.enqueue(piece, false)) {
                    return;
                }
                state.statuses[piece].is_guess = true;
                idle -= seconds;
            }
            self.guesses.pop();
        }
    }

    fn claim_slots(&mut self) {
        let state = &mut *self.state;
        while self.num_started < self.wanted.len() && self.num_pinned < self.most_pinned {
            let piece = self.wanted[self.num_started];
            // A piece that is wanted later gives way only if nothing else could make room.
            let has_slot = state.statuses[piece].stage != Stage::Absent
                || state.enqueue(piece, false)
                || self.num_pinned < 2 && state.enqueue(piece, true);
            if !has_slot {
                return;
            }
            state.statuses[piece].is_pinned = true;
            (self.num_started, self.num_pinned) = (self.num_started + 1, self.num_pinned + 1);
        }
    }
}

impl State {
    /// Queues a read, if a slot can be had.
    fn enqueue(&mut self, piece: usize, must: bool) -> bool {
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
        self.queued.push_back(piece);
        true
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        while let Some(piece) = self.state.queued.pop_front() {
            self.state.forget(piece);
        }
        self.state.pace.end_op(Instant::now(), self.wanted.len());
        for &piece in &self.wanted {
            let status = &mut self.state.statuses[piece];
            (status.is_pinned, status.is_wanted) = (false, false);
        }
        if std::mem::take(&mut self.state.has_failed) {
            self.state.forget_unchecked();
        }
    }
}
