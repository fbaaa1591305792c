//! AVX2 with FMA and F16C: a vector is two registers.

use std::arch::x86_64::*;

use super::{Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2 {
    winograd: bool,
}

impl Avx2 {
    /// The variant that suits this CPU, or else the other one.
    pub fn detect(suited: bool) -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        // AMD's family 17h, Zen to Zen 2, has one integer multiplier to three adders.
        let one_multiplier = super::isa::x86_family() == 0x17;
        present.then_some(Self { winograd: one_multiplier == suited })
    }
}

type F = [__m256; 2];
type I = [__m256i; 2];

/// Two lanes of each four, as `_mm256_shuffle_ps` picks them, in their order.
macro_rules! alternate {
    ($picks:literal, $a:ident) => {{
        let pairs = _mm256_castps_pd(_mm256_shuffle_ps::<$picks>($a[0], $a[1]));
        _mm256_castpd_ps(_mm256_permute4x64_pd::<0xD8>(pairs))
    }};
}

/// Applies an intrinsic to both halves.
macro_rules! both {
    ($op:ident($($half:ident),* $(; $whole:expr)?)) => {
        [$op($($half[0]),* $(, $whole)?), $op($($half[1]),* $(, $whole)?)]
    };
}

/// Folds 16 lanes into one, halving each time.
macro_rules! fold {
    ($wide:ident, $narrow:ident, $a:ident) => {{
        let eight = $wide($a[0], $a[1]);
        let four = $narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = $narrow(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
    }};
}

/// Loads two runs of `$step` elements, and converts each to a register.
macro_rules! widen {
    ($op:ident($load:ident($at:ident)), $step:expr) => {
        [$op($load($at.cast())), $op($load($at.add($step).cast()))]
    };
}

/// Stops the compiler from regrouping a chain of integer sums, which makes it spill them.
#[inline]
#[target_feature(enable = "avx2")]
fn settled(mut sum: __m256i) -> __m256i {
    // SAFETY: the template is a comment.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}

/// One factor must be unsigned, so the levels' signs move to the bytes.
#[inline]
#[target_feature(enable = "avx2")]
fn signed_quads(sum: __m256i, levels: __m256i, bytes: __m256i) -> __m256i {
    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(levels), _mm256_sign_epi8(bytes, levels));
    settled(_mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
}

#[inline]
#[target_feature(enable = "avx2")]
fn fenced([mut low, mut high]: F) -> F {
    // SAFETY: the template is a comment.
    unsafe {
        std::arch::asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(nostack, preserves_flags))
    };
    [low, high]
}

impl Simd for Avx2 {
    type F = F;
    type I = I;
    const SHORT_QUADS: bool = true;
    const MAY_WINOGRAD: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves the features.
        unsafe { call(body) }
    }

    fn winograd(self) -> bool {
        self.winograd
    }

    intrinsics! {
        fn fence(a: F) -> F = fenced(a);
        fn splat(x: f32) -> F = [_mm256_set1_ps(x); 2];
        fn add(a: F, b: F) -> F = both!(_mm256_add_ps(a, b));
        fn sub(a: F, b: F) -> F = both!(_mm256_sub_ps(a, b));
        fn mul(a: F, b: F) -> F = both!(_mm256_mul_ps(a, b));
        fn div(a: F, b: F) -> F = both!(_mm256_div_ps(a, b));
        fn fma(a: F, b: F, c: F) -> F = both!(_mm256_fmadd_ps(a, b, c));
        fn max(a: F, b: F) -> F = both!(_mm256_max_ps(a, b));
        fn min(a: F, b: F) -> F = both!(_mm256_min_ps(a, b));
        fn sum_lanes(a: F) -> f32 = fold!(_mm256_add_ps, _mm_add_ps, a);
        fn max_lanes(a: F) -> f32 = fold!(_mm256_max_ps, _mm_max_ps, a);
        fn unzip(a: F, b: F) -> [F; 2] =
            [[alternate!(0x88, a), alternate!(0x88, b)], [alternate!(0xDD, a), alternate!(0xDD, b)]];

        fn splat_int(x: i32) -> I = [_mm256_set1_epi32(x); 2];
        fn add_int(a: I, b: I) -> I = both!(_mm256_add_epi32(a, b));
        fn add_shorts(a: I, b: I) -> I = both!(_mm256_add_epi16(a, b));
        fn and(a: I, b: I) -> I = both!(_mm256_and_si256(a, b));
        fn or(a: I, b: I) -> I = both!(_mm256_or_si256(a, b));
        fn look_up(table: I, indices: I) -> I = both!(_mm256_shuffle_epi8(table, indices));
        fn shift_left(a: I, bits: i32) -> I = both!(_mm256_sll_epi32(a; _mm_cvtsi32_si128(bits)));
        fn shift_right(a: I, bits: i32) -> I = both!(_mm256_srl_epi32(a; _mm_cvtsi32_si128(bits)));
        fn to_float(a: I) -> F = both!(_mm256_cvtepi32_ps(a));
        fn round(a: F) -> I = both!(_mm256_cvtps_epi32(a));

        fn dot_pairs(sum: I, a: I, b: I) -> I = [
            settled(_mm256_add_epi32(sum[0], _mm256_madd_epi16(a[0], b[0]))),
            settled(_mm256_add_epi32(sum[1], _mm256_madd_epi16(a[1], b[1]))),
        ];
        fn dot_quads(sum: I, codes: I, bytes: I) -> I = [
            settled(_mm256_add_epi16(sum[0], _mm256_maddubs_epi16(codes[0], bytes[0]))),
            settled(_mm256_add_epi16(sum[1], _mm256_maddubs_epi16(codes[1], bytes[1]))),
        ];
        fn dot_signed(sum: I, levels: I, bytes: I) -> I =
            both!(signed_quads(sum, levels, bytes));
        fn finish_quads(sum: I) -> I = both!(_mm256_madd_epi16(sum; _mm256_set1_epi16(1)));

        @unsafe fn load_f16(at: *const u16) -> F = widen!(_mm256_cvtph_ps(_mm_loadu_si128(at)), 8);
        @unsafe fn load_short_floats(at: *const u8, bits: i32, mask: u16) -> F = {
            let wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(at.cast()));
            let shifted = _mm256_sll_epi16(wide, _mm_cvtsi32_si128(bits));
            let all = _mm256_and_si256(shifted, _mm256_set1_epi16(mask as i16));
            let halves = [_mm256_castsi256_si128(all), _mm256_extracti128_si256::<1>(all)];
            both!(_mm256_cvtph_ps(halves))
        };
        @unsafe fn load_u16(at: *const u16) -> I =
            widen!(_mm256_cvtepu16_epi32(_mm_loadu_si128(at)), 8);
        @unsafe fn load_i8(at: *const i8) -> I =
            widen!(_mm256_cvtepi8_epi32(_mm_loadl_epi64(at)), 8);
        @unsafe fn load_i8_pairs(at: *const i8) -> I =
            widen!(_mm256_cvtepi8_epi16(_mm_loadu_si128(at)), 16);
        @unsafe fn store_f16(at: *mut u16, a: F) = {
            _mm_storeu_si128(at.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[0]));
            _mm_storeu_si128(at.add(8).cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[1]));
        };
        // Packing works within 128-bit halves, so the quarters are put back in order.
        @unsafe fn store_i16(at: *mut i16, a: I) = {
            let shorts = _mm256_permute4x64_epi64::<0xD8>(_mm256_packs_epi32(a[0], a[1]));
            _mm256_storeu_si256(at.cast(), shorts);
        };
        @unsafe fn store_i8(at: *mut i8, a: I) = {
            let shorts = _mm256_permute4x64_epi64::<0xD8>(_mm256_packs_epi32(a[0], a[1]));
            let high = _mm256_extracti128_si256::<1>(shorts);
            _mm_storeu_si128(at.cast(), _mm_packs_epi16(_mm256_castsi256_si128(shorts), high));
        };
    }
}
