//! Checks a program's extents once, so that kernels need not.

use super::{Home, Indices, Norm, Op, Program, Projection, Value};
use crate::attention::cache::{KvCache, LARGEST_HEAD};
use crate::error::ensure;
use crate::weights::Weights;
use crate::{Error, KvGroup, Result};

/// Keeps every product of a width and a row count far from overflow.
const WIDEST: usize = 1 << 28;

fn lookup<'a, T>(items: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    items.get(index).ok_or_else(|| Error::Invalid(format!("there is no {what} {index}")))
}

impl Program {
    pub(crate) fn check(&self, weights: &Weights, caches: &[KvCache]) -> Result<()> {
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
        let checker = Checker { program: self, weights, caches };
        for (index, op) in self.ops.iter().enumerate() {
            checker
                .operands(op)
                .and_then(|()| checker.shapes(op))
                .map_err(|error| error.in_op(index))?;
        }
        Ok(())
    }
}

struct Checker<'a> {
    program: &'a Program,
    weights: &'a Weights,
    caches: &'a [KvCache],
}

impl Checker<'_> {
    fn operands(&self, op: &Op) -> Result<()> {
        let (written, read) = op.operands();
        let all = [&written[..], &read[..]].concat();
        for value in &all {
            let width = lookup(&self.program.buffers, value.buffer, "buffer")?.width;
            ensure!(
                value.width > 0 && value.start.saturating_add(value.width) <= width,
                "{value:?} overruns its buffer"
            );
        }
        // A collective copies its input out before it writes.
        if !matches!(op, Op::Exchange { .. }) {
            for (index, &value) in written.iter().enumerate() {
                ensure!(
                    !all[index + 1..].iter().any(|&other| self.overlap(value, other)),
                    "{value:?} overlaps another operand"
                );
            }
        }
        Ok(())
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

    fn rows(&self, value: Value) -> usize {
        self.program.buffers[value.buffer].rows
    }

    fn shape(&self, value: Value, rows: usize, width: usize) -> Result<()> {
        ensure!(self.rows(value) == rows, "{value:?} has the wrong row count");
        ensure!(value.width == width, "{value:?} should be {width} wide");
        Ok(())
    }

    fn alike(&self, model: Value, others: &[Value]) -> Result<()> {
        others.iter().try_for_each(|&other| self.shape(other, self.rows(model), model.width))
    }

    fn indices(&self, index: usize) -> Result<Indices> {
        lookup(&self.program.index_inputs, index, "index input").copied()
    }

    /// The row count of an input with one index a row.
    fn list(&self, index: usize) -> Result<usize> {
        let Indices { rows, width } = self.indices(index)?;
        ensure!(width == 1, "index input {index} should have one index a row");
        Ok(rows)
    }

    fn vector(&self, index: Option<usize>, len: usize) -> Result<()> {
        if let Some(index) = index {
            ensure!(
                lookup(&self.weights.vectors, index, "vector")?.len() == len,
                "vector {index} should be {len} long"
            );
        }
        Ok(())
    }

    /// The number of outputs.
    fn projection(&self, projection: Projection, x: Value) -> Result<usize> {
        let matrix = lookup(&self.weights.matrices, projection.matrix, "matrix")?;
        ensure!(matrix.inputs == x.width, "a matrix of {} inputs cannot take {x:?}", matrix.inputs);
        self.vector(projection.bias, matrix.outputs)?;
        Ok(matrix.outputs)
    }

    fn norm(&self, norm: Norm, x: Value) -> Result<()> {
        let len = lookup(&self.weights.vectors, norm.weight, "vector")?.len();
        ensure!(x.width.is_multiple_of(len), "a norm of {len} does not tile {x:?}");
        self.vector(norm.bias, len)
    }

    fn group(&self, group: usize, layer: usize) -> Result<KvGroup> {
        let group = lookup(self.caches, group, "KV group")?.group;
        ensure!(layer < group.num_layers, "there is no layer {layer} in its KV group");
        Ok(group)
    }

    fn shapes(&self, op: &Op) -> Result<()> {
        match *op {
            Op::Embed { out, ids, matrix, .. } => self.shape(
                out,
                self.list(ids)?,
                lookup(&self.weights.matrices, matrix, "matrix")?.inputs,
            ),
            Op::Linear { out, x, ref parts, .. } => {
                let width =
                    parts.iter().map(|&part| self.projection(part, x)).sum::<Result<_>>()?;
                self.shape(out, self.rows(x), width)
            }
            Op::GatedLinear { out, x, gate, up, .. } => {
                self.shape(out, self.rows(x), self.projection(gate, x)?)?;
                self.shape(out, self.rows(x), self.projection(up, x)?)
            }
            Op::Norm { out, x, norm } => self.alike(x, &[out]).and(self.norm(norm, x)),
            Op::Add { out, residual, x, weight, .. } => {
                self.alike(x, &[out, residual]).and(self.vector(weight, x.width))
            }
            Op::AddNorm { out, total, residual, x, norm, .. } => {
                self.alike(x, &[out, total, residual]).and(self.norm(norm, x))
            }
            Op::Rope { x, table, head_size } => {
                ensure!(
                    x.width.is_multiple_of(head_size) && table.width <= head_size,
                    "the table does not fit heads of {head_size}"
                );
                self.shape(table, self.rows(x), table.width & !1)
            }
            Op::WriteKv { keys, values, slots, group, layer } => {
                let group = self.group(group, layer)?;
                self.shape(keys, self.list(slots)?, group.num_heads * group.head_size)?;
                self.alike(keys, &[values])
            }
            Op::PagedAttention { out, queries, group, layer, .. } => {
                let group = self.group(group, layer)?;
                ensure!(
                    queries.width.is_multiple_of(group.num_heads * group.head_size),
                    "the query heads do not share the KV heads evenly"
                );
                self.alike(queries, &[out])
            }
            Op::Attention { out, queries, keys, values, segments, head_size, .. } => {
                ensure!(
                    head_size <= LARGEST_HEAD && queries.width.is_multiple_of(head_size),
                    "heads of size {head_size} are not supported here"
                );
                self.list(segments)?;
                self.alike(queries, &[out, keys, values])
            }
            Op::TakeRows { out, x, indices } => {
                let indices = self.indices(indices)?;
                self.shape(out, indices.rows, indices.width * x.width)
            }
            Op::MeanRows { out, x, indices } => {
                self.shape(out, self.indices(indices)?.rows, x.width)
            }
            Op::PutRows { x, rows, indices } => self.shape(rows, self.list(indices)?, x.width),
            Op::Exchange { out, x } => self.shape(out, self.rows(x), out.width),
        }
    }
}
