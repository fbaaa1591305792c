//! Products and lookups whose matrices are on disk, a piece at a time.
//!
//! A piece is whole panels, so each output is computed just as it is from memory.

use snugllm_store::Pager;

use super::Context;
use super::linear;
use super::part::{Part, Projection};
use crate::Result;
use crate::matrix::Matrix;
use crate::simd::LANES;
use crate::view::View;

/// As `linear::linear`. `next` are the pieces that later ops will read.
pub(crate) fn linear(
    context: &mut Context,
    pager: &Pager,
    parts: &[Part],
    [x, out]: [View; 2],
    next: &[usize],
) -> Result<()> {
    // Each run of panels lies within one piece of each of its matrices.
    let (mut runs, mut pieces, mut column) = (Vec::new(), Vec::new(), 0);
    for part in parts {
        let (matrix, mut first) = (part.main.matrix, 0);
        while first < matrix.num_panels() {
            let (mut end, mut places) = (matrix.num_panels(), [None; 2]);
            for (place, each) in places.iter_mut().zip(part.projections()) {
                if let Some((piece, panels)) = each.matrix.piece_of(first) {
                    let known = pieces.iter().rposition(|&known| known == piece);
                    *place = Some((known.unwrap_or(pieces.len()), panels.end));
                    pieces.extend(known.is_none().then_some(piece));
                    end = end.min(panels.end);
                }
            }
            runs.push((part, first..end, column + first * LANES, places));
            first = end;
        }
        column += matrix.outputs;
    }
    let mut reading = pager.read_passing(pieces, next);
    for (part, panels, column, places) in runs {
        let mut matrices = Vec::new();
        for (place, each) in places.iter().zip(part.projections()) {
            let piece = place.map(|(place, _)| reading.one(place, context.pool)).transpose()?;
            // SAFETY: the piece stays until it is done, below.
            matrices.push(unsafe { each.matrix.view(panels.clone(), piece) });
        }
        let mut views = part.projections().zip(&matrices).map(|(each, matrix)| Projection {
            matrix,
            bias: each.bias.map(|bias| &bias[panels.start * LANES..]),
        });
        let main = views.next().expect("a part has a main matrix");
        let out = out.slice_columns(column, main.matrix.outputs);
        linear::linear(context, &[Part { main, factor: views.next(), ..*part }], x, out, None);
        for (place, _) in places.into_iter().flatten().filter(|&(_, end)| end == panels.end) {
            reading.done(place);
        }
    }
    Ok(())
}

/// Fills each row of `out` from the table's row that `ids` gives, or with zeros.
pub(crate) fn look_up(
    context: &mut Context,
    pager: &Pager,
    table: &Matrix,
    ids: &dyn Fn(usize) -> Option<usize>,
    (scale, out): (f32, View),
    next: &[usize],
) -> Result<()> {
    let mut needs = Vec::new();
    for row in 0..out.rows {
        match ids(row).and_then(|id| Some((table.piece_of(id / LANES)?.0, id, row))) {
            Some(need) => needs.push(need),
            // SAFETY: only this thread is running.
            None => unsafe { out.row_mut(row) }.fill(0.0),
        }
    }
    needs.sort_unstable();
    let by_piece = || needs.chunk_by(|a, b| a.0 == b.0);
    let mut reading = pager.read_passing(by_piece().map(|run| run[0].0).collect(), next);
    for (place, run) in by_piece().enumerate() {
        let piece = Some(reading.one(place, context.pool)?);
        for &(_, id, row) in run {
            // SAFETY: the piece stays until it is done, and only this thread is running.
            unsafe {
                let panel = table.view(id / LANES..id / LANES + 1, piece);
                panel.read_row(id % LANES, scale, out.row_mut(row));
            }
        }
        reading.done(place);
    }
    Ok(())
}
