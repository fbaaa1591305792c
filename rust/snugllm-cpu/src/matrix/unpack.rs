//! Reads one row back out of its panel, so that a tied embedding is stored once.

use half::{bf16, f16};

use super::{Kind, Matrix};
use crate::simd::LANES;

impl Matrix {
    pub fn read_row(&self, row: usize, factor: f32, out: &mut [f32]) {
        // SAFETY: the panel lies within the matrix, and writing it needs `&mut self`.
        let panel =
            unsafe { std::slice::from_raw_parts(self.panel(row / LANES), self.panel_bytes) };
        let (format, lane) = (self.format, row % LANES);
        let group_bytes = format.header_bytes() + self.group_len * format.bytes_per_input();
        for (group, stored) in panel.chunks(group_bytes).enumerate() {
            let (header, codes) = stored.split_at(format.header_bytes());
            let scale = match (format.quantized(), format.half_scales) {
                (false, _) => 1.0,
                (true, true) => f16::from_ne_bytes(unit(header, 0, lane)).to_f32(),
                (true, false) => f32::from_ne_bytes(unit(header, 0, lane)),
            };
            let zero = if format.has_zeros {
                f32::from(header[format.scale_bytes() + lane] as i8)
            } else {
                0.0
            };
            let first = group * self.group_len;
            for k in 0..self.group_len.min(self.inputs - first) {
                let value = match format.kind {
                    Kind::F32 => f32::from_ne_bytes(unit(codes, k, lane)),
                    Kind::F16 => f16::from_ne_bytes(unit(codes, k, lane)).to_f32(),
                    Kind::Bf16 => {
                        let pair = u32::from_le_bytes(unit(codes, k / 2, lane));
                        bf16::from_bits((pair >> (k % 2 * 16)) as u16).to_f32()
                    }
                    Kind::Fp8 => {
                        let code = i8::from_ne_bytes(unit(codes, k, lane));
                        f16::from_bits((code as u16) << 7 & 0xBFFF).to_f32() * 256.0
                    }
                    Kind::Int8 => f32::from(unit::<2>(codes, k / 2, lane)[k % 2] as i8) - zero,
                    Kind::Int4 => {
                        let code = unit::<4>(codes, k / 8, lane)[k % 4] >> (k & 4) & 15;
                        f32::from(code) - 8.0 - zero / 16.0
                    }
                };
                let input =
                    self.order.as_ref().map_or(first + k, |order| order[first + k] as usize);
                out[input] = value * scale * factor;
            }
        }
    }
}

/// The bytes of one lane of a 16-lane line.
fn unit<const BYTES: usize>(bytes: &[u8], line: usize, lane: usize) -> [u8; BYTES] {
    bytes.as_chunks().0[line * LANES + lane]
}
