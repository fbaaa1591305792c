//! Checks each op's indices, and hands it to its kernel.

use std::ops::Range;

use super::batch::runs;
use super::foresight::Foresight;
use super::{Hooks, Inputs, idle_cache_bytes};
use crate::Result;
use crate::attention::cache::KvCache;
use crate::attention::packed::Packed;
use crate::attention::{Attention, Visibility};
use crate::error::ensure;
use crate::kernels::experts::{self, Experts};
use crate::kernels::low_rank::activate;
use crate::kernels::part::{self, Part};
use crate::kernels::route::Router;
use crate::kernels::rows::{self, for_each_row};
use crate::kernels::{Context, streamed};
use crate::matrix::Matrix;
use crate::program::{Checked, Expert, Norm, Op, Projection, Value};
use crate::recurrent::conv::CausalConv;
use crate::recurrent::delta::GatedDelta;
use crate::recurrent::slots::StateSlots;
use crate::simd::dispatch;
use crate::view::View;
use crate::weights::Weights;

/// One run of a checked program.
pub(super) struct Run<'a> {
    pub context: Context<'a>,
    pub weights: &'a Weights,
    /// What the next op adds to its lone row, if the product before it has worked that out.
    pub adapted: Option<Vec<f32>>,
    /// What the pager may have of the arena's room.
    pub idle_arena_bytes: usize,
    foresight: &'a mut Foresight,
    caches: &'a mut [KvCache],
    states: &'a mut StateSlots,
    buffers: Vec<View>,
    inputs: Inputs<'a>,
    /// For each KV group, from the first layer that needs it.
    visibilities: Vec<Option<Visibility<'a>>>,
}

impl Weights {
    pub(super) fn vector(&self, index: Option<usize>) -> Option<&[f32]> {
        index.map(|index| &self.vectors[index][..])
    }

    pub(super) fn projection(&self, projection: Projection) -> part::Projection<'_> {
        part::Projection {
            matrix: &self.matrices[projection.matrix],
            bias: self.vector(projection.bias),
        }
    }

    /// The matrix that is multiplied next after op `index`.
    fn upcoming(&self, checked: &Checked, index: usize) -> Option<&Matrix> {
        let next = checked.needs[index + 1..].iter().find_map(|needs| needs.first_matrix);
        next.map(|matrix| &self.matrices[matrix])
    }

    fn expert(&self, Expert { gate, up, down }: Expert) -> experts::Expert<'_> {
        let [gate, up, down] = [gate, up, down].map(|each| self.projection(each));
        experts::Expert { gate, up, down }
    }

    fn norm(&self, Norm { centred, weight, bias, eps }: Norm) -> rows::Norm<'_> {
        rows::Norm { centred, weight: &self.vectors[weight], bias: self.vector(bias), eps }
    }
}

impl<'a> Run<'a> {
    pub fn new(
        context: Context<'a>,
        weights: &'a Weights,
        caches: &'a mut [KvCache],
        states: &'a mut StateSlots,
        buffers: Vec<View>,
        inputs: Inputs<'a>,
        foresight: &'a mut Foresight,
    ) -> Self {
        let visibilities = caches.iter().map(|_| None).collect();
        Self {
            context,
            weights,
            adapted: None,
            idle_arena_bytes: 0,
            foresight,
            caches,
            states,
            buffers,
            inputs,
            visibilities,
        }
    }

    pub fn views<const N: usize>(&self, values: [Value; N]) -> [View; N] {
        values.map(|value| self.buffers[value.buffer].slice_columns(value.start, value.width))
    }

    /// A copy of a value, without gaps between its rows.
    pub fn packed(&self, value: Value) -> Vec<f32> {
        let [view] = self.views([value]);
        let mut packed = Vec::with_capacity(view.rows * view.width);
        (0..view.rows).for_each(|row| packed.extend_from_slice(view.row(row)));
        packed
    }

    /// Lets the pager have what the caches leave idle. It goes before every write to them.
    fn lend_idle_cache(&self, state_writes: &[i32]) {
        if let Some(pager) = self.weights.pager() {
            let caches = idle_cache_bytes(self.caches, self.states, state_writes);
            pager.borrow(self.idle_arena_bytes + caches);
        }
    }

    pub fn indices(&self, input: usize, allowed: Range<i32>) -> Result<&'a [i32]> {
        let indices = self.inputs.indices[input];
        let stray = indices.iter().find(|index| !allowed.contains(index));
        ensure!(stray.is_none(), "index {} is outside {allowed:?}", stray.unwrap_or(&0));
        Ok(indices)
    }

    /// The first pieces that the products after op `index` will read.
    fn next_pieces(&self, checked: &Checked, index: usize) -> Vec<usize> {
        let matrices = checked.needs[index + 1..].iter().filter_map(|needs| needs.first_matrix);
        matrices.take(2).flat_map(|matrix| self.weights.matrices[matrix].pieces()).collect()
    }

    fn linear(
        &mut self,
        parts: &[Part],
        [x, out]: [View; 2],
        checked: &Checked,
        index: usize,
    ) -> Result<()> {
        let weights = self.weights;
        let is_paged = parts.iter().flat_map(Part::projections).any(|each| each.matrix.is_paged());
        if let Some(pager) = weights.pager().filter(|_| is_paged) {
            let next = self.next_pieces(checked, index);
            return streamed::linear(&mut self.context, pager, parts, [x, out], &next);
        }
        let next = checked.program.ops.get(index + 1);
        self.product(parts, [x, out], (next, weights.upcoming(checked, index)))
    }

    pub fn op(&mut self, checked: &Checked, index: usize, hooks: &mut dyn Hooks) -> Result<()> {
        let (isa, weights) = (self.context.isa, self.weights);
        let op = &checked.program.ops[index];
        match *op {
            Op::Embed { out, ids, matrix, scale, first_id } => {
                let ([out], ids, matrix) =
                    (self.views([out]), self.indices(ids, 0..i32::MAX)?, &weights.matrices[matrix]);
                let id = |row: usize| {
                    (ids[row] as usize).checked_sub(first_id).filter(|&id| id < matrix.outputs)
                };
                if let Some(pager) = weights.pager().filter(|_| matrix.is_paged()) {
                    let next = self.next_pieces(checked, index);
                    return streamed::look_up(
                        &mut self.context,
                        pager,
                        matrix,
                        &id,
                        (scale, out),
                        &next,
                    );
                }
                for_each_row(&mut self.context, out, &|row, out| match id(row) {
                    Some(id) => matrix.read_row(id, scale, out),
                    None => out.fill(0.0),
                });
            }
            Op::Linear { out, x, ref parts, activation, scale } => {
                let [out, x] = self.views([out, x]);
                let parts: Vec<_> = parts
                    .iter()
                    .map(|&part| Part::plain(weights.projection(part), activation, scale))
                    .collect();
                self.linear(&parts, [x, out], checked, index)?;
            }
            Op::GatedLinear { out, x, gate, up, activation } => {
                let [out, x] = self.views([out, x]);
                let part =
                    Part::gated(weights.projection(gate), weights.projection(up), activation);
                self.linear(&[part], [x, out], checked, index)?;
            }
            Op::Route { out, logits, scoring, bias, renormalise, eps, scale, expert_scales } => {
                let [out, logits] = self.views([out, logits]);
                let (bias, expert_scales) = (weights.vector(bias), weights.vector(expert_scales));
                let router = Router { scoring, bias, renormalise, eps, scale, expert_scales };
                for_each_row(&mut self.context, out, &|row, out| {
                    router.route(logits.row(row), out)
                });
            }
            Op::Experts { out, x, routes, ref experts, first_expert, activation, clamp } => {
                let [out, x, routes] = self.views([out, x, routes]);
                let held = first_expert..first_expert + experts.len();
                let expert = &|index| weights.expert(experts[index]);
                let mixture = Experts { held, expert, activation, clamp, x, routes, out };
                let mut reading = None;
                if let Some((pager, (layer, chosen))) = weights.pager().zip(mixture.chosen_pieces())
                {
                    let reading = reading.insert(pager.read_experts(layer, &chosen));
                    let guesses = self.guess_experts(checked, index, x);
                    self.foresight.follow(routes, guesses, reading);
                }
                mixture.run(&mut self.context, reading, weights.upcoming(checked, index))?;
            }
            Op::Norm { out, x, norm } => {
                let ([out, x], norm) = (self.views([out, x]), weights.norm(norm));
                for_each_row(
                    &mut self.context,
                    out,
                    &|row, out| dispatch!(isa, s => rows::norm(s, norm, x.row(row), out)),
                );
            }
            Op::Add { out, residual, x, scale, weight } => {
                let ([out, residual, x], weight) =
                    (self.views([out, residual, x]), weights.vector(weight));
                for_each_row(&mut self.context, out, &|row, out| {
                    dispatch!(isa, s => rows::add(s, residual.row(row), x.row(row), scale, weight, out));
                });
            }
            Op::AddNorm { out, total, residual, x, scale, norm } => {
                let ([out, total, residual, x], norm) =
                    (self.views([out, total, residual, x]), weights.norm(norm));
                for_each_row(&mut self.context, out, &|row, out| {
                    // SAFETY: this thread has the row, in `total` as in `out`.
                    let total = unsafe { total.row_mut(row) };
                    dispatch!(isa, s => rows::add(s, residual.row(row), x.row(row), scale, None, total));
                    dispatch!(isa, s => rows::norm(s, norm, total, out));
                });
            }
            Op::Multiply { out, x, factor, activation } => {
                let [out, x, factor] = self.views([out, x, factor]);
                for_each_row(&mut self.context, out, &|row, out| {
                    dispatch!(isa, s => rows::multiply(s, x.row(row), factor.row(row), activation, out));
                });
            }
            Op::UnitNorm { out, x, width, eps } => {
                let ([out, x], weight) = (self.views([out, x]), &vec![1.0; width]);
                let norm = rows::Norm { centred: false, weight, bias: None, eps };
                for_each_row(
                    &mut self.context,
                    out,
                    &|row, out| dispatch!(isa, s => rows::norm(s, norm, x.row(row), out)),
                );
            }
            Op::Scale { x, factor } => {
                let ([x], factor) = (self.views([x]), weights.vectors[factor][0]);
                for_each_row(&mut self.context, x, &|_, x| x.iter_mut().for_each(|x| *x *= factor));
            }
            Op::SoftCap { x, cap } => {
                let [x] = self.views([x]);
                for_each_row(
                    &mut self.context,
                    x,
                    &|_, x| dispatch!(isa, s => rows::soft_cap(s, cap, x)),
                );
            }
            Op::Rope { x, table, head_size } => {
                let [x, table] = self.views([x, table]);
                for_each_row(
                    &mut self.context,
                    x,
                    &|row, x| dispatch!(isa, s => rows::rope(s, table.row(row), head_size, x)),
                );
            }
            Op::WriteKv { keys, values, slots, group, layer } => {
                let ([keys, values], slots) =
                    (self.views([keys, values]), self.inputs.indices[slots]);
                self.caches[group].claim(slots)?;
                self.lend_idle_cache(&[]);
                self.caches[group]
                    .layer(layer)
                    .write(&mut self.context, keys, values, &|row| slots[row] as usize);
            }
            Op::PagedAttention { out, queries, group, layer, scale, sinks, rows } => {
                let ([out, queries], cache) = (self.views([out, queries]), &self.caches[group]);
                let count = rows.map_or(queries.rows, |_| self.inputs.batch.positions.len());
                let rows = rows.map(|rows| self.indices(rows, 0..count as i32)).transpose()?;
                let all = match &mut self.visibilities[group] {
                    Some(known) if known.keys.len() == count => known,
                    unknown => {
                        unknown.insert(self.inputs.batch.visibility(group, cache.group, count)?)
                    }
                };
                let chosen = rows.map(|rows| all.of_rows(rows));
                let (visibility, sinks) = (chosen.as_ref().unwrap_or(all), weights.vector(sinks));
                Attention { tiles: cache.layer(layer), visibility, queries, scale, sinks, out }
                    .run(&mut self.context);
            }
            Op::Attention { out, queries, keys, values, segments, head_size, scale, reach } => {
                let [out, queries, keys, values] = self.views([out, queries, keys, values]);
                let segments = runs(self.inputs.indices[segments], queries.rows)?;
                Packed { queries, keys, values, head_size, scale, reach, out }
                    .run(&mut self.context, segments);
            }
            Op::CausalConv { out, x, state, weight, bias, taps, activation } => {
                let ([out, x], slots) = (self.views([out, x]), self.inputs.indices);
                self.lend_idle_cache(slots[state.writes]);
                let states = self.states.claim(state, (taps - 1) * x.width, slots)?;
                let (weight, bias) = (weights.vector(weight), weights.vector(bias));
                CausalConv { x, taps, weight, bias, activation, states, out }
                    .run(&mut self.context);
            }
            Op::GatedDelta { out, x, state, gates, log_rates, step_bias, heads } => {
                let [out, x, gates] = self.views([out, x, gates]);
                self.lend_idle_cache(self.inputs.indices[state.writes]);
                let states = self.states.claim(state, heads.state_floats(), self.inputs.indices)?;
                let [log_rates, step_bias] = [log_rates, step_bias].map(|at| &weights.vectors[at]);
                GatedDelta { heads, x, gates, log_rates, step_bias, states, out }
                    .run(&mut self.context);
            }
            Op::LowRank { out, x, ref sites, slots, picks, activation } => {
                let [out, x] = self.views([out, x]);
                self.add_adapters(sites, (slots, picks), [x, out])?;
                if let Some(activation) = activation {
                    activate(&mut self.context, activation, out);
                }
            }
            Op::TakeRows { out, x, indices } | Op::MeanRows { out, x, indices } => {
                let ([out, x], taking) = (self.views([out, x]), matches!(op, Op::TakeRows { .. }));
                let indices = self.indices(indices, -i32::from(taking)..x.rows as i32)?;
                let (combine, count) =
                    (if taking { rows::take } else { rows::mean }, indices.len() / out.rows.max(1));
                for_each_row(&mut self.context, out, &|row, out| {
                    combine(x, &indices[row * count..][..count], out)
                });
            }
            Op::JoinColumns { out, ref parts } => {
                let mut start = 0;
                for &part in parts {
                    let [out, part] = self.views([out, part]);
                    let out = out.slice_columns(start, part.width);
                    for_each_row(&mut self.context, out, &|row, out| {
                        out.copy_from_slice(part.row(row))
                    });
                    start += part.width;
                }
            }
            Op::PutRows { x, rows, indices } => {
                let [x, rows] = self.views([x, rows]);
                for (row, &target) in self.indices(indices, 0..x.rows as i32)?.iter().enumerate() {
                    // SAFETY: only this thread is running.
                    unsafe { x.row_mut(target as usize) }.copy_from_slice(rows.row(row));
                }
            }
            Op::Exchange { out, x } => {
                let ([out], result) = (self.views([out]), hooks.exchange(index, self.packed(x))?);
                ensure!(
                    result.len() == out.rows * out.width,
                    "the collective gave {} floats",
                    result.len()
                );
                for_each_row(&mut self.context, out, &|row, out| {
                    out.copy_from_slice(&result[row * out.len()..][..out.len()])
                });
            }
        }
        Ok(())
    }
}
