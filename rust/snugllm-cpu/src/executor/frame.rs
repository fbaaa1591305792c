//! Lays one run's buffers and scratch out in the arena.

use super::Inputs;
use crate::Result;
use crate::error::ensure;
use crate::kernels::{PRIVATE_BYTES, THREAD_SCRATCH_BYTES};
use crate::program::{Buffer, Checked, Home, Program};
use crate::view::{Scratch, View};
use snugllm_store::Pages;

/// Keeps every product of a width and a row count far from overflow.
const MOST_ROWS: usize = 1 << 26;

/// Sizes that have been checked against a run's inputs and output.
pub(super) struct Frame<'a> {
    program: &'a Program,
    inputs: &'a Inputs<'a>,
    out: &'a mut [f32],
    /// Where each region starts, in floats, and where the last ends.
    region_starts: Vec<usize>,
    private_bytes: usize,
    scratch_bytes: usize,
}

impl<'a> Frame<'a> {
    pub fn lay_out(
        checked: &'a Checked,
        inputs: &'a Inputs,
        out: &'a mut [f32],
        num_threads: usize,
    ) -> Result<Self> {
        let (program, counts) = (&checked.program, inputs.row_counts);
        ensure!(
            counts.len() == program.region_widths.len()
                && counts.iter().all(|&count| count < MOST_ROWS),
            "the row counts do not fit the program"
        );
        ensure!(
            inputs.floats.len() == program.float_inputs.len()
                && inputs.indices.len() == program.index_inputs.len(),
            "the inputs do not fit the program"
        );
        let len = |buffer: &Buffer| counts[buffer.rows] * buffer.width;
        for (index, (&buffer, given)) in program.float_inputs.iter().zip(inputs.floats).enumerate()
        {
            ensure!(
                given.len() == len(&program.buffers[buffer]),
                "float input {index} has the wrong size"
            );
        }
        for (index, (shape, given)) in program.index_inputs.iter().zip(inputs.indices).enumerate() {
            ensure!(
                given.len() == counts[shape.rows] * shape.width,
                "index input {index} has the wrong size"
            );
        }
        for buffer in &program.buffers {
            match buffer.home {
                Home::Arena { region, .. } => ensure!(
                    counts[buffer.rows] <= counts[region],
                    "row count {} exceeds its bound",
                    buffer.rows
                ),
                Home::Output => ensure!(out.len() == len(buffer), "the output has the wrong size"),
            }
        }
        let mut region_starts = vec![0usize];
        for (index, (width, count)) in program.region_widths.iter().zip(counts).enumerate() {
            region_starts
                .push(region_starts[index].saturating_add((width * count).next_multiple_of(16)));
        }
        let scratch_bytes = checked.scratch_bytes(counts) + num_threads * THREAD_SCRATCH_BYTES;
        Ok(Self {
            program,
            inputs,
            out,
            region_starts,
            private_bytes: num_threads * PRIVATE_BYTES,
            scratch_bytes,
        })
    }

    fn buffer_bytes(&self) -> usize {
        self.region_starts[self.region_starts.len() - 1].saturating_mul(4)
    }

    pub fn bytes(&self) -> usize {
        self.buffer_bytes().saturating_add(self.scratch_bytes)
    }

    /// Copies the float inputs in. Returns a view of each buffer, and the private and shared scratch.
    pub fn bind(self, arena: &'a mut Pages) -> (Vec<View>, Scratch, Scratch) {
        assert!(self.bytes() <= arena.len());
        let (counts, out) = (self.inputs.row_counts, self.out.as_mut_ptr());
        let view = |buffer: &Buffer| {
            let start = match buffer.home {
                Home::Arena { region, column } => arena
                    .as_ptr()
                    .cast::<f32>()
                    .wrapping_add(self.region_starts[region] + column * counts[region]),
                Home::Output => out,
            };
            // SAFETY: `lay_out` and `Program::check` showed that the buffer fits its home, and that
            // no op writes over its other operands. The run ends before the arena or `out` do.
            unsafe { View::new(start, counts[buffer.rows], buffer.width, buffer.width) }
        };
        let views: Vec<_> = self.program.buffers.iter().map(view).collect();
        for (&buffer, given) in self.program.float_inputs.iter().zip(self.inputs.floats) {
            for (row, values) in given.chunks_exact(views[buffer].width).enumerate() {
                // SAFETY: no op has started.
                unsafe { views[buffer].row_mut(row) }.copy_from_slice(values);
            }
        }
        // SAFETY: the scratch follows the buffers, within `bytes`.
        let mut shared =
            unsafe { Scratch::new(arena.as_ptr().add(self.buffer_bytes()), self.scratch_bytes) };
        let private = shared.take(self.private_bytes);
        (views, private, shared)
    }
}
