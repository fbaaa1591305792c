//! A random time for each token, which depends on the seed, the step and the token alone.
//!
//! The token whose time divided by its weight is least is a fair draw. Two models that race with
//! the same times mostly pick the same token, which is what lets a draft be right at any
//! temperature. Times are exponential, and are made a chunk at a time: first the chunk's least,
//! then each other token's lag behind that. So a chunk that cannot win costs one number.

use super::row::CHUNK;

#[derive(Clone, Copy)]
pub(super) struct Noise(u64);

/// One chunk's times.
#[derive(Clone, Copy)]
pub(super) struct Times(u64);

impl Noise {
    pub fn new(seed: u64, step: usize) -> Self {
        // The samples of one prompt have consecutive seeds, which must not meet consecutive steps.
        Self(mix(mix(seed, 0), step as u64))
    }

    pub fn chunk(self, index: usize) -> Times {
        Times(mix(self.0, index as u64))
    }
}

impl Times {
    /// No more than `least`, and quicker.
    pub fn bound(self) -> f64 {
        uniform(self.0) / CHUNK as f64
    }

    pub fn least(self) -> f64 {
        exponential(self.0) / CHUNK as f64
    }

    /// What the token at `offset` adds to `least`.
    pub fn lag(self, offset: usize) -> f64 {
        let is_first = self.0 as usize % CHUNK == offset;
        if is_first { 0.0 } else { exponential(mix(self.0, offset as u64)) }
    }
}

/// Output number `index` of SplitMix64.
fn mix(key: u64, index: u64) -> u64 {
    let state = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let mixed = (state ^ (state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ (mixed >> 31)
}

/// Above 0 and below 1, from the high bits.
fn uniform(bits: u64) -> f64 {
    ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64
}

fn exponential(bits: u64) -> f64 {
    -(-uniform(bits)).ln_1p()
}
