//! The order in which sequences are served.

use std::collections::BTreeMap;

use super::sequence::Sequence;

/// After this many admissions out of arrival order, the oldest waiting sequence goes first.
const MAX_OVERTAKES: u32 = 128;

/// The lowest rank is admitted first and preempted last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    /// `None` once promoted, which sorts before every priority.
    priority: Option<i64>,
    /// Never repeated, unlike a sequence's id.
    pub arrival: u64,
}

impl Rank {
    pub fn new(priority: i64, arrival: u64) -> Self {
        Self { priority: Some(priority), arrival }
    }
}

#[derive(Debug, Default)]
pub(super) struct WaitingQueue {
    // Boxed, because a tree's nodes are often half empty.
    by_rank: BTreeMap<Rank, Box<Sequence>>,
    by_arrival: BTreeMap<u64, Rank>,
    num_overtakes: u32,
}

impl WaitingQueue {
    pub fn len(&self) -> usize {
        self.by_rank.len()
    }

    pub fn push(&mut self, sequence: Sequence) {
        self.by_arrival.insert(sequence.rank.arrival, sequence.rank);
        self.by_rank.insert(sequence.rank, Box::new(sequence));
    }

    pub fn first_mut(&mut self) -> Option<&mut Sequence> {
        self.by_rank.values_mut().next().map(Box::as_mut)
    }

    /// Takes the first sequence, to admit it.
    pub fn pop(&mut self) -> Option<Sequence> {
        let arrival = self.by_rank.keys().next()?.arrival;
        let oldest = *self.by_arrival.keys().next()?;
        let first = self.remove(arrival);
        self.num_overtakes += u32::from(arrival != oldest);
        if self.num_overtakes == MAX_OVERTAKES {
            self.num_overtakes = 0;
            if let Some(mut overtaken) = self.remove(oldest) {
                overtaken.rank.priority = None;
                self.push(overtaken);
            }
        }
        first
    }

    pub fn get_mut(&mut self, arrival: u64) -> Option<&mut Sequence> {
        let rank = self.by_arrival.get(&arrival)?;
        self.by_rank.get_mut(rank).map(Box::as_mut)
    }

    pub fn remove(&mut self, arrival: u64) -> Option<Sequence> {
        let rank = self.by_arrival.remove(&arrival)?;
        self.by_rank.remove(&rank).map(|boxed| *boxed)
    }
}
