//! Temperature, min-p, top-k, top-p, and the draw itself.

use super::SamplerSettings;
use super::row::{Row, Token};

/// Picks the sequence's token number `step` from a row of edited logits.
pub(super) fn choose(row: &mut Row, settings: &SamplerSettings, step: usize) -> Option<u32> {
    if settings.temperature == 0.0 {
        return row.argmax();
    }
    let least = f64::from(row.max()) + settings.temperature * settings.min_p.ln();
    let mut cut = Token::after_all(least as f32);
    if (1..row.vocab_size()).contains(&settings.top_k) {
        let first_dropped = row.nth(settings.top_k);
        if first_dropped.precedes(cut) {
            cut = first_dropped;
        }
    }
    let inverse_temperature = settings.temperature.recip() as f32;
    row.weigh(inverse_temperature.clamp(f32::MIN_POSITIVE, f32::MAX), cut);

    // Top-p by rejection. A token is in the nucleus exactly if those before it weigh less than
    // `nucleus`. If it is not, none after it is either, so the next draw leaves them all out. That
    // keeps the nucleus's proportions, and takes at most 1 / top_p draws on average.
    let mut random = Random::new(settings.seed, step);
    let mut weight = row.total_weight();
    let nucleus = settings.top_p * weight;
    loop {
        let token = row.token_at(random.uniform() * weight)?;
        if weight - f64::from(token.value) < nucleus {
            return Some(token.id);
        }
        row.drop_from(token);
        weight = row.total_weight();
        if weight < nucleus {
            return Some(token.id);
        }
    }
}

/// SplitMix64, started from a seed and a step so that no state is kept between steps.
pub(super) struct Random(u64);

impl Random {
    pub fn new(seed: u64, step: usize) -> Self {
        // The samples of one prompt have consecutive seeds, which must not meet consecutive steps.
        let stream = Self(seed).bits();
        Self(Self(stream.wrapping_add(step as u64)).bits())
    }

    /// From 0, and below 1.
    pub fn uniform(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }
}
