//! Lays out activations for integer or bf16 weights, in blocks of inputs.
//!
//! Small models have a few inputs a thousand times the rest. Each block has its own scale, which
//! confines the damage, and int8 weights meet 16-bit activations, which removes it.

use std::ops::Range;

use super::rounding::{HEADER_BYTES, Places, round};
use crate::Isa;
use crate::matrix::{INPUT_STEP, Kind, Matrix};
use crate::simd::{LANES, Simd, dispatch, prefetch, vectorized};
use crate::view::{Scratch, View};

const LONGEST_BLOCK: usize = 128;
/// A block's length times its largest level. Half of that, times 127, fits an i16.
const SHORT_LEVELS: usize = 512;
/// A tile of fewer rows never goes by Winograd's inner product, so its headers lack the terms.
pub(super) const FEWEST_CROSSING_ROWS: usize = 3;

/// How one matrix wants its input.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Recipe<'a> {
    /// 2 for int8 and bf16 weights, and 1 for shorter ones.
    code_bytes: usize,
    /// Each row's, in each block. bf16 has none.
    header_bytes: usize,
    /// The weight's byte that stands for level 0. `None` for levels that need `dot_signed`.
    pub centre: Option<u8>,
    /// Divides the weights' group, and equals their subgroup if they have one.
    pub block_len: usize,
    padded_inputs: usize,
    order: Option<&'a [u32]>,
}

impl<'a> Recipe<'a> {
    /// `None` for weights that read activations as they are.
    pub fn of(isa: Isa, matrix: &'a Matrix) -> Option<Self> {
        let Matrix { padded_inputs, is_large, .. } = *matrix;
        if matrix.format.kind == Kind::Bf16 && is_large && dispatch!(integer isa, s => s.bf16()) {
            return Some(Self {
                code_bytes: 2,
                header_bytes: 0,
                centre: None,
                block_len: LONGEST_BLOCK,
                padded_inputs,
                order: None,
            });
        }
        let format = Some(matrix.format).filter(|format| format.integer())?;
        let shortest = if format.subgroup_size > 0 { format.subgroup_size } else { INPUT_STEP };
        let centre = match format.kind {
            Kind::Int8 => None,
            Kind::Table4 => {
                let largest = format.table.iter().map(|level| level.unsigned_abs()).max()?;
                Some(largest.max(1)).filter(|&each| usize::from(each) * shortest <= SHORT_LEVELS)
            }
            kind => Some(kind.coding().middle_code),
        };
        let (code_bytes, longest) = match centre {
            _ if format.kind == Kind::Int8 => (2, LONGEST_BLOCK),
            Some(centre) => {
                let fitting = 1 << (SHORT_LEVELS / usize::from(centre)).ilog2();
                // Wide sums would hold 64 of any codes, but that adds 15% to the KL of 5 or 6 bits.
                let least = if dispatch!(integer isa, s => s.short_quads()) { LANES } else { 32 };
                (1, fitting.clamp(least, 64))
            }
            None => (1, 64),
        };
        let block_len = match format.subgroup_size {
            0 if matrix.num_groups() == 1 => longest,
            0 => longest.min(1 << matrix.group_len.trailing_zeros()),
            size => size,
        };
        let (header_bytes, order) = (HEADER_BYTES, matrix.order.as_deref());
        Some(Self { code_bytes, header_bytes, centre, block_len, padded_inputs, order })
    }

    pub fn is_bf16(&self) -> bool {
        self.header_bytes == 0
    }

    pub fn num_blocks(&self) -> usize {
        self.padded_inputs.div_ceil(self.block_len)
    }

    pub fn row_bytes(&self) -> usize {
        self.padded_inputs * self.code_bytes + self.num_blocks() * self.header_bytes
    }

    /// The inputs of the stored columns from `first`, with zeros for padding.
    fn gather(&self, x: &[f32], first: usize, block: &mut [f32]) {
        for (column, value) in (first..).zip(block) {
            *value = match self.order {
                _ if column >= x.len() => 0.0,
                Some(order) => x[order[column] as usize],
                None => x[column],
            };
        }
    }
}

/// One tile's prepared rows, interleaved so that the tile reads a single stream.
///
/// Each block holds every row's header, and then for each 16 inputs every row's codes.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub recipe: &'a Recipe<'a>,
    pub start: *mut u8,
    pub count: usize,
}

impl<'a> Rows<'a> {
    pub fn new(recipe: &'a Recipe<'a>, data: Scratch, rows: Range<usize>) -> Self {
        assert!(rows.end * recipe.row_bytes() <= data.len);
        let start = data.as_ptr().wrapping_add(rows.start * recipe.row_bytes());
        Self { recipe, start, count: rows.len() }
    }

    /// Fills run number `piece` of the blocks, which are cut into `num_pieces`.
    ///
    /// # Safety
    /// No other thread may use that piece of these rows.
    pub unsafe fn fill<S: Simd>(&self, s: S, x: View, piece: usize, num_pieces: usize) {
        let Self { recipe, start, count } = *self;
        let [from, to] = [piece, piece + 1].map(|it| it * recipe.num_blocks() / num_pieces);
        let block_bytes = count * (recipe.header_bytes + recipe.block_len * recipe.code_bytes);
        assert!(x.rows == count && x.width.next_multiple_of(INPUT_STEP) == recipe.padded_inputs);
        // Other cores have these lines, and one row's blocks would wait for each in turn.
        if count == 1 {
            for byte in (from * block_bytes..to * block_bytes).step_by(64) {
                s.fetch_to_write(start.wrapping_add(byte));
            }
            for input in (from * recipe.block_len..to * recipe.block_len).step_by(LANES) {
                prefetch(x.as_ptr().wrapping_add(input).cast());
            }
        }
        let (step_bytes, mut staged) = (LANES * recipe.code_bytes, None);
        let num_whole = to.min(recipe.padded_inputs / recipe.block_len).max(from);
        // A short last block goes alone.
        let runs =
            (from..num_whole).step_by(LANES).map(|first| first..num_whole.min(first + LANES));
        for blocks in runs.chain((num_whole < to).then_some(num_whole..to)) {
            let first = blocks.start * recipe.block_len;
            let end = recipe.padded_inputs.min(blocks.end * recipe.block_len);
            let at = start.wrapping_add(blocks.start * block_bytes);
            for row in 0..count {
                let inputs = if recipe.order.is_none() && end <= x.width {
                    &x.row(row)[first..end]
                } else {
                    let room = staged.get_or_insert_with(|| vec![0.0; LANES * recipe.block_len]);
                    recipe.gather(x.row(row), first, &mut room[..end - first]);
                    &room[..end - first]
                };
                let places = Places {
                    header: at.wrapping_add(row * recipe.header_bytes).cast(),
                    codes: at.wrapping_add(count * recipe.header_bytes + row * step_bytes),
                    block_bytes,
                    stride: count * step_bytes,
                };
                // SAFETY: the headers and codes add up to `count` times `row_bytes`.
                unsafe { self.write(s, inputs, &places) };
            }
        }
    }

    /// Up to 16 blocks of one row, all of one length.
    unsafe fn write<S: Simd>(&self, s: S, inputs: &[f32], places: &Places) {
        let Self { recipe, count, .. } = self;
        let len = recipe.block_len.min(inputs.len());
        let centre = recipe.centre.unwrap_or(S::SIGNED_CENTRE);
        // SAFETY: the caller has room at the places.
        unsafe {
            if const { S::MAY_BF16 } && recipe.is_bf16() {
                // With no headers, one block's codes run on into the next's.
                vectorized!(s, {
                    for (index, part) in inputs.as_chunks::<LANES>().0.iter().enumerate() {
                        s.store_bf16(places.codes.add(index * places.stride).cast(), s.read(part));
                    }
                })
            } else if recipe.code_bytes == 1 {
                round::<S, 1, false>(s, inputs, len, centre, places)
            } else if const { S::MAY_WINOGRAD } && s.winograd() && *count >= FEWEST_CROSSING_ROWS {
                round::<S, 2, true>(s, inputs, len, centre, places)
            } else {
                round::<S, 2, false>(s, inputs, len, centre, places)
            }
        }
    }
}
