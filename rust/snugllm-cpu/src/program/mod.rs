//! A straight list of ops over buffers of constant width and symbolic height.
//!
//! Everything is named by its index: buffers, index inputs and row counts within the program;
//! matrices, vectors and KV groups within the executor. `snugllm.graph.ops` defines each op,
//! and serde reads it by the names that it and its fields have there.

mod check;
mod describe;

pub(crate) use check::Checked;
use serde::Deserialize;

use crate::Activation;
pub use crate::kernels::part::Clamp;
pub use crate::kernels::route::Scoring;
pub use crate::recurrent::delta::DeltaHeads;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(from = "Option<(usize, usize)>")]
pub enum Home {
    /// At `column * rows` floats into the arena's region for a row count that bounds the buffer's.
    Arena { region: usize, column: usize },
    /// The caller's output array.
    Output,
}

impl From<Option<(usize, usize)>> for Home {
    fn from(place: Option<(usize, usize)>) -> Self {
        place.map_or(Self::Output, |(region, column)| Self::Arena { region, column })
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Buffer {
    /// Which row count it has.
    pub rows: usize,
    pub width: usize,
    pub home: Home,
}

/// A run of a buffer's columns.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Value {
    pub buffer: usize,
    pub start: usize,
    pub width: usize,
}

/// The shape of an input of indices.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Indices {
    pub rows: usize,
    pub width: usize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Projection {
    pub matrix: usize,
    pub bias: Option<usize>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Expert {
    pub gate: Projection,
    pub up: Projection,
    pub down: Projection,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Norm {
    /// Layer norm subtracts the mean, and RMS norm does not.
    pub centred: bool,
    pub weight: usize,
    pub bias: Option<usize>,
    pub eps: f32,
}

/// A recurrent op's state: the index inputs that name each row's slots, and its place in a slot.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct State {
    pub reads: usize,
    pub writes: usize,
    /// In floats.
    pub offset: usize,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    Embed {
        out: Value,
        ids: usize,
        matrix: usize,
        scale: f32,
        first_id: usize,
    },
    Linear {
        out: Value,
        x: Value,
        parts: Vec<Projection>,
        activation: Option<Activation>,
        scale: f32,
    },
    GatedLinear {
        out: Value,
        x: Value,
        gate: Projection,
        up: Projection,
        activation: Activation,
    },
    Route {
        out: Value,
        logits: Value,
        scoring: Scoring,
        bias: Option<usize>,
        renormalise: bool,
        eps: f32,
        scale: f32,
        expert_scales: Option<usize>,
    },
    Experts {
        out: Value,
        x: Value,
        routes: Value,
        experts: Vec<Expert>,
        first_expert: usize,
        activation: Activation,
        clamp: Option<Clamp>,
    },
    Norm {
        out: Value,
        x: Value,
        #[serde(flatten)]
        norm: Norm,
    },
    Add {
        out: Value,
        residual: Value,
        x: Value,
        scale: f32,
        weight: Option<usize>,
    },
    AddNorm {
        out: Value,
        total: Value,
        residual: Value,
        x: Value,
        scale: f32,
        #[serde(flatten)]
        norm: Norm,
    },
    Multiply {
        out: Value,
        x: Value,
        factor: Value,
        activation: Option<Activation>,
    },
    UnitNorm {
        out: Value,
        x: Value,
        width: usize,
        eps: f32,
    },
    Scale {
        x: Value,
        factor: usize,
    },
    SoftCap {
        x: Value,
        cap: f32,
    },
    Rope {
        x: Value,
        table: Value,
        head_size: usize,
    },
    WriteKv {
        keys: Value,
        #[serde(rename = "vals")]
        values: Value,
        slots: usize,
        group: usize,
        layer: usize,
    },
    PagedAttention {
        out: Value,
        queries: Value,
        group: usize,
        layer: usize,
        scale: f32,
        sinks: Option<usize>,
        rows: Option<usize>,
    },
    Attention {
        out: Value,
        queries: Value,
        keys: Value,
        #[serde(rename = "vals")]
        values: Value,
        segments: usize,
        head_size: usize,
        scale: f32,
        /// How many rows a query sees behind it and ahead of it, if not all.
        reach: [Option<usize>; 2],
    },
    LowRank {
        out: Value,
        x: Value,
        /// For each run of `out`'s columns: its number among an adapter's sites, and its width.
        sites: Vec<(usize, usize)>,
        slots: usize,
        picks: Option<usize>,
        activation: Option<Activation>,
    },
    CausalConv {
        out: Value,
        x: Value,
        state: State,
        weight: Option<usize>,
        bias: Option<usize>,
        taps: usize,
        activation: Option<Activation>,
    },
    GatedDelta {
        out: Value,
        x: Value,
        state: State,
        gates: Value,
        log_rates: usize,
        step_bias: usize,
        heads: DeltaHeads,
    },
    TakeRows {
        out: Value,
        x: Value,
        indices: usize,
    },
    MeanRows {
        out: Value,
        x: Value,
        indices: usize,
    },
    JoinColumns {
        out: Value,
        parts: Vec<Value>,
    },
    PutRows {
        x: Value,
        rows: Value,
        indices: usize,
    },
    /// A collective: the caller's hook turns `x` into `out`, which may be `x` itself.
    #[serde(alias = "all_reduce", alias = "all_gather")]
    Exchange {
        out: Value,
        x: Value,
    },
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Program {
    /// For each row count: the floats per row of its region of the arena.
    pub region_widths: Vec<usize>,
    pub buffers: Vec<Buffer>,
    /// The buffers that the caller fills.
    pub float_inputs: Vec<usize>,
    pub index_inputs: Vec<Indices>,
    pub ops: Vec<Op>,
}
