//! A short causal filter on each column. Its state is the last `taps - 1` rows of its input.

use super::fetch_floats;
use super::slots::{Segment, States};
use crate::Activation;
use crate::kernels::{Context, PRIVATE_BYTES};
use crate::simd::{LANES, Simd, dispatch, vectorized};
use crate::view::View;

pub(crate) const MOST_TAPS: usize = 16;
/// One item of work is this many columns of every row.
const COLUMNS: usize = 256;

type Strip = [f32; COLUMNS];

pub(crate) struct CausalConv<'a> {
    pub x: View,
    pub taps: usize,
    /// `[width, taps]`. The last tap meets the row itself. `None` passes on the first tap's row.
    pub weight: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
    pub activation: Option<Activation>,
    pub states: States<'a>,
    pub out: View,
}

impl CausalConv<'_> {
    pub fn run(&self, context: &mut Context) {
        let (isa, private, width) = (context.isa, context.private, self.x.width);
        let taps = self.taps;
        context.pool.split(width.div_ceil(COLUMNS), 2..usize::MAX, |thread, items| {
            let scratch = private.piece(thread, PRIVATE_BYTES);
            // SAFETY: the piece is this thread's own.
            let (strips, _) = unsafe { scratch.floats() }.as_chunks_mut::<COLUMNS>();
            let (filter, history) = strips[..2 * taps - 1].split_at_mut(taps);
            for first in items.map(|item| item * COLUMNS) {
                let weights =
                    self.weight.map(|all| &all[first * taps..width.min(first + COLUMNS) * taps]);
                let fetch = |segment: &Segment| {
                    let state = self.states.at(segment.from.unwrap_or(segment.to));
                    for age in 0..taps - 1 {
                        fetch_floats(state.wrapping_add(age * width + first), COLUMNS);
                    }
                };
                let mut segments = self.states.sequences.iter().flatten().peekable();
                segments.peek().copied().into_iter().for_each(fetch);
                // With a constant count the compiler transposes by shuffles.
                match (weights, taps) {
                    (Some(weights), 3) => by_tap(weights, &mut filter[..3]),
                    (Some(weights), 4) => by_tap(weights, &mut filter[..4]),
                    (Some(weights), _) => by_tap(weights, filter),
                    (None, _) => {
                        filter.fill([0.0; COLUMNS]);
                        filter[0].fill(1.0);
                    }
                }
                while let Some(segment) = segments.next() {
                    segments.peek().copied().into_iter().for_each(fetch);
                    dispatch!(isa, s => self.filter(s, segment, first, filter, history));
                }
            }
        });
    }

    /// Takes one segment through the columns from `first`.
    fn filter<S: Simd>(
        &self,
        s: S,
        segment: &Segment,
        first: usize,
        filter: &[Strip],
        history: &mut [Strip],
    ) {
        let (x, rows) = (self.x, segment.rows.clone());
        let (count, num_kept) = (COLUMNS.min(x.width - first), history.len());
        let stored = |slot, age: usize| self.states.at(slot).wrapping_add(age * x.width + first);
        for (age, kept) in history.iter_mut().enumerate() {
            match segment.from {
                // SAFETY: `claim` checked the slot, and no other thread writes these columns of it.
                Some(slot) => unsafe { kept.as_mut_ptr().copy_from(stored(slot, age), count) },
                None => kept.fill(0.0),
            }
        }
        // The rows that were kept, and then the segment's own.
        let input = |index: usize| match index.checked_sub(num_kept) {
            Some(row) => &x.row(rows.start + row)[first..][..count],
            None => &history[index][..count],
        };
        let bias = self.bias.map(|bias| &bias[first..][..count]);
        vectorized!(s, {
            let mut window = [&[][..]; MOST_TAPS];
            for row in 0..segment.rows.len() {
                for (tap, seen) in window[..filter.len()].iter_mut().enumerate() {
                    *seen = input(row + tap);
                }
                let ahead = |view: View| (segment.rows.start + row + 2) * view.stride + first;
                fetch_floats(x.as_ptr().wrapping_add(ahead(x)), count);
                fetch_floats(self.out.as_ptr().wrapping_add(ahead(self.out)), count);
                // SAFETY: these columns are this thread's.
                let out = unsafe { self.out.part_mut(segment.rows.start + row, first, count) };
                for at in (0..count).step_by(LANES) {
                    let mut sum = s.splat(0.0);
                    if let Some(bias) = bias {
                        sum = s.read(&bias[at..]);
                    }
                    for (tap, seen) in filter.iter().zip(&window) {
                        sum = s.fma(s.read(&tap[at..]), s.read(&seen[at..]), sum);
                    }
                    if let Some(activation) = self.activation {
                        sum = activation.apply(s, sum);
                    }
                    s.write(&mut out[at..], sum);
                }
            }
        });
        for age in 0..num_kept {
            // SAFETY: `claim` checked the slot, and no other thread uses these columns of it.
            unsafe { stored(segment.to, age).copy_from(input(rows.len() + age).as_ptr(), count) };
        }
    }
}

#[inline(always)]
fn by_tap(weights: &[f32], filter: &mut [Strip]) {
    for (column, weights) in (0..COLUMNS).zip(weights.chunks_exact(filter.len())) {
        filter.iter_mut().zip(weights).for_each(|(tap, &weight)| tap[column] = weight);
    }
}
