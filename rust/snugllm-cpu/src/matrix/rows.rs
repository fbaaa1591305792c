//! Turns panels into plain rows, as a GPU holds them, about as quickly as a disk delivers them.

use super::{Format, INPUT_STEP, Kind, Plane, ScaleType};
use crate::Result;
use crate::error::ensure;
use crate::simd::LANES;

/// Whole panels' rows, as little-endian bytes. What the format lacks is empty.
pub struct PlainRows {
    /// Floats, or codes end to end from the lowest bit. Each row is padded to 32 inputs.
    pub values: Vec<u8>,
    pub scales: Vec<u8>,
    /// In `Coding::zero_steps`.
    pub zeros: Vec<u8>,
    pub offsets: Vec<u8>,
    pub multipliers: Vec<u8>,
}

impl Format {
    pub fn unpack(self, shape: [usize; 2], panels: &[u8]) -> Result<PlainRows> {
        self.check()?;
        let fits = !shape.contains(&0) && panels.len() == self.matrix_bytes(shape);
        ensure!(fits, "the panels do not fit {shape:?}");
        let (inputs, num_panels) = (shape[1], shape[0].div_ceil(LANES));
        let steps = inputs.div_ceil(INPUT_STEP);
        let group_steps = if self.group_size > 0 { self.group_size / INPUT_STEP } else { steps };
        let (bits, groups) = (self.kind.coding().bits, steps.div_ceil(group_steps));
        let grid = |bytes: usize| vec![0; num_panels * LANES * groups * bytes];
        let mut out = PlainRows {
            values: vec![0; num_panels * LANES * steps * 4 * bits],
            scales: grid(usize::from(self.quantized()) * self.scale_bytes() / LANES),
            zeros: grid(self.has_zeros.into()),
            offsets: grid(2 * usize::from(self.has_offsets)),
            multipliers: grid(self.multiplier_bytes()),
        };
        let step_bytes = INPUT_STEP * self.bytes_per_input();
        let group_bytes = self.header_bytes() + group_steps * step_bytes;
        for (index, panel) in panels.chunks(self.panel_bytes(inputs)).enumerate() {
            let values = &mut out.values[index * steps * step_bytes..][..steps * step_bytes];
            let stored = panel.chunks(group_bytes).map(|group| &group[self.header_bytes()..]);
            spread_steps(self.kind, stored.flat_map(|it| it.chunks(step_bytes)), values);
            for (group, header) in panel.chunks(group_bytes).enumerate() {
                if self.quantized() {
                    self.spread_header(header, index * LANES * groups + group, groups, &mut out);
                }
            }
        }
        // A panel's zeros are signed, and count from the middle code.
        out.zeros.iter_mut().for_each(|zero| *zero ^= 0x80);
        Ok(out)
    }

    fn spread_header(self, header: &[u8], at: usize, groups: usize, out: &mut PlainRows) {
        match self.scale_type {
            ScaleType::F32 => spread::<4>(header, &mut out.scales, at, groups),
            ScaleType::F16 => spread::<2>(header, &mut out.scales, at, groups),
            ScaleType::Exponent => spread::<1>(header, &mut out.scales, at, groups),
        }
        let (shifts, count) = (&header[self.scale_bytes()..], self.multiplier_bytes());
        if self.has_zeros {
            spread::<1>(shifts, &mut out.zeros, at, groups);
        } else if self.has_offsets {
            spread::<2>(shifts, &mut out.offsets, at, groups);
        }
        for line in 0..count {
            let bytes = &header[self.multipliers_start() + line * LANES..];
            spread::<1>(bytes, &mut out.multipliers, at * count + line, groups * count);
        }
    }
}

/// Copies each lane of a line to its row. `at` and `stride` count units of `BYTES`.
fn spread<const BYTES: usize>(line: &[u8], rows: &mut [u8], at: usize, stride: usize) {
    let rows = rows.as_chunks_mut::<BYTES>().0;
    for (lane, unit) in line.as_chunks().0[..LANES].iter().enumerate() {
        rows[at + lane * stride] = *unit;
    }
}

fn spread_steps<'a>(kind: Kind, steps: impl Iterator<Item = &'a [u8]>, rows: &mut [u8]) {
    match kind {
        Kind::F32 => spread_words(steps, rows, |step| joined::<4, 32>(step, 0)),
        Kind::Bf16 => spread_words(steps, rows, |step| joined::<4, 16>(step, 0)),
        Kind::F16 => spread_words(steps, rows, |step| joined::<2, 16>(step, 0)),
        Kind::Int8 => spread_words(steps, rows, |step| joined::<2, 8>(step, 0x8080_8080)),
        Kind::Fp8 => spread_words(steps, rows, |step| joined::<1, 8>(step, 0)),
        Kind::Int6 => spread_words(steps, rows, from_planes::<6>),
        Kind::Int5 => spread_words(steps, rows, from_planes::<5>),
        Kind::Int4 | Kind::Table4 => spread_words(steps, rows, from_planes::<4>),
        Kind::Int3 => spread_words(steps, rows, from_planes::<3>),
        Kind::Int2 => spread_words(steps, rows, from_planes::<2>),
    }
}

/// 32 inputs take as many words of a row as one takes bits.
type Words<const BITS: usize> = [[u32; LANES]; BITS];

fn spread_words<'a, const BITS: usize>(
    steps: impl Iterator<Item = &'a [u8]>,
    rows: &mut [u8],
    words_of: impl Fn(&[u8]) -> Words<BITS>,
) {
    let rows = rows.as_chunks_mut::<4>().0.as_chunks_mut::<BITS>().0;
    let stride = rows.len() / LANES;
    for (at, words) in steps.map(words_of).enumerate() {
        for lane in 0..LANES {
            rows[at + lane * stride] = std::array::from_fn(|word| words[word][lane].to_le_bytes());
        }
    }
}

/// Where a lane holds `BYTES` of its row at a time.
fn joined<const BYTES: usize, const BITS: usize>(step: &[u8], flipped: u32) -> Words<BITS> {
    let mut words = [[flipped; LANES]; BITS];
    let lines = step.as_chunks::<BYTES>().0.as_chunks::<LANES>().0;
    for (index, line) in lines.iter().enumerate() {
        for (word, unit) in words[index * BYTES / 4].iter_mut().zip(line) {
            let mut bytes = [0; 4];
            bytes[..BYTES].copy_from_slice(unit);
            *word ^= u32::from_le_bytes(bytes) << (index * BYTES % 4 * 8);
        }
    }
    words
}

fn from_planes<const BITS: usize>(step: &[u8]) -> Words<BITS> {
    let (lines, mut words) = (joined::<4, BITS>(step, 0), [[0; LANES]; BITS]);
    for quad in 0..INPUT_STEP / 4 {
        let mut fours = [0; LANES];
        for plane in Plane::of(BITS).into_iter().filter(|plane| plane.bits > 0) {
            let (line, bit) = plane.place(quad);
            for (four, stored) in fours.iter_mut().zip(lines[line]) {
                *four |= (stored >> bit & plane.mask()) << plane.below;
            }
        }
        let (word, bit) = (quad * 4 * BITS / 32, quad * 4 * BITS % 32);
        for (lane, bytes) in fours.into_iter().enumerate() {
            let twos = bytes & 0x00FF_00FF | (bytes & 0xFF00_FF00) >> (8 - BITS);
            let four = twos & 0xFFFF | twos >> 16 << (2 * BITS);
            words[word][lane] |= four << bit;
            if bit + 4 * BITS > 32 {
                words[word + 1][lane] |= four >> (32 - bit);
            }
        }
    }
    words
}
