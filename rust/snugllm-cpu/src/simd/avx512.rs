//! AVX-512 (F, BW and VL), with or without VNNI and BF16: a vector is one register.

use std::arch::x86_64::*;

use super::{PAGE_BYTES, Simd, intrinsics};

// Whose loads, caches and multipliers the kernels are tuned for. Intel's were timed on Ice Lake.
pub(crate) const ZEN_4: u8 = 0;
pub(crate) const ZEN_5: u8 = 1;
pub(crate) const INTEL: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const VNNI: bool, const TUNING: u8> {
    bf16: bool,
}

impl<const VNNI: bool, const TUNING: u8> Avx512<VNNI, TUNING> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        present.then_some(Self { bf16: false })
    }

    pub fn plain(self) -> Avx512<false, TUNING> {
        Avx512 { bf16: false }
    }
}

impl<const TUNING: u8> Avx512<true, TUNING> {
    pub fn with_bf16(self) -> Option<Self> {
        is_x86_feature_detected!("avx512bf16").then_some(Self { bf16: true })
    }
}

type F = __m512;
type I = __m512i;

/// Stops the compiler from regrouping a chain of integer sums, which makes it spill them.
#[inline]
#[target_feature(enable = "avx512f")]
fn settled(mut sum: I) -> I {
    // SAFETY: the template is a comment.
    unsafe {
        std::arch::asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}

#[inline]
#[target_feature(enable = "avx512f")]
fn fenced(mut a: F) -> F {
    // SAFETY: the template is a comment.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) a, options(nostack, preserves_flags)) };
    a
}

/// `_mm512_dpwssd_epi32`, which the compiler would split into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn fused_dot_pairs(mut sum: I, a: I, b: I) -> I {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags))
    };
    sum
}

/// `_mm512_dpbf16_ps`, which could not be inlined into code that also runs without BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn bf16_products(mut sum: F, a: I, b: I) -> F {
    // SAFETY: the caller vouches for the instruction, which touches only these registers.
    unsafe {
        std::arch::asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags))
    };
    sum
}

/// The same for `_mm512_cvtneps_pbh`.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn to_bf16(a: F) -> __m256i {
    let rounded;
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("vcvtneps2bf16 {}, {}", out(ymm_reg) rounded, in(zmm_reg) a, options(nomem, nostack, preserves_flags))
    };
    rounded
}

/// Defines `sum += a * (the lane at OFFSET bytes from at)`, with the broadcast in the instruction.
/// The compiler will not put it there for a lane that is used twice.
macro_rules! broadcasting {
    ($name:ident, $kind:ty, $features:literal, $instruction:literal) => {
        #[inline]
        #[target_feature(enable = $features)]
        unsafe fn $name<const OFFSET: usize>(mut sum: $kind, a: $kind, at: *const u8) -> $kind {
            // SAFETY: the instruction reads only the lane that the caller vouches for.
            unsafe {
                std::arch::asm!(concat!($instruction, " {}, {}, dword ptr [{} + {}]{{1to16}}"), inout(zmm_reg) sum, in(zmm_reg) a, in(reg) at, const OFFSET, options(readonly, nostack, preserves_flags))
            };
            sum
        }
    };
}
broadcasting!(broadcasting_fma, F, "avx512f", "vfmadd231ps");
broadcasting!(broadcasting_pairs, I, "avx512f,avx512vnni", "vpdpwssd");

impl<const VNNI: bool, const TUNING: u8> Simd for Avx512<VNNI, TUNING> {
    type F = F;
    type I = I;
    const WIDE: bool = true;
    const SHORT_QUADS: bool = !VNNI;
    const SIGNED_CENTRE: u8 = if VNNI { 128 } else { 0 };
    /// Zen 5 has two adders beside its two multipliers, and all are 512 bits wide.
    const MAY_WINOGRAD: bool = VNNI && TUNING == ZEN_5;
    const MAY_BF16: bool = VNNI;
    const FEW_LOADS: bool = TUNING == INTEL;
    const BAND_PANELS: usize = if TUNING == INTEL { 3 } else { 2 };
    const FETCH_AHEAD_BYTES: usize = if TUNING == INTEL { 5120 } else { 4096 };
    const BUSY_FETCH_AHEAD_BYTES: usize =
        if TUNING == ZEN_5 { 6144 } else { Self::FETCH_AHEAD_BYTES };
    const SPLITS_STREAMS: bool = TUNING == INTEL;

    fn winograd(self) -> bool {
        Self::MAY_WINOGRAD
    }

    fn bf16(self) -> bool {
        self.bf16
    }

    /// Long streams that are fetched into the first-level cache are about a fifth slower on Zen 4,
    /// and up to a tenth quicker on Zen 5.
    #[inline(always)]
    fn fetch(self, at: *const u8) {
        if TUNING == ZEN_5 { super::prefetch(at) } else { super::prefetch_outer(at) }
    }

    #[inline(always)]
    fn fetch_near(self, reading: *const u8) {
        if TUNING == ZEN_4 {
            super::prefetch(reading.wrapping_add(384));
        }
    }

    #[inline(always)]
    fn split(self, at: *const u8, pages: usize) -> *const u8 {
        // The span's start, plus a share of the way from there.
        let (at, mut sum) =
            (at.addr(), (at.addr() & !(pages * PAGE_BYTES - 1)).wrapping_mul(pages - 1));
        // SAFETY: this is arithmetic, which the compiler would spread over a loop's registers.
        unsafe {
            std::arch::asm!("add {}, {}", inout(reg) sum, in(reg) at, options(pure, nomem, nostack))
        };
        std::ptr::without_provenance(sum / pages)
    }

    /// An Ice Lake core reads RAM a sixth faster if it asks for lines as if to write them, and up
    /// to a fifth faster again from several pages at once. Read-only pages gain alike.
    #[inline(always)]
    fn fetch_split(self, at: *const u8, page: usize) {
        macro_rules! pages {
            ($($page:literal)*) => {$(if page == $page {
                // SAFETY: a prefetch cannot fault, and changes no byte.
                unsafe {
                    std::arch::asm!("prefetchw [{} + {}]", in(reg) at.addr(), const $page * PAGE_BYTES, options(nomem, nostack, preserves_flags))
                };
            })*};
        }
        pages!(0 1 2 3);
    }

    #[inline(always)]
    fn fetch_to_write(self, at: *const u8) {
        if TUNING != ZEN_4 {
            self.fetch_split(at, 0);
        }
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn call_with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves the features.
        unsafe { if VNNI { call_with_vnni(body) } else { call(body) } }
    }

    #[inline(always)]
    unsafe fn fma_from<const OFFSET: usize>(self, at: *const f32, b: F, c: F) -> F {
        // SAFETY: the token proves the feature, and the caller vouches for the float.
        unsafe { broadcasting_fma::<OFFSET>(c, b, at.cast()) }
    }

    intrinsics! {
        fn fence(a: F) -> F = fenced(a);
        fn splat(x: f32) -> F = _mm512_set1_ps(x);
        fn add(a: F, b: F) -> F = _mm512_add_ps(a, b);
        fn sub(a: F, b: F) -> F = _mm512_sub_ps(a, b);
        fn mul(a: F, b: F) -> F = _mm512_mul_ps(a, b);
        fn div(a: F, b: F) -> F = _mm512_div_ps(a, b);
        fn fma(a: F, b: F, c: F) -> F = _mm512_fmadd_ps(a, b, c);
        fn max(a: F, b: F) -> F = _mm512_max_ps(a, b);
        fn min(a: F, b: F) -> F = _mm512_min_ps(a, b);
        fn sum_lanes(a: F) -> f32 = _mm512_reduce_add_ps(a);
        fn max_lanes(a: F) -> f32 = _mm512_reduce_max_ps(a);
        fn unzip(a: F, b: F) -> [F; 2] = {
            let evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odds = _mm512_add_epi32(evens, _mm512_set1_epi32(1));
            [_mm512_permutex2var_ps(a, evens, b), _mm512_permutex2var_ps(a, odds, b)]
        };

        fn splat_int(x: i32) -> I = _mm512_set1_epi32(x);
        fn add_int(a: I, b: I) -> I = _mm512_add_epi32(a, b);
        fn add_shorts(a: I, b: I) -> I = _mm512_add_epi16(a, b);
        fn and(a: I, b: I) -> I = _mm512_and_si512(a, b);
        fn or(a: I, b: I) -> I = _mm512_or_si512(a, b);
        fn look_up(table: I, indices: I) -> I = _mm512_shuffle_epi8(table, indices);
        fn shift_left(a: I, bits: i32) -> I = _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits));
        fn shift_right(a: I, bits: i32) -> I = _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits));
        fn to_float(a: I) -> F = _mm512_cvtepi32_ps(a);
        fn round(a: F) -> I = _mm512_cvtps_epi32(a);

        fn dot_pairs(sum: I, a: I, b: I) -> I = if VNNI {
            fused_dot_pairs(sum, a, b)
        } else {
            settled(_mm512_add_epi32(sum, _mm512_madd_epi16(a, b)))
        };
        fn dot_quads(sum: I, codes: I, bytes: I) -> I = settled(if VNNI {
            _mm512_dpbusd_epi32(sum, codes, bytes)
        } else {
            _mm512_add_epi16(sum, _mm512_maddubs_epi16(codes, bytes))
        });
        fn dot_signed(sum: I, levels: I, bytes: I) -> I = settled(if VNNI {
            _mm512_dpbusd_epi32(sum, levels, bytes)
        } else {
            let negative = _mm512_movepi8_mask(levels);
            let signed = _mm512_mask_sub_epi8(bytes, negative, _mm512_setzero_si512(), bytes);
            let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(levels), signed);
            _mm512_add_epi32(sum, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
        });
        fn finish_quads(sum: I) -> I =
            if VNNI { sum } else { _mm512_madd_epi16(sum, _mm512_set1_epi16(1)) };

        @unsafe fn dot_pairs_from(sum: I, a: I, at: *const u8) -> I = if VNNI {
            broadcasting_pairs::<0>(sum, a, at)
        } else {
            Self { bf16: false }.dot_pairs(sum, a, _mm512_set1_epi32(*at.cast()))
        };

        @unsafe fn dot_bf16(sum: F, a: I, b: I) -> F = bf16_products(sum, a, b);
        @unsafe fn store_bf16(at: *mut u16, a: F) = _mm256_storeu_si256(at.cast(), to_bf16(a));

        @unsafe fn load_f16(at: *const u16) -> F = _mm512_cvtph_ps(_mm256_loadu_si256(at.cast()));
        @unsafe fn load_short_floats(at: *const u8, bits: i32, mask: u16) -> F = {
            let wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(at.cast()));
            let shifted = _mm256_sll_epi16(wide, _mm_cvtsi32_si128(bits));
            _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(mask as i16)))
        };
        @unsafe fn load_u16(at: *const u16) -> I =
            _mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast()));
        @unsafe fn load_i8(at: *const i8) -> I = _mm512_cvtepi8_epi32(_mm_loadu_si128(at.cast()));
        @unsafe fn load_i8_pairs(at: *const i8) -> I =
            _mm512_cvtepi8_epi16(_mm256_loadu_si256(at.cast()));
        @unsafe fn store_f16(at: *mut u16, a: F) =
            _mm256_storeu_si256(at.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a));
        @unsafe fn store_i16(at: *mut i16, a: I) =
            _mm256_storeu_si256(at.cast(), _mm512_cvtepi32_epi16(a));
        @unsafe fn store_i8(at: *mut i8, a: I) =
            _mm_storeu_si128(at.cast(), _mm512_cvtepi32_epi8(a));
    }
}
