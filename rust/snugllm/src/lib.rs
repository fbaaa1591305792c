//! One step of a model on the CPU: schedule, fill the inputs, run, sample and update.
//!
//! [`step`] does all of it in one call. A caller with another backend, or with several ranks, calls
//! the same stages in turn: [`snugllm_core::Scheduler::schedule`], [`Input::fill`] or
//! [`Model::run`], and [`snugllm_core::Scheduler::update`].

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod error;
mod inputs;
mod model;
mod rotary;
mod step;

pub use error::{Error, Result};
pub use inputs::{Filled, Input, Rows};
pub use model::{Decoder, Model, Output, Runtime, Work};
pub use rotary::Rotary;
pub use step::{Stepped, step};
