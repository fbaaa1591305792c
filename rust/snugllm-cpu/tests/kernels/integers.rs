//! The integer tiles against integer arithmetic, with no tolerance.
//!
//! Inputs are whole, and every 32 hold the largest code, so quantizing them changes nothing. Scales
//! are powers of two and totals are small, so no float sum rounds either.

use snugllm_cpu::{Format, Isa, Kind, Slab};

use crate::linear::multiply;
use crate::rig::{Random, executor};

const OUTPUTS: usize = 37;
const INPUTS: usize = 331;
const ROWS: usize = 19;

/// Whether every row's input in this column is the largest. It moves from block to block.
fn is_peak(column: usize) -> bool {
    column % 32 == column / 32
}

fn check(format: Format) {
    // A zero is a whole number of `1 / steps`.
    let (levels, steps, largest, spread) =
        if format.kind == Kind::Int4 { (16, 16, 127, 127) } else { (256, 1, 32000, 1000) };
    let mut random = Random(7);
    let mut within = |size: i64| random.below(2 * size as usize + 1) as i64 - size;
    let group_size = if format.group_size == 0 { INPUTS } else { format.group_size };
    let num_groups = INPUTS.div_ceil(group_size);
    let x: Vec<_> = (0..ROWS * INPUTS)
        .map(|at| match within(spread) {
            input if !is_peak(at % INPUTS) => input,
            input if input < 0 => -largest,
            _ => largest,
        })
        .collect();
    let codes: Vec<_> = (0..OUTPUTS * INPUTS)
        .map(|at| levels / 2 + within(if is_peak(at % INPUTS) { 7 } else { levels / 2 }))
        .map(|code| code.min(levels - 1))
        .collect();
    let (scales, zeros): (Vec<i64>, Vec<i64>) = (0..OUTPUTS * num_groups)
        .map(|_| {
            (1 << (1 + within(1)), levels / 2 * steps + within(8 * i64::from(format.has_zeros)))
        })
        .unzip();

    let in_steps = |whole: i64| whole as f64 / steps as f64;
    let product = |x: &[i64], output: usize| {
        let term = |column: usize| {
            let group = output * num_groups + column / group_size;
            x[column] * (codes[output * INPUTS + column] * steps - zeros[group]) * scales[group]
        };
        in_steps((0..INPUTS).map(term).sum())
    };
    let expected: Vec<_> =
        x.chunks(INPUTS).flat_map(|x| (0..OUTPUTS).map(move |output| product(x, output))).collect();

    let x: Vec<_> = x.iter().map(|&input| input as f32).collect();
    let stored_zeros = zeros.iter().filter(|_| format.has_zeros);
    let slab = Slab {
        first_row: 0,
        values: &Vec::from_iter(codes.iter().map(|&code| code as u8)),
        scales: &Vec::from_iter(scales.iter().map(|&scale| scale as f32)),
        zeros: &Vec::from_iter(stored_zeros.map(|&zero| in_steps(zero) as f32)),
    };
    for isa in Isa::available() {
        let mut executor = executor(isa, 2, &[]);
        let matrix = executor.add_matrix(format, [OUTPUTS, INPUTS], None).unwrap();
        executor.write_rows(matrix, slab).unwrap();
        // Every tile shape, and from 8 rows on, Winograd's too.
        for rows in (1..=9).chain([ROWS]) {
            let out = multiply(&mut executor, matrix, &x[..rows * INPUTS], [OUTPUTS, INPUTS]);
            let out: Vec<_> = out.into_iter().map(f64::from).collect();
            assert_eq!(out, expected[..rows * OUTPUTS], "{isa:?} {format:?} {rows} rows");
        }
    }
}

#[test]
fn integer_products_are_exact() {
    for kind in [Kind::Int4, Kind::Int8] {
        for group_size in [0, 32, 64, 96, 128, 256] {
            for (half_scales, has_zeros) in [(false, false), (true, true)] {
                check(Format { kind, group_size, half_scales, has_zeros });
            }
        }
    }
}
