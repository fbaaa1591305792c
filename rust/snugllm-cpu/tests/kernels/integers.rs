//! The integer tiles against integer arithmetic, with no tolerance.
//!
//! Inputs are whole, and every 16 hold the largest code, so quantizing them changes nothing. Scales
//! are powers of two and totals are small, so no float sum rounds either.

use snugllm_cpu::program::Op;
use snugllm_cpu::{Format, Isa, Kind, ScaleType, Slab};

use crate::linear::multiply;
use crate::rig::{Random, Rig, executor};

const OUTPUTS: usize = 37;
const INPUTS: usize = 331;
const ROWS: usize = 19;
const SMALL_TABLE: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
const LARGE_TABLE: [i8; 16] =
    [-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127];

/// Whether every row's input in this column is the largest. It moves from block to block.
fn is_peak(column: usize) -> bool {
    column % 16 == column / 16 % 11
}

fn within(random: &mut Random, size: i64) -> i64 {
    random.below(2 * size as usize + 1) as i64 - size
}

/// A matrix in the parts of a slab, and the weights that those stand for.
#[derive(Default)]
struct Stored {
    codes: Vec<u8>,
    scales: Vec<f32>,
    zeros: Vec<f32>,
    offsets: Vec<f32>,
    multipliers: Vec<u8>,
    weights: Vec<f64>,
}

impl Stored {
    fn push_group(&mut self, format: Format, columns: std::ops::Range<usize>, random: &mut Random) {
        let coding = format.kind.coding();
        let (levels, middle) = (1 << coding.bits, f64::from(coding.middle_code));
        let scale = f64::from(1 << random.below(3));
        let (mut zero, mut offset) = (middle, 0.0);
        self.scales.push(scale as f32);
        if format.has_zeros {
            zero += within(random, i64::from(coding.zero_steps.min(8))) as f64
                / f64::from(coding.zero_steps);
            self.zeros.push(zero as f32);
        }
        if format.has_offsets {
            (zero, offset) = (0.0, within(random, 9) as f64);
            self.offsets.push(offset as f32);
        }
        let mut factors = Vec::new();
        for _ in 0..format.group_size.checked_div(format.subgroup_size).unwrap_or(0) {
            let (times, offset_times) = (random.below(16) as u8, random.below(16) as u8);
            match (format.subgroup_size, format.has_offsets) {
                (_, false) => self.multipliers.push(times.wrapping_sub(8)),
                (16, true) => self.multipliers.push(times | offset_times << 4),
                (_, true) => self.multipliers.extend([times, offset_times * 16]),
            }
            let bias = if format.has_offsets { 0.0 } else { 8.0 };
            let wide = if format.subgroup_size == 16 { 1.0 } else { 16.0 };
            factors.push((f64::from(times) - bias, f64::from(offset_times) * wide));
        }
        for (index, column) in columns.enumerate() {
            let near = levels == 256 && is_peak(column);
            let code = if near { 125 + random.below(7) } else { random.below(levels) };
            let level = match format.kind {
                Kind::Table4 => f64::from(format.table[code]),
                _ => code as f64 - zero,
            };
            let (times, offset_times) =
                index.checked_div(format.subgroup_size).map_or((1.0, 1.0), |at| factors[at]);
            self.codes.push(code as u8);
            self.weights.push(level * scale * times + offset * offset_times);
        }
    }

    fn slab(&self) -> Slab<'_> {
        let Self { codes, scales, zeros, offsets, multipliers, .. } = self;
        Slab { first_row: 0, values: codes, scales, zeros, offsets, multipliers }
    }
}

fn check(format: Format) {
    let (largest, spread) = if format.kind == Kind::Int8 { (32000, 1000) } else { (127, 127) };
    let mut random = Random(7);
    let x: Vec<_> = (0..ROWS * INPUTS)
        .map(|at| match within(&mut random, spread) {
            input if !is_peak(at % INPUTS) => input as f32,
            input if input < 0 => -largest as f32,
            _ => largest as f32,
        })
        .collect();
    let group_size = if format.group_size == 0 { INPUTS } else { format.group_size };
    let mut stored = Stored::default();
    for first in (0..OUTPUTS).flat_map(|_| (0..INPUTS).step_by(group_size)) {
        stored.push_group(format, first..INPUTS.min(first + group_size), &mut random);
    }
    let dot = |x: &[f32], row: &[f64]| x.iter().zip(row).map(|(&x, w)| f64::from(x) * w).sum();
    let expected: Vec<f64> = (x.chunks(INPUTS))
        .flat_map(|x| stored.weights.chunks(INPUTS).map(move |row| dot(x, row)))
        .collect();

    for isa in Isa::available() {
        let mut executor = executor(isa, 2, &[]);
        let matrix = executor.add_matrix(format, [OUTPUTS, INPUTS], None).unwrap();
        executor.write_rows(matrix, stored.slab()).unwrap();
        // Every tile shape, as a block's first and as a later one, which Winograd's way tells apart.
        for rows in 1..=ROWS {
            let out = multiply(&mut executor, matrix, &x[..rows * INPUTS], [OUTPUTS, INPUTS]);
            let out: Vec<_> = out.into_iter().map(f64::from).collect();
            assert!(out == expected[..rows * OUTPUTS], "{isa:?} {format:?} {rows} rows");
        }
        let mut rig = Rig::default();
        let (out, ids) = (rig.output(OUTPUTS, INPUTS), rig.indices(&Vec::from_iter(0..37), 1));
        let rows = rig.run(&mut executor, Op::Embed { out, ids, matrix, first_id: 0, scale: 1.0 });
        assert!(rows.into_iter().map(f64::from).eq(stored.weights.iter().copied()), "{format:?}");
    }
}

#[test]
fn integer_products_are_exact() {
    for kind in [Kind::Int2, Kind::Int3, Kind::Int4, Kind::Int5, Kind::Int6, Kind::Int8] {
        for group_size in [0, 32, 64, 96, 128, 256] {
            for (scale_type, has_zeros) in [(ScaleType::F32, false), (ScaleType::F16, true)] {
                check(Format { group_size, scale_type, has_zeros, ..Format::dense(kind) });
            }
        }
    }
}

#[test]
fn so_are_those_with_offsets_and_two_levels_of_scales() {
    for kind in [Kind::Int2, Kind::Int3, Kind::Int4, Kind::Int5, Kind::Int6] {
        for (group_size, subgroup_size) in [(32, 0), (256, 16), (256, 32), (96, 16)] {
            for has_offsets in [false, true] {
                if (kind, subgroup_size) != (Kind::Int6, 32) {
                    check(Format { group_size, subgroup_size, has_offsets, ..Format::dense(kind) });
                }
            }
        }
    }
}

#[test]
fn so_are_those_with_tables() {
    for table in [SMALL_TABLE, LARGE_TABLE] {
        for (group_size, subgroup_size, scale_type) in [
            (32, 0, ScaleType::Exponent),
            (128, 0, ScaleType::F16),
            (256, 16, ScaleType::F32),
            (256, 32, ScaleType::F16),
        ] {
            let plain = Format::dense(Kind::Table4);
            check(Format { group_size, subgroup_size, scale_type, table, ..plain });
        }
    }
}

#[test]
fn the_largest_codes_and_inputs_overflow_no_sum() {
    let tables =
        [SMALL_TABLE, LARGE_TABLE].map(|table| Format { table, ..Format::dense(Kind::Table4) });
    let integers = [Kind::Int2, Kind::Int3, Kind::Int5, Kind::Int6, Kind::Int8].map(Format::dense);
    for (isa, format) in Isa::available()
        .into_iter()
        .flat_map(|isa| tables.into_iter().chain(integers).map(move |format| (isa, format)))
    {
        let coding = format.kind.coding();
        let mut executor = executor(isa, 1, &[]);
        // Int8's sums wrap on Winograd's way, which takes several rows.
        let largest = if format.kind == Kind::Int8 { 32000.0 } else { 127.0 };
        let codes = [0, u8::MAX >> (8 - coding.bits)];
        for (code, input) in codes.into_iter().flat_map(|c| [(c, largest), (c, -largest)]) {
            let matrix = executor.add_matrix(format, [1, 512], None).unwrap();
            let slab = Slab { values: &[code; 512], scales: &[1.0], ..Slab::default() };
            executor.write_rows(matrix, slab).unwrap();
            let level = match format.kind {
                Kind::Table4 => f32::from(format.table[usize::from(code)]),
                _ => f32::from(code) - f32::from(coding.middle_code),
            };
            for rows in [1, ROWS] {
                let out = multiply(&mut executor, matrix, &vec![input; rows * 512], [1, 512]);
                assert_eq!(out, vec![512.0 * level * input; rows], "{isa:?} {format:?}");
            }
        }
    }
}
