//! Checks a program's extents once, so that kernels need not.

use super::{Home, Indices, Norm, Op, Program, Projection, Value};
use crate::attention::cache::KvCache;
use crate::error::ensure;
use crate::kernels::block;
use crate::matrix::Matrix;
use crate::weights::Weights;
use crate::{Error, Result};

/// Keeps every product of a width and a row count far from overflow.
const WIDEST: usize = 1 << 28;

/// Which row count a value has, and its width.
type Shape = (usize, usize);
/// From a number of rows and a width.
type ScratchBytes = fn(usize, usize) -> usize;

/// What an op has said of itself.
#[derive(Default)]
pub(crate) struct Needs {
    /// The main result comes first.
    pub written: Vec<Value>,
    read: Vec<Value>,
    /// The matrix that it multiplies first, which the product before it prefetches.
    pub first_matrix: Option<usize>,
    scratch: Vec<(ScratchBytes, Shape)>,
}

/// A program whose extents hold.
pub(crate) struct Checked {
    pub program: Program,
    /// For each op.
    pub needs: Vec<Needs>,
}

impl Checked {
    /// The most shared scratch that any op asks for.
    pub fn scratch_bytes(&self, row_counts: &[usize]) -> usize {
        let requests = self.needs.iter().flat_map(|needs| &needs.scratch);
        requests.map(|&(bytes, (rows, width))| bytes(row_counts[rows], width)).max().unwrap_or(0)
    }
}

fn lookup<'a, T>(items: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    items.get(index).ok_or_else(|| Error::Invalid(format!("there is no {what} {index}")))
}

impl Program {
    pub(crate) fn check(self, weights: &Weights, caches: &[KvCache]) -> Result<Checked> {
        ensure!(self.region_widths.iter().all(|&width| width < WIDEST), "a region is too wide");
        for buffer in &self.buffers {
            lookup(&self.region_widths, buffer.rows, "row count")?;
            ensure!(
                (1..WIDEST).contains(&buffer.width),
                "a buffer cannot be {} wide",
                buffer.width
            );
            if let Home::Arena { region, column } = buffer.home {
                ensure!(
                    column.saturating_add(buffer.width)
                        <= *lookup(&self.region_widths, region, "region")?,
                    "a buffer overruns its region"
                );
            }
        }
        ensure!(
            self.buffers.iter().filter(|buffer| buffer.home == Home::Output).count() <= 1,
            "a program has one output at most"
        );
        for &input in &self.float_inputs {
            lookup(&self.buffers, input, "buffer")?;
        }
        for input in &self.index_inputs {
            lookup(&self.region_widths, input.rows, "row count")?;
            ensure!((1..WIDEST).contains(&input.width), "indices cannot be {} wide", input.width);
        }
        let describe = |(index, op): (usize, &Op)| {
            let mut checker = Checker { program: &self, weights, caches, found: Needs::default() };
            let outcome = op.describe(&mut checker).and_then(|()| checker.finish());
            outcome.map_err(|error| error.in_op(index))
        };
        let needs = self.ops.iter().enumerate().map(describe).collect::<Result<_>>()?;
        Ok(Checked { program: self, needs })
    }
}

/// Takes down what one op says of itself, and refuses what does not fit.
pub(super) struct Checker<'a> {
    program: &'a Program,
    weights: &'a Weights,
    caches: &'a [KvCache],
    found: Needs,
}

impl Checker<'_> {
    /// Declares operands that are only read. They must have one shape, which is returned.
    pub fn reads(&mut self, values: &[Value]) -> Result<Shape> {
        let shape = self.shape(values[0])?;
        values.iter().try_for_each(|&value| self.expect(value, shape))?;
        self.found.read.extend(values);
        Ok(shape)
    }

    /// Declares an operand that is written. No other may overlap it.
    pub fn writes(&mut self, value: Value, shape: Shape) -> Result<()> {
        self.found.written.push(value);
        self.expect(value, shape)
    }

    /// Declares a matrix product, and returns its number of outputs.
    pub fn multiplies(&mut self, x: Value, projection: Projection) -> Result<usize> {
        let outputs = self.projects(x.width, projection)?;
        self.found.first_matrix.get_or_insert(projection.matrix);
        self.needs_scratch(block::scratch_bytes, self.shape(x)?);
        Ok(outputs)
    }

    /// The number of outputs of a projection, which must take `width` inputs.
    pub fn projects(&self, width: usize, projection: Projection) -> Result<usize> {
        let &Matrix { inputs, outputs, .. } = self.matrix(projection.matrix)?;
        ensure!(inputs == width, "a matrix of {inputs} inputs cannot take {width}");
        self.vector(projection.bias, outputs)?;
        Ok(outputs)
    }

    /// Asks for shared scratch. The op gets the largest of its requests.
    pub fn needs_scratch(&mut self, bytes: ScratchBytes, shape: Shape) {
        self.found.scratch.push((bytes, shape));
    }

    pub fn shape(&self, value: Value) -> Result<Shape> {
        let buffer = lookup(&self.program.buffers, value.buffer, "buffer")?;
        ensure!(
            value.width > 0 && value.start.saturating_add(value.width) <= buffer.width,
            "{value:?} overruns its buffer"
        );
        Ok((buffer.rows, value.width))
    }

    pub fn expect(&self, value: Value, (rows, width): Shape) -> Result<()> {
        ensure!(self.shape(value)?.0 == rows, "{value:?} has the wrong row count");
        ensure!(value.width == width, "{value:?} should be {width} wide");
        Ok(())
    }

    pub fn matrix(&self, index: usize) -> Result<&Matrix> {
        lookup(&self.weights.matrices, index, "matrix")
    }

    pub fn indices(&self, index: usize) -> Result<Indices> {
        lookup(&self.program.index_inputs, index, "index input").copied()
    }

    /// The row count of an input with one index a row.
    pub fn list(&self, index: usize) -> Result<usize> {
        let Indices { rows, width } = self.indices(index)?;
        ensure!(width == 1, "index input {index} should have one index a row");
        Ok(rows)
    }

    pub fn vector(&self, index: Option<usize>, len: usize) -> Result<()> {
        if let Some(index) = index {
            ensure!(
                lookup(&self.weights.vectors, index, "vector")?.len() == len,
                "vector {index} should be {len} long"
            );
        }
        Ok(())
    }

    pub fn norm(&self, norm: Norm, x: Value) -> Result<()> {
        let len = lookup(&self.weights.vectors, norm.weight, "vector")?.len();
        ensure!(x.width.is_multiple_of(len), "a norm of {len} does not tile {x:?}");
        self.vector(norm.bias, len)
    }

    /// The width of a token's keys in one layer of a KV group.
    pub fn kv_width(&self, group: usize, layer: usize) -> Result<usize> {
        let group = lookup(self.caches, group, "KV group")?.group;
        ensure!(layer < group.num_layers, "there is no layer {layer} in its KV group");
        Ok(group.num_heads * group.head_size)
    }

    pub fn head_size(&self, group: usize) -> Result<usize> {
        Ok(lookup(self.caches, group, "KV group")?.group.head_size)
    }

    fn finish(self) -> Result<Needs> {
        let Needs { written, read, .. } = &self.found;
        for (index, &value) in written.iter().enumerate() {
            let mut others = written[index + 1..].iter().chain(read);
            ensure!(
                !others.any(|&other| self.overlap(value, other)),
                "{value:?} overlaps another operand"
            );
        }
        Ok(self.found)
    }

    fn overlap(&self, a: Value, b: Value) -> bool {
        let meet =
            |a: usize, a_width: usize, b: usize, b_width: usize| a < b + b_width && b < a + a_width;
        let (first, second) = (self.program.buffers[a.buffer], self.program.buffers[b.buffer]);
        match (first.home, second.home) {
            _ if a.buffer == b.buffer => meet(a.start, a.width, b.start, b.width),
            (Home::Arena { region, column }, Home::Arena { region: other, column: theirs }) => {
                region == other && meet(column, first.width, theirs, second.width)
            }
            _ => false,
        }
    }
}
