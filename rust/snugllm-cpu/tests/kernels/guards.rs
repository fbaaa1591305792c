//! Whatever would reach outside a buffer is refused.

use snugllm_cpu::program::{Op, Projection, Value};
use snugllm_cpu::{Batch, Format, Isa, Kind, KvGroup, KvType, Slab};

use crate::rig::{Rig, executor};

const GROUP: KvGroup = KvGroup {
    kind: KvType::F16,
    num_layers: 1,
    num_heads: 1,
    head_size: 4,
    block_size: 16,
    num_blocks: 2,
    window: None,
    cross_tokens: None,
};

/// The error from an op over an output and an input, both `[1, 4]`.
fn refusal(batch: Batch, op: impl Fn(&mut Rig, Value, Value) -> Op) -> String {
    let (mut executor, mut rig) = (executor(Isa::best(), 1, &[GROUP]), Rig::default());
    executor.add_matrix(Format::dense(Kind::F32), [4, 5], None).unwrap();
    let (out, x) = (rig.output(1, 4), rig.input(&[0.0; 4], 4));
    let op = op(&mut rig, out, x);
    rig.try_run(&mut executor, &[op], batch).unwrap_err().to_string()
}

#[test]
fn malformed_ops() {
    let refusal = |op: &dyn Fn(&mut Rig, Value, Value) -> Op| refusal(Batch::default(), op);
    let linear = |out, x, matrix| Op::Linear {
        out,
        x,
        parts: vec![Projection { matrix, bias: None }],
        activation: None,
        scale: 1.0,
    };
    let add = |out, x| Op::Add { out, residual: x, x, scale: 1.0, weight: None };
    assert!(refusal(&|_, out, x| linear(out, x, 0)).contains("5 inputs"));
    assert!(refusal(&|_, out, x| linear(out, x, 1)).contains("no matrix 1"));
    assert!(refusal(&|_, out, x| add(out, Value { start: 4, ..x })).contains("overruns"));
    assert!(refusal(&|_, _, x| add(x, x)).contains("overlaps"));
    assert!(refusal(&|rig, out, _| add(out, rig.temporary(2, 4))).contains("row count"));
    assert!(refusal(&|_, out, x| Op::Exchange { out, x }).contains("other ranks"));
    assert!(
        refusal(&|rig, out, x| Op::TakeRows { out, x, indices: rig.indices(&[1], 1) })
            .contains("index 1")
    );
    assert!(
        refusal(&|rig, x, rows| Op::PutRows { x, rows, indices: rig.indices(&[-1], 1) })
            .contains("index -1")
    );
    for slot in [-1, 32] {
        let error = refusal(&|rig, _, x| Op::WriteKv {
            keys: x,
            values: x,
            slots: rig.indices(&[slot], 1),
            group: 0,
            layer: 0,
        });
        assert!(error.contains("outside the KV cache"));
    }
}

#[test]
fn two_rows_cannot_share_a_slot() {
    // The first and the last row would go to different threads.
    let (mut executor, mut rig) = (executor(Isa::best(), 2, &[GROUP]), Rig::default());
    let x = rig.input(&[0.0; 4 * 20], 4);
    let slots = rig.indices(&Vec::from_iter((3..22).chain([3])), 1);
    let op = Op::WriteKv { keys: x, values: x, slots, group: 0, layer: 0 };
    let error = rig.try_run(&mut executor, &[op], Batch::default()).unwrap_err().to_string();
    assert!(error.contains("two rows write to KV slot 3"), "{error}");
    assert_eq!(executor.usage().kv_cache_bytes, 0);
}

#[test]
fn block_tables_must_hold_what_is_seen() {
    for (position, table) in [(16, &[0][..]), (16, &[0, -1]), (0, &[2]), (0, &[])] {
        let batch = Batch {
            positions: &[position],
            last_visible: &[position],
            query_starts: &[0, 1],
            block_tables: &[table],
        };
        let error = refusal(batch, |_, out, queries| Op::PagedAttention {
            out,
            queries,
            group: 0,
            layer: 0,
            scale: 1.0,
            sinks: None,
            rows: None,
        });
        assert!(error.contains("has no blocks"), "{error}");
    }
}

#[test]
fn slabs_must_fit_their_matrix() {
    let mut executor = executor(Isa::best(), 1, &[]);
    let matrix = executor.add_matrix(Format::dense(Kind::Int8), [17, 2], None).unwrap();
    let good = Slab { first_row: 16, values: &[0; 2], scales: &[1.0], ..Slab::default() };
    executor.write_rows(matrix, good).unwrap();
    for bad in [
        Slab { first_row: 0, ..good },
        Slab { first_row: 32, ..good },
        Slab { values: &[0; 3], ..good },
        Slab { scales: &[], ..good },
        Slab { zeros: &[1.0], ..good },
    ] {
        assert!(executor.write_rows(matrix, bad).is_err());
    }
    assert!(executor.add_matrix(Format::dense(Kind::F32), [1 << 20, 1 << 10], None).is_err());
}
