//! Matrix products: cuts their rows into blocks, and shares their panels between threads.

use super::block::{Block, block_rows, prepared_row_bytes};
use super::part::Part;
use super::tile::{EvenRuns, band_panels};
use super::{Context, PRIVATE_BYTES};
use crate::matrix::Matrix;
use crate::view::View;

/// A run from another thread's stretch starts with cache misses, which one row's work must outweigh.
const SHORTEST_RUN_BYTES: usize = 32 << 10;

/// Writes the parts' outputs side by side.
///
/// Threads that run out of work start to fetch `upcoming`, the matrix to be multiplied next.
pub(crate) fn linear(
    context: &mut Context,
    parts: &[Part],
    x: View,
    out: View,
    upcoming: Option<&Matrix>,
) {
    linear_beside(context, parts, [x, out], upcoming, &|| {});
}

/// The same, and one thread runs a short `errand` for each block while the others go on.
pub(crate) fn linear_beside(
    context: &mut Context,
    parts: &[Part],
    [x, out]: [View; 2],
    upcoming: Option<&Matrix>,
    errand: &(dyn Fn() + Sync),
) {
    let prepared_bytes = prepared_row_bytes(context.isa, parts);
    let fitting = context.shared.len.checked_div(prepared_bytes).unwrap_or(usize::MAX);
    let most_rows = block_rows(context.isa, parts).min(fitting).max(1);
    for rows in EvenRuns::new(x.rows, most_rows).iter() {
        let (x, out) =
            (x.slice_rows(rows.start, rows.len()), out.slice_rows(rows.start, rows.len()));
        let block = Block::new(context.isa, parts, x, &mut { context.shared });
        block.prepare(context);
        let mut column = 0;
        let products = parts.iter().map(|part| {
            let out = out.slice_columns(column, part.main.matrix.outputs);
            column += out.width;
            Product { block: &block, part, out }
        });
        multiply(context, &products.collect::<Vec<_>>(), upcoming, errand);
    }
}

/// One part of one block.
pub(super) struct Product<'a> {
    pub block: &'a Block<'a>,
    pub part: &'a Part<'a>,
    pub out: View,
}

/// Shares out the panels of all the products at once. Their blocks must have been prepared.
pub(super) fn multiply(
    context: &mut Context,
    products: &[Product],
    upcoming: Option<&Matrix>,
    errand: &(dyn Fn() + Sync),
) {
    let Some(Product { block, part, .. }) = products.last() else { return };
    let (isa, band_panels) = (context.isa, band_panels(context.isa));
    let counts = products.iter().map(|product| product.part.num_bands(isa));
    let num_bands: usize = counts.clone().sum();
    let worthwhile =
        (SHORTEST_RUN_BYTES / (block.x.rows * part.main.matrix.panel_bytes)).div_ceil(band_panels);
    let fewest = worthwhile.min(num_bands.div_ceil(context.pool.num_threads()));
    // A long run over products of unequal rows could hold most of the work.
    let even = products[0].block.x.rows == block.x.rows;
    let most = if even { usize::MAX } else { part.num_bands(isa).div_ceil(2) };
    if let Some(matrix) = upcoming.filter(|matrix| !matrix.is_paged()) {
        context.pool.warm_when_idle(matrix.panel(0), matrix.bytes() / band_panels);
    }
    let private = context.private;
    context.pool.stream(num_bands, fewest..most, |thread, run| {
        for (&Product { block, part, out }, bands) in products.iter().zip(run.cut(counts.clone())) {
            if !bands.items.is_empty() {
                block.multiply(part, bands, out, private.piece(thread, PRIVATE_BYTES));
            }
        }
        if run.items.start == 0 {
            errand();
        }
    });
}
