//! Which instruction sets a CPU has, which suits it best, and the dispatch to one.

#[cfg(target_arch = "x86_64")]
use super::avx512::{Avx512, INTEL, ZEN_4, ZEN_5};
#[cfg(target_arch = "aarch64")]
use super::neon;
use super::portable;
#[cfg(target_arch = "x86_64")]
use super::{Simd, avx2};

#[cfg(target_arch = "x86_64")]
pub(super) fn x86_family() -> u32 {
    #[allow(unused_unsafe)]
    // SAFETY: every x86-64 CPU has this leaf.
    let signature = unsafe { std::arch::x86_64::__cpuid(1) }.eax;
    (signature >> 8 & 0xF) + (signature >> 20 & 0xFF)
}

/// The one that suits a family of CPUs, then the same with bf16 products, then the others.
#[cfg(target_arch = "x86_64")]
fn vnni_variants(family: u32) -> Vec<Token> {
    fn pair<const TUNING: u8>(token: fn(Avx512<true, TUNING>) -> Token) -> [Option<Token>; 2] {
        [Avx512::detect(), Avx512::detect().and_then(Avx512::with_bf16)].map(|s| s.map(token))
    }
    let mut all = [pair(Token::Avx512Vnni), pair(Token::Avx512Winograd), pair(Token::Avx512Intel)];
    match family {
        0x1A => all.swap(0, 1),
        // These are Intel's, since AMD's first with AVX-512 is 0x19.
        ..=0x18 => all.rotate_right(1),
        _ => {}
    }
    let [[best, bf16], [second, _], [third, _]] = all;
    [best, bf16, second, third].into_iter().flatten().collect()
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Token);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    /// For Intel's Skylake, since every AMD CPU with AVX-512 has VNNI.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false, INTEL>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true, ZEN_4>),
    #[cfg(target_arch = "x86_64")]
    Avx512Winograd(Avx512<true, ZEN_5>),
    #[cfg(target_arch = "x86_64")]
    Avx512Intel(Avx512<true, INTEL>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::Neon<true>),
}

impl Isa {
    /// Every instruction set that this CPU can run, the best first.
    ///
    /// `avx512-bf16` rounds activations that the others do not, so it is never the first.
    pub fn available() -> Vec<Self> {
        let found = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect(true).map(Token::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect(false).map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Token::NeonDot),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Token::Neon),
            Some(Token::Portable(portable::Portable)),
        ];
        let found = found.into_iter().flatten();
        #[cfg(target_arch = "x86_64")]
        let found = vnni_variants(x86_family()).into_iter().chain(found);
        found.map(Self).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Token::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(s) if s.winograd() => "avx2-winograd",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Vnni(s) if s.bf16() => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Winograd(s) if s.bf16() => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Winograd(_) => "avx512-winograd",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Intel(s) if s.bf16() => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Intel(_) => "avx512-intel",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            Token::NeonDot(_) => "neon-dotprod",
        }
    }
}

/// `dispatch!(isa, s => expression)` evaluates the expression with `s` bound to a [`Simd`] token.
///
/// The dot-product variants differ only in integer and bf16 products, so float kernels are compiled once
/// for both. `dispatch!(integer isa, ...)` tells them apart.
macro_rules! dispatch {
    (integer $isa:expr, $s:ident => $body:expr) => {
        $crate::simd::dispatch!(@ $isa, $s => $body, $s)
    };
    ($isa:expr, $s:ident => $body:expr) => {
        $crate::simd::dispatch!(@ $isa, $s => $body, $s.plain())
    };
    (@ $isa:expr, $s:ident => $body:expr, $dot:expr) => {{
        use $crate::simd::Token;
        match $isa.0 {
            Token::Portable($s) => $body,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($s) => $body,
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Vnni($s) => {
                let $s = $dot;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Winograd($s) => {
                let $s = $dot;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Intel($s) => {
                let $s = $dot;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            Token::Neon($s) => $body,
            #[cfg(target_arch = "aarch64")]
            Token::NeonDot($s) => {
                let $s = $dot;
                $body
            }
        }
    }};
}
pub(crate) use dispatch;

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn each_family_gets_its_own_kernels_and_may_ask_for_the_others() {
        let has_vnni = Avx512::<true, ZEN_4>::detect().is_some();
        for (family, expected) in [
            (6, ["avx512-intel", "avx512-vnni", "avx512-winograd"]),
            (0x13, ["avx512-intel", "avx512-vnni", "avx512-winograd"]),
            (0x19, ["avx512-vnni", "avx512-winograd", "avx512-intel"]),
            (0x1A, ["avx512-winograd", "avx512-vnni", "avx512-intel"]),
        ] {
            let mut expected = expected[..3 * usize::from(has_vnni)].to_vec();
            if has_vnni && is_x86_feature_detected!("avx512bf16") {
                expected.insert(1, "avx512-bf16");
            }
            let names = vnni_variants(family).into_iter().map(|token| Isa(token).name());
            assert_eq!(Vec::from_iter(names), expected, "family {family}");
        }
    }
}
