//! The cost of one `schedule_in_place` and one `update` with 256 sequences decoding.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use snugllm_core::{Attention, KvGroup, Request, Scheduler, SchedulerConfig};

const NUM_SEQS: usize = 256;
/// The sequences start afresh after this many, so that their lengths stay near the stated one.
const NUM_STEPS: u64 = 256;

fn step(scheduler: &mut Scheduler) -> usize {
    let batch = black_box(scheduler.schedule_in_place().unwrap().unwrap());
    let num_samples = batch.sample_rows.len();
    scheduler.update(&[Some(1); NUM_SEQS][..num_samples], 0.0).unwrap();
    num_samples
}

fn prefilled(kinds: &[Attention], prompt_len: usize) -> Scheduler {
    let groups = kinds.iter().map(|&kind| KvGroup::new(kind, 1 << 20)).collect();
    let mut config = SchedulerConfig::new(groups, 16, 1 << 16);
    config.max_num_batched_tokens = 1 << 16;
    let mut scheduler = Scheduler::new(config).unwrap();
    for id in 0..NUM_SEQS {
        let prompt = vec![id as u32; prompt_len + id % 16];
        scheduler.add(Request::new(id as u64, prompt, 1000)).unwrap();
    }
    while step(&mut scheduler) < NUM_SEQS {}
    scheduler
}

fn decode(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("256 sequences");
    group.sample_size(20).warm_up_time(Duration::from_millis(500));
    group.measurement_time(Duration::from_secs(3));
    for (name, kinds, prompt_len) in [
        ("512 tokens", &[Attention::Full][..], 512),
        ("4096 tokens", &[Attention::Full], 4096),
        ("2048 tokens, full and window", &[Attention::Full, Attention::Window(1024)], 2048),
    ] {
        let time = |num_steps: u64| {
            let mut scheduler = prefilled(kinds, prompt_len);
            let start = Instant::now();
            (0..num_steps).for_each(|_| assert_eq!(step(&mut scheduler), NUM_SEQS));
            start.elapsed()
        };
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|total| {
                let starts = (0..total).step_by(NUM_STEPS as usize);
                starts.map(|start| time(NUM_STEPS.min(total - start))).sum()
            });
        });
    }
}

criterion_group!(benches, decode);
criterion_main!(benches);
