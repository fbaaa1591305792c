//! Reads one row back out of its panel, so that a tied embedding is stored once.

use half::{bf16, f16};

use super::{Format, INPUT_STEP, Kind, Matrix, Plane, ScaleType};
use crate::simd::LANES;

impl Matrix {
    pub fn read_row(&self, row: usize, factor: f32, out: &mut [f32]) {
        // An encoder reads three rows a token, so the usual kinds get loops of their own.
        match self.format.kind {
            Kind::F32 => self.read_row_of(Kind::F32, row, factor, out),
            Kind::F16 => self.read_row_of(Kind::F16, row, factor, out),
            Kind::Int8 => self.read_row_of(Kind::Int8, row, factor, out),
            kind => self.read_row_of(kind, row, factor, out),
        }
    }

    #[inline(always)]
    fn read_row_of(&self, kind: Kind, row: usize, factor: f32, out: &mut [f32]) {
        // SAFETY: the panel lies within the matrix, and writing it needs `&mut self`.
        let panel =
            unsafe { std::slice::from_raw_parts(self.panel(row / LANES), self.panel_bytes) };
        let (format, lane) = (Format { kind, ..self.format }, row % LANES);
        let group_bytes = format.header_bytes() + self.group_len * format.bytes_per_input();
        let run = if format.subgroup_size > 0 { format.subgroup_size } else { self.group_len };
        for (group, stored) in panel.chunks(group_bytes).enumerate() {
            let (header, codes) = stored.split_at(format.header_bytes());
            let first = group * self.group_len;
            let len = self.group_len.min(self.inputs - first);
            for start in (0..len).step_by(run) {
                let Grid { scale, zero, offset } = grid(format, header, lane, start / run);
                for k in start..len.min(start + run) {
                    let value = (level(format, codes, lane, k) - zero) * scale;
                    let input =
                        self.order.as_ref().map_or(first + k, |order| order[first + k] as usize);
                    out[input] = if format.has_offsets { value + offset } else { value } * factor;
                }
            }
        }
    }
}

/// A weight is `(level - zero) * scale + offset`.
struct Grid {
    scale: f32,
    zero: f32,
    offset: f32,
}

/// Before any multipliers.
fn group_grid(format: Format, header: &[u8], lane: usize) -> Grid {
    if !format.quantized() {
        return Grid { scale: 1.0, zero: 0.0, offset: 0.0 };
    }
    let scale = match format.scale_type {
        ScaleType::F32 => f32::from_ne_bytes(unit(header, 0, lane)),
        ScaleType::F16 => f16::from_ne_bytes(unit(header, 0, lane)).to_f32(),
        ScaleType::Exponent => 2f64.powi(i32::from(header[lane]) - 128) as f32,
    };
    let (coding, shifts) = (format.kind.coding(), &header[format.scale_bytes()..]);
    let (zero, offset) = match (format.has_zeros, format.has_offsets) {
        (true, _) => (f32::from(shifts[lane] ^ 0x80) / f32::from(coding.zero_steps), 0.0),
        (_, true) => (0.0, f16::from_ne_bytes(unit(shifts, 0, lane)).to_f32()),
        _ => (f32::from(coding.middle_code), 0.0),
    };
    Grid { scale, zero, offset }
}

fn grid(format: Format, header: &[u8], lane: usize, subgroup: usize) -> Grid {
    let Grid { scale, zero, offset } = group_grid(format, header, lane);
    let byte = |line: usize| header[format.multipliers_start() + line * LANES + lane];
    let [times, offset_times] = match (format.subgroup_size, format.has_offsets) {
        (0, _) => [1.0; 2],
        (_, false) => [f32::from(byte(subgroup) as i8), 0.0],
        (16, true) => [byte(subgroup) & 15, byte(subgroup) >> 4].map(f32::from),
        (_, true) => [byte(2 * subgroup), byte(2 * subgroup + 1)].map(f32::from),
    };
    Grid { scale: scale * times, zero, offset: offset * offset_times }
}

#[inline(always)]
fn level(format: Format, codes: &[u8], lane: usize, k: usize) -> f32 {
    match format.kind {
        Kind::F32 => f32::from_ne_bytes(unit(codes, k, lane)),
        Kind::F16 => f16::from_ne_bytes(unit(codes, k, lane)).to_f32_const(),
        Kind::Bf16 => {
            let pair = u32::from_le_bytes(unit(codes, k / 2, lane));
            bf16::from_bits((pair >> (k % 2 * 16)) as u16).to_f32()
        }
        Kind::Fp8 => {
            let code = i8::from_ne_bytes(unit(codes, k, lane));
            f16::from_bits((code as u16) << 7 & 0xBFFF).to_f32() * 256.0
        }
        Kind::Table4 => format.table[usize::from(code(Kind::Table4, codes, lane, k))].into(),
        kind => code(kind, codes, lane, k).into(),
    }
}

/// Of a quantized weight, as a slab has it.
#[inline(always)]
fn code(kind: Kind, codes: &[u8], lane: usize, k: usize) -> u8 {
    let bits = kind.coding().bits;
    let part = |plane: Plane| {
        let (line, bit) = plane.place(k % INPUT_STEP / 4);
        let byte = unit::<4>(codes, k / INPUT_STEP * bits + line, lane)[k % 4];
        (byte >> bit & plane.mask() as u8) << plane.below
    };
    match kind {
        Kind::Fp8 => unit::<1>(codes, k, lane)[0],
        Kind::Int8 => unit::<2>(codes, k / 2, lane)[k % 2] ^ 0x80,
        _ => Plane::of(bits).into_iter().filter(|plane| plane.bits > 0).map(part).sum(),
    }
}

/// The bytes of one lane of a 16-lane line.
fn unit<const BYTES: usize>(bytes: &[u8], line: usize, lane: usize) -> [u8; BYTES] {
    bytes.as_chunks().0[line * LANES + lane]
}
