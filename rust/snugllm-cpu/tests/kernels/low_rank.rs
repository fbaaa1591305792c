use snugllm_cpu::Precision::{self, F16, F32, I8};
use snugllm_cpu::program::Op;
use snugllm_cpu::{Adapter, Batch, Executor, Factors, Isa};

use crate::rig::{Random, Rig, assert_close, dot, executor};

const INPUTS: usize = 83;
const WIDTHS: [usize; 3] = [40, 7, 33];
const WIDTH: usize = 80;
/// For each slot and site. Rank 0 leaves the site out.
const RANKS: [[usize; 3]; 2] = [[16, 0, 5], [1, 35, 512]];

fn factors(slot: usize, site: usize) -> (Vec<f32>, Vec<f32>) {
    let (mut random, rank) = (Random((3 * slot + site) as u64), RANKS[slot][site]);
    // These are far below f16's normal numbers.
    let mut up: Vec<_> = random.floats(WIDTHS[site] * rank).iter().map(|x| x * 1e-7).collect();
    // An output that training never reached.
    up[..rank].fill(0.0);
    (random.floats(rank * INPUTS), up)
}

fn adapted(isa: Isa, num_threads: usize, precision: Precision) -> Executor {
    let mut executor = executor(isa, num_threads, &[]);
    for (slot, ranks) in RANKS.iter().enumerate() {
        let mut adapter = Adapter::new(3, 1 << 20, precision).unwrap();
        for (site, &rank) in ranks.iter().enumerate().filter(|(_, rank)| **rank > 0) {
            let (down, up) = factors(slot, site);
            adapter.add(site, Factors { rank, down: &down, up: &up, scale: 1e6 }).unwrap();
        }
        executor.set_adapter(slot + 1, Some(adapter));
    }
    executor
}

fn run(executor: &mut Executor, x: &[f32], slots: &[i32]) -> snugllm_cpu::Result<Vec<f32>> {
    let mut rig = Rig::default();
    let op = Op::LowRank {
        out: rig.filled_output(&vec![0.5; slots.len() * WIDTH], WIDTH),
        x: rig.input(x, INPUTS),
        sites: WIDTHS.into_iter().enumerate().collect(),
        slots: rig.indices(slots, 1),
        picks: None,
        activation: None,
    };
    rig.try_run(executor, &[op], Batch::default())
}

fn naive(x: &[f32], slot: i32) -> Vec<f64> {
    let mut out = Vec::new();
    for (site, width) in WIDTHS.into_iter().enumerate() {
        if slot == 0 || RANKS[slot as usize - 1][site] == 0 {
            out.extend(vec![0.5; width]);
            continue;
        }
        let (down, up) = factors(slot as usize - 1, site);
        let x: Vec<_> = x.iter().map(|&x| f64::from(x)).collect();
        let narrow: Vec<_> = down.chunks(INPUTS).map(|row| dot(row, &x)).collect();
        out.extend(up.chunks(narrow.len()).map(|row| 0.5 + 1e6 * dot(row, &narrow)));
    }
    out
}

#[test]
fn each_row_gets_its_own_adapter_with_the_same_bits_as_alone() {
    let mut random = Random(7);
    let slots: Vec<_> = (0..61).map(|_| random.below(3) as i32).collect();
    let x = random.floats(slots.len() * INPUTS);
    let rows = || x.chunks(INPUTS).zip(&slots);
    let expected: Vec<_> = rows().flat_map(|(x, &slot)| naive(x, slot)).collect();
    for isa in Isa::available() {
        // A byte rounds these uniform values twenty times as coarsely as an f16.
        for (precision, tolerance) in [(F32, 2e-5), (F16, 4e-3), (I8, 8e-2)] {
            let together = run(&mut adapted(isa, 2, precision), &x, &slots).unwrap();
            assert_close(&together, &expected, tolerance, (isa.name(), precision));
            let mut single = adapted(isa, 1, precision);
            assert_eq!(run(&mut single, &x, &slots).unwrap(), together);
            let alone = rows().flat_map(|(x, &slot)| run(&mut single, x, &[slot]).unwrap());
            assert_eq!(alone.collect::<Vec<_>>(), together);
        }
    }
}

#[test]
fn an_empty_slot_and_factors_of_another_shape_are_refused() {
    let mut executor = adapted(Isa::best(), 1, F32);
    assert!(run(&mut executor, &[0.0; INPUTS], &[3]).is_err());
    assert!(run(&mut executor, &[0.0; INPUTS], &[-1]).is_err());
    let mut adapter = Adapter::new(3, 4096, F32).unwrap();
    adapter.add(0, Factors { rank: 1, down: &[0.0; 9], up: &[0.0; 40], scale: 1.0 }).unwrap();
    assert!(adapter.add(1, Factors { rank: 1, down: &[0.0; 99], up: &[0.0], scale: 1.0 }).is_err());
    executor.set_adapter(1, Some(adapter));
    assert!(run(&mut executor, &[0.0; INPUTS], &[1]).is_err());
}
