//! snugllm's CPU backend: runs traced programs on SIMD kernels.
//!
//! An [`Executor`] owns a model's packed weights, KV cache, arena and threads. Extents are checked
//! when a program is added and indices when it runs, so no input can reach outside them. A row's
//! result has the same bits however it is batched, and at any thread count.

mod adapter;
mod affinity;
mod attention;
pub mod ceilings;
mod error;
mod executor;
mod kernels;
mod matrix;
mod pool;
pub mod program;
pub mod quantize;
mod recurrent;
mod sampler;
mod simd;
mod stretches;
mod view;
mod weights;

pub use adapter::{Adapter, Factors, Precision};
pub use attention::cache::{KvGroup, KvType};
pub use error::{Error, Result};
pub use executor::{Batch, Executor, Hooks, Inputs, Usage};
pub use matrix::{Coding, Format, Kind, Panels, PlainRows, ScaleType, Slab};
pub use pool::Pool;
pub use sampler::{Logprobs, Sample, Sampler, SamplerSettings};
pub use simd::Isa;
pub use simd::math::Activation;
