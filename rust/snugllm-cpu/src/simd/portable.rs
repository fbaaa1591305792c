//! Plain arrays, for any CPU. This is also the plainest statement of what each method does.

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

fn look_up_bytes(table: &I, indices: i32) -> i32 {
    let entry =
        |index: u8| table[usize::from(index & 15) / 4].to_le_bytes()[usize::from(index & 3)];
    i32::from_le_bytes(indices.to_le_bytes().map(entry))
}

/// `f16::to_f32` without its branches, which keep the compiler from using vector registers.
#[inline]
fn widen(half: u16) -> f32 {
    // With this exponent, a float's last place is the smallest subnormal f16.
    const HALF: f32 = 0.5;
    let (sign, size) = (u32::from(half & 0x8000) << 16, u32::from(half & 0x7FFF));
    let subnormal = (f32::from_bits(HALF.to_bits() | size) - HALF).to_bits();
    let rebias = if size < 0x7C00 { 127 - 15 } else { 255 - 31 };
    f32::from_bits(sign | if size < 0x400 { subnormal } else { (size << 13) + (rebias << 23) })
}

macro_rules! lanewise {
    ($i:ident; $($(@$marker:tt)? fn $name:ident($($arg:ident: $kind:ty),*) -> $out:ty = $lane:expr;)*) => {$(
        #[inline]
        #[allow(unused_unsafe, clippy::needless_range_loop)]
        $($marker)? fn $name(self, $($arg: $kind),*) -> $out {
            let mut all = <$out>::default();
            for $i in 0..LANES {
                // SAFETY: callers vouch for pointers.
                all[$i] = unsafe { $lane };
            }
            all
        }
    )*};
}

impl Simd for Portable {
    type F = F;
    type I = I;
    const LANE_LOOPS: bool = true;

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

    fn unzip(self, a: F, b: F) -> [F; 2] {
        let both = [a, b];
        [0, 1].map(|odd| std::array::from_fn(|i| both.as_flattened()[2 * i + odd]))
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
        fn or(a: I, b: I) -> I = a[i] | b[i];
        fn look_up(table: I, indices: I) -> I = look_up_bytes(&table, indices[i]);
        fn shift_left(a: I, bits: i32) -> I = a[i] << bits;
        fn shift_right(a: I, bits: i32) -> I = (a[i] as u32 >> bits) as i32;
        fn to_float(a: I) -> F = a[i] as f32;
        fn round(a: F) -> I = a[i].round_ties_even() as i32;
        fn dot_pairs(sum: I, a: I, b: I) -> I = dot_fields::<16>(sum[i], a[i], b[i]);
        fn dot_quads(sum: I, a: I, b: I) -> I = dot_fields::<8>(sum[i], a[i], b[i]);

        @unsafe fn load_f16(at: *const u16) -> F = widen(at.add(i).read_unaligned());
        @unsafe fn load_short_floats(at: *const u8, bits: i32, mask: u16) -> F =
            widen((*at.add(i) as i8 as u16) << bits & mask);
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

#[test]
fn every_f16_widens_exactly() {
    for bits in 0..=u16::MAX {
        let (ours, theirs) = (widen(bits), f16::from_bits(bits).to_f32());
        assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:x}");
    }
}
