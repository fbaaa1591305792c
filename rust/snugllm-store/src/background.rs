//! Work on a thread that never outlives its owner.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

/// Dropping it waits for the thread, so that whatever the work holds is free by then.
pub(crate) struct Background {
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
    process: u32,
}

impl Background {
    /// `work` ends soon after its flag is set, and its thread is unparked then.
    pub fn start(name: &str, work: impl FnOnce(&AtomicBool) + Send + 'static) -> io::Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let flag = stop.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || work(&flag))?;
        Ok(Self { thread: Some(thread), stop, process: std::process::id() })
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A forked child has no thread to wait for.
        if self.process != std::process::id() {
            return std::mem::forget(thread);
        }
        self.stop.store(true, Relaxed);
        thread.thread().unpark();
        let _ = thread.join();
    }
}
