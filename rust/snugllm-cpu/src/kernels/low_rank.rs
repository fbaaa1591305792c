//! Adds each row's own adapter to a product: down to the rank, then up to the outputs.

use std::ops::Range;

use super::Context;
use super::float_tile::{Operands, accumulate};
use super::rows::for_each_row;
use crate::adapter::{Adapter, HIGHEST_RANK, Precision, Site, header_bytes};
use crate::error::ensure;
use crate::simd::element::{Element, F16, F32, I8};
use crate::simd::{LANES, Simd, dispatch, vectorized};
use crate::view::View;
use crate::{Activation, Isa, Result};

/// A rank of 16 is one panel. So that threads can share it, its inputs are summed in fixed pieces.
const PIECES: usize = 4;
/// A tile's rows, without `Simd::WIDE` and with it.
const TILE_ROWS: [usize; 2] = [4, 8];
/// The least work for a thread to claim, in products of a tile and a run.
const SHORTEST_RUN: usize = 512;
/// Up to so many runs, one tile stays on the caller's thread. Sharing it would take two barriers,
/// and the other threads do more good by fetching the next matrix.
const MOST_UNSHARED_RUNS: usize = 6000;
/// The sums of one row of so many parts fit the scratch that every op has.
pub(crate) const MOST_PARTS: usize = 12;

/// One matrix that the adapter changes.
struct Part {
    site: Site,
    /// Its first, among the product's.
    column: usize,
    /// Its panels among those of all the parts.
    down: Range<usize>,
    up: Range<usize>,
}

/// What one adapter adds to the matrices of a product.
pub(crate) struct LowRank<'a> {
    adapter: &'a Adapter,
    parts: Vec<Part>,
    /// The panels of all the parts, in each stage.
    downs: usize,
    ups: usize,
}

impl<'a> LowRank<'a> {
    /// `sites` divides the product's columns: each is a site and its width.
    pub fn new(adapter: &'a Adapter, sites: &[(usize, usize)], inputs: usize) -> Result<Self> {
        let (mut parts, mut column, mut downs, mut ups) = (Vec::new(), 0, 0, 0);
        for &(index, width) in sites {
            if let Some(site) = adapter.site(index) {
                ensure!(
                    (site.inputs, site.outputs) == (inputs, width),
                    "site {index} does not fit"
                );
                let down = downs..downs + site.rank.div_ceil(LANES);
                let up = ups..ups + width.div_ceil(LANES);
                (downs, ups) = (down.end, up.end);
                parts.push(Part { site, column, down, up });
            }
            column += width;
        }
        Ok(Self { adapter, parts, downs, ups })
    }

    /// Whether one thread should do a tile alone.
    pub fn is_small(&self) -> bool {
        let runs = |it: &Part| it.down.len() * it.site.inputs + it.up.len() * it.site.rank;
        self.parts.iter().map(runs).sum::<usize>() <= MOST_UNSHARED_RUNS
    }

    /// What it adds to a lone row, worked out on this thread.
    pub fn terms(&self, isa: Isa, x: View, outputs: usize) -> Vec<f32> {
        let width = self.downs * PIECES * LANES;
        let mut floats = vec![0.0; outputs + width];
        let start = floats.as_mut_ptr();
        // SAFETY: the two rows make up the vector, which is not touched until the block has run.
        let [out, sums] = [(0, outputs), (outputs, width)]
            .map(|(first, len)| unsafe { View::new(start.add(first), 1, len, len) });
        let block = Block { adapter: self.adapter, parts: &self.parts, rows: &[0], x, sums, out };
        block.run_alone(isa);
        floats.truncate(outputs);
        floats
    }

    /// Adds to the given rows of `out`.
    pub fn add(&self, context: &mut Context, rows: &[usize], x: View, out: View) {
        let Self { adapter, ref parts, downs, ups } = *self;
        if parts.is_empty() {
            return;
        }
        let (isa, width) = (context.isa, downs * PIECES * LANES);
        let most_rows = context.shared.len / (4 * width);
        // SAFETY: the scratch holds so many rows, and is this op's.
        let sums = unsafe { View::new(context.shared.as_ptr().cast(), most_rows, width, width) };
        let height = dispatch!(isa, s => tile_rows(s));
        for rows in rows.chunks(most_rows) {
            let (block, tiles) =
                (Block { adapter, parts, rows, x, sums, out }, rows.len().div_ceil(height));
            if self.is_small() && tiles == 1 {
                block.run_alone(isa);
                continue;
            }
            for (stage, units, depth) in [
                (Stage::Down, downs * PIECES, x.width.div_ceil(PIECES)),
                (Stage::Up, ups, parts[0].site.rank),
            ] {
                context.pool.split(
                    tiles * units,
                    SHORTEST_RUN.div_ceil(depth)..usize::MAX,
                    |_, run| {
                        for tile in run.start / units..run.end.div_ceil(units) {
                            let own = run.start.saturating_sub(tile * units)
                                ..units.min(run.end - tile * units);
                            dispatch!(isa, s => block.run(s, stage, tile * height, own));
                        }
                    },
                );
            }
        }
    }
}

fn tile_rows<S: Simd>(_: S) -> usize {
    TILE_ROWS[usize::from(S::WIDE)]
}

#[derive(Clone, Copy)]
enum Stage {
    Down,
    Up,
}

/// What a product would have done last, had no adapter come between.
pub(crate) fn activate(context: &mut Context, activation: Activation, x: View) {
    let isa = context.isa;
    for_each_row(context, x, &|_, row| {
        dispatch!(isa, s => vectorized!(s, {
            for run in row.chunks_mut(LANES) {
                s.write(run, activation.apply(s, s.read(run)));
            }
        }));
    });
}

/// As many of an adapter's rows as the scratch has sums for.
struct Block<'a> {
    adapter: &'a Adapter,
    parts: &'a [Part],
    rows: &'a [usize],
    x: View,
    /// For each of `rows`: `[panel][piece][lane]`.
    sums: View,
    out: View,
}

impl Block<'_> {
    /// The first tile, in the order in which the factors are one stream.
    fn run_alone(&self, isa: Isa) {
        for Part { down, up, .. } in self.parts {
            dispatch!(isa, s => self.run(s, Stage::Down, 0, down.start * PIECES..down.end * PIECES));
            dispatch!(isa, s => self.run(s, Stage::Up, 0, up.clone()));
        }
    }

    /// Takes the tile that starts at row `first` through some units of a stage.
    fn run<S: Simd>(&self, s: S, stage: Stage, first: usize, own: Range<usize>) {
        macro_rules! with {
            ($rows:expr) => {
                match self.adapter.precision {
                    Precision::F32 => with!(F32, $rows),
                    Precision::F16 => with!(F16, $rows),
                    Precision::I8 => with!(I8, $rows),
                }
            };
            ($element:ty, $rows:expr) => {
                match stage {
                    Stage::Down => self.go_down::<S, $element, { $rows }>(s, first, own),
                    Stage::Up => self.go_up::<S, $element, { $rows }>(s, first, own),
                }
            };
        }
        match self.rows.len() - first {
            1 => with!(1),
            left if const { S::WIDE } && left > TILE_ROWS[0] => with!(TILE_ROWS[1]),
            _ => with!(TILE_ROWS[0]),
        }
    }

    /// Fills the sums of up to `R` rows, for a run of pieces counted over all the panels.
    fn go_down<S: Simd, E: Element, const R: usize>(&self, s: S, first: usize, own: Range<usize>) {
        let (rows, inputs) = (&self.rows[first..self.rows.len().min(first + R)], self.x.width);
        vectorized!(s, {
            for part in self.parts {
                for unit in
                    own.start.max(part.down.start * PIECES)..own.end.min(part.down.end * PIECES)
                {
                    let (panel, piece) = (unit / PIECES - part.down.start, unit % PIECES);
                    let (start, end) = (piece * inputs / PIECES, (piece + 1) * inputs / PIECES);
                    let panel = self.adapter.at(part.site.down + panel * panel_bytes::<E>(inputs));
                    // A short tile repeats its last row.
                    let x = std::array::from_fn(|r| {
                        self.x.row(rows[r.min(rows.len() - 1)])[start..].as_ptr()
                    });
                    // SAFETY: the site has as many inputs as `x`, and the panel is one of its own.
                    let sums = unsafe { dot::<S, E, R>(s, x, panel, start..end) };
                    for r in 0..rows.len() {
                        // SAFETY: each piece of a tile goes to one thread.
                        s.write(
                            unsafe { self.sums.part_mut(first + r, unit * LANES, LANES) },
                            sums[r],
                        );
                    }
                }
            }
        })
    }

    /// Adds to up to `R` rows of the output, for a run of panels counted over all the parts.
    fn go_up<S: Simd, E: Element, const R: usize>(&self, s: S, first: usize, own: Range<usize>) {
        let rows = &self.rows[first..self.rows.len().min(first + R)];
        let mut narrow = [[0.0; HIGHEST_RANK]; R];
        vectorized!(s, {
            for part in
                self.parts.iter().filter(|it| it.up.start < own.end && own.start < it.up.end)
            {
                let Site { rank, scale, up, .. } = part.site;
                for r in 0..rows.len() {
                    for panel in part.down.clone() {
                        let pieces = &self.sums.row(first + r)[panel * PIECES * LANES..];
                        let mut sum = s.read(pieces);
                        for piece in 1..PIECES {
                            sum = s.add(sum, s.read(&pieces[piece * LANES..]));
                        }
                        let place = &mut narrow[r][(panel - part.down.start) * LANES..];
                        s.write(place, s.mul(sum, s.splat(scale)));
                    }
                }
                let columns = self.out.slice_columns(part.column, part.site.outputs);
                let x = std::array::from_fn(|r| narrow[r].as_ptr());
                for panel in own.start.max(part.up.start)..own.end.min(part.up.end) {
                    let panel = panel - part.up.start;
                    let runs = self.adapter.at(up + panel * panel_bytes::<E>(rank));
                    // SAFETY: the rank is at most the highest, and the panel is the site's.
                    let sums = unsafe { dot::<S, E, R>(s, x, runs, 0..rank) };
                    for (r, &row) in rows.iter().enumerate() {
                        // SAFETY: each panel of a tile goes to one thread, and no row comes twice.
                        let out = unsafe { columns.part_mut(row, panel * LANES, LANES) };
                        s.write(out, s.add(s.read(out), sums[r]));
                    }
                }
            }
        })
    }
}

fn panel_bytes<E: Element>(inputs: usize) -> usize {
    header_bytes(E::BYTES) + inputs * LANES * E::BYTES
}

/// # Safety
/// The panel must have these inputs, and the rows as many floats.
#[inline(always)]
unsafe fn dot<S: Simd, E: Element, const R: usize>(
    s: S,
    rows: [*const f32; R],
    panel: *const u8,
    inputs: Range<usize>,
) -> [S::F; R] {
    let runs = panel.wrapping_add(panel_bytes::<E>(inputs.start));
    let (stride, fetches) = (LANES * E::BYTES, [runs.wrapping_add(S::FETCH_AHEAD_BYTES)]);
    let from = Operands {
        rows,
        runs: [runs],
        run_stride: stride,
        fetches,
        fetch_stride: stride,
        split: None,
    };
    let mut sums = [[s.splat(0.0)]; R];
    // SAFETY: passed on to the caller.
    unsafe {
        if E::BYTES == 1 {
            s.fetch(panel.wrapping_add(S::FETCH_AHEAD_BYTES));
        }
        accumulate::<S, E, R, 1>(s, &mut sums, from, inputs.len());
        if E::BYTES == 1 {
            for [sum] in &mut sums {
                *sum = s.mul(*sum, F16::load(s, panel));
            }
        }
    }
    sums.map(|[sum]| sum)
}
