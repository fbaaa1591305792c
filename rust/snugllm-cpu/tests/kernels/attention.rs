use std::ops::Range;

use half::{bf16, f16};
use snugllm_cpu::program::Op;
use snugllm_cpu::{Batch, Executor, Isa, KvGroup, KvType};

use crate::rig::{Random, Rig, assert_close, dot, executor, fp8};

const SCALE: f32 = 0.7;
const KINDS: [KvType; 6] =
    [KvType::F32, KvType::F16, KvType::Bf16, KvType::Fp8E4m3, KvType::Fp8E5m2, KvType::Int8];

/// What one head becomes in the cache.
fn stored(kind: KvType, head: &[f32]) -> Vec<f64> {
    let nearest = |x: f32, mantissa_bits: i32, last: u8| {
        let miss = |code: u8| ((fp8(code, mantissa_bits) - f64::from(x.abs())).abs(), code % 2);
        let code = (0..=last).min_by(|&a, &b| miss(a).partial_cmp(&miss(b)).unwrap()).unwrap();
        fp8(code, mantissa_bits).copysign(x.into())
    };
    let scale = head.iter().fold(1e-30, |size, x| x.abs().max(size)) / 127.0;
    let round = |&x: &f32| match kind {
        KvType::F32 => x.into(),
        KvType::F16 => f16::from_f32(x.clamp(-65504.0, 65504.0)).into(),
        KvType::Bf16 => bf16::from_f32(x).into(),
        KvType::Fp8E4m3 => nearest(x, 3, 0x7E),
        KvType::Fp8E5m2 => nearest(x, 2, 0x7B),
        KvType::Int8 => ((x * (1.0 / scale)).round_ties_even() * scale).into(),
    };
    head.iter().map(round).collect()
}

/// One sequence's queries, keys and values.
struct Sequence {
    group: KvGroup,
    sharing: usize,
    len: usize,
    /// Tokens that see all of each other.
    span: Range<usize>,
    tensors: [Vec<f32>; 3],
    sinks: Option<Vec<f32>>,
}

impl Sequence {
    fn new(group: KvGroup, sharing: usize, len: usize, span: Range<usize>) -> Self {
        let (mut random, width) = (Random(len as u64), group.num_heads * group.head_size);
        Self {
            group,
            sharing,
            len,
            span,
            sinks: None,
            tensors: [sharing, 1, 1].map(|heads| random.floats(len * heads * width)),
        }
    }

    fn last_visible(&self, position: usize) -> usize {
        if self.span.contains(&position) { self.span.end - 1 } else { position }
    }

    fn naive(&self, seen: impl Fn(usize) -> Range<usize>) -> Vec<f64> {
        let KvGroup { kind, num_heads, head_size, .. } = self.group;
        let [keys, values] = [1, 2].map(|index| {
            self.tensors[index].chunks(head_size).map(|head| stored(kind, head)).collect::<Vec<_>>()
        });
        let mut out = Vec::new();
        for (index, query) in self.tensors[0].chunks(head_size).enumerate() {
            let (token, head) =
                (index / self.sharing / num_heads, index / self.sharing % num_heads);
            let sink = self.sinks.as_ref().map(|sinks| f64::from(sinks[index % sinks.len()]));
            let (mut sums, mut total) = (vec![0.0; head_size], sink.map_or(0.0, f64::exp));
            for key in seen(token) {
                let weight = (dot(query, &keys[key * num_heads + head]) * f64::from(SCALE)).exp();
                sums.iter_mut()
                    .zip(&values[key * num_heads + head])
                    .for_each(|(sum, value)| *sum += weight * value);
                total += weight;
            }
            out.extend(sums.iter().map(|sum| sum / total));
        }
        out
    }

    fn expected(&self) -> Vec<f64> {
        let KvGroup { window, cross_tokens, .. } = self.group;
        self.naive(|token| match cross_tokens {
            Some(count) => 0..count,
            None => {
                (token + 1).saturating_sub(window.unwrap_or(usize::MAX))
                    ..self.last_visible(token) + 1
            }
        })
    }
}

/// Runs a step over runs of several sequences. Their blocks interleave, from the end backwards.
fn step(executor: &mut Executor, runs: &[(&Sequence, Range<usize>)]) -> Vec<f32> {
    step_for(executor, runs, None)
}

/// Every row's keys are written, but only the `chosen` rows attend.
fn step_for(
    executor: &mut Executor,
    runs: &[(&Sequence, Range<usize>)],
    chosen: Option<&[i32]>,
) -> Vec<f32> {
    let KvGroup { block_size, num_blocks, num_heads, head_size, window, .. } = runs[0].0.group;
    let (mut positions, mut last_visible, mut slots, mut table) = (vec![], vec![], vec![], vec![]);
    let (mut query_starts, mut tensors) = (vec![0], [vec![], vec![], vec![]]);
    for (number, (sequence, tokens)) in runs.iter().enumerate() {
        let block = |index: usize| num_blocks - 1 - 2 * index - number;
        let first_held =
            (tokens.start + 1).saturating_sub(window.unwrap_or(usize::MAX)) / block_size;
        let held = first_held..tokens.end.div_ceil(block_size);
        table.extend(
            (0..num_blocks / 2)
                .map(|index| if held.contains(&index) { block(index) as i32 } else { -1 }),
        );
        for token in tokens.clone() {
            positions.push(token as i32);
            last_visible.push(sequence.last_visible(token) as i32);
            slots.push((block(token / block_size) * block_size + token % block_size) as i32);
        }
        query_starts.push(positions.len() as i32);
        for (all, own) in tensors.iter_mut().zip(&sequence.tensors) {
            let width = own.len() / sequence.len;
            all.extend(&own[tokens.start * width..tokens.end * width]);
        }
    }
    let (mut rig, rows) = (Rig::default(), positions.len());
    let width = runs[0].0.sharing * num_heads * head_size;
    let [keys, values] = [1, 2].map(|index| rig.input(&tensors[index], num_heads * head_size));
    if let Some(chosen) = chosen {
        let picked = chosen.iter().flat_map(|&row| &tensors[0][row as usize * width..][..width]);
        tensors[0] = picked.copied().collect();
    }
    let queries = rig.input(&tensors[0], width);
    let out = rig.output(chosen.map_or(rows, <[i32]>::len), width);
    let sinks = runs[0].0.sinks.clone().map(|sinks| executor.add_vector(sinks));
    let rows = chosen.map(|chosen| rig.indices(chosen, 1));
    let ops = [
        Op::WriteKv { keys, values, slots: rig.indices(&slots, 1), group: 0, layer: 1 },
        Op::PagedAttention { out, queries, group: 0, layer: 1, scale: SCALE, sinks, rows },
    ];
    let batch = Batch {
        positions: &positions,
        last_visible: &last_visible,
        query_starts: &query_starts,
        block_tables: &table.chunks(table.len() / runs.len()).collect::<Vec<_>>(),
    };
    rig.try_run(executor, &ops, batch).unwrap()
}

fn group(kind: KvType, num_heads: usize, head_size: usize) -> KvGroup {
    KvGroup {
        kind,
        num_layers: 2,
        num_heads,
        head_size,
        block_size: 16,
        num_blocks: 80,
        window: None,
        cross_tokens: None,
    }
}

/// The whole prompt matches the naive result, and chunks, down to single tokens, give its bits.
fn check(sequence: &Sequence) {
    let (group, len) = (sequence.group, sequence.len);
    let other = Sequence::new(group, sequence.sharing, 5, 0..0);
    let (expected, other) =
        (sequence.expected(), Sequence { sinks: sequence.sinks.clone(), ..other });
    let width = expected.len() / len;
    for isa in Isa::available() {
        let whole = step(&mut executor(isa, 1, &[group]), &[(sequence, 0..len), (&other, 0..5)]);
        assert_close(&whole[..len * width], &expected, 5e-5, (isa, group));
        assert_close(&whole[len * width..], &other.expected(), 5e-5, (isa, group));

        let mut threaded = executor(isa, 3, &[group]);
        // Stale NaNs in the blocks must stay hidden.
        let mut stale = Sequence::new(group, sequence.sharing, len, 0..0);
        stale.tensors.iter_mut().for_each(|tensor| tensor.fill(f32::NAN));
        step(&mut threaded, &[(&stale, 0..len)]);
        for bounds in [0, 1, 3, 4, 21, len - 11, len - 6, len - 3, len - 1, len].windows(2) {
            let chunk = step(&mut threaded, &[(sequence, bounds[0]..bounds[1])]);
            assert_eq!(
                chunk,
                whole[bounds[0] * width..bounds[1] * width],
                "{isa:?} {group:?} {bounds:?}"
            );
        }
    }
}

#[test]
fn every_kv_type() {
    for kind in KINDS {
        check(&Sequence::new(group(kind, 2, 24), 1, 270, 0..0));
    }
}

#[test]
fn shared_heads_and_odd_sizes() {
    for (num_heads, head_size, sharing, len) in
        [(1, 8, 3, 530), (3, 64, 2, 40), (1, 72, 7, 40), (1, 512, 16, 40), (1, 6, 53, 40)]
    {
        check(&Sequence::new(group(KvType::F16, num_heads, head_size), sharing, len, 0..0));
    }
}

#[test]
fn windows_and_image_spans() {
    for window in [None, Some(1), Some(37), Some(260)] {
        let group = KvGroup { window, block_size: 32, ..group(KvType::Int8, 1, 16) };
        check(&Sequence::new(group, 2, 330, 230..290));
    }
}

#[test]
fn a_sink_counts_once_however_many_chunks_there_are() {
    for window in [None, Some(9)] {
        let group = KvGroup { window, ..group(KvType::F16, 2, 8) };
        let sinks = Some(vec![5.0, -200.0, 0.5, 200.0]);
        check(&Sequence { sinks, ..Sequence::new(group, 2, 530, 0..0) });
    }
}

#[test]
fn chosen_rows_have_the_bits_that_they_have_among_all() {
    let chosen = [299, 319, 0, 1, 280, 300, 301, 299];
    for window in [None, Some(9)] {
        let group = KvGroup { window, ..group(KvType::F16, 2, 8) };
        let [first, second] = [300, 20].map(|len| Sequence::new(group, 2, len, 0..0));
        let runs = [(&first, 0..300), (&second, 0..20)];
        let mut executor = executor(Isa::best(), 2, &[group]);
        let all = step(&mut executor, &runs);
        let expected = chosen.map(|row| &all[row as usize * 32..][..32]).concat();
        assert_eq!(step_for(&mut executor, &runs, Some(&chosen)), expected);
    }
}

#[test]
fn cross_attention_sees_every_key() {
    let group = KvGroup { cross_tokens: Some(45), ..group(KvType::F16, 2, 16) };
    let sequence = Sequence::new(group, 1, 45, 0..0);
    for isa in Isa::available() {
        assert_close(
            &step(&mut executor(isa, 2, &[group]), &[(&sequence, 0..45)]),
            &sequence.expected(),
            5e-5,
            isa,
        );
    }
}

#[test]
fn values_round_to_the_nearest_and_saturate() {
    let ties = (0..0x7B)
        .flat_map(|code| [2, 3].map(|bits| (fp8(code, bits) + fp8(code + 1, bits)) as f32 / 2.0));
    let mut values: Vec<_> = ties.chain([0.0, -1e-9, 449.0, -470.0, 6e4, -7e4, 1e9]).collect();
    values.resize(256, -0.3);
    for isa in Isa::available() {
        for kind in KINDS {
            let mut sequence = Sequence::new(group(kind, 1, 256), 1, 1, 0..0);
            sequence.tensors[2] = values.clone();
            let out = step(&mut executor(isa, 1, &[sequence.group]), &[(&sequence, 0..1)]);
            assert_close(&out, &stored(kind, &values), 0.0, (isa, kind));
        }
    }
}

/// Attention within the segments between `offsets`, which need not start at the first token.
fn encode(executor: &mut Executor, sequence: &Sequence, offsets: &[i32]) -> Vec<f32> {
    let KvGroup { num_heads, head_size, .. } = sequence.group;
    let (mut rig, width) = (Rig::default(), num_heads * head_size);
    let (first, end) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
    let [queries, keys, values] =
        sequence.tensors.each_ref().map(|all| rig.input(&all[first * width..end * width], width));
    let out = rig.output(end - first, width);
    let segments = rig.indices(&Vec::from_iter(offsets.iter().map(|at| at - offsets[0])), 1);
    rig.run(
        executor,
        Op::Attention {
            out,
            queries,
            keys,
            values,
            segments,
            head_size,
            scale: SCALE,
            reach: [None; 2],
        },
    )
}

#[test]
fn a_segment_has_the_same_bits_packed_as_alone() {
    let sequence = Sequence::new(group(KvType::F32, 2, 20), 1, 400, 0..0);
    let single_rows: Vec<_> = (0..=40).collect();
    for isa in Isa::available() {
        let (mut alone, mut threaded) = (executor(isa, 1, &[]), executor(isa, 3, &[]));
        for offsets in [&[0, 5, 5, 42, 330, 333, 400][..], &[0, 240, 304], &single_rows] {
            let each = offsets.windows(2).flat_map(|bounds| encode(&mut alone, &sequence, bounds));
            let same = each.eq(encode(&mut threaded, &sequence, offsets));
            assert!(same, "{isa:?} {offsets:?}");
        }
    }
}

#[test]
fn encoders_attend_within_segments() {
    let offsets = [0, 1, 1, 20, 290, 301];
    let sequence = Sequence::new(group(KvType::F32, 2, 20), 1, 301, 0..0);
    let expected = sequence.naive(|token| {
        let next = offsets.partition_point(|&offset| offset as usize <= token);
        offsets[next - 1] as usize..offsets[next] as usize
    });
    for isa in Isa::available() {
        assert_close(
            &encode(&mut executor(isa, 2, &[]), &sequence, &offsets),
            &expected,
            5e-5,
            isa,
        );
    }
}

#[test]
fn releasing_blocks_spares_their_neighbours() {
    let group = group(KvType::F16, 3, 24);
    let (kept, dropped) = (Sequence::new(group, 1, 100, 0..0), Sequence::new(group, 1, 90, 0..0));
    let mut executor = executor(Isa::best(), 1, &[group]);
    let before = step(&mut executor, &[(&kept, 0..100), (&dropped, 0..90)]);
    let block_bytes = 16 * 2 * 2 * 3 * 24 * 2;
    assert_eq!(executor.usage().kv_cache_bytes, 13 * block_bytes);
    executor.release_blocks(0, &[68, 70, 72, 74, 76, 78]).unwrap();
    assert_eq!(executor.usage().kv_cache_bytes, 7 * block_bytes);
    assert_eq!(step(&mut executor, &[(&kept, 99..100)]), before[99 * 72..100 * 72]);
}
