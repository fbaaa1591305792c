//! Quantizes activations for integer weights, a block of inputs at a time, or rounds them to bf16.
//!
//! Small models have a few inputs a thousand times the rest. Each block has its own scale, which
//! confines the damage, and int8 weights meet 16-bit activations, which removes it.

use std::ops::Range;

use crate::Isa;
use crate::matrix::{INPUT_STEP, Kind, Matrix};
use crate::simd::{LANES, Simd, dispatch, prefetch, vectorized};
use crate::view::{Scratch, View};

const LONGEST_BLOCK: usize = 128;
/// Leaves room to add a weight within an i16.
const LARGEST_I16: f32 = 32000.0;
/// A block's length times its largest level. Half of that, times 127, fits an i16.
const SHORT_LEVELS: usize = 512;

/// What is known of one row's block, beside its codes.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(super) struct BlockHeader {
    pub scale: f32,
    /// Minus the sum of the block's quantized values, which the weights' zeros multiply.
    pub negated_sum: f32,
    /// What a lane's integer sum starts from, so as to cancel a term that the tile adds.
    ///
    /// For byte inputs that is the recipe's centre times each code. For int8 weights it is the
    /// products of the codes two apart in each four, in Winograd's inner product.
    ///
    /// With `Simd::SHORT_QUADS`, byte inputs have one for each i16. Those sums may wrap on the way,
    /// but end in range: see `SHORT_LEVELS`.
    pub start: i32,
}

pub(super) const HEADER_BYTES: usize = size_of::<BlockHeader>();

/// Whether a row of a tile of `rows` may go by Winograd's inner product, and so needs its `start`.
///
/// With twice as many adders as multipliers, both are busiest when every other row goes that way.
#[inline(always)]
pub(super) const fn may_cross<S: Simd>(row: usize, rows: usize) -> bool {
    rows >= 3 && (!S::WIDE || row.is_multiple_of(2))
}

/// The same in `widened_tile`, whose adders have time for a fifth row of eight.
#[inline(always)]
pub(super) const fn crosses_when_widened(row: usize) -> bool {
    row.is_multiple_of(2) || row == 7
}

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
    pub recipe: Recipe<'a>,
    pub start: *mut u8,
    pub count: usize,
}

impl<'a> Rows<'a> {
    pub fn new(recipe: Recipe<'a>, data: Scratch, rows: Range<usize>) -> Self {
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
        let step_bytes = LANES * recipe.code_bytes;
        let centre = i32::from(recipe.centre.unwrap_or(S::SIGNED_CENTRE));
        // SAFETY: the headers and codes add up to `count` times `row_bytes`.
        vectorized!(s, unsafe {
            // Other cores have these lines, and one row's blocks would wait for each in turn.
            if count == 1 {
                for byte in (from * block_bytes..to * block_bytes).step_by(64) {
                    s.fetch_to_write(start.wrapping_add(byte));
                }
                for input in (from * recipe.block_len..to * recipe.block_len).step_by(LANES) {
                    prefetch(x.as_ptr().wrapping_add(input).cast());
                }
            }
            let mut staged = [0.0; LONGEST_BLOCK];
            for index in from..to {
                let (at, first) = (start.add(index * block_bytes), index * recipe.block_len);
                let len = recipe.block_len.min(recipe.padded_inputs - first);
                let (headers, codes) =
                    (at.cast::<BlockHeader>(), at.add(count * recipe.header_bytes));
                for row in 0..count {
                    let block = if recipe.order.is_none() && first + len <= x.width {
                        &x.row(row)[first..first + len]
                    } else {
                        recipe.gather(x.row(row), first, &mut staged[..len]);
                        &staged[..len]
                    };
                    let (codes, stride) = (codes.add(row * step_bytes), count * step_bytes);
                    if S::MAY_BF16 && recipe.is_bf16() {
                        for (index, part) in block.as_chunks::<LANES>().0.iter().enumerate() {
                            s.store_bf16(codes.add(index * stride).cast(), s.read(part));
                        }
                        continue;
                    }
                    let crosses = s.winograd()
                        && (may_cross::<S>(row, count) || count >= 7 && crosses_when_widened(row));
                    headers.add(row).write(match recipe.code_bytes {
                        1 => quantize::<S, 1, false>(s, block, codes, stride, centre),
                        _ if crosses => quantize::<S, 2, true>(s, block, codes, stride, centre),
                        _ => quantize::<S, 2, false>(s, block, codes, stride, centre),
                    });
                }
            }
        })
    }
}

/// Writes a block's codes, 16 at a time and `stride` bytes apart.
#[inline(always)]
unsafe fn quantize<S: Simd, const CODE_BYTES: usize, const CROSSES: bool>(
    s: S,
    block: &[f32],
    codes: *mut u8,
    stride: usize,
    centre: i32,
) -> BlockHeader {
    let (parts, largest) = (block.as_chunks::<LANES>().0, [127.0, LARGEST_I16][CODE_BYTES - 1]);
    let mut sizes = s.splat(0.0);
    for part in parts {
        sizes = s.max(sizes, s.abs(s.read(part)));
    }
    let size = s.max_lanes(sizes);
    let (scale, inverse) = (size / largest, if size > 1e-30 { largest / size } else { 0.0 });
    let (mut sums, mut poison, mut crossed) = (s.splat_int(0), s.splat(0.0), [0i32; LANES]);
    for (index, part) in parts.iter().enumerate() {
        let rounded = s.round(s.mul(s.read(part), s.splat(inverse)));
        sums = s.add_int(sums, rounded);
        // Rounding would hide a NaN, so it is carried to the sum and the scale.
        poison = s.fma(s.read(part), s.splat(0.0), poison);
        // SAFETY: the caller has room for each part's codes.
        unsafe {
            let at = codes.add(index * stride);
            if CODE_BYTES == 1 {
                s.store_i8(at.cast(), rounded)
            } else {
                s.store_i16(at.cast(), rounded)
            }
        }
        if CROSSES {
            // SAFETY: the vector is 16 of these.
            let lanes: [i32; LANES] = unsafe { std::mem::transmute_copy(&rounded) };
            for lane in 0..LANES {
                let product = lanes[lane].wrapping_mul(lanes[lane ^ 2]);
                crossed[lane] = crossed[lane].wrapping_sub(product);
            }
        }
    }
    let each_once = crossed.as_chunks::<4>().0.iter().flat_map(|four| &four[..2]);
    let mut start = each_once.fold(0i32, |sum, &each| sum.wrapping_add(each));
    let sums = s.add(s.to_float(sums), poison);
    let sum = s.sum_lanes(sums);
    if CODE_BYTES == 1 {
        start = -centre * sum as i32;
    }
    if CODE_BYTES == 1 && S::SHORT_QUADS {
        let low_lanes = s.read([[1.0, 1.0, 0.0, 0.0]; 4].as_flattened());
        let low = -centre * s.sum_lanes(s.mul(sums, low_lanes)) as i32;
        start = (start - low) << 16 | low & 0xFFFF;
    }
    BlockHeader { scale: scale + 0.0 * sum, negated_sum: -scale * sum, start }
}
