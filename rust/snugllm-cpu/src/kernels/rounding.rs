//! Rounds blocks of activations to codes of 8 or 16 bits, each block with a scale of its own.
//!
//! A block's scale and sum come from all its lanes, and one block alone would wait on each step
//! of that. So blocks go sixteen at a time, and each has one lane of the arithmetic on headers.

use crate::simd::{LANES, Simd, vectorized};

/// Leaves room to add a weight within an i16.
const LARGEST_I16: f32 = 32000.0;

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

/// Where a row's blocks are to be written.
#[derive(Clone, Copy)]
pub(super) struct Places {
    /// The first block's. Those of each next one lie `block_bytes` further on.
    pub header: *mut BlockHeader,
    pub codes: *mut u8,
    pub block_bytes: usize,
    /// From each 16 codes of a block to the next.
    pub stride: usize,
}

/// Writes up to 16 blocks, of `block_len` inputs each.
///
/// Only with `CROSSES` can codes of two bytes go by Winograd's inner product.
///
/// # Safety
/// The places must have room for those blocks, which no other thread may use.
pub(super) unsafe fn round<S: Simd, const CODE_BYTES: usize, const CROSSES: bool>(
    s: S,
    inputs: &[f32],
    block_len: usize,
    centre: u8,
    places: &Places,
) {
    macro_rules! by_steps {
        ($steps:expr) => {
            // SAFETY: the caller's promise.
            vectorized!(s, unsafe {
                round_blocks::<S, CODE_BYTES, CROSSES>(s, inputs, $steps, centre, *places)
            })
        };
    }
    // A loop over a few vectors would cost more than its body, so common lengths are written out.
    match block_len {
        32 if const { !S::LANE_LOOPS } => by_steps!(2),
        64 if const { !S::LANE_LOOPS && CODE_BYTES == 1 } => by_steps!(4),
        128 if const { !S::LANE_LOOPS && CODE_BYTES == 2 } => by_steps!(8),
        _ => by_steps!(block_len / LANES),
    }
}

#[inline(always)]
unsafe fn round_blocks<S: Simd, const CODE_BYTES: usize, const CROSSES: bool>(
    s: S,
    inputs: &[f32],
    steps: usize,
    centre: u8,
    places: Places,
) {
    let blocks = inputs.as_chunks::<LANES>().0.chunks_exact(steps).take(LANES).enumerate();
    let (zero, largest) = (s.splat(0.0), [127.0, LARGEST_I16][CODE_BYTES - 1]);
    let mut sizes = [zero; LANES];
    for (index, block) in blocks.clone() {
        let mut size = zero;
        for part in block {
            size = s.max(size, s.abs(s.read(part)));
        }
        sizes[index] = size;
    }
    let sizes = fold_each(s, sizes, Fold::Largest);
    let mut inverses = lanes(s, s.div(s.splat(largest), sizes));
    for (inverse, size) in inverses.iter_mut().zip(lanes(s, sizes)) {
        *inverse = if size > 1e-30 { *inverse } else { 0.0 };
    }

    // Integer sums of the first two lanes of each four: Winograd's terms, or the low i16's codes.
    let has_halves = CROSSES || CODE_BYTES == 1 && S::SHORT_QUADS;
    let (mut sums, mut halves) = ([zero; LANES], [zero; LANES]);
    for (index, block) in blocks.clone() {
        // SAFETY: the caller's promise.
        let (sum, terms) = unsafe {
            let codes = places.codes.add(index * places.block_bytes);
            write_codes::<S, CODE_BYTES, CROSSES>(s, block, inverses[index], codes, places.stride)
        };
        sums[index] = sum;
        if has_halves {
            // SAFETY: the array is one vector.
            let first_two = unsafe { s.load_int([[-1i32, -1, 0, 0]; 4].as_ptr().cast()) };
            halves[index] = s.float_from_bits(s.and(terms, first_two));
        }
    }
    let (scales, sums) = (s.div(sizes, s.splat(largest)), fold_each(s, sums, Fold::Sum));
    let halves = if has_halves { fold_each(s, halves, Fold::IntegerSum) } else { zero };

    let (mut starts, centre) = (s.bits(halves), s.splat(-f32::from(centre)));
    if CODE_BYTES == 1 && S::SHORT_QUADS {
        let low = s.to_float(starts);
        let high = s.shift_left(s.round(s.mul(s.sub(sums, low), centre)), 16);
        starts = s.or(high, s.and(s.round(s.mul(low, centre)), s.splat_int(0xFFFF)));
    } else if CODE_BYTES == 1 {
        starts = s.round(s.mul(sums, centre));
    }
    let negated_sums = lanes(s, s.mul(s.mul(scales, s.splat(-1.0)), sums));
    let (scales, starts) =
        (lanes(s, s.fma(sums, zero, scales)), lanes(s, s.float_from_bits(starts)));
    for (index, _) in blocks {
        let (scale, negated_sum, start) =
            (scales[index], negated_sums[index], starts[index].to_bits() as i32);
        // SAFETY: the caller has room for it.
        unsafe {
            places.header.byte_add(index * places.block_bytes).write(BlockHeader {
                scale,
                negated_sum,
                start,
            })
        };
    }
}

/// Gives each lane's sum of codes as a float, and the same as an integer or, with `CROSSES`, minus
/// the sum of its codes' products with those two lanes away.
#[inline(always)]
unsafe fn write_codes<S: Simd, const CODE_BYTES: usize, const CROSSES: bool>(
    s: S,
    block: &[[f32; LANES]],
    inverse: f32,
    codes: *mut u8,
    stride: usize,
) -> (S::F, S::I) {
    let (mut sums, mut poison, mut crossed) = (s.splat_int(0), s.splat(0.0), [0i32; LANES]);
    // SAFETY: the caller has room for the codes, and a vector is 16 integers.
    unsafe {
        for (index, part) in block.iter().enumerate() {
            let rounded = s.round(s.mul(s.read(part), s.splat(inverse)));
            sums = s.add_int(sums, rounded);
            // Rounding would hide a NaN, so it is carried to the sum and the scale.
            poison = s.fma(s.read(part), s.splat(0.0), poison);
            let at = codes.add(index * stride);
            if CODE_BYTES == 1 {
                s.store_i8(at.cast(), rounded)
            } else {
                s.store_i16(at.cast(), rounded)
            }
            if CROSSES {
                let codes: [i32; LANES] = std::mem::transmute_copy(&rounded);
                for lane in 0..LANES {
                    let product = codes[lane].wrapping_mul(codes[lane ^ 2]);
                    crossed[lane] = crossed[lane].wrapping_sub(product);
                }
            }
        }
        let terms = if CROSSES { s.load_int(crossed.as_ptr().cast()) } else { sums };
        (s.add(s.to_float(sums), poison), terms)
    }
}

#[inline(always)]
fn lanes<S: Simd>(s: S, vector: S::F) -> [f32; LANES] {
    let mut all = [0.0; LANES];
    s.write(&mut all, vector);
    all
}

#[derive(Clone, Copy)]
enum Fold {
    Largest,
    /// Of whole numbers that stay under 2^24, so the order does not matter.
    Sum,
    /// Of the lanes' bits, wrapping.
    IntegerSum,
}

/// Folds each vector's lanes into the one lane that has the vector's number.
#[inline(always)]
fn fold_each<S: Simd>(s: S, mut vectors: [S::F; LANES], fold: Fold) -> S::F {
    for count in [8, 4, 2, 1] {
        for index in 0..count {
            let [a, b] = s.unzip(vectors[2 * index], vectors[2 * index + 1]);
            vectors[index] = match fold {
                Fold::Largest => s.max(a, b),
                Fold::Sum => s.add(a, b),
                Fold::IntegerSum => s.float_from_bits(s.add_int(s.bits(a), s.bits(b))),
            };
        }
    }
    vectors[0]
}
