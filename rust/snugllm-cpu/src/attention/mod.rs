//! Attention over tiled keys and values, shared out between threads.
//!
//! A task is a run of one sequence's tokens against one KV head, with all the query heads that
//! share it as its rows. No tokens × tokens matrix is ever formed.

pub(crate) mod cache;
mod chunk;
pub(crate) mod packed;

use std::borrow::Cow;
use std::ops::Range;

use cache::{Tiles, with_element};
use chunk::{CHUNK_KEYS, CHUNK_TILES, Chunk, padded_rows, partial_len};

use crate::Isa;
use crate::kernels::{Context, PRIVATE_BYTES};
use crate::simd::element::Element;
use crate::simd::{LANES, dispatch};
use crate::view::{Scratch, View};

const MOST_TASK_ROWS: usize = 48;
/// Tiles past a chunk's end that it may prefetch.
const LOOKAHEAD: usize = 4;

/// Which keys each query sees, and where they lie.
pub(crate) struct Visibility<'a> {
    /// Where each sequence's rows start, and the last one's end.
    pub query_starts: Cow<'a, [i32]>,
    /// For each row: a non-empty run of its sequence's keys.
    pub keys: Vec<Range<usize>>,
    /// The stored tile that holds a sequence's tile, given the numbers of both.
    pub locate: Box<dyn Fn(usize, usize) -> usize + Sync + 'a>,
}

impl Visibility<'_> {
    /// What these rows see, in their order. Neighbours from one sequence stay together.
    pub fn of_rows(&self, rows: &[i32]) -> Visibility<'_> {
        let (mut query_starts, mut sequences) = (Vec::new(), Vec::new());
        for (index, row) in rows.iter().enumerate() {
            let sequence = self.query_starts.partition_point(|start| start <= row) - 1;
            if sequences.last() != Some(&sequence) {
                query_starts.push(index as i32);
                sequences.push(sequence);
            }
        }
        query_starts.push(rows.len() as i32);
        Visibility {
            query_starts: query_starts.into(),
            keys: rows.iter().map(|&row| self.keys[row as usize].clone()).collect(),
            locate: Box::new(move |run, tile| (self.locate)(sequences[run], tile)),
        }
    }
}

#[derive(Clone)]
struct Task {
    sequence: usize,
    tokens: Range<usize>,
    kv_head: usize,
    query_heads: Range<usize>,
    /// From the first key that any token sees to the last.
    keys: Range<usize>,
}

impl Task {
    fn rows(&self) -> usize {
        self.tokens.len() * self.query_heads.len()
    }

    fn chunks(&self) -> Range<usize> {
        self.keys.start / CHUNK_KEYS..self.keys.end.div_ceil(CHUNK_KEYS)
    }

    /// The token and query head of each row.
    fn each_row(&self) -> impl Iterator<Item = (usize, usize)> {
        self.tokens
            .clone()
            .flat_map(|token| self.query_heads.clone().map(move |head| (token, head)))
    }
}

pub(crate) struct Attention<'a> {
    pub tiles: Tiles<'a>,
    pub visibility: &'a Visibility<'a>,
    pub queries: View,
    pub scale: f32,
    /// For each query head: a score that joins the softmax, and has no value.
    pub sinks: Option<&'a [f32]>,
    pub out: View,
}

/// One thread's buffers, sized for a task.
struct Workspace<'a> {
    queries: &'a mut [f32],
    scores: &'a mut [f32],
    partials: &'a mut [f32],
    totals: &'a mut [f32],
    visible: [Range<usize>; MOST_TASK_ROWS],
}

impl Attention<'_> {
    pub fn run(&self, context: &mut Context) {
        let (isa, private, size) = (context.isa, context.private, self.tiles.head_size);
        let tasks = self.tasks();
        let floats_of = |task: &Task| padded_rows(task.rows()) * partial_len(size);
        let slot_bytes = 4 * tasks.iter().map(floats_of).max().unwrap_or(0);
        let num_chunks: usize = tasks.iter().map(|task| task.chunks().len()).sum();
        let num_threads = context.pool.num_threads();
        let too_few = num_threads > 1 && tasks.len() < 4 * num_threads && num_chunks > tasks.len();
        if !too_few || num_chunks * slot_bytes > context.shared.len {
            // Many small tasks are claimed in runs, since neighbouring heads are neighbours in memory.
            let longest = tasks.len() / (8 * num_threads);
            return context.pool.stream(tasks.len(), 1..longest, |thread, run| {
                let scratch = private.piece(thread, PRIVATE_BYTES);
                for task in &tasks[run.items] {
                    let mut space = self.workspace(task, &scratch);
                    for index in task.chunks() {
                        self.attend(isa, task, index, &mut space);
                        dispatch!(isa, s => chunk::merge(s, space.totals, space.partials, size));
                    }
                    self.finish(task, space.totals);
                }
            });
        }
        // Too few tasks to go round: threads take chunks, which are then merged in the same order.
        let shared = context.shared;
        let items: Vec<_> =
            tasks.iter().flat_map(|task| task.chunks().map(move |index| (task, index))).collect();
        context.pool.split(items.len(), 1..usize::MAX, |thread, run| {
            let scratch = private.piece(thread, PRIVATE_BYTES);
            for item in run {
                let (task, index) = items[item];
                let mut space = self.workspace(task, &scratch);
                self.attend(isa, task, index, &mut space);
                // SAFETY: each item goes to one thread.
                unsafe {
                    shared.piece(item, slot_bytes).floats()[..space.partials.len()]
                        .copy_from_slice(space.partials)
                };
            }
        });
        let (scratch, mut slots) = (private.piece(0, PRIVATE_BYTES), 0..);
        for task in &tasks {
            let space = self.workspace(task, &scratch);
            for item in slots.by_ref().take(task.chunks().len()) {
                let slot = shared.piece(item, slot_bytes);
                // SAFETY: the other threads have finished.
                let partials = unsafe { slot.floats() };
                dispatch!(isa, s => chunk::merge(s, space.totals, partials, size));
            }
            self.finish(task, space.totals);
        }
    }

    /// Each sequence's and head's costliest tasks come first, so that threads finish together.
    fn tasks(&self) -> Vec<Task> {
        let Tiles { num_heads, head_size, .. } = self.tiles;
        let row_bytes =
            4 * (head_size.next_multiple_of(LANES) + CHUNK_KEYS + 2 * partial_len(head_size));
        let most_rows = MOST_TASK_ROWS.min(PRIVATE_BYTES / row_bytes / 12 * 12);
        let sharing = self.queries.width / head_size / num_heads;
        let (most_heads, most_tokens) = (sharing.min(most_rows), (most_rows / sharing).max(1));
        let mut tasks = Vec::new();
        for (sequence, bounds) in self.visibility.query_starts.windows(2).enumerate() {
            let (start, end) = (bounds[0] as usize, bounds[1] as usize);
            for kv_head in 0..num_heads {
                for first in (start..end).step_by(most_tokens).rev() {
                    let tokens = first..end.min(first + most_tokens);
                    let seen = self.visibility.keys[tokens.clone()].iter().cloned();
                    let keys = seen
                        .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                        .unwrap_or_default();
                    let heads = kv_head * sharing..(kv_head + 1) * sharing;
                    tasks.extend(heads.clone().step_by(most_heads).map(|head| Task {
                        sequence,
                        tokens: tokens.clone(),
                        kv_head,
                        query_heads: head..heads.end.min(head + most_heads),
                        keys: keys.clone(),
                    }));
                }
            }
        }
        tasks
    }

    /// Lays a task out in the calling thread's own scratch.
    fn workspace<'s>(&self, task: &Task, scratch: &'s Scratch) -> Workspace<'s> {
        let (size, rows) = (self.tiles.head_size, padded_rows(task.rows()));
        // SAFETY: the scratch is this thread's, and it holds one workspace at a time.
        let floats = unsafe { scratch.floats() };
        let (scores, floats) = floats.split_at_mut(rows * CHUNK_KEYS);
        let (partials, floats) = floats.split_at_mut(rows * partial_len(size));
        let (totals, floats) = floats.split_at_mut(task.rows() * partial_len(size));
        let queries = &mut floats[..rows * size];
        let mut visible = [const { 0..0 }; MOST_TASK_ROWS];
        let factor = self.scale * self.unit();
        for (row, (token, head)) in task.each_row().enumerate() {
            let query = &self.queries.row(token)[head * size..][..size];
            queries[row * size..]
                .iter_mut()
                .zip(query)
                .for_each(|(scaled, x)| *scaled = x * factor);
            visible[row] = self.visibility.keys[token].clone();
        }
        queries[task.rows() * size..].fill(0.0);
        chunk::clear(totals, size);
        Workspace { queries, scores, partials, totals, visible }
    }

    fn unit(&self) -> f32 {
        with_element!(self.tiles.kind, E => E::UNIT)
    }

    fn attend(&self, isa: Isa, task: &Task, index: usize, space: &mut Workspace) {
        let keys =
            task.keys.start.max(index * CHUNK_KEYS)..task.keys.end.min((index + 1) * CHUNK_KEYS);
        let wanted = keys.start / LANES
            ..(keys.end.div_ceil(LANES) + LOOKAHEAD).min(task.keys.end.div_ceil(LANES));
        let mut tiles = [std::ptr::null(); CHUNK_TILES + LOOKAHEAD];
        for (at, tile) in tiles.iter_mut().zip(wanted.clone()) {
            *at = self.tiles.at((self.visibility.locate)(task.sequence, tile), task.kv_head);
        }
        let chunk = Chunk {
            head_size: self.tiles.head_size,
            queries: space.queries,
            visible: &space.visible[..task.rows()],
            keys,
            tiles: &tiles[..wanted.len()],
        };
        // SAFETY: `at` checked each tile, and slack that nothing writes follows the last.
        dispatch!(isa, s => with_element!(self.tiles.kind, E => unsafe { chunk.attend::<_, E>(s, space.scores, space.partials) }));
    }

    fn finish(&self, task: &Task, totals: &[f32]) {
        let size = self.tiles.head_size;
        for ((token, head), total) in task.each_row().zip(totals.chunks_exact(partial_len(size))) {
            let sink = self.sinks.map(|sinks| sinks[head]);
            // SAFETY: each token's head belongs to one task.
            chunk::normalise(total, sink, self.unit(), unsafe {
                self.out.part_mut(token, head * size, size)
            });
        }
    }
}
