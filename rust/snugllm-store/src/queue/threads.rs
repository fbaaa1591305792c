//! Blocking reads on threads of their own, for any system and any file.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use super::{Outcome, Queue, Read};
use crate::background::Background;
use crate::{Error, Result};

/// Two large reads saturate most drives, and small ones take a few more.
const READERS: usize = 4;

pub(super) struct Threads {
    /// Dropped first, which ends the readers.
    reads: Sender<Read>,
    _readers: Vec<Background>,
    outcomes: Receiver<Outcome>,
}

impl Threads {
    pub fn start() -> Result<Self> {
        let ((reads, unread), (report, outcomes)) = (channel::<Read>(), channel());
        let unread = Arc::new(Mutex::new(unread));
        let mut threads = Self { reads, _readers: Vec::new(), outcomes };
        for _ in 0..READERS {
            let (unread, report) = (unread.clone(), report.clone());
            let reader = Background::start("snugllm-read", move |_| {
                let next = || unread.lock().ok()?.recv().ok();
                std::iter::from_fn(next).for_each(|read| _ = report.send(read.perform()));
            });
            let refused = |source| Error::System { what: "a thread".into(), source };
            threads._readers.push(reader.map_err(refused)?);
        }
        Ok(threads)
    }
}

impl Queue for Threads {
    unsafe fn start(&mut self, reads: Vec<Read>) {
        reads.into_iter().for_each(|read| self.reads.send(read).expect("the readers run"));
    }

    fn ended(&mut self, wait: bool) -> Vec<Outcome> {
        let first = wait.then(|| self.outcomes.recv().expect("the readers run"));
        first.into_iter().chain(self.outcomes.try_iter()).collect()
    }
}
