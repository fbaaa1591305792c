//! Reads codes of 2 to 6 bits as bytes, and their headers as a scale and an offset for each block.

use super::prepare::Recipe;
use crate::matrix::{Format, Plane};
use crate::simd::{LANES, Simd};

/// The most inputs whose scales are worked out at once.
pub(super) const CHUNK_INPUTS: usize = 256;

/// Runs `$call` with constants for a kind's bits, and for whether its codes index a table.
macro_rules! for_planes {
    ($kind:expr, $bits:ident, $table:ident => $call:expr) => {
        for_planes!($kind, [Table4 4 true, Int2 2 false, Int3 3 false, Int4 4 false, Int5 5 false, Int6 6 false], $bits, $table => $call)
    };
    ($kind:expr, [$($name:ident $count:literal $is_table:literal),*], $bits:ident, $table:ident => $call:expr) => {
        match $kind {
            $($crate::matrix::Kind::$name => {
                const $bits: usize = $count;
                const $table: bool = $is_table;
                $call
            })*
            _ => unreachable!("these codes do not lie in planes"),
        }
    };
}
pub(super) use for_planes;

/// The format's table about the recipe's centre, for `Simd::look_up`.
#[inline(always)]
pub(super) fn level_bytes<S: Simd>(s: S, format: Format, recipe: &Recipe) -> S::I {
    let centre = recipe.centre.unwrap_or(S::SIGNED_CENTRE);
    let levels = format.table.map(|level| (level as u8).wrapping_add(centre));
    // SAFETY: four tables fill a vector.
    unsafe { s.load_int([levels; 4].as_ptr().cast()) }
}

/// One of the eight quads whose planes start at `lines`. They are read in order, and `held` keeps
/// each plane's line from one to the next.
#[inline(always)]
pub(super) unsafe fn read_quad<S: Simd, const BITS: usize>(
    s: S,
    lines: *const u8,
    quad: usize,
    held: &mut [S::I; 2],
) -> S::I {
    let [low, high] = Plane::of(BITS);
    let (line, bit) = low.place(quad);
    if bit == 0 || !S::FEW_LOADS {
        // SAFETY: the caller has `BITS` lines.
        held[0] = unsafe { s.load_int(lines.add(64 * line)) };
    }
    let code = s.shift_right(held[0], bit as i32);
    let code = s.and(code, s.splat_int(low.mask() as i32));
    if high.bits == 0 {
        return code;
    }
    let (line, bit) = high.place(quad);
    if bit == 0 || !S::FEW_LOADS {
        // SAFETY: as above.
        held[1] = unsafe { s.load_int(lines.add(64 * line)) };
    }
    let top = match high.below.checked_sub(bit) {
        Some(up) => s.shift_left(held[1], up as i32),
        None => s.shift_right(held[1], (bit - high.below) as i32),
    };
    s.or(code, s.and(top, s.splat_int((high.mask() << high.below) as i32)))
}

/// Writes one in `Simd::BAND_PANELS` of `out`, for `count` blocks from input `within` of a group.
#[inline(always)]
pub(super) unsafe fn write_grids<S: Simd>(
    s: S,
    format: Format,
    header: *const u8,
    within: usize,
    count: usize,
    out: *mut [S::F; 2],
) {
    let coding = format.kind.coding();
    // SAFETY: the blocks lie in the header's group, and the caller has room for them.
    unsafe {
        let scale = format.scales(s, header);
        // The tile's levels are centred, and those of a format with offsets are not.
        let (centring, offset) = if format.has_offsets {
            let negated = s.sub(s.splat(0.0), format.offsets(s, header));
            (s.splat(-f32::from(coding.middle_code)), negated)
        } else {
            let step = s.splat(1.0 / f32::from(coding.zero_steps));
            (s.mul(format.zero_offsets(s, header), step), s.splat(0.0))
        };
        let multipliers = header.add(format.multipliers_start());
        macro_rules! each_block {
            (|$block:ident| $factors:expr) => {
                for $block in 0..count {
                    let (scale, offset): (S::F, S::F) = $factors;
                    out.add(S::BAND_PANELS * $block).write([scale, s.fma(centring, scale, offset)]);
                }
            };
        }
        macro_rules! line {
            ($index:expr) => {
                s.load_i8(multipliers.add(LANES * $index).cast())
            };
        }
        macro_rules! times {
            ($factor:expr, $bits:expr, $mask:expr) => {
                s.mul($factor, s.to_float(s.and($bits, s.splat_int($mask))))
            };
        }
        match (format.subgroup_size, format.has_offsets) {
            (0, _) => each_block!(|block| (scale, offset)),
            (size, false) => {
                let first = if size == 16 { within / 16 } else { within / 32 };
                each_block!(|block| (s.mul(scale, s.to_float(line!(first + block))), offset))
            }
            (16, true) => each_block!(|block| {
                let both = line!(within / 16 + block);
                (times!(scale, both, 15), times!(offset, s.shift_right(both, 4), 15))
            }),
            (_, true) => each_block!(|block| {
                let index = within / 16 + 2 * block;
                (times!(scale, line!(index), 255), times!(offset, line!(index + 1), 255))
            }),
        }
    }
}
