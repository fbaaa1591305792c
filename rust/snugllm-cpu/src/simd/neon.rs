//! NEON, with or without the dot-product extension: a vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon")
            && (!DOT || is_aarch64_feature_detected!("dotprod"));
        present.then_some(Self(()))
    }

    pub fn plain(self) -> Neon<false> {
        Neon(())
    }
}

type F = [float32x4_t; 4];
type I = [int32x4_t; 4];

/// Evaluates an expression for each quarter of a vector.
macro_rules! quarters {
    ($q:ident => $body:expr) => {
        quarters!($q => $body, 0 1 2 3)
    };
    ($q:ident => $body:expr, $($index:literal)*) => {
        [$({
            let $q: usize = $index;
            $body
        }),*]
    };
}

// The intrinsics for these three instructions are newer than the oldest Rust that we support.

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sum
}

#[inline(always)]
fn from_halves(halves: int16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack))
    };
    floats
}

#[inline(always)]
fn to_halves(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack))
    };
    halves
}

impl<const DOT: bool> Simd for Neon<DOT> {
    type F = F;
    type I = I;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[inline(never)]
        #[target_feature(enable = "neon,dotprod")]
        fn call_with_dot<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves the features.
        unsafe { if DOT { call_with_dot(body) } else { call(body) } }
    }

    intrinsics! {
        fn splat(x: f32) -> F = [vdupq_n_f32(x); 4];
        fn add(a: F, b: F) -> F = quarters!(q => vaddq_f32(a[q], b[q]));
        fn sub(a: F, b: F) -> F = quarters!(q => vsubq_f32(a[q], b[q]));
        fn mul(a: F, b: F) -> F = quarters!(q => vmulq_f32(a[q], b[q]));
        fn div(a: F, b: F) -> F = quarters!(q => vdivq_f32(a[q], b[q]));
        fn fma(a: F, b: F, c: F) -> F = quarters!(q => vfmaq_f32(c[q], a[q], b[q]));
        fn max(a: F, b: F) -> F = quarters!(q => vmaxq_f32(a[q], b[q]));
        fn min(a: F, b: F) -> F = quarters!(q => vminq_f32(a[q], b[q]));
        fn sum_lanes(a: F) -> f32 =
            vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[2]), vaddq_f32(a[1], a[3])));
        fn max_lanes(a: F) -> f32 =
            vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[2]), vmaxq_f32(a[1], a[3])));
        fn unzip(a: F, b: F) -> [F; 2] = {
            let pairs = [(a[0], a[1]), (a[2], a[3]), (b[0], b[1]), (b[2], b[3])];
            [
                quarters!(q => vuzp1q_f32(pairs[q].0, pairs[q].1)),
                quarters!(q => vuzp2q_f32(pairs[q].0, pairs[q].1)),
            ]
        };

        fn splat_int(x: i32) -> I = [vdupq_n_s32(x); 4];
        fn add_int(a: I, b: I) -> I = quarters!(q => vaddq_s32(a[q], b[q]));
        fn add_shorts(a: I, b: I) -> I = quarters!(q => vreinterpretq_s32_s16(
            vaddq_s16(vreinterpretq_s16_s32(a[q]), vreinterpretq_s16_s32(b[q]))));
        fn and(a: I, b: I) -> I = quarters!(q => vandq_s32(a[q], b[q]));
        fn or(a: I, b: I) -> I = quarters!(q => vorrq_s32(a[q], b[q]));
        fn look_up(table: I, indices: I) -> I = quarters!(q => vreinterpretq_s32_u8(
            vqtbl1q_u8(vreinterpretq_u8_s32(table[0]), vreinterpretq_u8_s32(indices[q]))));
        fn shift_left(a: I, bits: i32) -> I = quarters!(q => vshlq_s32(a[q], vdupq_n_s32(bits)));
        fn shift_right(a: I, bits: i32) -> I = quarters!(q =>
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a[q]), vdupq_n_s32(-bits))));
        fn to_float(a: I) -> F = quarters!(q => vcvtq_f32_s32(a[q]));
        fn round(a: F) -> I = quarters!(q => vcvtnq_s32_f32(a[q]));

        fn dot_pairs(sum: I, a: I, b: I) -> I = quarters!(q => {
            let (a, b) = (vreinterpretq_s16_s32(a[q]), vreinterpretq_s16_s32(b[q]));
            let low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
            vaddq_s32(sum[q], vpaddq_s32(low, vmull_high_s16(a, b)))
        });
        fn dot_quads(sum: I, codes: I, bytes: I) -> I = quarters!(q => if DOT {
            signed_dot(sum[q], codes[q], bytes[q])
        } else {
            let (a, b) = (vreinterpretq_s8_s32(codes[q]), vreinterpretq_s8_s32(bytes[q]));
            let low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
            vpadalq_s16(sum[q], vpaddq_s16(low, vmull_high_s8(a, b)))
        });

        @unsafe fn load_f16(at: *const u16) -> F =
            quarters!(q => from_halves(vld1_s16(at.add(4 * q).cast())));
        @unsafe fn load_short_floats(at: *const u8, bits: i32, mask: u16) -> F = quarters!(q => {
            let wide = vmovl_s8(vld1_s8(at.add(q / 2 * 8).cast()));
            let all = vandq_s16(vshlq_s16(wide, vdupq_n_s16(bits as i16)), vdupq_n_s16(mask as i16));
            from_halves(if q & 1 == 0 { vget_low_s16(all) } else { vget_high_s16(all) })
        });
        @unsafe fn load_u16(at: *const u16) -> I =
            quarters!(q => vreinterpretq_s32_u32(vmovl_u16(vld1_u16(at.add(4 * q)))));
        @unsafe fn load_i8(at: *const i8) -> I = quarters!(q => {
            let wide = vmovl_s8(vld1_s8(at.add(q / 2 * 8)));
            if q & 1 == 0 { vmovl_s16(vget_low_s16(wide)) } else { vmovl_high_s16(wide) }
        });
        @unsafe fn load_i8_pairs(at: *const i8) -> I =
            quarters!(q => vreinterpretq_s32_s16(vmovl_s8(vld1_s8(at.add(8 * q)))));
        @unsafe fn store_f16(at: *mut u16, a: F) =
            _ = quarters!(q => vst1_u16(at.add(4 * q), to_halves(a[q])));
        @unsafe fn store_i16(at: *mut i16, a: I) =
            _ = quarters!(q => vst1_s16(at.add(4 * q), vmovn_s32(a[q])));
        @unsafe fn store_i8(at: *mut i8, a: I) = {
            let low = vmovn_high_s32(vmovn_s32(a[0]), a[1]);
            let high = vmovn_high_s32(vmovn_s32(a[2]), a[3]);
            vst1q_s8(at, vmovn_high_s16(vmovn_s16(low), high));
        };
    }
}
