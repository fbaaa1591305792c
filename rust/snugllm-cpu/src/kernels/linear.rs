//! Matrix products: splits them over threads and tiles, and finishes each tile.

use std::ops::Range;

use super::expanded_tile::{self, Totals};
use super::integer_tile;
use super::prepare::{Recipe, Rows};
use super::tile::{self, EvenRuns, Fetch, Pair, Tile};
use super::{Context, PRIVATE_BYTES, float_tile};
use crate::Activation;
use crate::matrix::{Kind, Matrix};
use crate::simd::{LANES, Simd, dispatch, vectorized};
use crate::view::{Scratch, View};

/// Weights are streamed once for this many rows, at most.
const BLOCK_ROWS: usize = 256;
/// A block's activations are read again for every pair of panels, so they should stay in cache.
const BLOCK_BYTES: usize = 2 << 20;
/// Below this, streaming the weights again would cost more than the cache saves.
const FEWEST_BLOCK_ROWS: usize = 60;
/// Each run of panels starts with cache misses, which a single row's work must outweigh.
const SHORTEST_RUN_BYTES: usize = 32 << 10;

/// The private scratch that an expanded operand may need.
const TOTALS_BYTES: usize = BLOCK_ROWS * size_of::<Totals>();

#[derive(Clone, Copy)]
pub(crate) struct Projection<'a> {
    pub matrix: &'a Matrix,
    pub bias: Option<&'a [f32]>,
}

/// `activation((x @ main + bias) * scale) * (x @ factor + its bias)`, for a run of columns.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub main: Projection<'a>,
    pub factor: Option<Projection<'a>>,
    pub activation: Option<Activation>,
    pub scale: f32,
}

impl<'a> Part<'a> {
    fn projections(&self) -> impl Iterator<Item = Projection<'a>> {
        std::iter::once(self.main).chain(self.factor)
    }
}

/// The shared scratch that lets `linear` take whole blocks.
pub(crate) fn scratch_bytes(rows: usize, inputs: usize) -> usize {
    4 * rows.min(BLOCK_ROWS) * inputs
}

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
    let mut recipes = Vec::new();
    for projection in parts.iter().flat_map(Part::projections) {
        recipes.extend(Recipe::of(projection.matrix).filter(|recipe| !recipes.contains(recipe)));
    }
    let (isa, private) = (context.isa, context.private);
    let kinds = parts.iter().flat_map(Part::projections).map(|each| each.matrix.format.kind);
    let tile_rows = kinds.map(|kind| dispatch!(isa, s => tile::most_rows(s, kind))).min();
    let prepared_bytes: usize =
        recipes.iter().map(|recipe| recipe.row_bytes().next_multiple_of(64)).sum();
    let most_rows = match context.shared.len.checked_div(prepared_bytes) {
        Some(fitting) => fitting.min((BLOCK_BYTES / prepared_bytes).max(FEWEST_BLOCK_ROWS)),
        None => (BLOCK_BYTES / (4 * x.width)).max(FEWEST_BLOCK_ROWS),
    };
    for rows in EvenRuns::new(x.rows, most_rows.clamp(1, BLOCK_ROWS)).iter() {
        let (x, out) =
            (x.slice_rows(rows.start, rows.len()), out.slice_rows(rows.start, rows.len()));
        let mut shared = context.shared;
        let prepared: Vec<_> = recipes
            .iter()
            .map(|&recipe| (recipe, shared.take(x.rows * recipe.row_bytes())))
            .collect();
        let tiles = EvenRuns::new(x.rows, tile_rows.unwrap_or(1));
        for &(recipe, data) in &prepared {
            let grain = super::rows::grain(x.width * x.rows / tiles.count);
            context.pool.split(tiles.count, grain, |_, run| {
                for rows in run.map(|index| tiles.get(index)) {
                    let (x, out) =
                        (x.slice_rows(rows.start, rows.len()), Rows::new(recipe, data, rows));
                    // SAFETY: each tile goes to one thread.
                    unsafe { dispatch!(integer isa, s => out.fill(s, x)) }
                }
            });
        }
        let num_panels: usize = parts.iter().map(|part| part.main.matrix.num_panels()).sum();
        let worthwhile = SHORTEST_RUN_BYTES / (x.rows * parts[0].main.matrix.panel_bytes);
        let fewest =
            worthwhile.min(num_panels / context.pool.num_threads()).max(1).next_multiple_of(2);
        if let Some(matrix) = upcoming {
            context.pool.warm_when_idle(matrix.panel(0), matrix.bytes());
        }
        context.pool.split(num_panels, fewest..usize::MAX, |thread, panels| {
            let block = Block {
                isa,
                x,
                tiles,
                prepared: &prepared,
                private: private.piece(thread, PRIVATE_BYTES),
            };
            let (mut first_panel, mut first_column) = (0, 0);
            for part in parts {
                let matrix = part.main.matrix;
                let within =
                    |panel: usize| panel.saturating_sub(first_panel).min(matrix.num_panels());
                let out = out.slice_columns(first_column, matrix.outputs);
                block.multiply(part, within(panels.start)..within(panels.end), out);
                first_panel += matrix.num_panels();
                first_column += matrix.outputs;
            }
        });
    }
}

/// One thread's view of a block of rows.
struct Block<'a> {
    isa: crate::Isa,
    x: View,
    tiles: EvenRuns,
    prepared: &'a [(Recipe<'a>, Scratch)],
    private: Scratch,
}

/// A matrix, with the form of the block that it reads.
#[derive(Clone, Copy)]
struct Operand<'a> {
    matrix: &'a Matrix,
    prepared: Option<(Recipe<'a>, Scratch)>,
    /// Room for Winograd's terms, where they pay.
    terms: Option<Scratch>,
    /// For a format that is expanded: every row's product with the pair of panels in hand.
    totals: Option<Scratch>,
}

impl<'a> Block<'a> {
    fn operand(&self, matrix: &'a Matrix, private: &mut Scratch) -> Operand<'a> {
        let recipe = Recipe::of(matrix);
        let prepared = self.prepared.iter().copied().find(|(each, _)| Some(*each) == recipe);
        let pays = matrix.format.kind == Kind::Int8
            && self.x.rows >= 8
            && dispatch!(self.isa, s => s.winograd());
        let bytes = recipe.map(|recipe| integer_tile::terms_bytes(&recipe));
        let terms = bytes
            .filter(|&bytes| pays && bytes <= private.len.saturating_sub(TOTALS_BYTES))
            .map(|bytes| private.take(bytes));
        let totals =
            matrix.format.is_expanded().then(|| private.take(self.x.rows * size_of::<Totals>()));
        Operand { matrix, prepared, terms, totals }
    }

    fn multiply(&self, part: &Part<'a>, panels: Range<usize>, out: View) {
        if panels.is_empty() {
            return;
        }
        let mut private = self.private;
        let operands = [Some(part.main), part.factor]
            .map(|each| Some(self.operand(each?.matrix, &mut private)));
        let mut tiles = [Tile::default(), Tile::default()];
        // Pairing the two halves of the range keeps both streams sequential from pair to pair.
        let half = panels.len().div_ceil(2);
        for first in panels.start..panels.start + half {
            let second = if first + half < panels.end { first + half } else { first };
            let pair = [first, second];
            let cold = first == panels.start;
            for operand in operands.iter().flatten() {
                if cold {
                    for panel in pair {
                        dispatch!(self.isa, s => Fetch::begin(s, operand.matrix.panel(panel)));
                    }
                }
                if let (Some((recipe, _)), Some(terms)) = (&operand.prepared, operand.terms) {
                    // SAFETY: the terms lie in this thread's own scratch.
                    dispatch!(self.isa, s => unsafe { integer_tile::winograd_terms(s, operand.matrix, recipe, pair, terms) });
                }
                if let (Some(x), Some(totals)) = (operand.prepared, operand.totals) {
                    // SAFETY: so do the totals.
                    dispatch!(integer self.isa, s => unsafe { expanded_tile::multiply(s, operand.matrix, pair, x, self.tiles, totals) });
                }
            }
            for (index, rows) in self.tiles.iter().enumerate() {
                for (operand, tile) in operands.iter().flatten().zip(&mut tiles) {
                    let (count, bytes) = (self.tiles.count, operand.matrix.panel_bytes);
                    let fetch =
                        dispatch!(self.isa, s => Fetch::of_tile(s, index, count, bytes, cold));
                    self.product(operand, pair, fetch, rows.clone(), tile);
                }
                let out = out.slice_rows(rows.start, rows.len());
                dispatch!(self.isa, s => finish(s, part, &tiles, pair, out));
            }
        }
    }

    fn product(
        &self,
        operand: &Operand,
        pair: Pair,
        fetch: Fetch,
        rows: Range<usize>,
        tile: &mut Tile,
    ) {
        if let Some(totals) = operand.totals {
            // SAFETY: the totals lie in this thread's own scratch.
            let totals: &[Totals] = unsafe { totals.floats() }.as_chunks().0.as_chunks().0;
            tile.0[..rows.len()].copy_from_slice(&totals[rows]);
        } else if let Some((recipe, data)) = operand.prepared {
            let x = Rows::new(recipe, data, rows);
            dispatch!(integer self.isa, s => integer_tile::multiply(s, operand.matrix, pair, fetch, x, operand.terms, tile));
        } else {
            let x = self.x.slice_rows(rows.start, rows.len());
            dispatch!(self.isa, s => float_tile::multiply(s, operand.matrix, pair, fetch, x, tile));
        }
    }
}

#[inline(always)]
fn biased<S: Simd>(s: S, sums: &[f32], bias: Option<&[f32]>, column: usize) -> S::F {
    match bias {
        Some(bias) => s.add(s.read(sums), s.read(&bias[column..])),
        None => s.read(sums),
    }
}

fn finish<S: Simd>(s: S, part: &Part, [main, factor]: &[Tile; 2], pair: Pair, out: View) {
    vectorized!(s, {
        for row in 0..out.rows {
            for half in 0..2 {
                let column = pair[half] * LANES;
                let mut y = s.mul(
                    biased(s, &main.0[row][half], part.main.bias, column),
                    s.splat(part.scale),
                );
                if let Some(activation) = part.activation {
                    y = activation.apply(s, y);
                }
                if let Some(projection) = part.factor {
                    y = s.mul(y, biased(s, &factor.0[row][half], projection.bias, column));
                }
                // SAFETY: a panel's columns belong to the thread that took the panel.
                s.write(unsafe { out.part_mut(row, column, LANES) }, y);
            }
        }
    })
}
