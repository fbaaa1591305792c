//! One 16-lane vector interface over every instruction set.
//!
//! A vector is one register with AVX-512, two with AVX2 and four with NEON. Kernels and packed
//! layouts are therefore the same everywhere, and so is each sum's order.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod element;
mod isa;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

pub use isa::Isa;
pub(crate) use isa::{Token, dispatch};

pub(crate) const LANES: usize = 16;
/// The CPU's own prefetcher follows a stream within so many bytes.
pub(crate) const PAGE_BYTES: usize = 4096;

/// A token that exists only if the CPU has the instruction set.
///
/// Methods compile to single instructions only inside [`Simd::vectorize`], through functions and
/// closures that are `#[inline(always)]`. Pointers need no alignment; every `unsafe` method asks
/// only that its pointer be valid for the elements that it names.
pub(crate) trait Simd: Copy + Send + Sync {
    /// 16 × f32.
    type F: Copy;
    /// 16 × i32, which some methods read as 32 × i16 or 64 bytes.
    type I: Copy;
    /// Whether 24 vectors fit in registers, rather than 8.
    const WIDE: bool = false;
    /// Whether methods are loops over lanes. Each is some 16 times the code of an instruction, so
    /// tiles are small and loops stay rolled. Otherwise this fallback takes most of the build.
    const LANE_LOOPS: bool = false;
    /// Whether `dot_quads` keeps its sums in 16 bits.
    const SHORT_QUADS: bool = false;
    /// What a level of any size is stored above, for `dot_signed`.
    const SIGNED_CENTRE: u8 = 0;
    /// Whether `winograd` can be true, and so its kernels are worth compiling.
    const MAY_WINOGRAD: bool = false;
    /// The same for `bf16`.
    const MAY_BF16: bool = false;
    /// Whether a wide tile runs short of loads before multipliers. Ice Lake loads one vector a cycle.
    const FEW_LOADS: bool = false;
    /// How many panels a tile multiplies at once. Two give a single row enough independent sums.
    const BAND_PANELS: usize = 2;
    /// Whether a long stream that waits on RAM should use `fetch_split`.
    const SPLITS_STREAMS: bool = false;
    /// How far fetching should run ahead of such a stream.
    const FETCH_AHEAD_BYTES: usize = 1536;
    /// The same for a tile of three rows or more, which is slower to catch up after a late line.
    const BUSY_FETCH_AHEAD_BYTES: usize = Self::FETCH_AHEAD_BYTES;

    /// Asks for a cache line of a stream ahead of its use. Any address is allowed.
    #[inline(always)]
    fn fetch(self, at: *const u8) {
        prefetch(at);
    }

    /// As far into the first page of its span of `pages` as `at` is into the span.
    #[inline(always)]
    fn split(self, _at: *const u8, _pages: usize) -> *const u8 {
        unreachable!("this instruction set does not split streams")
    }

    /// Asks for the line that lies up to three pages after `at`, which no other thread will read.
    #[inline(always)]
    fn fetch_split(self, _at: *const u8, _page: usize) {
        unreachable!("this instruction set does not split streams")
    }

    /// Asks for a line that is about to be written, where that has been seen to pay.
    #[inline(always)]
    fn fetch_to_write(self, _at: *const u8) {}

    /// Where `fetch` stops short of the first-level cache, asks for a line just ahead of `reading`.
    #[inline(always)]
    fn fetch_near(self, _reading: *const u8) {}

    /// `SHORT_QUADS`, for code that has a token and not its type.
    fn short_quads(self) -> bool {
        Self::SHORT_QUADS
    }

    /// Whether it pays to trade an integer multiplication for an addition.
    fn winograd(self) -> bool {
        false
    }

    /// Whether `dot_bf16` and `store_bf16` may be called.
    fn bf16(self) -> bool {
        false
    }

    /// Calls `body` in a function of its own, compiled for this instruction set.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    /// The same vector, with no load moved or shared across this point. A tile that fills the
    /// registers needs that, or the compiler hoists loads and spills the sums.
    #[inline(always)]
    fn fence(self, a: Self::F) -> Self::F {
        a
    }

    fn splat(self, x: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// A NaN in `b` comes through.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// A NaN in `b` comes through.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    fn sum_lanes(self, a: Self::F) -> f32;
    fn max_lanes(self, a: Self::F) -> f32;
    /// The even lanes of `a` and then of `b`, and the same of the odd ones. No bit changes.
    fn unzip(self, a: Self::F, b: Self::F) -> [Self::F; 2];

    fn splat_int(self, x: i32) -> Self::I;
    /// Wrapping.
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    /// Wrapping, as 32 × i16.
    fn add_shorts(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    /// For each byte of `indices`, below 16, that byte of a table which is repeated four times.
    fn look_up(self, table: Self::I, indices: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: i32) -> Self::I;
    /// Fills with zeros.
    fn shift_right(self, a: Self::I, bits: i32) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    /// To the nearest, ties to even.
    fn round(self, a: Self::F) -> Self::I;

    /// Adds to each lane the two products of its pair of i16.
    fn dot_pairs(self, sum: Self::I, a: Self::I, b: Self::I) -> Self::I;
    /// Adds to each lane the four products of its codes (0..=127, a byte each) and its i8.
    ///
    /// With `SHORT_QUADS`, the first two products go to the lane's low i16 and the others to its
    /// high one, wrapping. `finish_quads` then adds the two.
    fn dot_quads(self, sum: Self::I, codes: Self::I, bytes: Self::I) -> Self::I;
    /// The same in 32 bits, for any levels plus `SIGNED_CENTRE`, and bytes above -128.
    #[inline(always)]
    fn dot_signed(self, sum: Self::I, levels: Self::I, bytes: Self::I) -> Self::I {
        self.dot_quads(sum, levels, bytes)
    }
    #[inline(always)]
    fn finish_quads(self, sum: Self::I) -> Self::I {
        sum
    }

    /// 16 × f16.
    unsafe fn load_f16(self, at: *const u16) -> Self::F;
    /// 16 bytes, each sign-extended, shifted left by `bits`, masked, and read as an f16.
    unsafe fn load_short_floats(self, at: *const u8, bits: i32, mask: u16) -> Self::F;
    /// 16 × u16, zero-extended.
    unsafe fn load_u16(self, at: *const u16) -> Self::I;
    /// 16 × i8, sign-extended.
    unsafe fn load_i8(self, at: *const i8) -> Self::I;
    /// 32 × i8, as 32 × i16.
    unsafe fn load_i8_pairs(self, at: *const i8) -> Self::I;
    /// 16 × f16, rounded to the nearest.
    unsafe fn store_f16(self, at: *mut u16, a: Self::F);
    /// 16 × i16. The lanes must fit.
    unsafe fn store_i16(self, at: *mut i16, a: Self::I);
    /// 16 × i8. The lanes must fit.
    unsafe fn store_i8(self, at: *mut i8, a: Self::I);

    /// Adds to each lane the two products of its pair of bf16.
    ///
    /// # Safety
    /// `bf16` must be true.
    unsafe fn dot_bf16(self, _sum: Self::F, _a: Self::I, _b: Self::I) -> Self::F {
        unreachable!("this instruction set has no bf16")
    }
    /// 16 × bf16, rounded to the nearest, ties to even. `bf16` must be true.
    unsafe fn store_bf16(self, _at: *mut u16, _a: Self::F) {
        unreachable!("this instruction set has no bf16")
    }

    /// `fma` of the float `OFFSET` bytes from `at`, in every lane, with `b` and `c`.
    #[inline(always)]
    unsafe fn fma_from<const OFFSET: usize>(
        self,
        at: *const f32,
        b: Self::F,
        c: Self::F,
    ) -> Self::F {
        // SAFETY: the caller vouches for that float.
        self.fma(self.splat(unsafe { *at.byte_add(OFFSET) }), b, c)
    }
    /// `dot_pairs` with the two i16 at `at`, in every lane.
    #[inline(always)]
    unsafe fn dot_pairs_from(self, sum: Self::I, a: Self::I, at: *const u8) -> Self::I {
        // SAFETY: the caller vouches for four bytes, aligned as one i32.
        self.dot_pairs(sum, a, self.splat_int(unsafe { *at.cast() }))
    }
    /// 16 × f32.
    #[inline(always)]
    unsafe fn load(self, at: *const f32) -> Self::F {
        // SAFETY: the caller vouches for 16 floats, which is what an `F` is.
        unsafe { at.cast::<Self::F>().read_unaligned() }
    }
    /// 64 bytes.
    #[inline(always)]
    unsafe fn load_int(self, at: *const u8) -> Self::I {
        // SAFETY: the caller vouches for 64 bytes, which is what an `I` is.
        unsafe { at.cast::<Self::I>().read_unaligned() }
    }
    /// 16 × f32.
    #[inline(always)]
    unsafe fn store(self, at: *mut f32, a: Self::F) {
        // SAFETY: as for `load`.
        unsafe { at.cast::<Self::F>().write_unaligned(a) }
    }
    #[inline(always)]
    fn bits(self, a: Self::F) -> Self::I {
        // SAFETY: both are 64 plain bytes.
        unsafe { std::mem::transmute_copy(&a) }
    }
    #[inline(always)]
    fn float_from_bits(self, a: Self::I) -> Self::F {
        // SAFETY: both are 64 plain bytes.
        unsafe { std::mem::transmute_copy(&a) }
    }
    #[inline(always)]
    fn abs(self, a: Self::F) -> Self::F {
        self.float_from_bits(self.and(self.bits(a), self.splat_int(i32::MAX)))
    }

    /// Up to 16 floats from the front of a slice, padded with zeros.
    #[inline(always)]
    fn read(self, from: &[f32]) -> Self::F {
        if from.len() >= LANES {
            // SAFETY: the slice is long enough.
            return unsafe { self.load(from.as_ptr()) };
        }
        let mut padded = [0.0; LANES];
        padded[..from.len()].copy_from_slice(from);
        // SAFETY: the array is long enough.
        unsafe { self.load(padded.as_ptr()) }
    }
    /// As many lanes as fit at the front of a slice.
    #[inline(always)]
    fn write(self, to: &mut [f32], a: Self::F) {
        if to.len() >= LANES {
            // SAFETY: the slice is long enough.
            return unsafe { self.store(to.as_mut_ptr(), a) };
        }
        let mut all = [0.0; LANES];
        // SAFETY: the array is long enough.
        unsafe { self.store(all.as_mut_ptr(), a) };
        to.copy_from_slice(&all[..to.len()]);
    }
}

/// Asks for a cache line ahead of its use. Any address is allowed.
#[inline(always)]
pub(crate) fn prefetch(at: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(at.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) at, options(nostack, readonly, preserves_flags));
    }
    let _ = at;
}

/// The same, but on x86-64 the line stops in the second-level cache.
#[inline(always)]
pub(crate) fn prefetch_outer(at: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(at.cast());
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    prefetch(at);
}

/// `vectorized!(s, expression)` is [`Simd::vectorize`] with the closure marked for inlining.
macro_rules! vectorized {
    ($s:expr, $body:expr) => {
        $s.vectorize(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(crate) use vectorized;

/// Implements [`Simd`] methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($($(@$marker:tt)? fn $name:ident($($arg:ident: $kind:ty),*) $(-> $out:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        $($marker)? fn $name(self, $($arg: $kind),*) $(-> $out)? {
            // SAFETY: the token proves the instruction set, and callers vouch for pointers.
            unsafe { $body }
        }
    )*};
}
pub(crate) use intrinsics;
