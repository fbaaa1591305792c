//! Writes plain rows into panels.

use half::f16;

use super::{Kind, Matrix};
use crate::error::ensure;
use crate::simd::LANES;
use crate::{Pool, Result};

/// Consecutive rows of a matrix, each `inputs` long.
#[derive(Clone, Copy)]
pub struct Slab<'a> {
    /// A multiple of 16. So is the number of rows, unless they end the matrix.
    pub first_row: usize,
    /// Little-endian floats, or one unsigned code a byte.
    pub values: &'a [u8],
    /// `[rows, groups]`, or empty for a dense format.
    pub scales: &'a [f32],
    /// `[rows, groups]`, or empty without zeros. Whole for int8, in sixteenths for int4.
    pub zeros: &'a [f32],
}

impl Matrix {
    fn row_bytes(&self) -> usize {
        self.inputs * self.format.bytes_per_input().div_ceil(LANES)
    }

    pub fn write_rows(&mut self, pool: &mut Pool, slab: Slab) -> Result<()> {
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
        let entries = rows * self.num_groups();
        ensure!(
            slab.scales.len() == entries * usize::from(self.format.quantized()),
            "{} scales do not fit {rows} rows",
            slab.scales.len()
        );
        ensure!(
            slab.zeros.len() == entries * usize::from(self.format.has_zeros),
            "{} zeros do not fit {rows} rows",
            slab.zeros.len()
        );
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
            let entry = row * self.num_groups() + group;
            if format.quantized() && format.half_scales {
                header[2 * lane..][..2]
                    .copy_from_slice(&f16::from_f32(slab.scales[entry]).to_ne_bytes());
            } else if format.quantized() {
                header[4 * lane..][..4].copy_from_slice(&slab.scales[entry].to_ne_bytes());
            }
            if format.has_zeros {
                let steps = f32::from(format.kind.coding().zero_steps);
                header[format.scale_bytes() + lane] =
                    (slab.zeros[entry] * steps + 0.5) as u8 ^ 0x80;
            }
            match format.kind {
                Kind::F32 | Kind::Bf16 => interleave::<4, 4>(codes, lane, source, |unit| unit),
                Kind::F16 => interleave::<2, 2>(codes, lane, source, |unit| unit),
                Kind::Fp8 => interleave::<1, 1>(codes, lane, source, |unit| unit),
                Kind::Int8 => interleave(codes, lane, source, |unit| {
                    (u16::from_ne_bytes(unit) ^ 0x8080).to_ne_bytes()
                }),
                Kind::Int4 => interleave(codes, lane, source, |unit| {
                    let nibbles = u64::from_le_bytes(unit) & 0x0F0F_0F0F_0F0F_0F0F;
                    ((nibbles | nibbles >> 28) as u32).to_le_bytes()
                }),
            }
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
