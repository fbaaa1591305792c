//! Which pieces hold the slots, and which gives way to the next.
//!
//! Layers come in a cycle, so with fewer slots than a token uses, the least recently used piece is
//! always the one needed next. Counts of uses that fade have no such cliff. Two are kept, because a
//! model favours some experts for a few tokens and others for a whole text.

use std::ops::Range;

/// What remains of each count after a token: they halve in 2 and in 64.
const FADING: [f32; 2] = [std::f32::consts::FRAC_1_SQRT_2, 0.9892];
/// What a use adds to each.
const GAINS: [f32; 2] = [1.0, 0.07];
/// Above a holder that was never counted, and below any that was.
const EMPTY_WORTH: f32 = f32::MIN_POSITIVE;

/// A pool of slots of one size. It knows no bytes, only who holds what.
pub struct Slots {
    holders: Vec<Option<usize>>,
    /// For each slot: its holder's counts, added up. A read waits while these are searched.
    worths: Vec<f32>,
    /// For each piece. The counts outlive its slot.
    slots: Vec<Option<usize>>,
    counts: Vec<[f32; 2]>,
}

impl Slots {
    pub fn new(num_slots: usize, num_pieces: usize) -> Self {
        Self {
            holders: vec![None; num_slots],
            worths: vec![EMPTY_WORTH; num_slots],
            slots: vec![None; num_pieces],
            counts: vec![[0.0; 2]; num_pieces],
        }
    }

    /// Adds empty slots at the end, or takes the last away. Returns who held those.
    pub fn resize(&mut self, num_slots: usize) -> Vec<usize> {
        let evicted = Vec::from_iter(self.holders.iter().skip(num_slots).flatten().copied());
        evicted.iter().for_each(|&piece| self.slots[piece] = None);
        self.holders.resize(num_slots, None);
        self.worths.resize(num_slots, EMPTY_WORTH);
        evicted
    }

    pub fn slot_of(&self, piece: usize) -> Option<usize> {
        self.slots[piece]
    }

    /// One step's turn at a layer's pieces, and how much it used each of those.
    pub fn count(&mut self, layer: Range<usize>, uses: impl Iterator<Item = (usize, f32)>) {
        for counts in &mut self.counts[layer.clone()] {
            // Flushed, since subnormal arithmetic is slow.
            *counts = [0, 1].map(|i| if counts[i] > 1e-9 { counts[i] * FADING[i] } else { 0.0 });
        }
        for (piece, weight) in uses {
            let counts = &mut self.counts[piece];
            *counts = [0, 1].map(|i| counts[i] + weight * GAINS[i]);
        }
        for piece in layer {
            if let Some(slot) = self.slots[piece] {
                self.worths[slot] = self.counts[piece].iter().sum();
            }
        }
    }

    /// Gives a piece the slot that is worth least, of those whose holders `may_go`.
    ///
    /// Returns who held it, or `None` if none may go. A holder that was never counted goes before a
    /// fresh slot is touched.
    pub fn place(&mut self, piece: usize, may_go: impl Fn(usize) -> bool) -> Option<Option<usize>> {
        let (mut found, mut least) = (None, f32::INFINITY);
        for (slot, &worth) in self.worths.iter().enumerate() {
            if worth < least && self.holders[slot].is_none_or(&may_go) {
                (found, least) = (Some(slot), worth);
            }
        }
        let slot = found?;
        self.worths[slot] = self.counts[piece].iter().sum();
        let evicted = self.holders[slot].replace(piece);
        if let Some(evicted) = evicted {
            self.slots[evicted] = None;
        }
        self.slots[piece] = Some(slot);
        Some(evicted)
    }

    pub fn vacate(&mut self, piece: usize) {
        if let Some(slot) = self.slots[piece].take() {
            (self.holders[slot], self.worths[slot]) = (None, EMPTY_WORTH);
        }
    }
}
