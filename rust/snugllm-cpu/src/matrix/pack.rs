//! Writes plain rows into panels.

use half::f16;

use super::{INPUT_STEP, Kind, Matrix, Place, Plane, ScaleType};
use crate::error::ensure;
use crate::simd::LANES;
use crate::{Pool, Result};

/// Consecutive rows of a matrix, each `inputs` long.
#[derive(Clone, Copy, Default)]
pub struct Slab<'a> {
    /// A multiple of 16. So is the number of rows, unless they end the matrix.
    pub first_row: usize,
    /// Little-endian floats, or one unsigned code a byte.
    pub values: &'a [u8],
    /// `[rows, groups]`, or empty for a dense format.
    pub scales: &'a [f32],
    /// `[rows, groups]`, or empty without zeros. Multiples of `1 / Coding::zero_steps`.
    pub zeros: &'a [f32],
    /// `[rows, groups]`, or empty without offsets.
    pub offsets: &'a [f32],
    /// `[rows, groups, Format::multiplier_bytes]`.
    pub multipliers: &'a [u8],
}

impl Matrix {
    fn row_bytes(&self) -> usize {
        self.inputs * self.format.bytes_per_input().div_ceil(LANES)
    }

    pub fn write_rows(&mut self, pool: &mut Pool, slab: Slab) -> Result<()> {
        let is_writable = matches!(self.place, Place::Memory { is_writable: true, .. });
        ensure!(is_writable, "the matrix is read-only");
        let rows = slab.values.len() / self.row_bytes();
        let end = slab.first_row.saturating_add(rows);
        ensure!(
            slab.values.len() == rows * self.row_bytes(),
            "the values are not whole rows of {}",
            self.inputs
        );
        let whole_panels = slab.first_row.is_multiple_of(LANES)
            && (rows.is_multiple_of(LANES) || end == self.outputs);
        ensure!(
            whole_panels && end <= self.outputs,
            "rows {}..{end} are not whole panels of {} rows",
            slab.first_row,
            self.outputs
        );
        for (name, given, in_each_group) in [
            ("scales", slab.scales.len(), usize::from(self.format.quantized())),
            ("zeros", slab.zeros.len(), usize::from(self.format.has_zeros)),
            ("offsets", slab.offsets.len(), usize::from(self.format.has_offsets)),
            ("multipliers", slab.multipliers.len(), self.format.multiplier_bytes()),
        ] {
            let expected = rows * self.num_groups() * in_each_group;
            ensure!(given == expected, "{given} {name} do not fit {rows} rows");
        }
        let matrix = &*self;
        pool.split(rows.div_ceil(LANES), 1..usize::MAX, |_, panels| {
            for index in panels {
                let start = matrix.panel(slab.first_row / LANES + index).cast_mut();
                // SAFETY: `&mut self` keeps readers away, and each panel goes to one thread.
                let panel = unsafe { std::slice::from_raw_parts_mut(start, matrix.panel_bytes) };
                for lane in 0..LANES.min(rows - index * LANES) {
                    matrix.write_lane(panel, lane, &slab, index * LANES + lane);
                }
            }
        });
        Ok(())
    }

    fn write_lane(&self, panel: &mut [u8], lane: usize, slab: &Slab, row: usize) {
        let format = self.format;
        let values = &slab.values[row * self.row_bytes()..][..self.row_bytes()];
        let group_bytes = format.header_bytes() + self.group_len * format.bytes_per_input();
        let sources = values.chunks(self.group_len * (self.row_bytes() / self.inputs));
        for (group, (target, source)) in panel.chunks_mut(group_bytes).zip(sources).enumerate() {
            let (header, codes) = target.split_at_mut(format.header_bytes());
            if format.quantized() {
                self.write_header(header, lane, slab, row * self.num_groups() + group);
            }
            match format.kind {
                Kind::F32 | Kind::Bf16 => interleave::<4, 4>(codes, lane, source, |unit| unit),
                Kind::F16 => interleave::<2, 2>(codes, lane, source, |unit| unit),
                Kind::Fp8 => interleave::<1, 1>(codes, lane, source, |unit| unit),
                Kind::Int8 => interleave(codes, lane, source, |unit| {
                    (u16::from_ne_bytes(unit) ^ 0x8080).to_ne_bytes()
                }),
                Kind::Int6 => write_planes::<6>(codes, lane, source),
                Kind::Int5 => write_planes::<5>(codes, lane, source),
                Kind::Int4 | Kind::Table4 => write_planes::<4>(codes, lane, source),
                Kind::Int3 => write_planes::<3>(codes, lane, source),
                Kind::Int2 => write_planes::<2>(codes, lane, source),
            }
        }
    }

    #[inline(always)]
    fn write_header(&self, header: &mut [u8], lane: usize, slab: &Slab, entry: usize) {
        let (format, scale) = (self.format, slab.scales[entry]);
        let half = |value: f32| f16::from_f32(value).to_ne_bytes();
        match format.scale_type {
            ScaleType::F32 => header.as_chunks_mut().0[lane] = scale.to_ne_bytes(),
            ScaleType::F16 => header.as_chunks_mut().0[lane] = half(scale),
            ScaleType::Exponent => {
                header[lane] = (f64::from(scale).to_bits() >> 52).wrapping_sub(1023 - 128) as u8
            }
        }
        let shifts = &mut header[format.scale_bytes()..];
        if format.has_zeros {
            let steps = f32::from(format.kind.coding().zero_steps);
            shifts[lane] = (slab.zeros[entry] * steps + 0.5) as u8 ^ 0x80;
        } else if format.has_offsets {
            shifts.as_chunks_mut().0[lane] = half(slab.offsets[entry]);
        }
        let lines = header[format.multipliers_start()..].as_chunks_mut::<LANES>().0;
        for (line, &byte) in
            lines.iter_mut().zip(&slab.multipliers[entry * format.multiplier_bytes()..])
        {
            line[lane] = byte;
        }
    }
}

#[inline(always)]
fn write_planes<const BITS: usize>(codes: &mut [u8], lane: usize, source: &[u8]) {
    let lines = codes.as_chunks_mut::<4>().0.as_chunks_mut::<LANES>().0.as_chunks_mut::<BITS>().0;
    let (units, rest) = source.as_chunks::<INPUT_STEP>();
    let mut last = [0; INPUT_STEP];
    last[..rest.len()].copy_from_slice(rest);
    for (lines, unit) in lines.iter_mut().zip(units.iter().chain([&last])) {
        let mut words = [0u32; BITS];
        for (quad, &bytes) in unit.as_chunks().0.iter().enumerate() {
            for plane in Plane::of(BITS) {
                if plane.bits > 0 {
                    let (line, bit) = plane.place(quad);
                    words[line] |= (u32::from_le_bytes(bytes) >> plane.below & plane.mask()) << bit;
                }
            }
        }
        for (line, word) in lines.iter_mut().zip(words) {
            line[lane % LANES] = word.to_le_bytes();
        }
    }
}

/// Turns each `FROM` bytes of a row into the `TO` bytes of one lane of a 16-lane line.
#[inline(always)]
fn interleave<const FROM: usize, const TO: usize>(
    codes: &mut [u8],
    lane: usize,
    source: &[u8],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) {
    let lines = codes.as_chunks_mut::<TO>().0.as_chunks_mut::<LANES>().0;
    let (units, rest) = source.as_chunks::<FROM>();
    for (line, &unit) in lines.iter_mut().zip(units) {
        line[lane % LANES] = convert(unit);
    }
    if !rest.is_empty() {
        let mut unit = [0; FROM];
        unit[..rest.len()].copy_from_slice(rest);
        lines[units.len()][lane] = convert(unit);
    }
}
