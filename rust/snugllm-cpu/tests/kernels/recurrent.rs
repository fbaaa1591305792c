use snugllm_cpu::program::{DeltaHeads, Op, State};
use snugllm_cpu::{Activation, Batch, Executor, Isa, Result};

use crate::rig::{Random, Rig, assert_close, executor};

const ROWS: usize = 150;
const NONE: i32 = -1;
const ZERO: i32 = -2;

/// Makes an op for some of a sequence's rows, by their numbers.
type Maker<'a> = &'a dyn Fn(&mut Executor, &mut Rig, &[usize], State) -> Op;
/// A row's number, and the slots that it reads and writes.
type Row = (usize, i32, i32);

fn step(executor: &mut Executor, make: Maker, rows: &[Row]) -> Result<Vec<f32>> {
    let mut rig = Rig::default();
    let reads = rig.indices(&rows.iter().map(|row| row.1).collect::<Vec<_>>(), 1);
    let writes = rig.indices(&rows.iter().map(|row| row.2).collect::<Vec<_>>(), 1);
    let numbers: Vec<_> = rows.iter().map(|row| row.0).collect();
    let op = make(executor, &mut rig, &numbers, State { reads, writes, offset: 5 });
    rig.try_run(executor, &[op], Batch::default())
}

fn chunk(rows: std::ops::Range<usize>, from: i32, to: i32) -> Vec<Row> {
    let slot = |is_due, slot| if is_due { slot } else { NONE };
    let each = |row| (row, slot(row == rows.start, from), slot(row + 1 == rows.end, to));
    rows.clone().map(each).collect()
}

fn taken(values: &[f32], rows: &[usize]) -> Vec<f32> {
    let width = values.len() / ROWS;
    rows.iter().flat_map(|row| &values[row * width..][..width]).copied().collect()
}

/// The whole is close to `expected`, and has the bits of every other way to reach a row.
fn check(make: Maker, expected: &[f64], case: impl std::fmt::Debug) {
    for isa in Isa::available() {
        let start = |num_threads| {
            let mut executor = executor(isa, num_threads, &[]);
            executor.reserve_states(4, 40_000).unwrap();
            executor
        };
        let whole = step(&mut start(1), make, &chunk(0..ROWS, ZERO, 0)).unwrap();
        assert_close(&whole, expected, 2e-5, (isa, &case));

        let mut executor = start(2);
        let snapshot = [chunk(0..70, ZERO, 1), chunk(70..71, NONE, 0)].concat();
        let forks = [chunk(70..ROWS, 1, 2), chunk(71..72, 0, 0), chunk(70..73, 1, 3)].concat();
        let reuse = [chunk(0..1, ZERO, 2), chunk(72..140, 0, 0)].concat();
        for rows in [snapshot, forks, reuse, chunk(1..9, 2, 2)] {
            let numbers: Vec<_> = rows.iter().map(|row| row.0).collect();
            let found = step(&mut executor, make, &rows).unwrap();
            assert!(found == taken(&whole, &numbers), "{isa:?} {case:?}");
        }
        assert_eq!(executor.usage().kv_cache_bytes, 4 * 160_000);
        executor.release_states(&[1, 3]);
        assert_eq!(executor.usage().kv_cache_bytes, 2 * 160_000);

        let clash = [chunk(0..1, 0, 0), chunk(0..1, 0, 1)].concat();
        let unwritten = [chunk(0..2, ZERO, NONE), chunk(0..1, ZERO, 1)].concat();
        let strays = [(NONE, 0), (4, 0), (0, 4), (0, ZERO), (0, NONE)];
        for rows in
            strays.map(|(from, to)| chunk(0..2, from, to)).iter().chain([&clash, &unwritten])
        {
            assert!(step(&mut executor, make, rows).is_err(), "{rows:?}");
        }
        executor.reserve_states(4, 4).unwrap();
        assert!(step(&mut executor, make, &chunk(0..1, ZERO, 0)).is_err());
    }
}

#[test]
fn a_causal_filter_goes_on_from_its_last_rows() {
    for (width, taps, silu) in [(777, 4, true), (48, 3, false), (5, 1, false)] {
        let mut random = Random(1);
        let [x, weight, bias] = [ROWS * width, width * taps, width].map(|len| random.floats(len));
        let expected = (0..x.len()).map(|at| {
            let weights = weight[at % width * taps..][..taps].iter().rev().zip(0..=at / width);
            let terms = weights.map(|(&weight, age)| f64::from(weight * x[at - age * width]));
            let sum = terms.sum::<f64>();
            if silu { sum / (1.0 + (-sum).exp()) } else { sum + f64::from(bias[at % width]) }
        });
        let make: Maker = &|executor, rig, rows, state| Op::CausalConv {
            out: rig.output(rows.len(), width),
            x: rig.input(&taken(&x, rows), width),
            state,
            weight: Some(executor.add_vector(weight.clone())),
            bias: (!silu).then(|| executor.add_vector(bias.clone())),
            taps,
            activation: silu.then_some(Activation::Silu),
        };
        check(make, &expected.collect::<Vec<_>>(), width);
    }
}

fn unit(x: &[f32]) -> Vec<f64> {
    let x: Vec<_> = x.iter().map(|&x| f64::from(x)).collect();
    let length = (x.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
    x.iter().map(|x| x / length).collect()
}

#[test]
fn the_gated_delta_rule_decays_and_then_corrects() {
    for (num_key_heads, key_size, num_value_heads, value_size) in [(1, 128, 2, 128), (2, 19, 6, 41)]
    {
        let heads = DeltaHeads { num_key_heads, key_size, num_value_heads, value_size };
        let (keys, values) = (num_key_heads * key_size, num_value_heads * value_size);
        let (width, mut random) = (2 * keys + values, Random(2));
        let [x, gates, step_bias] = [ROWS * width, ROWS * 2 * num_value_heads, num_value_heads]
            .map(|len| random.floats(len));
        // From a head that hardly forgets to one that keeps nothing.
        let log_rates: Vec<_> = (0..num_value_heads).map(|head| 2.0 * head as f32 - 5.0).collect();

        let mut expected = Vec::new();
        let mut states = vec![vec![0.0; key_size]; values];
        for (x, gates) in x.chunks(width).zip(gates.chunks(2 * num_value_heads)) {
            for (column, state) in states.iter_mut().enumerate() {
                let head = column / value_size;
                let first = head / (num_value_heads / num_key_heads) * key_size;
                let [query, key] = [0, keys].map(|part| unit(&x[part + first..][..key_size]));
                let step = f64::from(gates[head] + step_bias[head]).exp().ln_1p();
                let decay = (-f64::from(log_rates[head]).exp() * step).exp();
                let strength = 1.0 / (1.0 + f64::from(-gates[num_value_heads + head]).exp());
                let read = |state: &[f64], by: &[f64]| -> f64 {
                    state.iter().zip(by).map(|(a, b)| a * b).sum()
                };
                state.iter_mut().for_each(|each| *each *= decay);
                let change = strength * (f64::from(x[2 * keys + column]) - read(state, &key));
                state.iter_mut().zip(&key).for_each(|(each, key)| *each += key * change);
                expected.push(read(state, &query) / (key_size as f64).sqrt());
            }
        }
        let make: Maker = &|executor, rig, rows, state| Op::GatedDelta {
            out: rig.output(rows.len(), values),
            x: rig.input(&taken(&x, rows), width),
            state,
            gates: rig.input(&taken(&gates, rows), 2 * num_value_heads),
            log_rates: executor.add_vector(log_rates.clone()),
            step_bias: executor.add_vector(step_bias.clone()),
            heads,
        };
        check(make, &expected, heads);
    }
}
