//! What each op reads, writes and needs. Saying so checks the extents that its kernel relies on.

use super::Op;
use super::check::Checker;
use crate::Result;
use crate::attention::cache::{LARGEST_HEAD, Tiles};
use crate::error::ensure;
use crate::kernels::experts;
use crate::kernels::low_rank::MOST_PARTS;
use crate::recurrent::conv::MOST_TAPS;
use crate::recurrent::delta::{DeltaHeads, LARGEST_KEY};

/// An expert's number passes from op to op as a float.
const MOST_EXPERTS: usize = 1 << 24;

impl Op {
    pub(super) fn describe(&self, it: &mut Checker) -> Result<()> {
        match *self {
            Self::Embed { out, ids, matrix, .. } => {
                it.writes(out, (it.list(ids)?, it.matrix(matrix)?.inputs))
            }
            Self::Linear { out, x, ref parts, .. } => {
                let (rows, _) = it.reads(&[x])?;
                let width = parts.iter().map(|&part| it.multiplies(x, part)).sum::<Result<_>>()?;
                it.writes(out, (rows, width))
            }
            Self::GatedLinear { out, x, gate, up, .. } => {
                let (rows, _) = it.reads(&[x])?;
                let width = it.multiplies(x, gate)?;
                ensure!(it.multiplies(x, up)? == width, "the gate and up matrices differ in size");
                it.writes(out, (rows, width))
            }
            Self::Route { out, logits, bias, expert_scales, .. } => {
                let (rows, count) = it.reads(&[logits])?;
                ensure!(
                    out.width % 2 == 0 && out.width / 2 <= count && count <= MOST_EXPERTS,
                    "{out:?} cannot hold a choice among {count} experts"
                );
                it.vector(bias, count)?;
                it.vector(expert_scales, count)?;
                it.writes(out, (rows, out.width))
            }
            Self::Experts { out, x, routes, ref experts, first_expert, .. } => {
                let (rows, width) = it.reads(&[x])?;
                it.reads(&[routes])?;
                it.expect(routes, (rows, routes.width / 2 * 2))?;
                ensure!(first_expert < MOST_EXPERTS, "there is no expert {first_expert}");
                let mut widest = 0;
                let mut pieces = Vec::new();
                for expert in experts {
                    let inner = it.projects(width, expert.gate)?;
                    ensure!(
                        it.projects(width, expert.up)? == inner
                            && it.projects(inner, expert.down)? == width,
                        "an expert's matrices do not fit each other"
                    );
                    widest = widest.max(experts::choice_width(width, inner));
                    for each in [expert.gate, expert.up, expert.down] {
                        pieces.push(it.matrix(each.matrix)?.pieces());
                    }
                }
                let in_turn = |(index, run): (usize, &std::ops::Range<usize>)| {
                    *run == (pieces[0].start + index / 3..pieces[0].start + index / 3 + 1)
                };
                ensure!(
                    pieces.iter().all(|run| run.is_empty())
                        || pieces.iter().enumerate().all(in_turn),
                    "paged experts must each be one piece, and follow each other"
                );
                it.needs_scratch(experts::scratch_bytes, (rows, widest));
                it.writes(out, (rows, width))
            }
            Self::Norm { out, x, norm } => {
                let shape = it.reads(&[x])?;
                it.norm(norm, x)?;
                it.writes(out, shape)
            }
            Self::Add { out, residual, x, weight, .. } => {
                let shape = it.reads(&[x, residual])?;
                it.vector(weight, x.width)?;
                it.writes(out, shape)
            }
            Self::AddNorm { out, total, residual, x, norm, .. } => {
                let shape = it.reads(&[x, residual])?;
                it.norm(norm, x)?;
                it.writes(out, shape)?;
                it.writes(total, shape)
            }
            Self::Multiply { out, x, factor, .. } => {
                let (rows, width) = it.reads(&[x])?;
                it.reads(&[factor])?;
                it.expect(factor, (rows, if factor.width == 1 { 1 } else { width }))?;
                it.writes(out, (rows, width))
            }
            Self::UnitNorm { out, x, width, .. } => {
                let shape = it.reads(&[x])?;
                ensure!(x.width.is_multiple_of(width), "a norm of {width} does not tile {x:?}");
                it.writes(out, shape)
            }
            Self::Scale { x, factor } => {
                it.vector(Some(factor), 1)?;
                it.writes(x, it.shape(x)?)
            }
            Self::SoftCap { x, .. } => it.writes(x, it.shape(x)?),
            Self::Rope { x, table, head_size } => {
                let (rows, width) = it.reads(&[table])?;
                ensure!(
                    x.width.is_multiple_of(head_size) && width <= head_size && width % 2 == 0,
                    "the table does not fit heads of {head_size}"
                );
                it.writes(x, (rows, x.width))
            }
            Self::WriteKv { keys, values, slots, group, layer } => {
                it.reads(&[keys, values])?;
                it.expect(keys, (it.list(slots)?, it.kv_width(group, layer)?))
            }
            Self::PagedAttention { out, queries, group, layer, sinks, rows, .. } => {
                let shape = it.reads(&[queries])?;
                if let Some(rows) = rows {
                    it.expect(queries, (it.list(rows)?, queries.width))?;
                }
                ensure!(
                    queries.width.is_multiple_of(it.kv_width(group, layer)?),
                    "the query heads do not share the KV heads evenly"
                );
                it.vector(sinks, queries.width / it.head_size(group)?)?;
                it.writes(out, shape)
            }
            Self::Attention { out, queries, keys, values, segments, head_size, .. } => {
                let (shape, (rows, width)) = (it.reads(&[queries])?, it.reads(&[keys, values])?);
                ensure!(
                    rows == shape.0 && queries.width.is_multiple_of(width),
                    "the queries do not fit the keys"
                );
                ensure!(
                    head_size <= LARGEST_HEAD && width.is_multiple_of(head_size),
                    "heads of size {head_size} are not supported here"
                );
                it.list(segments)?;
                it.needs_scratch(Tiles::bytes_in_scratch, (rows, width));
                it.writes(out, shape)
            }
            Self::CausalConv { out, x, state, weight, bias, taps, .. } => {
                let (_, width) = it.reads(&[x])?;
                ensure!((1..=MOST_TAPS).contains(&taps), "a filter has 1 to {MOST_TAPS} taps");
                it.vector(weight, width * taps)?;
                it.vector(bias, width)?;
                it.expect(x, (it.list(state.reads)?, width))?;
                it.writes(out, it.shape(x)?)?;
                it.expect(out, (it.list(state.writes)?, width))
            }
            Self::GatedDelta { out, x, state, gates, log_rates, step_bias, heads } => {
                let DeltaHeads { num_key_heads, key_size, num_value_heads, value_size } = heads;
                let ((rows, width), _) = (it.reads(&[x])?, it.reads(&[gates])?);
                let sizes = [num_key_heads, num_value_heads, value_size];
                ensure!(
                    sizes.iter().all(|size| (1..=width).contains(size))
                        && num_value_heads.is_multiple_of(num_key_heads)
                        && (1..=LARGEST_KEY).contains(&key_size),
                    "{heads:?} are not supported; the largest key has {LARGEST_KEY} columns"
                );
                let num_values = num_value_heads * value_size;
                it.expect(x, (it.list(state.reads)?, 2 * num_key_heads * key_size + num_values))?;
                it.expect(x, (it.list(state.writes)?, width))?;
                it.expect(gates, (rows, 2 * num_value_heads))?;
                it.vector(Some(log_rates), num_value_heads)?;
                it.vector(Some(step_bias), num_value_heads)?;
                it.writes(out, (rows, num_values))
            }
            Self::LowRank { out, x, ref sites, slots, picks, .. } => {
                let (rows, _) = it.reads(&[x])?;
                it.list(slots)?;
                ensure!(it.list(picks.unwrap_or(slots))? == rows, "each row needs its slot");
                ensure!(sites.len() <= MOST_PARTS, "{} matrices are too many", sites.len());
                let width = sites.iter().fold(0usize, |sum, site| sum.saturating_add(site.1));
                it.writes(out, (rows, width))
            }
            Self::TakeRows { out, x, indices } => {
                let ((_, width), indices) = (it.reads(&[x])?, it.indices(indices)?);
                it.writes(out, (indices.rows, indices.width * width))
            }
            Self::MeanRows { out, x, indices } => {
                let (_, width) = it.reads(&[x])?;
                it.writes(out, (it.indices(indices)?.rows, width))
            }
            Self::JoinColumns { out, ref parts } => {
                let (rows, _) = it.shape(out)?;
                for &part in parts {
                    it.reads(&[part])?;
                    it.expect(part, (rows, part.width))?;
                }
                it.writes(out, (rows, parts.iter().map(|part| part.width).sum()))
            }
            Self::PutRows { x, rows, indices } => {
                it.reads(&[rows])?;
                it.expect(rows, (it.list(indices)?, x.width))?;
                it.writes(x, it.shape(x)?)
            }
            // `x` is copied out before anything is written, so `out` may overlap it.
            Self::Exchange { out, x } => it.writes(out, (it.shape(x)?.0, out.width)),
        }
    }
}
