//! A pool of slots, and the threads that read pieces into it.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::file::{PackedFile, Piece};
use crate::{Error, Pages, Result, Slots};

/// Two large reads saturate most drives. The others cover the time that checksums take.
const READERS: usize = 4;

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
    /// Of the slots that have ever been filled.
    pub slot_bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Stage {
    #[default]
    Absent,
    Queued,
    Reading,
    Ready,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Status {
    pub stage: Stage,
    /// The op in hand may be reading it.
    pub is_pinned: bool,
    /// The op in hand will need it.
    pub is_wanted: bool,
    /// It was fetched for an op to come.
    pub is_guess: bool,
}

pub(crate) struct State {
    pub slots: Slots,
    pub pieces: Vec<Status>,
    /// Reads that an op waits for, and guesses. The first kind go first.
    pub queues: [VecDeque<usize>; 2],
    pub guesses: Vec<usize>,
    /// Why a pinned piece is absent.
    pub failure: Option<Error>,
    pub traffic: Traffic,
    pub is_busy: bool,
    stop: bool,
}

pub(crate) struct Shared {
    files: Vec<PackedFile>,
    pieces: Vec<Piece>,
    memory: Pages,
    slot_bytes: usize,
    state: Mutex<State>,
    pub queued: Condvar,
    pub arrived: Condvar,
}

/// Lends the paged pieces of a model, through a [`Reading`](crate::Reading) for each op.
pub struct Pager {
    pub(crate) shared: Arc<Shared>,
    readers: Vec<JoinHandle<()>>,
    process: u32,
}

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
        let state = State {
            slots: Slots::new(num_slots, pieces.len()),
            pieces: vec![Status::default(); pieces.len()],
            queues: Default::default(),
            guesses: Vec::new(),
            failure: None,
            traffic: Traffic::default(),
            is_busy: false,
            stop: false,
        };
        let (memory, state) = (Pages::reserve(num_slots * slot_bytes)?, Mutex::new(state));
        let [queued, arrived] = Default::default();
        let shared = Arc::new(Shared { files, pieces, memory, slot_bytes, state, queued, arrived });
        let mut pager = Self { shared, readers: Vec::new(), process: std::process::id() };
        for _ in 0..READERS {
            let shared = pager.shared.clone();
            let reader =
                thread::Builder::new().name("snugllm-read".into()).spawn(move || shared.serve());
            pager
                .readers
                .push(reader.map_err(|source| Error::System { what: "a thread".into(), source })?);
        }
        Ok(pager)
    }

    pub fn traffic(&self) -> Traffic {
        self.shared.lock().traffic
    }
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where a piece starts once it is in this slot.
    pub fn address(&self, piece: usize, slot: usize) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(slot * self.slot_bytes + self.pieces[piece].lead())
    }

    fn serve(&self) {
        let mut state = self.lock();
        while !state.stop {
            let Some(index) = state.queues.iter_mut().find_map(VecDeque::pop_front) else {
                state = self.queued.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let (piece, slot) = (self.pieces[index], state.slots.slot_of(index));
            let slot = slot.expect("a queued piece has a slot");
            state.pieces[index].stage = Stage::Reading;
            state.traffic.bytes_read += piece.read_bytes() as u64;
            state.traffic.slot_bytes = state.traffic.slot_bytes.max((slot + 1) * self.slot_bytes);
            drop(state);
            let outcome = self.read(piece, slot);
            state = self.lock();
            match outcome {
                Ok(()) => state.pieces[index].stage = Stage::Ready,
                Err(error) => {
                    state.pieces[index].stage = Stage::Absent;
                    state.slots.vacate(index);
                    // A guess that failed is tried again if it proves to be needed.
                    if state.pieces[index].is_pinned {
                        state.failure = Some(error);
                    }
                }
            }
            self.arrived.notify_all();
        }
    }

    fn read(&self, piece: Piece, slot: usize) -> Result<()> {
        let (file, start) = (&self.files[piece.file], slot * self.slot_bytes);
        // SAFETY: a slot whose piece is being read is neither lent nor given to another.
        let buffer = unsafe {
            std::slice::from_raw_parts_mut(self.memory.as_ptr().add(start), piece.read_bytes())
        };
        file.read(buffer, piece.offset - piece.lead() as u64)?;
        file.verify(piece, &buffer[piece.lead()..][..piece.len])
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        // A forked child has no readers to wait for.
        if self.process != std::process::id() {
            return self.readers.drain(..).for_each(std::mem::forget);
        }
        self.shared.lock().stop = true;
        self.shared.queued.notify_all();
        self.readers.drain(..).for_each(|reader| _ = reader.join());
    }
}
