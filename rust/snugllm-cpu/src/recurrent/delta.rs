//! The gated delta rule (Yang et al., 2024), a token at a time.
//!
//! A head's state is panels of `[key_size][16]` floats, one for each 16 value columns. Columns do
//! not interact, so a panel stays in the first-level cache while a block of rows passes through it.

use std::ops::Range;

use serde::Deserialize;

use super::fetch_floats;
use super::slots::{Segment, States};
use crate::kernels::{Context, PRIVATE_BYTES};
use crate::simd::{LANES, Simd, dispatch, vectorized};
use crate::view::View;

pub(crate) const LARGEST_KEY: usize = 1024;
const MOST_BLOCK_ROWS: usize = 64;
const NORM_EPS: f32 = 1e-6;
/// A smaller decay counts as 0. It could make a product denormal, which is very slow.
const LEAST_DECAY: f32 = 1e-18;

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct DeltaHeads {
    pub num_key_heads: usize,
    pub key_size: usize,
    /// A multiple of `num_key_heads`. Consecutive value heads share a key head.
    pub num_value_heads: usize,
    pub value_size: usize,
}

impl DeltaHeads {
    fn head_floats(self) -> usize {
        self.key_size * self.value_size.next_multiple_of(LANES)
    }

    pub(crate) fn state_floats(self) -> usize {
        self.num_value_heads.saturating_mul(self.head_floats())
    }
}

pub(crate) struct GatedDelta<'a> {
    pub heads: DeltaHeads,
    /// All queries, then all keys, then all values.
    pub x: View,
    /// Each value head's time step, then each one's strength, before their activations.
    pub gates: View,
    pub log_rates: &'a [f32],
    pub step_bias: &'a [f32],
    pub states: States<'a>,
    pub out: View,
}

/// Some rows of one head, each as its query and its key at unit length, its decay and its strength.
struct Block<'a> {
    head: usize,
    rows: Range<usize>,
    prepared: &'a [f32],
}

impl GatedDelta<'_> {
    pub fn run(&self, context: &mut Context) {
        let (isa, private) = (context.isa, context.private);
        let (sequences, num_heads) = (&self.states.sequences, self.heads.num_value_heads);
        context.pool.split(sequences.len() * num_heads, 1..8, |thread, items| {
            let scratch = private.piece(thread, PRIVATE_BYTES);
            // SAFETY: the piece is this thread's own.
            let scratch = unsafe { scratch.floats() };
            for item in items {
                for segment in &sequences[item / num_heads] {
                    dispatch!(isa, s => self.advance(s, segment, item % num_heads, scratch));
                }
            }
        });
    }

    fn row_floats(&self) -> usize {
        2 * self.heads.key_size + 2
    }

    /// Takes one head through a segment.
    fn advance<S: Simd>(&self, s: S, segment: &Segment, head: usize, scratch: &mut [f32]) {
        let head_floats = self.heads.head_floats();
        let state = |slot| self.states.at(slot).wrapping_add(head * head_floats);
        let to = state(segment.to);
        let mut from = segment.from.map_or(to, state);
        if segment.from.is_none() {
            // SAFETY: `claim` checked the slot, and this head of it is this thread's.
            unsafe { to.write_bytes(0, head_floats) };
        }
        let block_rows = MOST_BLOCK_ROWS.min(scratch.len() / self.row_floats());
        let num_panels = self.heads.value_size.div_ceil(LANES);
        for first in segment.rows.clone().step_by(block_rows) {
            let rows = first..segment.rows.end.min(first + block_rows);
            for (row, prepared) in rows.clone().zip(scratch.chunks_exact_mut(self.row_floats())) {
                self.prepare(s, row, head, prepared);
            }
            let (block, mut panel) = (Block { head, rows, prepared: scratch }, 0);
            // SAFETY: both are this head's state, which no other thread writes, and has the panels.
            unsafe {
                while S::WIDE && panel + 2 <= num_panels {
                    self.update::<S, 2>(s, &block, panel, from, to);
                    panel += 2;
                }
                (panel..num_panels)
                    .for_each(|panel| self.update::<S, 1>(s, &block, panel, from, to));
            }
            from = to;
        }
    }

    fn prepare<S: Simd>(&self, s: S, row: usize, head: usize, out: &mut [f32]) {
        let DeltaHeads { num_key_heads, key_size, num_value_heads, .. } = self.heads;
        let (x, gates) = (self.x.row(row), self.gates.row(row));
        let step = gates[head] + self.step_bias[head];
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        let decay = (-self.log_rates[head].exp() * softplus).exp();
        out[2 * key_size] = if decay < LEAST_DECAY { 0.0 } else { decay };
        out[2 * key_size + 1] = 1.0 / (1.0 + (-gates[num_value_heads + head]).exp());
        let key_head = head / (num_value_heads / num_key_heads);
        vectorized!(s, {
            for (part, length) in [(key_size as f32).sqrt().recip(), 1.0].into_iter().enumerate() {
                let x = &x[(part * num_key_heads + key_head) * key_size..][..key_size];
                fetch_floats(x.as_ptr().wrapping_add(2 * self.x.stride), key_size);
                let mut squares = s.splat(0.0);
                for x in x.chunks(LANES) {
                    squares = s.fma(s.read(x), s.read(x), squares);
                }
                let factor = s.splat(length / (s.sum_lanes(squares) + NORM_EPS).sqrt());
                let out = &mut out[part * key_size..][..key_size];
                for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
                    s.write(out, s.mul(s.read(x), factor));
                }
            }
        })
    }

    /// Takes `N` panels through a block. One pass over them applies a row, reads its output, and
    /// finds what the state recalls for the next row's key.
    ///
    /// # Safety
    /// `from` and `to` must each be a head's state, with those panels, and no other thread's.
    unsafe fn update<S: Simd, const N: usize>(
        &self,
        s: S,
        block: &Block,
        panel: usize,
        from: *const f32,
        to: *mut f32,
    ) {
        let DeltaHeads { num_key_heads, key_size, value_size, .. } = self.heads;
        let (stride, row_floats) = (key_size * LANES, self.row_floats());
        let (mut from, to) = (from.wrapping_add(panel * stride), to.wrapping_add(panel * stride));
        let first_column = block.head * value_size;
        let prepared = |index: usize| &block.prepared[index * row_floats..][..row_floats];
        // SAFETY: offsets stay within the `N` panels, and within a prepared row's query and key.
        vectorized!(s, unsafe {
            let mut recalled = [s.splat(0.0); N];
            for (i, &key) in prepared(0)[key_size..2 * key_size].iter().enumerate() {
                for (n, sum) in recalled.iter_mut().enumerate() {
                    *sum = s.fma(s.load(from.add(n * stride + i * LANES)), s.splat(key), *sum);
                }
            }
            for (index, row) in block.rows.clone().enumerate() {
                let (own, next) = (prepared(index), prepared((index + 1) % block.rows.len()));
                let (decay, strength) =
                    (s.splat(own[2 * key_size]), s.splat(own[2 * key_size + 1]));
                let values = &self.x.row(row)[2 * num_key_heads * key_size + first_column..];
                let ahead = values.as_ptr().wrapping_add(self.x.stride + panel * LANES);
                fetch_floats(ahead, N * LANES);
                let written = row * self.out.stride + first_column + panel * LANES;
                fetch_floats(self.out.as_ptr().wrapping_add(written), N * LANES);
                let mut changes = [s.splat(0.0); N];
                for (n, change) in changes.iter_mut().enumerate() {
                    let value = s.read(&values[(panel + n) * LANES..value_size]);
                    *change = s.mul(strength, s.sub(value, s.mul(decay, recalled[n])));
                }
                let mut outputs = [s.splat(0.0); N];
                recalled = [s.splat(0.0); N];
                let (own, next) = (own.as_ptr(), next.as_ptr());
                for i in 0..key_size {
                    let (query, key) = (s.splat(*own.add(i)), s.splat(*own.add(key_size + i)));
                    let next_key = s.splat(*next.add(key_size + i));
                    // Panels lie a multiple of 4 KiB apart, so a load would wait on a store before it.
                    let mut states = [s.splat(0.0); N];
                    for (n, state) in states.iter_mut().enumerate() {
                        let at = from.add(n * stride + i * LANES);
                        if index == 0 {
                            // In a decode step the panels that follow are still in RAM.
                            s.fetch(at.wrapping_add(N * stride).cast());
                        }
                        *state = s.fma(key, changes[n], s.mul(decay, s.load(at)));
                    }
                    for (n, state) in states.into_iter().enumerate() {
                        s.store(to.add(n * stride + i * LANES), state);
                        outputs[n] = s.fma(state, query, outputs[n]);
                        recalled[n] = s.fma(state, next_key, recalled[n]);
                    }
                }
                let out = self.out.part_mut(row, first_column, value_size);
                for (n, output) in outputs.into_iter().enumerate() {
                    s.write(&mut out[(panel + n) * LANES..], output);
                }
                from = to;
            }
        })
    }
}
