//! No argument and no order of calls may panic, and a refused call changes nothing.

use fastrand::Rng;
use snugllm_core::{
    Attention, Digest, Error, KvGroup, MediaItem, Request, Scheduler, SchedulerConfig,
};

/// Mostly near `usual`, and sometimes at an edge.
fn size(rng: &mut Rng, usual: usize) -> usize {
    let edges = [0, 1, i32::MAX as usize, u32::MAX as usize, usize::MAX];
    edges.get(rng.usize(..50)).copied().unwrap_or(usual + rng.usize(..3))
}

fn any_config(rng: &mut Rng) -> SchedulerConfig {
    let group = |_| {
        let kinds =
            [Attention::Full, Attention::Window(size(rng, 3)), Attention::Cross(rng.usize(..5))];
        let attention = kinds[rng.usize(..3)];
        attention.blocks_needed(size(rng, 4), size(rng, 4), size(rng, 4), size(rng, 4));
        let mut group = KvGroup::new(attention, size(rng, 8));
        group.max_cached_blocks = size(rng, 2);
        group
    };
    let groups = (0..2).map(group).collect::<Vec<_>>()[..rng.usize(..=2)].to_vec();
    let mut config = SchedulerConfig::new(groups, size(rng, 2), size(rng, 12));
    config.max_num_seqs = size(rng, 2);
    config.max_num_batched_tokens = size(rng, 11);
    config.chunked_prefill = rng.bool();
    config.encoder_cache_rows = size(rng, 3);
    config.num_position_axes = size(rng, 1);
    config
}

fn any_request(rng: &mut Rng) -> Request {
    let prompt: Vec<_> = (0..rng.usize(..8)).map(|_| size(rng, 0) as u32).collect();
    let mut request = Request::new(rng.u64(..5), prompt.clone(), size(rng, 3));
    request.score_prompt = rng.bool();
    request.cross_key = rng.bool().then_some(Digest([0; 32]));
    request.rotary_positions = (rng.u8(..4) == 0).then_some(prompt);
    for _ in 0..rng.usize(..3) {
        let spans = (0..rng.usize(..3)).map(|index| size(rng, 3 * index)..size(rng, 3 * index + 2));
        let mut item = MediaItem::new(Digest([0; 32]), spans);
        item.bidirectional = rng.bool();
        request.media.push(item);
    }
    request
}

#[test]
fn arbitrary_calls_never_panic() {
    let mut num_batches = 0;
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let Ok(mut scheduler) = Scheduler::new(any_config(&mut rng)) else { continue };
        for _ in 0..150 {
            let before = (scheduler.stats(), scheduler.num_in_flight());
            let time = [0.0, -1.0, 7.0, f64::NAN, f64::INFINITY][rng.usize(..5)];
            let mut refused = false;
            match rng.u8(..30) {
                0 => scheduler.restart(),
                1 => _ = scheduler.abort(rng.u64(..5)),
                2 => _ = scheduler.abort_media(&Digest([0; 32])),
                3 => _ = scheduler.release_idle(time),
                4 => _ = scheduler.reset_prefix_cache(),
                5..10 => num_batches += scheduler.schedule().into_iter().flatten().count(),
                10..20 => refused = scheduler.add(any_request(&mut rng)).is_err(),
                _ => {
                    let samples = vec![Some(size(&mut rng, 0) as u32); rng.usize(..3)];
                    refused = scheduler.update(&samples, time).is_err();
                }
            }
            assert!(!refused || before == (scheduler.stats(), scheduler.num_in_flight()));
        }
    }
    assert!(num_batches > 1000, "{num_batches}");
}

#[test]
fn a_misplaced_call_is_named() {
    let groups = vec![KvGroup::new(Attention::Full, 8)];
    let mut scheduler = Scheduler::new(SchedulerConfig::new(groups, 4, 32)).unwrap();
    assert!(matches!(scheduler.update(&[], 0.0), Err(Error::InvalidUpdate(_))));
    scheduler.add(Request::new(5, vec![1], 9)).unwrap();
    assert_eq!(scheduler.add(Request::new(5, vec![2], 9)), Err(Error::DuplicateSequence(5)));
    for _ in 0..2 {
        scheduler.schedule().unwrap().unwrap();
    }
    assert_eq!(scheduler.schedule(), Err(Error::TooManyInFlight));
}
