//! What the float and integer register tiles share: their shapes and sums.

use std::ops::Range;

use crate::Isa;
use crate::matrix::Kind;
use crate::simd::{LANES, Simd, dispatch};

const MOST_ROWS: usize = 8;
/// The same without `Simd::WIDE`.
pub(super) const NARROW_FLOAT_ROWS: usize = 6;
pub(super) const NARROW_INTEGER_ROWS: usize = 4;
/// The same with `Simd::LANE_LOOPS`.
pub(super) const LANE_LOOP_ROWS: usize = 3;

/// The most of any `Simd::BAND_PANELS`.
pub(super) const MOST_PANELS: usize = 3;

/// The panels that a tile multiplies at once. Where too few are left, the first is repeated.
pub(super) type Band = [usize; MOST_PANELS];

/// One row's sums for a band.
pub(super) type Totals = [[f32; LANES]; MOST_PANELS];

#[repr(align(64))]
pub(super) struct Tile(pub [Totals; MOST_ROWS]);

pub(super) fn band_panels(isa: Isa) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        S::BAND_PANELS
    }
    dispatch!(isa, s => of(s))
}

/// Where a row's sums for a panel lie among the `Totals` that start at `first`.
#[inline(always)]
pub(super) fn total_at(first: *mut f32, row: usize, panel: usize) -> *mut f32 {
    first.wrapping_add((MOST_PANELS * row + panel) * LANES)
}

/// The most rows whose sums fit in registers beside what the weights need.
pub(super) fn most_rows<S: Simd>(_: S, kind: Kind) -> usize {
    match kind {
        _ if S::WIDE => MOST_ROWS,
        _ if S::LANE_LOOPS => LANE_LOOP_ROWS,
        Kind::F32 | Kind::F16 | Kind::Bf16 | Kind::Fp8 => NARROW_FLOAT_ROWS,
        _ => NARROW_INTEGER_ROWS,
    }
}

/// Whether a row of a tile has each multiplication read its input, in place of one broadcast.
///
/// On Zen 4 that broadcast takes a slot from the multipliers, which unpacking also needs. With
/// every other row read twice, a CPU still makes under two loads a cycle.
#[inline(always)]
pub(super) const fn reads_twice<S: Simd>(row: usize, rows: usize, panels: usize) -> bool {
    S::WIDE && !S::FEW_LOADS && panels == 2 && rows > 2 && row % 2 == 1
}

/// Runs `$call` with constants for the row count, and for how many panels fit beside it.
///
/// Each shape is compiled for each instruction set and element, and `const` conditions leave out
/// the shapes that a set never runs.
macro_rules! for_shape {
    ($simd:ty, $rows:expr, $most:expr, $r:ident, $p:ident, $half:ident => $call:expr) => {
        for_shape!($simd, $rows, $most, [1 2 3 4 5 6 7 8], $r, $p, $half => $call)
    };
    ($simd:ty, $rows:expr, $most:expr, [$($count:literal)*], $r:ident, $p:ident, $half:ident => $call:expr) => {
        match $rows {
            $($count => {
                const $r: usize = $count;
                if const { <$simd>::LANE_LOOPS && $count > $crate::kernels::tile::LANE_LOOP_ROWS } {
                    unreachable!("the tile has too many rows")
                } else if const { <$simd>::BAND_PANELS == 3 } {
                    const $p: usize = 3;
                    let $half = 0;
                    $call
                } else if const { <$simd>::WIDE || $count <= 2 && !<$simd>::LANE_LOOPS } {
                    const $p: usize = 2;
                    let $half = 0;
                    $call
                } else if const { $count <= $most } {
                    const $p: usize = 1;
                    for $half in 0..2 {
                        $call
                    }
                } else {
                    unreachable!("the tile has too many rows")
                }
            })*
            _ => unreachable!("the tile has too many rows"),
        }
    };
}
pub(super) use for_shape;

/// A loop over a tile's rows, written out. The compiler keeps a long one, and with it the sums in memory.
macro_rules! each_row {
    ($r:ident in $rows:ident => $body:block) => {
        each_row!($r in $rows => $body, 0 1 2 3 4 5 6 7)
    };
    ($r:ident in $rows:ident => $body:block, $($row:literal)*) => {
        $(if const { $row < $rows } {
            let $r: usize = $row;
            $body
        })*
    };
}
pub(super) use each_row;

/// `0..total`, cut into the fewest runs of a bounded length, as equal as can be.
#[derive(Clone, Copy)]
pub(super) struct EvenRuns {
    pub count: usize,
    len: usize,
    num_longer: usize,
}

impl EvenRuns {
    pub fn new(total: usize, longest: usize) -> Self {
        let count = total.div_ceil(longest);
        Self { count, len: total / count.max(1), num_longer: total % count.max(1) }
    }

    pub fn get(self, index: usize) -> Range<usize> {
        let start = |index: usize| index * self.len + index.min(self.num_longer);
        start(index)..start(index + 1)
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |index| self.get(index))
    }
}
