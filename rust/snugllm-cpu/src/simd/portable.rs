//! Plain arrays, for any CPU. This is also the plainest statement of what each method does.
//!
//! Lane loops are left to the inliner: forcing them into every kernel slows the build severalfold.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

type F = [f32; LANES];
type I = [i32; LANES];

fn fold(mut a: F, combine: fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            a[i] = combine(a[i], a[i + half]);
        }
    }
    a[0]
}

/// Sums the products of the `BITS`-wide signed fields of two words.
fn dot_fields<const BITS: u32>(sum: i32, a: i32, b: i32) -> i32 {
    let field = |word: i32, index: u32| (word << (index * BITS)) >> (32 - BITS);
    (0..32 / BITS).fold(sum, |sum, index| sum.wrapping_add(field(a, index) * field(b, index)))
}

macro_rules! lanewise {
    ($i:ident; $($(@$marker:tt)? fn $name:ident($($arg:ident: $kind:ty),*) -> $out:ty = $lane:expr;)*) => {$(
        #[inline]
        #[allow(unused_unsafe)]
        $($marker)? fn $name(self, $($arg: $kind),*) -> $out {
            // SAFETY: callers vouch for pointers.
            from_fn(|$i| unsafe { $lane })
        }
    )*};
}

impl Simd for Portable {
    type F = F;
    type I = I;
    /// The compiler decides what stays in registers. This way every CPU tests AVX-512's tiles.
    const WIDE: bool = true;

    #[inline(never)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn splat(self, x: f32) -> F {
        [x; LANES]
    }

    fn splat_int(self, x: i32) -> I {
        [x; LANES]
    }

    fn sum_lanes(self, a: F) -> f32 {
        fold(a, |a, b| a + b)
    }

    fn max_lanes(self, a: F) -> f32 {
        fold(a, f32::max)
    }

    lanewise! { i;
        fn add(a: F, b: F) -> F = a[i] + b[i];
        fn sub(a: F, b: F) -> F = a[i] - b[i];
        fn mul(a: F, b: F) -> F = a[i] * b[i];
        fn div(a: F, b: F) -> F = a[i] / b[i];
        // Not fused: without the instruction, `mul_add` is a slow library call.
        fn fma(a: F, b: F, c: F) -> F = a[i] * b[i] + c[i];
        fn max(a: F, b: F) -> F = if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: F, b: F) -> F = if a[i] < b[i] { a[i] } else { b[i] };

        fn add_int(a: I, b: I) -> I = a[i].wrapping_add(b[i]);
        fn add_shorts(a: I, b: I) -> I =
            a[i].wrapping_add(b[i]) & 0xFFFF | (a[i] >> 16).wrapping_add(b[i] >> 16) << 16;
        fn and(a: I, b: I) -> I = a[i] & b[i];
        fn shift_left(a: I, bits: i32) -> I = a[i] << bits;
        fn shift_right(a: I, bits: i32) -> I = (a[i] as u32 >> bits) as i32;
        fn to_float(a: I) -> F = a[i] as f32;
        fn round(a: F) -> I = a[i].round_ties_even() as i32;
        fn dot_pairs(sum: I, a: I, b: I) -> I = dot_fields::<16>(sum[i], a[i], b[i]);
        fn dot_quads(sum: I, a: I, b: I) -> I = dot_fields::<8>(sum[i], a[i], b[i]);

        @unsafe fn load_f16(at: *const u16) -> F =
            f16::from_bits(at.add(i).read_unaligned()).to_f32();
        @unsafe fn load_short_floats(at: *const u8, bits: i32, mask: u16) -> F =
            f16::from_bits((*at.add(i) as i8 as u16) << bits & mask).to_f32();
        @unsafe fn load_u16(at: *const u16) -> I = at.add(i).read_unaligned().into();
        @unsafe fn load_i8(at: *const i8) -> I = (*at.add(i)).into();
        @unsafe fn load_i8_pairs(at: *const i8) -> I =
            i32::from(*at.add(2 * i) as u16) | i32::from(*at.add(2 * i + 1)) << 16;
    }

    unsafe fn store_f16(self, at: *mut u16, a: F) {
        // SAFETY: the caller vouches for 16 elements.
        unsafe { at.cast::<[f16; LANES]>().write_unaligned(a.map(f16::from_f32)) }
    }

    unsafe fn store_i16(self, at: *mut i16, a: I) {
        // SAFETY: the caller vouches for 16 elements.
        unsafe { at.cast::<[i16; LANES]>().write_unaligned(a.map(|x| x as i16)) }
    }

    unsafe fn store_i8(self, at: *mut i8, a: I) {
        // SAFETY: the caller vouches for 16 elements.
        unsafe { at.cast::<[i8; LANES]>().write_unaligned(a.map(|x| x as i8)) }
    }
}
