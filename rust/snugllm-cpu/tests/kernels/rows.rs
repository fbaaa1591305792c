use snugllm_cpu::program::{Norm, Op};
use snugllm_cpu::{Activation, Isa};

use crate::rig::{Random, Rig, assert_close, executor};

const ROWS: usize = 150;

fn normalised(x: &[f64], centred: bool, weight: &[f32], bias: &[f32]) -> Vec<f64> {
    let runs = x.chunks(weight.len()).flat_map(|x| {
        let mean = if centred { x.iter().sum::<f64>() / x.len() as f64 } else { 0.0 };
        let spread =
            (x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64 + 0.01).sqrt();
        (0..x.len())
            .map(move |i| (x[i] - mean) / spread * f64::from(weight[i]) + f64::from(bias[i]))
    });
    runs.collect()
}

#[test]
fn norms_and_sums() {
    for isa in Isa::available() {
        for (centred, len, heads) in [(false, 64, 1), (true, 75, 1), (false, 9, 7), (true, 40, 3)] {
            let (mut random, width, mut executor) = (Random(1), len * heads, executor(isa, 2, &[]));
            let [a, b, weight, bias, factors] =
                [ROWS * width, ROWS * width, len, len, width].map(|len| random.floats(len));
            let norm = Norm {
                centred,
                weight: executor.add_vector(weight.clone()),
                bias: Some(executor.add_vector(bias.clone())),
                eps: 0.01,
            };
            let sums = |factors: &[f32]| -> Vec<f64> {
                (0..a.len())
                    .map(|i| f64::from(a[i]) + 0.25 * f64::from(b[i] * factors[i % factors.len()]))
                    .collect()
            };
            let start = || {
                let mut rig = Rig::default();
                (
                    rig.output(ROWS, width),
                    rig.temporary(ROWS, width),
                    rig.input(&a, width),
                    rig.input(&b, width),
                    rig,
                )
            };

            let (out, _, x, _, rig) = start();
            assert_close(
                &rig.run(&mut executor, Op::Norm { out, x, norm }),
                &normalised(&sums(&[0.0]), centred, &weight, &bias),
                3e-6,
                (isa, len),
            );

            let (out, _, residual, x, rig) = start();
            let op = Op::Add {
                out,
                residual,
                x,
                scale: 0.25,
                weight: Some(executor.add_vector(factors.clone())),
            };
            assert_close(&rig.run(&mut executor, op), &sums(&factors), 1e-6, (isa, len));

            let (out, total, residual, x, rig) = start();
            let op = Op::AddNorm { out, total, residual, x, scale: 0.25, norm };
            assert_close(
                &rig.run(&mut executor, op),
                &normalised(&sums(&[1.0]), centred, &weight, &bias),
                3e-6,
                (isa, len),
            );

            let (total, out, residual, x, rig) = start();
            let op = Op::AddNorm { out, total, residual, x, scale: 0.25, norm };
            assert_close(&rig.run(&mut executor, op), &sums(&[1.0]), 1e-6, (isa, len));
        }
    }
}

#[test]
fn a_factor_is_a_whole_row_or_one_column() {
    let (width, mut random) = (37, Random(3));
    for isa in Isa::available() {
        for (columns, activation) in [(width, None), (width, Some(())), (1, None), (1, Some(()))] {
            let (x, factors) = (random.floats(ROWS * width), random.floats(ROWS * columns));
            let expected = x.iter().enumerate().map(|(i, &x)| {
                let factor = f64::from(factors[i / width * columns + i % width % columns]);
                f64::from(x) * activation.map_or(factor, |()| 1.0 / (1.0 + (-factor).exp()))
            });
            let mut rig = Rig::default();
            let op = Op::Multiply {
                out: rig.output(ROWS, width),
                x: rig.input(&x, width),
                factor: rig.input(&factors, columns),
                activation: activation.map(|()| Activation::Sigmoid),
            };
            let actual = rig.run(&mut executor(isa, 2, &[]), op);
            assert_close(&actual, &expected.collect::<Vec<_>>(), 2e-6, (isa, columns));
        }
    }
}

#[test]
fn unit_norms_scales_and_caps() {
    let x: Vec<_> = Random(1).floats(ROWS * 63).iter().map(|x| 900.0 * x.powi(5)).collect();
    let exact: Vec<_> = x.iter().map(|&x| f64::from(x)).collect();
    for isa in Isa::available() {
        let (mut rig, mut executor) = (Rig::default(), executor(isa, 2, &[]));
        let op =
            Op::UnitNorm { out: rig.output(ROWS, 63), x: rig.input(&x, 63), width: 21, eps: 0.01 };
        let expected = normalised(&exact, false, &[1.0; 21], &[0.0; 21]);
        assert_close(&rig.run(&mut executor, op), &expected, 3e-6, isa);

        let mut rig = Rig::default();
        let op = Op::Scale { x: rig.filled_output(&x, 63), factor: executor.add_vector(vec![0.5]) };
        assert_eq!(rig.run(&mut executor, op), Vec::from_iter(x.iter().map(|x| x / 2.0)));

        let mut rig = Rig::default();
        let op = Op::SoftCap { x: rig.filled_output(&x, 63), cap: 3.0 };
        let expected = Vec::from_iter(exact.iter().map(|x| 3.0 * (x / 3.0).tanh()));
        assert_close(&rig.run(&mut executor, op), &expected, 1e-6, isa);
    }
}

#[test]
fn rope_turns_pairs_half_a_table_apart() {
    for isa in Isa::available() {
        for (head_size, half) in [(64, 32), (80, 40), (10, 3)] {
            let (x, table) =
                (Random(1).floats(ROWS * 3 * head_size), Random(2).floats(ROWS * 2 * half));
            let mut expected: Vec<_> = x.iter().map(|&x| f64::from(x)).collect();
            for (index, head) in expected.chunks_mut(head_size).enumerate() {
                let table = &table[index / 3 * 2 * half..];
                for i in 0..half {
                    let (a, b, cos, sin) =
                        (head[i], head[i + half], f64::from(table[i]), f64::from(table[i + half]));
                    (head[i], head[i + half]) = (a * cos - b * sin, b * cos + a * sin);
                }
            }
            let mut rig = Rig::default();
            let op = Op::Rope {
                x: rig.filled_output(&x, 3 * head_size),
                table: rig.input(&table, 2 * half),
                head_size,
            };
            assert_close(
                &rig.run(&mut executor(isa, 2, &[]), op),
                &expected,
                1e-6,
                (isa, head_size),
            );
        }
    }
}

#[test]
fn rows_are_taken_averaged_and_put() {
    let (source, mut executor) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], executor(Isa::best(), 1, &[]));

    let mut rig = Rig::default();
    let op = Op::TakeRows {
        out: rig.output(2, 4),
        x: rig.input(&source, 2),
        indices: rig.indices(&[2, -1, 0, 0], 2),
    };
    assert_eq!(rig.run(&mut executor, op), [5.0, 6.0, 0.0, 0.0, 1.0, 2.0, 1.0, 2.0]);

    let mut rig = Rig::default();
    let op = Op::MeanRows {
        out: rig.output(2, 2),
        x: rig.input(&source, 2),
        indices: rig.indices(&[2, 1, 0, 0], 2),
    };
    assert_eq!(rig.run(&mut executor, op), [4.0, 5.0, 1.0, 2.0]);

    let mut rig = Rig::default();
    let parts = vec![rig.input(&[7.0, 8.0], 1), rig.input(&source, 3)];
    let op = Op::JoinColumns { out: rig.output(2, 4), parts };
    assert_eq!(rig.run(&mut executor, op), [7.0, 1.0, 2.0, 3.0, 8.0, 4.0, 5.0, 6.0]);

    let mut rig = Rig::default();
    let op = Op::PutRows {
        x: rig.filled_output(&source, 2),
        rows: rig.input(&[7.0, 8.0], 2),
        indices: rig.indices(&[1], 1),
    };
    assert_eq!(rig.run(&mut executor, op), [1.0, 2.0, 7.0, 8.0, 5.0, 6.0]);
}
