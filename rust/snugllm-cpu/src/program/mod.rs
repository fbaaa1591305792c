//! A straight list of ops over buffers of constant width and symbolic height.
//!
//! Everything is named by its index: buffers, index inputs and row counts within the program;
//! matrices, vectors and KV groups within the executor. `snugllm.graph.ops` defines each op.

mod check;

use crate::Activation;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Home {
    /// At `column * rows` floats into the arena's region for a row count that bounds the buffer's.
    Arena { region: usize, column: usize },
    /// The caller's output array.
    Output,
}

#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// Which row count it has.
    pub rows: usize,
    pub width: usize,
    pub home: Home,
}

/// A run of a buffer's columns.
#[derive(Clone, Copy, Debug)]
pub struct Value {
    pub buffer: usize,
    pub start: usize,
    pub width: usize,
}

/// The shape of an input of indices.
#[derive(Clone, Copy, Debug)]
pub struct Indices {
    pub rows: usize,
    pub width: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub matrix: usize,
    pub bias: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// Layer norm subtracts the mean, and RMS norm does not.
    pub centred: bool,
    pub weight: usize,
    pub bias: Option<usize>,
    pub eps: f32,
}

#[derive(Clone, Debug)]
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
    Norm {
        out: Value,
        x: Value,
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
        norm: Norm,
    },
    Rope {
        x: Value,
        table: Value,
        head_size: usize,
    },
    WriteKv {
        keys: Value,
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
    },
    Attention {
        out: Value,
        queries: Value,
        keys: Value,
        values: Value,
        segments: usize,
        head_size: usize,
        scale: f32,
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
    PutRows {
        x: Value,
        rows: Value,
        indices: usize,
    },
    /// A collective: the caller's hook turns `x` into `out`, which may be `x` itself.
    Exchange {
        out: Value,
        x: Value,
    },
}

impl Op {
    /// The values that the op writes, its main result first, and those that it only reads.
    pub(crate) fn operands(&self) -> (Vec<Value>, Vec<Value>) {
        match *self {
            Self::Embed { out, .. } => (vec![out], vec![]),
            Self::Linear { out, x, .. }
            | Self::GatedLinear { out, x, .. }
            | Self::Norm { out, x, .. }
            | Self::TakeRows { out, x, .. }
            | Self::MeanRows { out, x, .. }
            | Self::Exchange { out, x }
            | Self::PagedAttention { out, queries: x, .. }
            | Self::PutRows { x: out, rows: x, .. }
            | Self::Rope { x: out, table: x, .. } => (vec![out], vec![x]),
            Self::Add { out, residual, x, .. } => (vec![out], vec![residual, x]),
            Self::AddNorm { out, total, residual, x, .. } => (vec![out, total], vec![residual, x]),
            Self::WriteKv { keys, values, .. } => (vec![], vec![keys, values]),
            Self::Attention { out, queries, keys, values, .. } => {
                (vec![out], vec![queries, keys, values])
            }
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Program {
    /// For each row count: the floats per row of its region of the arena.
    pub region_widths: Vec<usize>,
    pub buffers: Vec<Buffer>,
    /// The buffers that the caller fills.
    pub float_inputs: Vec<usize>,
    pub index_inputs: Vec<Indices>,
    pub ops: Vec<Op>,
}
