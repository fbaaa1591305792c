//! Times matrix products and attention on one thread, on every instruction set present.
//!
//! `cargo bench -p snugllm-cpu -- WORD...` keeps the cases whose names hold every word. Operands
//! stay in cache, so this measures the tiles and not the RAM. Each count of rows has code of its
//! own, and a jump along a line shows one whose sums have fallen out of the registers.

use std::time::Duration;

use snugllm_cpu::program::{Op, Projection};
use snugllm_cpu::{Batch, Executor, Format, Isa, Kind, KvGroup, KvType, ScaleType};

#[allow(dead_code)] // The rig also checks results.
#[path = "../tests/kernels/rig.rs"]
mod rig;
use rig::{Random, Rig, executor};

const SPELL: Duration = Duration::from_millis(20);
const ROWS: [usize; 10] = [1, 2, 3, 4, 5, 6, 7, 8, 16, 64];

/// The weights are all zero, which no kernel's speed depends on.
fn linear(isa: Isa, kind: Kind, rows: usize) -> Duration {
    let (mut executor, mut rig) = (executor(isa, 1, &[]), Rig::default());
    let format = Format { group_size: 64, scale_type: ScaleType::F16, ..Format::dense(kind) };
    let matrix = executor.add_matrix(format, [512, 576], None).unwrap();
    let op = Op::Linear {
        out: rig.output(rows, 512),
        x: rig.input(&Random(1).floats(rows * 576), 576),
        parts: vec![Projection { matrix, bias: None }],
        activation: None,
        scale: 1.0,
    };
    fastest(rig, &mut executor, op, Batch::default())
}

/// The last `tokens` of 1,024, with three query heads to each of three KV heads.
fn attention(isa: Isa, kind: KvType, tokens: usize) -> Duration {
    let group = KvGroup {
        kind,
        num_layers: 1,
        num_heads: 3,
        head_size: 64,
        block_size: 16,
        num_blocks: 64,
        window: None,
        cross_tokens: None,
    };
    let (mut executor, mut rig) = (executor(isa, 1, &[group]), Rig::default());
    let positions: Vec<_> = (1024 - tokens as i32..1024).collect();
    let batch = Batch {
        positions: &positions,
        last_visible: &positions,
        query_starts: &[0, tokens as i32],
        block_tables: &[&Vec::from_iter(0..64)],
    };
    let op = Op::PagedAttention {
        out: rig.output(tokens, 576),
        queries: rig.input(&Random(1).floats(tokens * 576), 576),
        group: 0,
        layer: 0,
        scale: 0.125,
        sinks: None,
        rows: None,
    };
    fastest(rig, &mut executor, op, batch)
}

fn fastest(rig: Rig, executor: &mut Executor, op: Op, batch: Batch) -> Duration {
    let (mut spent, mut best) = (Duration::ZERO, Duration::MAX);
    let again = |took| {
        (spent, best) = (spent + took, best.min(took));
        spent < SPELL
    };
    rig.repeat(executor, &[op], batch, again).unwrap();
    best
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let report = |name: String, time: &dyn Fn(usize) -> Duration| {
        if words.iter().all(|word| name.contains(word)) {
            let cells = ROWS.map(|rows| format!("{:8.1}", time(rows).as_secs_f64() * 1e6));
            println!("{name:36}{}", cells.concat());
        }
    };
    println!("{:36}{}", "µs, by rows", ROWS.map(|rows| format!("{rows:8}")).concat());
    for kind in Kind::ALL {
        for isa in Isa::available() {
            report(format!("linear {kind:?} {}", isa.name()), &|rows| linear(isa, kind, rows));
        }
    }
    for kind in [KvType::F32, KvType::F16, KvType::Bf16, KvType::Fp8E4m3, KvType::Int8] {
        for isa in Isa::available() {
            report(format!("attention {kind:?} {}", isa.name()), &|it| attention(isa, kind, it));
        }
    }
}
