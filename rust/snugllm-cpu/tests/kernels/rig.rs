//! Builds and runs programs of one or two ops.

use std::time::{Duration, Instant};

use snugllm_cpu::program::{Buffer, Home, Indices, Op, Program, Value};
use snugllm_cpu::{Batch, Executor, Inputs, Isa, KvGroup, Pool, Result};

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ mixed >> 31) % end as u64) as usize
    }

    /// Uniform in -1..1.
    pub fn floats(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.below(1 << 24) as f32 / (1 << 23) as f32 - 1.0).collect()
    }
}

pub fn executor(isa: Isa, num_threads: usize, groups: &[KvGroup]) -> Executor {
    Executor::new(isa, Pool::new(num_threads, &[], false).unwrap(), 64 << 20, groups).unwrap()
}

/// A program in the making, with its inputs. Row counts that are equal are the same count.
#[derive(Default)]
pub struct Rig {
    pub program: Program,
    counts: Vec<usize>,
    floats: Vec<Vec<f32>>,
    indices: Vec<Vec<i32>>,
    output_len: usize,
}

impl Rig {
    fn count(&mut self, rows: usize) -> usize {
        self.counts.iter().position(|&count| count == rows).unwrap_or_else(|| {
            self.counts.push(rows);
            self.program.region_widths.push(0);
            self.counts.len() - 1
        })
    }

    pub fn temporary(&mut self, rows: usize, width: usize) -> Value {
        let rows = self.count(rows);
        let home = Home::Arena { region: rows, column: self.program.region_widths[rows] };
        self.program.region_widths[rows] += width;
        self.program.buffers.push(Buffer { rows, width, home });
        Value { buffer: self.program.buffers.len() - 1, start: 0, width }
    }

    /// A column slice of a wider buffer, whose other columns are NaN.
    pub fn input(&mut self, values: &[f32], width: usize) -> Value {
        let whole = self.temporary(values.len() / width, width + 3);
        let padded =
            values.chunks(width).flat_map(|row| [&[f32::NAN], row, &[f32::NAN; 2]].concat());
        self.floats.push(padded.collect());
        self.program.float_inputs.push(whole.buffer);
        Value { start: 1, width, ..whole }
    }

    pub fn indices(&mut self, values: &[i32], width: usize) -> usize {
        let rows = self.count(values.len() / width);
        self.program.index_inputs.push(Indices { rows, width });
        self.indices.push(values.to_vec());
        self.indices.len() - 1
    }

    pub fn output(&mut self, rows: usize, width: usize) -> Value {
        let value = self.temporary(rows, width);
        self.program.buffers[value.buffer].home = Home::Output;
        self.output_len = rows * width;
        value
    }

    /// An output that starts as a copy of `values`, for ops that work in place.
    pub fn filled_output(&mut self, values: &[f32], width: usize) -> Value {
        let value = self.output(values.len() / width, width);
        self.floats.push(values.to_vec());
        self.program.float_inputs.push(value.buffer);
        value
    }

    pub fn try_run(self, executor: &mut Executor, ops: &[Op], batch: Batch) -> Result<Vec<f32>> {
        self.repeat(executor, ops, batch, |_| false)
    }

    /// Runs until `again`, which is told how long each run took, says no.
    pub fn repeat(
        mut self,
        executor: &mut Executor,
        ops: &[Op],
        batch: Batch,
        mut again: impl FnMut(Duration) -> bool,
    ) -> Result<Vec<f32>> {
        self.program.ops = ops.to_vec();
        let program = executor.add_program(self.program)?;
        let floats: Vec<_> = self.floats.iter().map(Vec::as_slice).collect();
        let indices: Vec<_> = self.indices.iter().map(Vec::as_slice).collect();
        let inputs = Inputs { row_counts: &self.counts, floats: &floats, indices: &indices, batch };
        let mut out = vec![f32::NAN; self.output_len];
        loop {
            let started = Instant::now();
            executor.run(program, inputs, &mut out, &mut ())?;
            if !again(started.elapsed()) {
                return Ok(out);
            }
        }
    }

    pub fn run(self, executor: &mut Executor, op: Op) -> Vec<f32> {
        self.try_run(executor, &[op], Batch::default()).unwrap()
    }
}

/// Each error is within `tolerance` times the root mean square of what was expected.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64, case: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len(), "{case:?}");
    let size = (expected.iter().map(|x| x * x).sum::<f64>() / expected.len() as f64).sqrt();
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let close = (f64::from(actual) - expected).abs() <= tolerance * size;
        assert!(close, "{case:?}: element {index} is {actual}, not {expected}");
    }
}

pub fn dot(a: &[f32], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(&a, b)| f64::from(a) * b).sum()
}

/// An 8-bit float with the given number of mantissa bits, from its definition.
pub fn fp8(code: u8, mantissa_bits: i32) -> f64 {
    let bias = (1 << (6 - mantissa_bits)) - 1;
    let exponent = i32::from(code & 0x7F) >> mantissa_bits;
    let fraction = f64::from(code % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
    let size = (fraction + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) - bias);
    if code < 0x80 { size } else { -size }
}
