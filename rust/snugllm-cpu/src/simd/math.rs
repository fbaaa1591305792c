//! The exponential, and the activations built on it.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::Simd;

/// `e^x` within 3e-7 of its value. Exactly 1 at 0, exactly 0 below -88, and finite above.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    // Adding this rounds to an integer n and leaves n + 127, a biased exponent, in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, so that n times the first is exact.
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    let x = s.min(s.splat(88.0), s.max(s.splat(-88.0), x));
    let shifted = s.fma(x, s.splat(LOG2_E), s.splat(ROUNDER));
    let n = s.sub(shifted, s.splat(ROUNDER));
    let rest = s.fma(n, s.splat(-LN_2[1]), s.fma(n, s.splat(-LN_2[0]), x));
    let series =
        polynomial(s, rest, &[1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    s.mul(series, s.float_from_bits(s.shift_left(s.bits(shifted), 23)))
}

/// Horner's rule, with the highest power first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::F, coefficients: &[f32; N]) -> S::F {
    let mut sum = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = s.fma(sum, x, s.splat(coefficient));
    }
    sum
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    /// The square of ReLU.
    Relu2,
    Sigmoid,
    Tanh,
}

impl Activation {
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, s: S, x: S::F) -> S::F {
        let (zero, one) = (s.splat(0.0), s.splat(1.0));
        match self {
            Self::Silu => s.div(x, s.add(one, exp(s, s.sub(zero, x)))),
            Self::Sigmoid => s.div(one, s.add(one, exp(s, s.sub(zero, x)))),
            Self::Tanh => {
                let falling = exp(s, s.mul(x, s.splat(-2.0)));
                s.div(s.sub(one, falling), s.add(one, falling))
            }
            Self::GeluTanh => {
                // (1 + tanh u) / 2 is the logistic function of 2u.
                const SLOPE: f32 = -1.595_769_2;
                let factor = s.fma(s.mul(x, x), s.splat(SLOPE * 0.044_715), s.splat(SLOPE));
                s.div(x, s.add(one, exp(s, s.mul(x, factor))))
            }
            Self::Gelu => {
                // max(x, 0) - |x| erfc(|x| / √2) / 2, with erfc within 1.5e-7 by Abramowitz and
                // Stegun's formula 7.1.26.
                const ERFC: [f32; 6] =
                    [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
                let size = s.abs(x);
                let t = s.div(one, s.fma(size, s.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
                let bell = exp(s, s.mul(s.mul(x, x), s.splat(-0.5)));
                let erfc = s.mul(polynomial(s, t, &ERFC), bell);
                s.fma(s.mul(size, s.splat(-0.5)), erfc, s.max(zero, x))
            }
            Self::Relu2 => s.mul(s.max(zero, x), s.max(zero, x)),
        }
    }
}
