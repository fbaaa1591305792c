use half::{bf16, f16};
use snugllm_cpu::program::{Op, Projection};
use snugllm_cpu::{Activation, Executor, Format, Isa, Kind, ScaleType, Slab};

use crate::rig::{Random, Rig, assert_close, executor, fp8};

/// A format, and whether its columns are reordered.
type Case = (Format, bool);

pub fn cases() -> Vec<Case> {
    let mut all: Vec<_> =
        [Kind::F32, Kind::F16, Kind::Bf16].map(|kind| (Format::dense(kind), false)).into();
    for kind in [Kind::Fp8, Kind::Int8, Kind::Int4] {
        for (group_size, is_half, extras) in [
            (0, false, false),
            (32, true, true),
            (96, false, true),
            (128, true, false),
            (256, false, false),
        ] {
            let extras = extras && kind != Kind::Fp8;
            let scale_type = if is_half { ScaleType::F16 } else { ScaleType::F32 };
            all.push((
                Format { group_size, scale_type, has_zeros: extras, ..Format::dense(kind) },
                extras && group_size == 96,
            ));
        }
    }
    all
}

/// The input that each stored column multiplies.
fn order(reordered: bool, inputs: usize) -> Vec<usize> {
    (0..inputs).map(|j| if reordered { (inputs + 7 - j) % inputs } else { j }).collect()
}

/// What the kernels make of a row: for integer weights, a code times its block's scale.
fn rounded((format, reordered): Case, x: &[f32]) -> Vec<f64> {
    let mut all: Vec<_> = x.iter().map(|&x| f64::from(x)).collect();
    let (largest, longest) = match format.kind {
        Kind::Int4 => (127.0, 64),
        Kind::Int8 => (32000.0, 128),
        _ => return all,
    };
    let grouped = (1..x.len()).contains(&format.group_size);
    let len = if grouped { longest.min(1 << format.group_size.trailing_zeros()) } else { longest };
    for block in order(reordered, x.len()).chunks(len) {
        let size = block.iter().fold(0f32, |size, &input| size.max(x[input].abs()));
        for &input in block {
            let code = (x[input] * (largest / size)).round_ties_even();
            all[input] = f64::from(code) * f64::from(size / largest);
        }
    }
    all
}

/// Adds a random matrix, and returns its number and the weights that it stands for.
pub fn add_matrix(
    executor: &mut Executor,
    (format, reordered): Case,
    [outputs, inputs]: [usize; 2],
    seed: u64,
) -> (usize, Vec<f64>) {
    let mut random = Random(seed);
    let group_size = if format.group_size == 0 { inputs } else { format.group_size };
    let (mut values, mut scales, mut zeros) = (Vec::new(), Vec::new(), Vec::new());
    let order = order(reordered, inputs);
    let mut weights = vec![0.0; outputs * inputs];
    let (mut scale, mut zero) = (1.0, 0.0);
    for (index, float) in random.floats(outputs * inputs).into_iter().enumerate() {
        let (row, column) = (index / inputs, index % inputs);
        let levels = if format.kind == Kind::Int4 { 16 } else { 256 };
        if column % group_size == 0 && matches!(format.kind, Kind::Fp8 | Kind::Int8 | Kind::Int4) {
            scale = (random.below(512) + 512) as f64 / 1024.0 / levels as f64;
            zero = if format.has_zeros { 96 + random.below(64) } else { 128 } as f64
                * levels as f64
                / 256.0;
            scales.push(scale as f32);
            zeros.extend(format.has_zeros.then_some(zero as f32));
        }
        let code = random.below(levels) as u8;
        let (bytes, weight) = match format.kind {
            Kind::F32 => (float.to_le_bytes().to_vec(), float.into()),
            Kind::F16 => (f16::from_f32(float).to_le_bytes().to_vec(), f16::from_f32(float).into()),
            Kind::Bf16 => {
                (bf16::from_f32(float).to_le_bytes().to_vec(), bf16::from_f32(float).into())
            }
            Kind::Fp8 => (vec![code], fp8(code, 3) * scale),
            _ => (vec![code], (f64::from(code) - zero) * scale),
        };
        values.extend(bytes);
        weights[row * inputs + order[column]] = weight;
    }
    let order = reordered.then(|| order.iter().map(|&input| input as u32).collect());
    let matrix = executor.add_matrix(format, [outputs, inputs], order).unwrap();
    for first_row in (0..outputs).step_by(32) {
        let rows =
            |len: usize| len / outputs * first_row..len / outputs * outputs.min(first_row + 32);
        let slab = Slab {
            first_row,
            values: &values[rows(values.len())],
            scales: &scales[rows(scales.len())],
            zeros: &zeros[rows(zeros.len())],
            ..Slab::default()
        };
        executor.write_rows(matrix, slab).unwrap();
    }
    (matrix, weights)
}

fn product(case: Case, x: &[f32], weights: &[f64], inputs: usize) -> Vec<f64> {
    let dot = |x: &[f64], weights: &[f64]| x.iter().zip(weights).map(|(x, w)| x * w).sum();
    let rows = x.chunks(inputs).map(|x| rounded(case, x));
    rows.flat_map(|x| weights.chunks(inputs).map(move |weights| dot(&x, weights))).collect()
}

pub fn multiply(
    executor: &mut Executor,
    matrix: usize,
    x: &[f32],
    [outputs, inputs]: [usize; 2],
) -> Vec<f32> {
    let mut rig = Rig::default();
    let (out, x) = (rig.output(x.len() / inputs, outputs), rig.input(x, inputs));
    let parts = vec![Projection { matrix, bias: None }];
    rig.run(executor, Op::Linear { out, x, parts, activation: None, scale: 1.0 })
}

#[test]
fn products_match_the_naive_one_and_ignore_batching_and_threads() {
    for isa in Isa::available() {
        let (mut alone, mut threaded) = (executor(isa, 1, &[]), executor(isa, 3, &[]));
        for case in cases() {
            for (shape @ [outputs, inputs], rows) in
                [([37, 7], 270), ([83, 331], 23), ([35, 1100], 75), ([16, 64], 9), ([205, 96], 9)]
            {
                let (matrix, weights) = add_matrix(&mut alone, case, shape, 1);
                add_matrix(&mut threaded, case, shape, 1);
                let x = Random(2).floats(rows * inputs);
                let whole = multiply(&mut threaded, matrix, &x, shape);
                assert_close(
                    &whole,
                    &product(case, &x, &weights, inputs),
                    2e-5,
                    (isa, case, shape),
                );
                for count in 1..=8 {
                    let some = multiply(&mut alone, matrix, &x[inputs..][..count * inputs], shape);
                    assert_eq!(
                        some,
                        whole[outputs..][..count * outputs],
                        "{isa:?} {case:?} {count}"
                    );
                }
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_tunings_of_an_instruction_set_differ_in_speed_alone() {
    let shape @ [_, inputs] = [83, 1100];
    let x = Random(2).floats(75 * inputs);
    let find = |name| Isa::available().into_iter().find(|isa| isa.name() == name);
    let mut pairs = vec![["avx2", "avx2-winograd"]];
    if is_x86_feature_detected!("avx512vnni") {
        pairs.extend([["avx512-vnni", "avx512-winograd"], ["avx512-vnni", "avx512-intel"]]);
    }
    for names in pairs {
        let [plain, tuned] = names.map(|name| find(name).expect("this test needs AVX2"));
        for (case, rows) in cases().into_iter().flat_map(|case| [1, 8, 75].map(|it| (case, it))) {
            let product = |isa| {
                let mut executor = executor(isa, 2, &[]);
                let (matrix, _) = add_matrix(&mut executor, case, shape, 1);
                multiply(&mut executor, matrix, &x[..rows * inputs], shape)
            };
            assert_eq!(product(plain), product(tuned), "{names:?} {case:?}");
        }
    }
}

#[test]
fn only_large_bf16_matrices_have_their_inputs_rounded() {
    let case = (Format::dense(Kind::Bf16), false);
    for isa in Isa::available() {
        let (mut alone, mut threaded) = (executor(isa, 1, &[]), executor(isa, 3, &[]));
        for (shape @ [outputs, inputs], is_large) in
            [([273, 301], true), ([257, 4131], true), ([256, 301], false), ([273, 256], false)]
        {
            let (matrix, weights) = add_matrix(&mut alone, case, shape, 1);
            add_matrix(&mut threaded, case, shape, 1);
            let mut x = Random(2).floats(19 * inputs);
            let rounds = is_large && isa.name() == "avx512-bf16";
            let met = x.iter().map(|&it| if rounds { bf16::from_f32(it).to_f32() } else { it });
            let expected = product(case, &Vec::from_iter(met), &weights, inputs);
            let whole = multiply(&mut threaded, matrix, &x, shape);
            assert_close(&whole, &expected, 1e-4, (isa, shape));

            x[inputs - 1] = f32::NAN;
            for count in 1..=8 {
                for executor in [&mut alone, &mut threaded] {
                    let some = multiply(executor, matrix, &x[..count * inputs], shape);
                    assert!(some[..outputs].iter().all(|y| y.is_nan()), "{isa:?} {shape:?}");
                    assert_eq!(some[outputs..], whole[outputs..count * outputs], "{isa:?} {count}");
                }
            }
        }
    }
}

#[test]
fn threads_that_share_the_preparing_of_a_few_long_rows_change_no_bit() {
    let shape @ [_, inputs] = [5, 4131];
    let x = Random(2).floats(8 * inputs);
    for isa in Isa::available() {
        let mut executors = [1, 3].map(|threads| executor(isa, threads, &[]));
        for (case, rows) in cases().into_iter().flat_map(|case| [2, 3, 8].map(|it| (case, it))) {
            let [alone, threaded] = executors.each_mut().map(|executor| {
                let (matrix, _) = add_matrix(executor, case, shape, 1);
                multiply(executor, matrix, &x[..rows * inputs], shape)
            });
            assert_eq!(alone, threaded, "{isa:?} {case:?} {rows}");
        }
    }
}

#[test]
fn each_block_of_a_long_row_has_its_own_scale_and_shows_a_nan() {
    // More than 16 of the longest blocks, and then a short one.
    let shape @ [outputs, inputs] = [3, 17 * 128 + 40];
    let is_integer = |case: &Case| matches!(case.0.kind, Kind::Int4 | Kind::Int8);
    let mut x = Random(2).floats(4 * inputs);
    for (index, run) in x.chunks_mut(32).enumerate() {
        run.iter_mut().for_each(|x| *x *= (1 + index * index % 23) as f32 / 23.0);
    }
    for isa in Isa::available() {
        for case in cases().into_iter().filter(is_integer) {
            let mut executor = executor(isa, 1, &[]);
            let (matrix, weights) = add_matrix(&mut executor, case, shape, 1);
            let out = multiply(&mut executor, matrix, &x, shape);
            assert_close(&out, &product(case, &x, &weights, inputs), 1e-4, (isa, case));
            for input in (0..inputs).step_by(61) {
                let mut row = x[..inputs].to_vec();
                row[input] = f32::NAN;
                let out = multiply(&mut executor, matrix, &row, shape);
                assert_eq!(out.iter().filter(|y| y.is_nan()).count(), outputs, "{isa:?} {case:?}");
            }
        }
    }
}

#[test]
fn integer_sums_survive_the_largest_codes() {
    for isa in Isa::available() {
        for (kind, code, weight) in
            [(Kind::Int4, 15, 7.0), (Kind::Int8, 255, 127.0), (Kind::Int8, 0, -128.0)]
        {
            let mut executor = executor(isa, 1, &[]);
            let matrix = executor.add_matrix(Format::dense(kind), [1, 1024], None).unwrap();
            let slab =
                Slab { first_row: 0, values: &[code; 1024], scales: &[1.0], ..Slab::default() };
            executor.write_rows(matrix, slab).unwrap();
            for (x, rows) in [3.0, -3.0, 0.0].into_iter().flat_map(|x| [(x, 12), (x, 72)]) {
                let out = multiply(&mut executor, matrix, &vec![x; rows * 1024], [1, 1024]);
                let expected = vec![f64::from(x) * weight * 1024.0; rows];
                assert_close(&out, &expected, 1e-5, (isa, kind, code));
            }
        }
    }
}

#[test]
fn a_nan_spoils_its_own_row_only() {
    for isa in Isa::available() {
        for case in cases() {
            let mut executor = executor(isa, 1, &[]);
            let (matrix, _) = add_matrix(&mut executor, case, [3, 40], 1);
            let mut x = Random(2).floats(80);
            x[5] = f32::NAN;
            let spoilt: Vec<_> =
                multiply(&mut executor, matrix, &x, [3, 40]).iter().map(|y| y.is_nan()).collect();
            assert_eq!(spoilt, [true, true, true, false, false, false], "{isa:?} {case:?}");
        }
    }
}

fn activate(activation: Activation, x: f64) -> f64 {
    use std::f64::consts::{FRAC_2_PI, TAU};
    match activation {
        Activation::Tanh => x.tanh(),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::GeluTanh => {
            x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
        }
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Relu2 => x.max(0.0).powi(2),
        Activation::Gelu => {
            let step = x.clamp(-9.0, 9.0) / 4000.0;
            let bell: f64 =
                (0..4000).map(|i| (-((f64::from(i) + 0.5) * step).powi(2) / 2.0).exp()).sum();
            x * (0.5 + bell * step / TAU.sqrt())
        }
    }
}

#[test]
fn activations_match_their_definitions() {
    let points: Vec<f32> =
        (-200..200).map(|i| i as f32 / 16.0).chain([-1e4, -100.0, 100.0, 1e4]).collect();
    for isa in Isa::available() {
        for activation in
            [Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::Relu2]
        {
            let (mut executor, mut rig) = (executor(isa, 1, &[]), Rig::default());
            let matrix =
                executor.add_matrix(Format::dense(Kind::F32), [points.len(), 1], None).unwrap();
            let parts =
                vec![Projection { matrix, bias: Some(executor.add_vector(points.clone())) }];
            let (out, x) = (rig.output(1, points.len()), rig.input(&[1.0], 1));
            let out = rig.run(
                &mut executor,
                Op::Linear { out, x, parts, activation: Some(activation), scale: 1.0 },
            );
            for (&x, y) in points.iter().zip(out) {
                let expected = activate(activation, x.into());
                assert!(
                    (f64::from(y) - expected).abs() < 5e-7 * (1.0 + expected.abs()),
                    "{isa:?} {activation:?}({x}) = {y}"
                );
            }
        }
    }
}

#[test]
fn one_op_mixes_formats() {
    let cases = cases();
    for (isa, rows) in Isa::available().into_iter().flat_map(|isa| [(isa, 11), (isa, 67)]) {
        let (mut executor, x) = (executor(isa, 2, &[]), Random(3).floats(rows * 150));
        for (index, step) in (0..cases.len()).flat_map(|index| [(index, 1), (index, 7)]) {
            let [first, second] = [index, index + step].map(|at| cases[at % cases.len()]);
            let [(gate, gates), (up, ups)] = [(first, 4), (second, 5)].map(|(case, seed)| {
                let (matrix, weights) = add_matrix(&mut executor, case, [41, 150], seed);
                let bias = Random(seed).floats(41);
                let sums = product(case, &x, &weights, 150).into_iter().zip(bias.iter().cycle());
                let expected: Vec<_> = sums.map(|(sum, &bias)| sum + f64::from(bias)).collect();
                (Projection { matrix, bias: Some(executor.add_vector(bias)) }, expected)
            });
            let tolerance = 4e-5;

            let mut rig = Rig::default();
            let op = Op::Linear {
                out: rig.output(rows, 82),
                x: rig.input(&x, 150),
                parts: vec![gate, up],
                activation: None,
                scale: 0.5,
            };
            let joined = gates.chunks(41).zip(ups.chunks(41)).flat_map(|(a, b)| [a, b].concat());
            assert_close(
                &rig.run(&mut executor, op),
                &joined.map(|y| y / 2.0).collect::<Vec<_>>(),
                tolerance,
                (isa, first, second),
            );

            let activation = Activation::Silu;
            let [whole, lone] = [rows, 1].map(|rows| {
                let mut rig = Rig::default();
                let (out, x) = (rig.output(rows, 41), rig.input(&x[..rows * 150], 150));
                rig.run(&mut executor, Op::GatedLinear { out, x, gate, up, activation })
            });
            let gated: Vec<_> =
                gates.iter().zip(&ups).map(|(&gate, up)| activate(activation, gate) * up).collect();
            assert_close(&whole, &gated, tolerance, (isa, first, second));
            assert_eq!(lone, whole[..41], "{isa:?} {first:?} {second:?}");
        }
    }
}

#[test]
fn embeddings_read_the_packed_rows() {
    for case in cases() {
        let (mut executor, mut rig) = (executor(Isa::best(), 1, &[]), Rig::default());
        let (matrix, weights) = add_matrix(&mut executor, case, [35, 301], 6);
        let op = Op::Embed {
            out: rig.output(5, 301),
            ids: rig.indices(&[134, 99, 100, 135, 117], 1),
            matrix,
            scale: 2.0,
            first_id: 100,
        };
        let row = |index: usize| {
            weights[index * 301..][..301].iter().map(|weight| 2.0 * weight).collect()
        };
        let expected = [row(34), vec![0.0; 301], row(0), vec![0.0; 301], row(17)].concat();
        assert_close(&rig.run(&mut executor, op), &expected, 0.0, case);
    }
}
