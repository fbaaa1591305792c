//! Rows that are multiplied together: their prepared forms, and the tile that each matrix needs.

use std::ops::Range;

use super::fetch::Fetch;
use super::integer_tile::{self, Terms, terms_bytes};
use super::part::{Part, fetch_outputs, finish};
use super::prepare::{Recipe, Rows};
use super::tile::{self, Band, EvenRuns, MOST_PANELS, Tile, Totals};
use super::{Context, bf16_tile, expanded_tile, float_tile, lone_tile, widened_tile};
use crate::Isa;
use crate::matrix::{Kind, Matrix};
use crate::simd::dispatch;
use crate::stretches::Run;
use crate::view::{Scratch, View};

/// Weights are streamed once for this many rows, at most.
const BLOCK_ROWS: usize = 256;
/// A block's activations are read again for every band of panels, so they should stay in cache.
const BLOCK_BYTES: usize = 2 << 20;
/// Below this, streaming the weights again would cost more than the cache saves.
const FEWEST_BLOCK_ROWS: usize = 60;
/// The fewest inputs that are worth another thread's preparing.
const PIECE_FLOATS: usize = 4096;

/// The private scratch that an expanded or widened operand may need.
const TOTALS_BYTES: usize = BLOCK_ROWS * size_of::<Totals>();

fn matrices<'a>(parts: &[Part<'a>]) -> impl Iterator<Item = &'a Matrix> {
    parts.iter().flat_map(Part::projections).map(|projection| projection.matrix)
}

/// The distinct forms in which the parts want their input.
fn recipes<'a>(isa: Isa, parts: &[Part<'a>]) -> impl Iterator<Item = Recipe<'a>> {
    let all = move || matrices(parts).filter_map(move |matrix| Recipe::of(isa, matrix));
    let is_new = move |index, recipe| !all().take(index).any(|earlier| earlier == recipe);
    all().enumerate().filter_map(move |(index, recipe)| is_new(index, recipe).then_some(recipe))
}

/// The most that `Block::new` takes for each row.
pub(super) fn prepared_row_bytes(isa: Isa, parts: &[Part]) -> usize {
    recipes(isa, parts).map(|recipe| recipe.row_bytes().next_multiple_of(64)).sum()
}

fn is_widened(isa: Isa, matrix: &Matrix, rows: usize) -> bool {
    matrix.format.kind == Kind::Int8 && dispatch!(integer isa, s => widened_tile::pays(s, rows))
}

/// The most rows of a block, which is to stay in cache unless more would share widened weights.
pub(super) fn block_rows(isa: Isa, parts: &[Part]) -> usize {
    if matrices(parts).all(|matrix| is_widened(isa, matrix, BLOCK_ROWS)) {
        return BLOCK_ROWS;
    }
    let row_bytes = match prepared_row_bytes(isa, parts) {
        0 => 4 * parts[0].main.matrix.inputs,
        bytes => bytes,
    };
    (BLOCK_BYTES / row_bytes).clamp(FEWEST_BLOCK_ROWS, BLOCK_ROWS)
}

/// The shared scratch that lets `linear` take whole blocks.
pub(crate) fn scratch_bytes(rows: usize, inputs: usize) -> usize {
    4 * rows.min(BLOCK_ROWS) * inputs
}

/// Rows that are multiplied together, with room for each form that their matrices read.
pub(super) struct Block<'a> {
    isa: Isa,
    pub x: View,
    tiles: EvenRuns,
    prepared: Vec<(Recipe<'a>, Scratch)>,
}

/// Fills the blocks' prepared forms. `gather(block, rows)` is called on each tile first.
pub(super) fn prepare(
    context: &mut Context,
    blocks: &[Block],
    gather: &(dyn Fn(usize, Range<usize>) + Sync),
) {
    let num_tiles: usize = blocks.iter().map(|block| block.tiles.count).sum();
    let num_floats: usize = blocks.iter().map(|block| block.x.rows * block.x.width).sum();
    context.pool.stream(num_tiles, super::rows::grain(num_floats / num_tiles), |_, run| {
        let shares = run.cut(blocks.iter().map(|block| block.tiles.count));
        for (index, (block, tiles)) in blocks.iter().zip(shares).enumerate() {
            for rows in tiles.items.map(|tile| block.tiles.get(tile)) {
                gather(index, rows.clone());
                let x = block.x.slice_rows(rows.start, rows.len());
                for (recipe, data) in &block.prepared {
                    let out = Rows::new(recipe, *data, rows.clone());
                    // SAFETY: each tile goes to one thread.
                    unsafe { dispatch!(integer block.isa, s => out.fill(s, x, 0, 1)) }
                }
            }
        }
    });
}

/// A matrix, with the form of the block that it reads.
#[derive(Clone, Copy)]
struct Operand<'a> {
    matrix: &'a Matrix,
    prepared: Option<&'a (Recipe<'a>, Scratch)>,
    /// Room for Winograd's terms, where they pay.
    terms: Option<Scratch>,
    /// For codes that are expanded or widened: every row's product with the band in hand.
    totals: Option<Scratch>,
}

impl<'a> Block<'a> {
    pub fn new(isa: Isa, parts: &[Part<'a>], x: View, room: &mut Scratch) -> Self {
        let prepared = recipes(isa, parts)
            .map(|recipe| (recipe, room.take(x.rows * recipe.row_bytes())))
            .collect();
        Self { isa, x, tiles: Self::tiles(isa, parts, x.rows), prepared }
    }

    fn tiles(isa: Isa, parts: &[Part], rows: usize) -> EvenRuns {
        let kinds = matrices(parts).map(|matrix| matrix.format.kind);
        let most = kinds.map(|kind| dispatch!(isa, s => tile::most_rows(s, kind))).min();
        EvenRuns::new(rows, most.unwrap_or(1))
    }

    /// A lone tile is cut along its inputs, or the other threads would wait for it.
    pub fn prepare(&self, context: &mut Context) {
        if self.tiles.count > 1 {
            return prepare(context, std::slice::from_ref(self), &|_, _| {});
        }
        let num_floats = self.prepared.len() * self.x.rows * self.x.width;
        let num_pieces = (num_floats / PIECE_FLOATS).clamp(1, context.pool.num_threads());
        context.pool.split(num_pieces, 1..1, |_, pieces| {
            for piece in pieces {
                for (recipe, data) in &self.prepared {
                    let out = Rows::new(recipe, *data, 0..self.x.rows);
                    // SAFETY: each piece goes to one thread.
                    unsafe {
                        dispatch!(integer self.isa, s => out.fill(s, self.x, piece, num_pieces))
                    }
                }
            }
        });
    }

    /// Whether other parts can read it too.
    pub fn serves(&self, parts: &[Part]) -> bool {
        Self::tiles(self.isa, parts, self.x.rows).count == self.tiles.count
            && recipes(self.isa, parts)
                .all(|recipe| self.prepared.iter().any(|(each, _)| *each == recipe))
    }

    fn operand<'s>(&'s self, matrix: &'s Matrix, private: &mut Scratch) -> Operand<'s> {
        let recipe = Recipe::of(self.isa, matrix);
        let prepared = self.prepared.iter().find(|(each, _)| Some(*each) == recipe);
        let is_int8 = matrix.format.kind == Kind::Int8;
        let is_widened = is_widened(self.isa, matrix, self.x.rows);
        let terms = (recipe.filter(|_| is_int8 && !is_widened))
            .and_then(|it| dispatch!(integer self.isa, s => terms_bytes(s, &it, self.x.rows)))
            .filter(|&bytes| bytes <= private.len.saturating_sub(TOTALS_BYTES))
            .map(|bytes| private.take(bytes));
        let is_lone = dispatch!(integer self.isa, s => lone_tile::takes(s, self.x.rows));
        let totals = (is_widened || matrix.format.is_expanded() && !is_lone)
            .then(|| private.take(self.x.rows * size_of::<Totals>()));
        Operand { matrix, prepared, terms, totals }
    }

    /// Writes the part's outputs for a run of its bands.
    pub fn multiply(&self, part: &Part<'a>, bands: Run, out: View, private: Scratch) {
        let (main, factor) = (Some(part.main.matrix), part.factor.map(|each| each.matrix));
        if self.tiles.count > 1 || factor.is_none() {
            return self.pass(part, [main, factor], &bands, out, private);
        }
        // A lone tile waits on RAM, which answers more slowly if its streams keep changing.
        self.pass(&Part { factor: None, ..*part }, [main, None], &bands, out, private);
        self.pass(part, [None, factor], &bands, out, private);
    }

    /// Goes through the part's main matrix or its factor, or both a band at a time.
    fn pass(
        &self,
        part: &Part,
        matrices: [Option<&'a Matrix>; 2],
        bands: &Run,
        out: View,
        mut private: Scratch,
    ) {
        // SAFETY: the scratch is this thread's and is aligned, and any bits are floats.
        let tiles: &mut [Tile; 2] =
            unsafe { &mut *private.take(size_of::<[Tile; 2]>()).as_ptr().cast() };
        let operands = matrices.map(|matrix| Some(self.operand(matrix?, &mut private)));
        let totalled = operands.each_ref().map(|it| it.as_ref().filter(|it| it.totals.is_some()));
        let num_panels = part.main.matrix.num_panels();
        let num_bands = part.num_bands(self.isa);
        for first in bands.items.clone() {
            // Each panel comes from its own stretch of the matrix, so its stream is sequential.
            let (mut band, mut len) = ([first; MOST_PANELS], 0);
            for panel in (first..num_panels).step_by(num_bands) {
                (band[len], len) = (panel, len + 1);
            }
            let cold = first == bands.stretch.start;
            let run_bytes = |matrix: &Matrix| (bands.stretch.end - first) * matrix.panel_bytes;
            for operand in operands.iter().flatten().filter(|_| cold) {
                for panel in band[..len].iter().map(|&panel| operand.matrix.panel(panel)) {
                    dispatch!(self.isa, s => Fetch::begin(s, operand.matrix.format.kind, self.tiles.get(0).len(), panel, run_bytes(operand.matrix)));
                }
            }
            let mut finish_tile = |index: usize| {
                let rows = self.tiles.get(index);
                let out = out.slice_rows(rows.start, rows.len());
                dispatch!(self.isa, s => fetch_outputs(s, &band[..len], out));
                let mut sums = [None; 2];
                for ((operand, tile), sums) in operands.iter().zip(&mut *tiles).zip(&mut sums) {
                    let Some(operand) = operand else { continue };
                    *sums = Some(if let Some(totals) = operand.totals {
                        // SAFETY: the totals lie in this thread's own scratch, and these are done.
                        unsafe {
                            std::slice::from_raw_parts(
                                totals.as_ptr().cast::<Totals>().add(rows.start),
                                rows.len(),
                            )
                        }
                    } else {
                        let (count, matrix) = (self.tiles.count, operand.matrix);
                        let bytes = [matrix.panel_bytes, run_bytes(matrix)];
                        let fetch = dispatch!(self.isa, s => Fetch::of_tile(s, matrix.format.kind, rows.len(), index, count, bytes, cold));
                        self.product(operand, &band, &fetch, rows.clone(), tile);
                        &tile.0
                    });
                }
                dispatch!(self.isa, s => finish(s, part, sums, &band[..len], out));
            };
            // A tile's stores miss the cache, which the next tile's products hide.
            match totalled {
                [None, None] => (0..self.tiles.count).for_each(finish_tile),
                [Some(only), None] | [None, Some(only)] => {
                    self.total(only, &band, &mut finish_tile)
                }
                [Some(main), Some(factor)] => {
                    self.total(main, &band, &mut |_| {});
                    self.total(factor, &band, &mut finish_tile);
                }
            }
        }
    }

    /// Fills an operand's totals, and calls `done` with each tile's number once its own are whole.
    fn total(&self, operand: &Operand, band: &Band, done: &mut dyn FnMut(usize)) {
        let Operand { matrix, prepared: Some(x), totals: Some(totals), .. } = *operand else {
            unreachable!("the operand has no totals")
        };
        // SAFETY: the totals lie in this thread's own scratch, and int8 has them only where
        // widening pays.
        dispatch!(integer self.isa, s => unsafe {
            match matrix.format.kind {
                Kind::Int8 => widened_tile::multiply(s, matrix, band, x, self.tiles, totals, done),
                _ => expanded_tile::multiply(s, matrix, band, x, self.tiles, totals, done),
            }
        });
    }

    fn product(
        &self,
        operand: &Operand,
        band: &Band,
        fetch: &Fetch,
        rows: Range<usize>,
        tile: &mut Tile,
    ) {
        let matrix = operand.matrix;
        let Some((recipe, data)) = operand.prepared else {
            let x = self.x.slice_rows(rows.start, rows.len());
            return dispatch!(self.isa, s => float_tile::multiply(s, matrix, band, fetch, x, tile));
        };
        let x = Rows::new(recipe, *data, rows.clone());
        if recipe.is_bf16() {
            dispatch!(integer self.isa, s => bf16_tile::multiply(s, matrix, band, fetch, x, tile));
        } else if matrix.format.is_expanded() {
            let out = &mut tile.0[..x.count];
            dispatch!(integer self.isa, s => lone_tile::multiply(s, matrix, band, fetch, x, out));
        } else {
            let terms = match operand.terms {
                Some(room) if rows.start == 0 => Terms::Unknown(room.as_ptr()),
                Some(room) => Terms::Known(room.as_ptr()),
                None => Terms::Unused,
            };
            // SAFETY: the terms lie in this thread's own scratch.
            dispatch!(integer self.isa, s => unsafe { integer_tile::multiply(s, matrix, band, fetch, x, terms, tile) });
        }
    }
}
