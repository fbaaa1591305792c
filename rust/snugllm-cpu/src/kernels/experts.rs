//! Runs each expert on the rows that chose it, and adds up the weighted results.
//!
//! Choices are sorted by expert, and cut into waves that fit the scratch. A wave's experts may be
//! computed in any order and any grouping, since each writes to rows of its own. Those are then
//! added in the order of the experts' numbers, so a row's sum depends on no other row.

use std::cmp::Reverse;
use std::ops::Range;

use snugllm_store::{Loan, Reading};

use super::block::{self, Block};
use super::linear::{self, Product};
use super::part::{Clamp, Part, Projection};
use super::tile::EvenRuns;
use super::{Context, rows};
use crate::matrix::Matrix;
use crate::simd::{LANES, dispatch};
use crate::view::{Scratch, View};
use crate::{Activation, Pool, Result};

/// The most choices in a wave. Their activations should stay in cache.
const WAVE_ROWS: usize = 256;
/// The scratch holds this many choices for each row, which makes a decode step one wave.
const CHOICES_A_ROW: usize = 16;
/// In the pager's counts, a step weighs as much as this many tokens at most.
const MOST_COUNTED_ROWS: f32 = 4.0;

#[derive(Clone, Copy)]
pub(crate) struct Expert<'a> {
    pub gate: Projection<'a>,
    pub up: Projection<'a>,
    pub down: Projection<'a>,
}

/// One layer's experts, on one step's rows.
pub(crate) struct Experts<'a> {
    /// The numbers of those on this rank. A choice of any other adds nothing.
    pub held: Range<usize>,
    /// The only way to an expert's weights, by its place in `held`. Asked only for chosen ones.
    pub expert: &'a dyn Fn(usize) -> Expert<'a>,
    pub activation: Activation,
    pub clamp: Option<Clamp>,
    pub x: View,
    /// For each row, the weights of its experts and then their numbers.
    pub routes: View,
    pub out: View,
}

/// That a row chose an expert.
#[derive(Clone, Copy, Default)]
struct Choice {
    row: usize,
    weight: f32,
}

/// One expert with some of its rows, and their place in the scratch.
#[derive(Clone, Copy)]
struct Job<'a> {
    /// The expert's place among those that were chosen, and whether these are its last rows.
    place: usize,
    is_last: bool,
    choices: &'a [Choice],
    gate_and_up: Part<'a>,
    down: Part<'a>,
    /// The rows' inputs, and later the expert's outputs.
    outer: View,
    inner: View,
}

/// The floats of scratch for one choice: its two rows, and the wider one prepared.
pub(crate) fn choice_width(outer: usize, inner: usize) -> usize {
    outer + inner + outer.max(inner)
}

pub(crate) fn scratch_bytes(rows: usize, choice_width: usize) -> usize {
    4 * (rows * CHOICES_A_ROW).min(WAVE_ROWS) * choice_width
}

impl<'a> Experts<'a> {
    /// If the experts are paged: all their pieces, and those of the chosen ones, each with a weight.
    #[allow(clippy::type_complexity)]
    pub fn chosen_pieces(&self) -> Option<(Range<usize>, Vec<(usize, f32)>)> {
        let first =
            self.held.clone().next().and_then(|_| (self.expert)(0).gate.matrix.piece_of(0))?.0;
        let weight = (MOST_COUNTED_ROWS / self.x.rows as f32).min(1.0);
        let starts = self.sort_choices().1;
        let counts = (first..).zip(starts.windows(2).map(|run| (run[1] - run[0]) as f32 * weight));
        Some((first..first + self.held.len(), counts.filter(|each| each.1 > 0.0).collect()))
    }

    /// Paged experts need a `reading` of `chosen_pieces`. Threads that run out of work start to
    /// fetch `upcoming`, the matrix to be multiplied next.
    pub fn run(
        &self,
        context: &mut Context,
        mut reading: Option<Reading>,
        upcoming: Option<&Matrix>,
    ) -> Result<()> {
        rows::for_each_row(context, self.out, &|_, out| out.fill(0.0));
        let (choices, starts) = self.sort_choices();
        let (mut wave, mut wave_rows) = (Vec::new(), 0);
        // Rows are cut from the front of `free`. What remains must hold them prepared.
        let (mut free, mut prepared_bytes) = (context.shared, 0);
        let chosen = starts.windows(2).enumerate().filter(|(_, run)| run[0] < run[1]);
        for (place, (index, run)) in chosen.enumerate() {
            let (gate_and_up, down) = self.parts((self.expert)(index));
            let widths = [self.x.width, down.main.matrix.inputs];
            let prepared =
                [gate_and_up, down].map(|part| block::prepared_row_bytes(context.isa, &[part]));
            let most_prepared = prepared[0].max(prepared[1]);
            let row_bytes = 4 * (stride(widths[0]) + stride(widths[1])) + most_prepared;
            let most_rows = [gate_and_up, down].map(|part| block::block_rows(context.isa, &[part]));
            let most_rows = most_rows[0].min(most_rows[1]).min(context.shared.len / row_bytes);
            let choices = &choices[run[0]..run[1]];
            for part in EvenRuns::new(choices.len(), most_rows.max(1)).iter() {
                let count = part.len();
                if wave_rows + count > WAVE_ROWS || prepared_bytes + count * row_bytes > free.len {
                    let next = Some(gate_and_up.main.matrix);
                    self.finish_wave(context, &wave, free, &mut reading, next)?;
                    wave.clear();
                    (wave_rows, free, prepared_bytes) = (0, context.shared, 0);
                }
                let [outer, inner] = widths.map(|width| take_rows(&mut free, count, width));
                let is_last = part.end == choices.len();
                wave.push(Job {
                    place,
                    is_last,
                    choices: &choices[part],
                    gate_and_up,
                    down,
                    outer,
                    inner,
                });
                wave_rows += count;
                prepared_bytes += count * most_prepared;
            }
        }
        self.finish_wave(context, &wave, free, &mut reading, upcoming)
    }

    /// The choices of held experts, by expert and then by row, and where each expert's start.
    fn sort_choices(&self) -> (Vec<Choice>, Vec<usize>) {
        let visit = |visitor: &mut dyn FnMut(usize, Choice)| {
            for row in 0..self.routes.rows {
                let (weights, experts) = self.routes.row(row).split_at(self.routes.width / 2);
                for (&weight, &expert) in weights.iter().zip(experts) {
                    if self.held.contains(&(expert as usize)) {
                        visitor(expert as usize - self.held.start, Choice { row, weight });
                    }
                }
            }
        };
        let mut starts = vec![0; self.held.len() + 1];
        visit(&mut |index, _| starts[index + 1] += 1);
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut choices = vec![Choice::default(); starts[self.held.len()]];
        let mut next = starts.clone();
        visit(&mut |index, choice| {
            choices[next[index]] = choice;
            next[index] += 1;
        });
        (choices, starts)
    }

    fn parts(&self, Expert { gate, up, down }: Expert<'a>) -> (Part<'a>, Part<'a>) {
        let gated = Part::gated(gate, up, self.activation);
        (Part { clamp: self.clamp, ..gated }, Part::plain(down, None, 1.0))
    }

    fn finish_wave(
        &self,
        context: &mut Context,
        wave: &[Job],
        free: Scratch,
        reading: &mut Option<Reading>,
        upcoming: Option<&Matrix>,
    ) -> Result<()> {
        // The longest go first, so that the threads end together.
        let mut jobs: Vec<_> = wave.iter().collect();
        jobs.sort_by_key(|job| Reverse(job.choices.len()));
        match reading {
            Some(reading) => self.compute_as_read(context, jobs, free, reading)?,
            None => self.compute(context, &jobs, free, upcoming),
        }
        self.add_up(context, wave);
        Ok(())
    }

    /// Computes those whose experts are in their slots, while the others are read.
    fn compute_as_read(
        &self,
        context: &mut Context,
        mut jobs: Vec<&Job>,
        free: Scratch,
        reading: &mut Reading,
    ) -> Result<()> {
        while !jobs.is_empty() {
            let places = Vec::from_iter(jobs.iter().map(|job| job.place));
            let Loan { pieces, is_unhurried } = reading.any_of(&places, context.pool)?;
            let piece =
                |job: &Job| pieces.iter().find(|each| each.0 == job.place).map(|each| each.1);
            let now: Vec<_> = jobs.extract_if(.., |job| piece(job).is_some()).collect();
            let views = |job: &&Job| {
                let all =
                    job.gate_and_up.projections().chain([job.down.main]).map(|each| each.matrix);
                // SAFETY: an expert is one piece, which stays until it is done, below.
                Vec::from_iter(all.map(|it| unsafe { it.view(0..it.num_panels(), piece(job)) }))
            };
            let matrices: Vec<_> = now.iter().map(views).collect();
            let lent: Vec<_> = now.iter().zip(&matrices).map(|(job, all)| job.with(all)).collect();
            let mut alone = is_unhurried.then(|| Pool::new(1, &[], false)).transpose()?;
            let pool = alone.as_mut().unwrap_or(context.pool);
            self.compute(&mut Context { pool, ..*context }, &Vec::from_iter(&lent), free, None);
            now.iter().filter(|job| job.is_last).for_each(|job| reading.done(job.place));
        }
        Ok(())
    }

    /// Leaves each job's outputs in its `outer`.
    fn compute(
        &self,
        context: &mut Context,
        jobs: &[&Job],
        free: Scratch,
        upcoming: Option<&Matrix>,
    ) {
        let Some(first) = jobs.first() else { return };
        let (isa, x) = (context.isa, self.x);

        // Neighbours with the same rows share them, as all the experts of a lone row do.
        let (mut room, mut blocks, mut owners) = (free, Vec::<Block>::new(), Vec::<&Job>::new());
        let mut block_of = Vec::with_capacity(jobs.len());
        for &job in jobs {
            let parts = [job.gate_and_up];
            let shared = owners
                .last()
                .zip(blocks.last())
                .is_some_and(|(owner, block)| owner.rows().eq(job.rows()) && block.serves(&parts));
            if !shared {
                blocks.push(Block::new(isa, &parts, job.outer, &mut room));
                owners.push(job);
            }
            block_of.push(blocks.len() - 1);
        }
        block::prepare(context, &blocks, &|block, rows| {
            let Job { choices, outer, .. } = owners[block];
            for row in rows {
                // SAFETY: each tile of a block goes to one thread.
                unsafe { outer.row_mut(row) }.copy_from_slice(x.row(choices[row].row));
            }
        });
        let products = jobs.iter().zip(block_of).map(|(job, block)| Product {
            block: &blocks[block],
            part: &job.gate_and_up,
            out: job.inner,
        });
        linear::multiply(
            context,
            &products.collect::<Vec<_>>(),
            Some(first.down.main.matrix),
            &|| {},
        );

        let mut room = free;
        let blocks: Vec<_> =
            jobs.iter().map(|job| Block::new(isa, &[job.down], job.inner, &mut room)).collect();
        block::prepare(context, &blocks, &|_, _| {});
        let products = (jobs.iter().zip(&blocks)).map(|(job, block)| Product {
            block,
            part: &job.down,
            out: job.outer,
        });
        linear::multiply(context, &products.collect::<Vec<_>>(), upcoming, &|| {});
    }

    fn add_up(&self, context: &mut Context, wave: &[Job]) {
        let (isa, out) = (context.isa, self.out);
        let num_choices: usize = wave.iter().map(|job| job.choices.len()).sum();
        let (num_lines, threads) = (out.width.div_ceil(LANES), context.pool.num_threads());
        let fewest = rows::grain(LANES * num_choices.max(1)).start.max(num_lines.div_ceil(threads));
        context.pool.split(num_lines, fewest..fewest, |_, lines| {
            let (first, width) = (lines.start * LANES, lines.len() * LANES);
            for job in wave {
                for (index, choice) in job.choices.iter().enumerate() {
                    // SAFETY: these columns belong to this thread.
                    let sums = unsafe { out.part_mut(choice.row, first, width) };
                    let terms = &job.outer.row(index)[first..][..sums.len()];
                    dispatch!(isa, s => rows::add_weighted(s, choice.weight, terms, sums));
                }
            }
        });
    }
}

impl<'a> Job<'a> {
    /// With other gate, up and down matrices.
    fn with(mut self, matrices: &'a [Matrix]) -> Self {
        let Part { main: gate, factor: up, .. } = &mut self.gate_and_up;
        let projections = [gate].into_iter().chain(up).chain([&mut self.down.main]);
        projections.zip(matrices).for_each(|(each, matrix)| each.matrix = matrix);
        self
    }

    fn rows(&self) -> impl Iterator<Item = usize> {
        self.choices.iter().map(|choice| choice.row)
    }
}

/// Rows start on a cache line, and a tile's do not all fall into one set of the cache.
fn stride(width: usize) -> usize {
    (width.div_ceil(LANES) | 1) * LANES
}

fn take_rows(free: &mut Scratch, rows: usize, width: usize) -> View {
    let start = free.take(4 * rows * stride(width)).as_ptr().cast();
    // SAFETY: these bytes have just been split off the op's scratch.
    unsafe { View::new(start, rows, width, stride(width)) }
}
