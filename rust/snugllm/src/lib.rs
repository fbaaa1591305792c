//! Generates text on a CPU, within a memory budget and with no Python.
//!
//! [`Engine`] opens a folder that `snugllm pack` wrote. The folder carries the traced model, so
//! every text family works, and gives the same tokens as the Python package.
//!
//! ```
//! # #[cfg(feature = "engine")] {
//! use snugllm::{Engine, Message, Options, Prompt, Sampling};
//!
//! let options = Options { memory_budget: Some(200 << 20), ..Options::default() };
//! let mut engine = Engine::open("tests/tiny", options)?;
//! let sampling = Sampling { max_tokens: 8, ..Sampling::default() };
//!
//! let answers = engine.generate(["The capital of France is", "2 + 2 ="], &sampling)?;
//! assert_eq!(answers.len(), 2);
//!
//! let chat = Prompt::Chat(vec![Message::new("user", "Why is the sky blue?")]);
//! for delta in engine.stream(chat, &sampling)? {
//!     print!("{}", delta?.text);
//! }
//! # }
//! # Ok::<(), snugllm::Error>(())
//! ```
//!
//! Beneath it is [`step`], which schedules, fills the inputs, runs, samples and updates in one call.
//! A caller with another backend, or with several ranks, calls the same stages in turn:
//! [`snugllm_core::Scheduler::schedule`], [`Input::fill`] or [`Model::run`], and
//! [`snugllm_core::Scheduler::update`].

#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[cfg(feature = "engine")]
mod engine;
mod error;
mod inputs;
mod model;
mod rotary;
mod step;

#[cfg(feature = "engine")]
pub use engine::{
    Completion, Delta, Engine, Finish, Message, Options, Prompt, RequestId, Sampling, Sizes, Stream,
};
pub use error::{Error, Result};
pub use inputs::{Filled, Input, Rows};
pub use model::{Decoder, Model, Output, Runtime, Work};
pub use rotary::Rotary;
pub use step::{Stepped, step};
