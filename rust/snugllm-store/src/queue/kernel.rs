//! Linux's asynchronous direct reads: `io_submit(2)`, which containers allow and io_uring often not.
//!
//! A read that the kernel refuses, fails or cuts short is done again in the plain way, which either
//! works or names the cause.

use std::io::{Error, ErrorKind};
use std::os::fd::AsRawFd;
use std::ptr::null;

use super::{MOST_IN_FLIGHT, Outcome, Queue, Read};

/// `struct iocb` of linux/aio_abi.h. Zero is the operation that reads.
#[derive(Default)]
#[repr(C)]
struct Request {
    data: u64,
    key_and_flags: [u32; 2],
    operation_and_priority: [u16; 2],
    descriptor: u32,
    buffer: u64,
    len: u64,
    offset: u64,
    unused: [u64; 2],
}

/// `struct io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Event {
    data: u64,
    request: u64,
    result: i64,
    unused: i64,
}

pub(super) struct Kernel {
    context: usize,
    in_flight: Vec<Read>,
    refused: Vec<Read>,
}

impl Kernel {
    pub fn open() -> Option<Self> {
        let mut context = 0usize;
        // SAFETY: it writes the one word.
        let status = unsafe { libc::syscall(libc::SYS_io_setup, MOST_IN_FLIGHT, &raw mut context) };
        (status == 0).then(|| Self { context, in_flight: Vec::new(), refused: Vec::new() })
    }
}

impl Queue for Kernel {
    unsafe fn start(&mut self, mut reads: Vec<Read>) {
        let request = |read: &Read| Request {
            data: read.tag as u64,
            descriptor: read.file.direct.as_ref().map_or(-1, AsRawFd::as_raw_fd) as u32,
            buffer: read.buffer.expose_provenance() as u64,
            len: read.buffer.len() as u64,
            offset: read.offset,
            ..Request::default()
        };
        let mut requests: Vec<_> = reads.iter().map(request).collect();
        let list: Vec<_> = requests.iter_mut().map(std::ptr::from_mut).collect();
        // SAFETY: the kernel copies the requests, and the caller has promised the buffers.
        let count =
            unsafe { libc::syscall(libc::SYS_io_submit, self.context, list.len(), list.as_ptr()) };
        self.refused.extend(reads.drain(count.max(0) as usize..));
        self.in_flight.extend(reads);
    }

    fn ended(&mut self, wait: bool) -> Vec<Outcome> {
        let mut outcomes: Vec<_> = self.refused.drain(..).map(Read::perform).collect();
        let mut events = [Event::default(); MOST_IN_FLIGHT];
        while !self.in_flight.is_empty() {
            let (fewest, most) = (usize::from(wait && outcomes.is_empty()), events.len());
            let (call, room) = (libc::SYS_io_getevents, events.as_mut_ptr());
            // SAFETY: there is room for `most` events, and no time limit to read.
            let count =
                unsafe { libc::syscall(call, self.context, fewest, most, room, null::<u8>()) };
            if count < 0 && Error::last_os_error().kind() == ErrorKind::Interrupted {
                continue;
            }
            if count < 0 {
                // Only a forked child has no context, and nothing is being read into its memory.
                outcomes.extend(self.in_flight.drain(..).map(Read::perform));
            }
            for event in &events[..count.max(0) as usize] {
                let ended = self.in_flight.extract_if(.., |read| read.tag as u64 == event.data);
                outcomes.extend(ended.map(|read| {
                    let is_whole = event.result == read.buffer.len() as i64;
                    if is_whole { (read.tag, Ok(())) } else { read.perform() }
                }));
            }
            break;
        }
        outcomes
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the context is ours. The call returns once no read is in flight.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}
