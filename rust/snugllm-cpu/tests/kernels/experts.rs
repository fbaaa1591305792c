use snugllm_cpu::program::{Clamp, Expert, Op, Projection, Scoring};
use snugllm_cpu::{Activation, Batch, Executor, Isa, Result};

use crate::linear::{add_matrix, cases, multiply};
use crate::rig::{Random, Rig, assert_close, executor};

const EXPERTS: usize = 7;
const TOP_K: usize = 3;
const WIDTH: usize = 83;
const INNER: usize = 37;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// Renormalises if given an `eps`. The vectors are the bias and the experts' scales.
fn route(
    logits: &[f32],
    scoring: Scoring,
    eps: Option<f32>,
    vectors: Option<[&[f32]; 2]>,
) -> Vec<f32> {
    let (mut executor, mut rig) = (executor(Isa::best(), 2, &[]), Rig::default());
    let [bias, expert_scales] =
        [0, 1].map(|at| vectors.map(|vectors| executor.add_vector(vectors[at].to_vec())));
    let (out, logits) = (rig.output(logits.len() / EXPERTS, 2 * TOP_K), rig.input(logits, EXPERTS));
    let (renormalise, eps) = (eps.is_some(), eps.unwrap_or(0.0));
    let op = Op::Route { out, logits, scoring, bias, renormalise, eps, scale: 2.5, expert_scales };
    rig.run(&mut executor, op)
}

#[test]
fn routes_match_the_naive_ones() {
    let mut random = Random(1);
    let (logits, bias, scales) =
        (random.floats(50 * EXPERTS), random.floats(EXPERTS), random.floats(EXPERTS));
    for scoring in [Scoring::Softmax, Scoring::Sigmoid] {
        for eps in [None, Some(0.0), Some(0.1)] {
            for vectors in [None, Some([&bias[..], &scales[..]])] {
                let mut expected = Vec::new();
                for row in logits.chunks(EXPERTS) {
                    let total: f64 = row.iter().map(|&x| f64::from(x).exp()).sum();
                    let score = |e: usize| match scoring {
                        Scoring::Softmax => f64::from(row[e]).exp() / total,
                        Scoring::Sigmoid => sigmoid(row[e].into()),
                    };
                    let merit = |e: usize| score(e) + vectors.map_or(0.0, |v| v[0][e].into());
                    let mut best: Vec<_> = (0..EXPERTS).collect();
                    best.sort_by(|&a, &b| merit(b).total_cmp(&merit(a)));
                    best.truncate(TOP_K);
                    let sum: f64 = best.iter().map(|&e| score(e)).sum();
                    let factor = 2.5 / eps.map_or(1.0, |eps| sum + f64::from(eps));
                    let own = |e: usize| vectors.map_or(1.0, |v| v[1][e].into());
                    expected.extend(best.iter().map(|&e| score(e) * factor * own(e)));
                    expected.extend(best.iter().map(|&e| e as f64));
                }
                let found = route(&logits, scoring, eps, vectors);
                assert_close(&found, &expected, 1e-6, (scoring, eps, vectors.is_some()));
            }
        }
    }
}

#[test]
fn a_tie_goes_to_the_lower_number_and_a_nan_comes_through() {
    let mut logits = [0.0, 900.0, 0.0, 0.0, 0.0, 900.0, 0.0];
    assert_eq!(route(&logits, Scoring::Softmax, Some(0.0), None), [1.25, 1.25, 0.0, 1.0, 5.0, 0.0]);
    logits[6] = f32::NAN;
    assert!(route(&logits, Scoring::Sigmoid, None, None)[0].is_nan());
}

/// From one matrix to the next, the format moves on by `step` cases.
fn add_experts(executor: &mut Executor, first_case: usize, step: usize) -> Vec<Expert> {
    let (cases, mut count) = (cases(), 0);
    let mut add = |shape: [usize; 2]| {
        count += 1;
        let case = cases[(first_case + count * step) % cases.len()];
        let matrix = add_matrix(executor, case, shape, count as u64).0;
        Projection { matrix, bias: Some(executor.add_vector(bias(matrix, shape[0]))) }
    };
    let shapes = [[INNER, WIDTH], [INNER, WIDTH], [WIDTH, INNER]];
    let all = (0..EXPERTS).map(|_| shapes.map(&mut add));
    all.map(|[gate, up, down]| Expert { gate, up, down }).collect()
}

fn bias(matrix: usize, len: usize) -> Vec<f32> {
    Random(matrix as u64).floats(len)
}

fn mix(
    executor: &mut Executor,
    (experts, first_expert): (&[Expert], usize),
    clamp: Option<Clamp>,
    x: &[f32],
    routes: &[f32],
) -> Result<Vec<f32>> {
    let mut rig = Rig::default();
    let out = rig.output(x.len() / WIDTH, WIDTH);
    let (x, routes) = (rig.input(x, WIDTH), rig.input(routes, 2 * TOP_K));
    let (experts, activation) = (experts.to_vec(), Activation::Silu);
    let op = Op::Experts { out, x, routes, experts, first_expert, activation, clamp };
    rig.try_run(executor, &[op], Batch::default())
}

/// Every row chooses expert 2, so that it has more rows than a wave. None chooses the last.
fn random_routes(rows: usize) -> Vec<f32> {
    let mut random = Random(3);
    let row = |_| {
        let experts = [3 + random.below(3), 2, random.below(2)].map(|expert| expert as f32);
        [random.floats(TOP_K), experts.to_vec()].concat()
    };
    (0..rows).flat_map(row).collect()
}

#[test]
fn a_row_has_the_same_bits_alone_and_among_others() {
    let (x, routes) = (Random(2).floats(300 * WIDTH), random_routes(300));
    for isa in Isa::available() {
        let clamp = Some(Clamp { limit: 0.8, slope: 1.7 });
        for (first_case, step, clamp) in [(0, 1, clamp), (2, 0, None), (11, 0, None), (16, 0, None)]
        {
            let (mut alone, mut threaded) = (executor(isa, 1, &[]), executor(isa, 3, &[]));
            let experts = add_experts(&mut alone, first_case, step);
            add_experts(&mut threaded, first_case, step);
            let whole = mix(&mut threaded, (&experts, 0), clamp, &x, &routes).unwrap();
            for (first, count) in [(0, 1), (299, 1), (150, 2), (20, 9)] {
                let rows = |all: &[f32]| {
                    all[first * all.len() / 300..][..count * all.len() / 300].to_vec()
                };
                let part = mix(&mut alone, (&experts, 0), clamp, &rows(&x), &rows(&routes));
                assert_eq!(part.unwrap(), rows(&whole), "{isa:?} {first_case} {first}");
            }
        }
    }
}

#[test]
fn experts_match_their_own_products_and_ranks_add_up() {
    let (x, routes) = (Random(2).floats(12 * WIDTH), random_routes(12));
    for clamp in [None, Some(Clamp { limit: 0.8, slope: 1.7 })] {
        let mut executor = executor(Isa::best(), 2, &[]);
        let experts = add_experts(&mut executor, 0, 1);
        let mut project = |Projection { matrix, .. }, x: &[f32], outputs: usize| -> Vec<f64> {
            let product = multiply(&mut executor, matrix, x, [outputs, x.len()]);
            product.iter().zip(bias(matrix, outputs)).map(|(y, bias)| f64::from(y + bias)).collect()
        };
        let gate = |(gate, up): (f64, f64)| match clamp {
            Some(_) => gate.min(0.8) * sigmoid(1.7 * gate.min(0.8)) * (up.clamp(-0.8, 0.8) + 1.0),
            None => gate * sigmoid(gate) * up,
        } as f32;
        let mut expected = vec![0.0; x.len()];
        for (row, (x, routes)) in x.chunks(WIDTH).zip(routes.chunks(2 * TOP_K)).enumerate() {
            for (&weight, &number) in routes[..TOP_K].iter().zip(&routes[TOP_K..]) {
                let expert = experts[number as usize];
                let (gates, ups) = (project(expert.gate, x, INNER), project(expert.up, x, INNER));
                let inner: Vec<_> = gates.into_iter().zip(ups).map(gate).collect();
                for (column, y) in project(expert.down, &inner, WIDTH).iter().enumerate() {
                    expected[row * WIDTH + column] += f64::from(weight) * y;
                }
            }
        }
        let mut run = |held| mix(&mut executor, held, clamp, &x, &routes).unwrap();
        assert_close(&run((&experts, 0)), &expected, 1e-4, clamp);
        let (low, high) = (run((&experts[..3], 0)), run((&experts[3..], 3)));
        let sum: Vec<_> = low.iter().zip(high).map(|(low, high)| low + high).collect();
        assert_close(&sum, &expected, 1e-4, clamp);
    }
}

#[test]
fn stray_numbers_add_nothing_and_unfit_matrices_are_refused() {
    let mut executor = executor(Isa::best(), 2, &[]);
    let (mut experts, x) = (add_experts(&mut executor, 0, 0), [1.0; WIDTH]);
    let routes = [1.0, 1.0, 1.0, 7.0, 1e30, f32::INFINITY];
    assert_eq!(mix(&mut executor, (&experts, 0), None, &x, &routes).unwrap(), [0.0; WIDTH]);
    experts[4].down = experts[4].up;
    assert!(mix(&mut executor, (&experts, 0), None, &x, &routes).is_err());
}
