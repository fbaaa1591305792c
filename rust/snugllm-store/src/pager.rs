//! A pool of slots, and the reads and checks that fill it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::file::{PackedFile, Piece};
use crate::pace::Pace;
use crate::pages::HUGE_PAGE_BYTES;
use crate::queue::{self, MOST_IN_FLIGHT, Queue, Read};
use crate::{Error, Pages, Result, Slots};

/// What paging has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Times that a step asked for an expert.
    pub queries: u64,
    /// Those that found it in a slot, and not because of a guess.
    pub hits: u64,
    /// Those that found it read, or being read, on a guess.
    pub foreseen: u64,
    pub bytes_read: u64,
    /// Of the slots that have been filled, and not given back.
    pub slot_bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) enum Stage {
    #[default]
    Absent,
    Queued,
    Reading,
    Unchecked,
    Ready,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Status {
    pub stage: Stage,
    /// The op in hand may be reading it.
    pub is_pinned: bool,
    /// The op in hand will need it.
    pub is_wanted: bool,
    /// The next op will probably need it.
    pub is_expected: bool,
    /// It was fetched for that reason.
    pub is_guess: bool,
}

struct Region {
    pages: Pages,
    num_slots: usize,
    /// No slot from this one on has been written.
    num_filled: usize,
}

pub(crate) struct State {
    pub slots: Slots,
    pub statuses: Vec<Status>,
    /// Reads that have a slot, and have not begun.
    pub queued: VecDeque<usize>,
    pub in_flight: Vec<usize>,
    pub guesses: Vec<usize>,
    pub traffic: Traffic,
    pub pace: Pace,
    /// A piece has failed during the op in hand, so others that were read beside it may too.
    pub has_failed: bool,
    /// Dropped before the memory that it writes to.
    queue: Box<dyn Queue>,
    /// The pool's own slots, and then any that it may borrow.
    memory: Vec<Region>,
    /// What it may borrow from steps, and from whatever runs beside them.
    idle_bytes: usize,
    spare_bytes: usize,
    slot_bytes: usize,
    files: Vec<Arc<PackedFile>>,
    pieces: Vec<Piece>,
}

/// Lends the paged pieces of a model, through a [`Reading`](crate::Reading) for each op in turn.
#[derive(Clone)]
pub struct Pager(Arc<Mutex<State>>);

impl Pager {
    /// As many slots as `pool_bytes` holds, each as long as the longest read.
    pub(crate) fn new(
        files: Vec<PackedFile>,
        pieces: Vec<Piece>,
        pool_bytes: usize,
    ) -> Result<Self> {
        let slot_bytes = pieces.iter().map(|piece| piece.read_bytes()).max().unwrap_or(1);
        let num_slots = (pool_bytes / slot_bytes).min(pieces.len());
        if num_slots < pieces.len().min(2) {
            return Err(Error::Invalid(format!("{pool_bytes} bytes hold too few slots")));
        }
        let pages = Pages::reserve(num_slots * slot_bytes)?;
        let files: Vec<_> = files.into_iter().map(Arc::new).collect();
        Ok(Self(Arc::new(Mutex::new(State {
            slots: Slots::new(num_slots, pieces.len()),
            statuses: vec![Status::default(); pieces.len()],
            queued: Default::default(),
            in_flight: Vec::new(),
            guesses: Vec::new(),
            traffic: Traffic::default(),
            pace: Pace::new(Instant::now()),
            has_failed: false,
            queue: queue::open(&files)?,
            memory: vec![Region { pages, num_slots, num_filled: 0 }],
            idle_bytes: 0,
            spare_bytes: 0,
            slot_bytes,
            files,
            pieces,
        }))))
    }

    pub fn traffic(&self) -> Traffic {
        let state = self.lock();
        let num_filled: usize = state.memory.iter().map(|region| region.num_filled).sum();
        Traffic { slot_bytes: num_filled * state.slot_bytes, ..state.traffic }
    }

    /// Reserves address space for `borrow` and `borrow_spare`, which do nothing until then. Only
    /// Linux is sure to take pages back at once, so elsewhere nothing is borrowed.
    pub fn allow_borrowing(&self, most_bytes: usize) -> Result<()> {
        let mut state = self.lock();
        if cfg!(target_os = "linux") && state.memory.len() == 1 {
            let pages = Pages::reserve(most_bytes)?;
            state.memory.push(Region { pages, num_slots: 0, num_filled: 0 });
        }
        Ok(())
    }

    /// Keeps to so many bytes beyond the pool's own. Any more are given back before it returns.
    pub fn borrow(&self, num_bytes: usize) {
        let mut state = self.lock();
        state.idle_bytes = num_bytes;
        state.keep_to_loans();
    }

    /// The same for a second loan, from any thread. It waits for the op in hand.
    pub fn borrow_spare(&self, num_bytes: usize) {
        let mut state = self.lock();
        state.spare_bytes = num_bytes;
        state.keep_to_loans();
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn keep_to_loans(&mut self) {
        let [own, borrowed] = &self.memory[..] else { return };
        let lent = self.idle_bytes.saturating_add(self.spare_bytes);
        // A huge page is committed whole.
        let usable = lent.min(borrowed.pages.len()) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        let count = (usable / self.slot_bytes).min(self.pieces.len() - own.num_slots);
        let (total, before) = (own.num_slots + count, borrowed.num_slots);
        if count < before {
            self.drain();
            let end = (count * self.slot_bytes).next_multiple_of(HUGE_PAGE_BYTES);
            self.memory[1].pages.release(end..usize::MAX);
        }
        for piece in self.slots.resize(total) {
            self.statuses[piece].stage = Stage::Absent;
        }
        let borrowed = &mut self.memory[1];
        (borrowed.num_slots, borrowed.num_filled) = (count, borrowed.num_filled.min(count));
    }

    fn drain(&mut self) {
        while !self.in_flight.is_empty() {
            self.end_reads(true).expect("nothing is pinned between ops");
        }
    }

    /// Call it between ops.
    pub fn forget_unchecked(&mut self) {
        self.drain();
        for piece in 0..self.pieces.len() {
            if self.statuses[piece].stage == Stage::Unchecked {
                self.forget(piece);
            }
        }
    }

    /// The region of a piece's slot, and the slot's number there.
    fn place_of(&self, piece: usize) -> (usize, usize) {
        let slot = self.slots.slot_of(piece).expect("the piece has a slot");
        slot.checked_sub(self.memory[0].num_slots).map_or((0, slot), |later| (1, later))
    }

    fn slot_start(&self, piece: usize) -> *mut u8 {
        let (region, slot) = self.place_of(piece);
        self.memory[region].pages.as_ptr().wrapping_add(slot * self.slot_bytes)
    }

    /// Where a piece that has a slot starts.
    pub fn address(&self, piece: usize) -> *const u8 {
        self.slot_start(piece).wrapping_add(self.pieces[piece].lead())
    }

    pub fn forget(&mut self, piece: usize) {
        self.statuses[piece].stage = Stage::Absent;
        self.slots.vacate(piece);
    }

    pub fn read_bytes(&self, piece: usize) -> usize {
        self.pieces[piece].read_bytes()
    }

    /// How many of the reads in flight the op in hand will need.
    pub fn num_awaited(&self) -> usize {
        self.in_flight.iter().filter(|&&it| self.statuses[it].is_wanted).count()
    }

    /// Begins up to so many of the queued reads.
    pub fn start_reads(&mut self, count: usize) {
        let mut reads = Vec::new();
        for _ in 0..count.min(MOST_IN_FLIGHT - self.in_flight.len()) {
            let Some(tag) = self.queued.pop_front() else { break };
            let (piece, start) = (self.pieces[tag], self.slot_start(tag));
            self.statuses[tag].stage = Stage::Reading;
            self.in_flight.push(tag);
            self.traffic.bytes_read += piece.read_bytes() as u64;
            self.pace.begin_read(Instant::now(), piece.read_bytes());
            let (region, slot) = self.place_of(tag);
            self.memory[region].num_filled = self.memory[region].num_filled.max(slot + 1);
            reads.push(Read {
                tag,
                file: self.files[piece.file].clone(),
                offset: piece.offset - piece.lead() as u64,
                buffer: std::ptr::slice_from_raw_parts_mut(start, piece.read_bytes()),
            });
        }
        if !reads.is_empty() {
            // SAFETY: a slot whose piece is being read is neither lent nor given to another.
            unsafe { self.queue.start(reads) };
        }
    }

    /// Takes note of the reads that have ended. A guess that failed is tried again if it is needed.
    pub fn end_reads(&mut self, wait: bool) -> Result<()> {
        assert!(!wait || !self.in_flight.is_empty(), "no read could end this wait");
        let mut result = Ok(());
        for (piece, outcome) in self.queue.ended(wait) {
            self.pace.end_read(self.read_bytes(piece));
            self.in_flight.retain(|&each| each != piece);
            self.statuses[piece].stage = Stage::Unchecked;
            if outcome.is_err() {
                self.forget(piece);
                if self.statuses[piece].is_pinned {
                    (result, self.has_failed) = (outcome, true);
                }
            }
        }
        if wait {
            self.pace.end_wait(Instant::now());
        }
        result
    }

    /// Makes a piece that has been read `Ready`, or forgets it.
    pub fn check(&mut self, index: usize, checksum: impl FnOnce(&[u8]) -> u32) -> Result<()> {
        let piece = self.pieces[index];
        // SAFETY: its read has ended, and `&mut self` keeps others from beginning.
        let bytes = unsafe { std::slice::from_raw_parts(self.address(index), piece.len) };
        let sum = checksum(bytes);
        self.statuses[index].stage = Stage::Ready;
        self.files[piece.file].verify(piece, sum).inspect_err(|_| {
            self.forget(index);
            self.has_failed = true;
        })
    }
}
