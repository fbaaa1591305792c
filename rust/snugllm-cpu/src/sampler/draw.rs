//! Temperature, min-p, top-k, top-p, and the draw itself.

use super::SamplerSettings;
use super::noise::Noise;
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
    // `nucleus`. If it is not, none after it is either, so the next race leaves them all out. That
    // ends with the nucleus's own winner, and takes at most 1 / top_p races on average.
    let noise = Noise::new(settings.seed, step);
    let mut weight = row.total_weight();
    let nucleus = settings.top_p * weight;
    loop {
        let token = row.race(noise)?;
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
