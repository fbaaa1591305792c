//! Where packed weights lie: in anonymous memory, in a mapping of their file, or on disk.
//!
//! A packed file is a run of extents that start on multiples of [`ALIGNMENT`]. Each is cut into
//! pieces with a CRC-32 of their own, and no piece is used before it has been checked.

mod background;
mod crew;
mod error;
mod file;
#[cfg(target_os = "linux")]
mod mapping;
mod pace;
mod pager;
mod pages;
mod queue;
mod reading;
mod slots;
mod store;

pub use crew::Crew;
pub use error::{Error, Result};
pub use file::{ALIGNMENT, Extent};
pub use pager::{Pager, Traffic};
pub use pages::{Pages, trim_heap};
pub use reading::{Loan, Reading};
pub use slots::Slots;
pub use store::{Home, Store};
