//! The ways in which a run of 16 numbers is stored, and how each widens to floats.

use super::{LANES, Simd};

pub(crate) trait Element {
    const BYTES: usize;
    /// `load` gives the stored value divided by this.
    const UNIT: f32 = 1.0;

    /// # Safety
    /// `at` must be valid for 16 elements, or for 32 where they are stored in pairs.
    unsafe fn load<S: Simd>(s: S, at: *const u8) -> S::F;

    /// The run that follows the one at `at`, where runs lie `stride` bytes apart.
    ///
    /// # Safety
    /// Both runs must be valid.
    #[inline(always)]
    unsafe fn load_next<S: Simd>(s: S, at: *const u8, stride: usize) -> S::F {
        // SAFETY: passed on to the caller.
        unsafe { Self::load(s, at.add(stride)) }
    }
}

/// An element that the KV cache can hold.
pub(crate) trait Storable: Element {
    /// Whether each token's head carries a scale that brings its largest value to 127.
    const SCALED: bool = false;

    /// Rounds to the nearest value, saturating.
    ///
    /// # Safety
    /// `at` must be valid for 16 elements.
    unsafe fn store<S: Simd>(s: S, at: *mut u8, x: S::F);
}

macro_rules! element {
    ($(#[$doc:meta])* $name:ident, $bytes:literal, $unit:literal, |$s:ident, $at:ident| $load:expr) => {
        $(#[$doc])*
        pub(crate) struct $name;

        impl Element for $name {
            const BYTES: usize = $bytes;
            const UNIT: f32 = $unit;

            #[inline(always)]
            unsafe fn load<S: Simd>($s: S, $at: *const u8) -> S::F {
                // SAFETY: passed on to the caller.
                unsafe { $load }
            }
        }
    };
}

element!(F32, 4, 1.0, |s, at| s.load(at.cast()));
element!(F16, 2, 1.0, |s, at| s.load_f16(at.cast()));
element!(Bf16, 2, 1.0, |s, at| s.float_from_bits(s.shift_left(s.load_u16(at.cast()), 16)));
element!(I8, 1, 1.0, |s, at| s.to_float(s.load_i8(at.cast())));
element!(
    /// The top byte of an f16.
    E5m2, 1, 1.0, |s, at| s.load_short_floats(at, 8, 0xFFFF)
);
element!(
    /// Moved into an f16's fields, whose exponent has a bias that is greater by 8.
    E4m3, 1, 256.0, |s, at| s.load_short_floats(at, 7, 0xBFFF)
);

/// Two runs of bf16 interleaved in 32-bit lanes, so that each widens with one shift or mask.
pub(crate) struct Bf16Pairs;

impl Element for Bf16Pairs {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, at: *const u8) -> S::F {
        // SAFETY: passed on to the caller.
        s.float_from_bits(s.shift_left(unsafe { s.load_int(at) }, 16))
    }

    #[inline(always)]
    unsafe fn load_next<S: Simd>(s: S, at: *const u8, stride: usize) -> S::F {
        // SAFETY: passed on to the caller. Two bytes more lie in the next run, or in the slack.
        unsafe {
            if S::WIDE {
                Bf16Masks::load_next(s, at, stride)
            } else {
                // Up to Zen 2, a mask takes a slot from the multipliers and a shift does not.
                Self::load(s, at.add(2))
            }
        }
    }
}

/// The same layout, widened by masks alone. AVX2 folds the load into a mask, but not into a shift.
pub(crate) struct Bf16Masks;

impl Element for Bf16Masks {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, at: *const u8) -> S::F {
        // SAFETY: passed on to the caller. Two bytes before lie in the last run, or in the slack.
        unsafe { Self::load_next(s, at.sub(2), 0) }
    }

    #[inline(always)]
    unsafe fn load_next<S: Simd>(s: S, at: *const u8, _stride: usize) -> S::F {
        // SAFETY: passed on to the caller.
        s.float_from_bits(s.and(unsafe { s.load_int(at) }, s.splat_int(!0xFFFF)))
    }
}

#[inline(always)]
fn saturate<S: Simd>(s: S, x: S::F, limit: f32) -> S::F {
    s.min(s.splat(limit), s.max(s.splat(-limit), x))
}

#[inline(always)]
pub(crate) fn lanes<S: Simd>(s: S, x: S::F) -> [f32; LANES] {
    let mut all = [0.0; LANES];
    s.write(&mut all, x);
    all
}

/// Rounds a value that is in range to an 8-bit float, ties to even.
#[inline(always)]
fn to_fp8(x: f32, mantissa_bits: u32, bias: u32) -> u8 {
    let (sign, size) = ((x.to_bits() >> 24) as u8 & 0x80, x.abs());
    let dropped = 23 - mantissa_bits;
    let code = if size < f32::from_bits((128 - bias) << 23) {
        // Adding a float whose last place is the smallest subnormal does the rounding.
        let rounder = (128 - bias + dropped) << 23;
        (size + f32::from_bits(rounder)).to_bits() - rounder
    } else {
        let bits = size.to_bits() - ((127 - bias) << 23);
        (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
    };
    sign | code.min(0x7F) as u8
}

macro_rules! storable {
    ($name:ident, $scaled:literal, |$s:ident, $at:ident, $x:ident| $store:expr) => {
        impl Storable for $name {
            const SCALED: bool = $scaled;

            #[inline(always)]
            unsafe fn store<S: Simd>($s: S, $at: *mut u8, $x: S::F) {
                // SAFETY: passed on to the caller.
                unsafe { $store }
            }
        }
    };
}

storable!(F32, false, |s, at, x| s.store(at.cast(), x));
storable!(F16, false, |s, at, x| s.store_f16(at.cast(), saturate(s, x, 65504.0)));
storable!(I8, true, |s, at, x| s.store_i8(at.cast(), s.round(x)));
storable!(Bf16, false, |s, at, x| {
    at.cast::<[half::bf16; LANES]>().write_unaligned(lanes(s, x).map(half::bf16::from_f32))
});
storable!(E4m3, false, |s, at, x| {
    at.cast::<[u8; LANES]>().write(lanes(s, saturate(s, x, 448.0)).map(|x| to_fp8(x, 3, 7)))
});
storable!(E5m2, false, |s, at, x| {
    at.cast::<[u8; LANES]>().write(lanes(s, saturate(s, x, 57344.0)).map(|x| to_fp8(x, 2, 15)))
});
