//! The table of cosines and sines that the `rope` op reads.

use snugllm_core::LONG_POSITIONS;

use crate::{Error, Result};

/// One kind of rotary embedding.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "engine", derive(serde::Deserialize))]
pub struct Rotary {
    /// The angle, in radians, by which each pair turns from one position to the next.
    pub inverse_frequencies: Vec<f32>,
    /// Multiplies the whole table.
    pub amplitude: f64,
    /// With several position axes: which one drives each frequency. Otherwise empty.
    #[cfg_attr(feature = "engine", serde(default))]
    pub axes: Vec<usize>,
    /// The frequencies for positions from [`LONG_POSITIONS`] on, or none.
    #[cfg_attr(feature = "engine", serde(default))]
    pub long_frequencies: Vec<f32>,
    /// With `(rate, period)`, a row grows by `1 + rate * ln(1 + floor(position / period))`.
    pub growth: Option<(f64, u32)>,
}

impl Rotary {
    /// For each row of `[rows, num_axes]` positions: its cosines, then its sines.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the positions lack an axis that drives a frequency.
    pub fn table(&self, positions: &[i32], num_axes: usize) -> Result<Vec<f32>> {
        let needed = self.axes.iter().max().unwrap_or(&0);
        if *needed >= num_axes || !positions.len().is_multiple_of(num_axes) {
            return Err(Error::Invalid(format!("the positions have no axis {needed}")));
        }
        let half = self.inverse_frequencies.len();
        let mut table = vec![0.0; positions.len() / num_axes * 2 * half];
        for (row, axes) in table.chunks_mut(2 * half.max(1)).zip(positions.chunks(num_axes)) {
            let (first, frequencies) = match LONG_POSITIONS as i32 {
                first if axes[0] >= first && self.long_frequencies.len() == half => {
                    (first, &self.long_frequencies)
                }
                _ => (0, &self.inverse_frequencies),
            };
            let gain = self.growth.map_or(1.0, |(rate, period)| {
                1.0 + rate * (f64::from(axes[0] - first) / f64::from(period)).floor().ln_1p()
            });
            let amplitude = self.amplitude * gain;
            for (index, frequency) in frequencies.iter().enumerate() {
                let position = axes[self.axes.get(index).copied().unwrap_or(0)] - first;
                // The angle rounds to float32, as it did in training.
                let (sine, cosine) = f64::from(position as f32 * frequency).sin_cos();
                row[index] = (cosine * amplitude) as f32;
                row[half + index] = (sine * amplitude) as f32;
            }
        }
        Ok(table)
    }
}
