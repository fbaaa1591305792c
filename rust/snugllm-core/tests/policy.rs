//! Who runs when, and how little memory that takes. `simulation` checks that results are right.

use snugllm_core::{
    Attention, Batch, Digest, KvGroup, LONG_POSITIONS, MediaItem, Request, Scheduler,
    SchedulerConfig,
};

/// Blocks of 4 tokens, steps of 16 and at most 4 sequences, unless `adjust` says otherwise.
fn scheduler(num_blocks: usize, adjust: impl FnOnce(&mut SchedulerConfig)) -> Scheduler {
    let mut config = SchedulerConfig::new(vec![KvGroup::new(Attention::Full, num_blocks)], 4, 1000);
    config.max_num_seqs = 4;
    config.max_num_batched_tokens = 16;
    config.encoder_cache_rows = 16;
    adjust(&mut config);
    Scheduler::new(config).unwrap()
}

/// Its prompt shares nothing with that of another id.
fn request(id: u64, prompt_len: usize, max_tokens: usize) -> Request {
    Request::new(id, vec![id as u32; prompt_len], max_tokens)
}

fn step(scheduler: &mut Scheduler) -> Option<Batch> {
    let batch = scheduler.schedule().unwrap()?;
    scheduler.update(&vec![Some(0); batch.sample_rows.len()], 0.0).unwrap();
    Some(batch)
}

fn drain(scheduler: &mut Scheduler) -> Vec<Batch> {
    std::iter::from_fn(|| step(scheduler)).collect()
}

/// The next step's sequences, each with its number of rows.
fn chunks(scheduler: &mut Scheduler) -> Vec<(u64, i32)> {
    let batch = step(scheduler).unwrap();
    let lengths = batch.query_starts.windows(2).map(|bounds| bounds[1] - bounds[0]);
    batch.sequences.iter().copied().zip(lengths).collect()
}

fn num_rows(batches: &[Batch]) -> usize {
    batches.iter().map(|batch| batch.token_ids.len()).sum()
}

#[test]
fn a_sequence_that_grows_long_is_computed_again_and_shares_nothing_with_short_ones() {
    let mut scheduler = scheduler(64, |config| config.long_after = Some(10));
    let mut positions = |id, prompt_len, max_tokens| -> Vec<Vec<i32>> {
        scheduler.add(Request::new(id, vec![0; prompt_len], max_tokens)).unwrap();
        drain(&mut scheduler).into_iter().map(|batch| batch.rotary_positions).collect()
    };
    let long = |run: std::ops::Range<i32>| Vec::from_iter(run.map(|at| at + LONG_POSITIONS as i32));
    assert_eq!(positions(1, 9, 4), [Vec::from_iter(0..9), vec![9], long(0..11), long(11..12)]);
    assert_eq!(positions(2, 10, 1), [[8, 9]]);
    assert_eq!(positions(3, 11, 1), [long(8..11)]);
}

#[test]
fn a_prefill_takes_what_the_decodes_leave_even_with_a_higher_priority() {
    let mut scheduler = scheduler(64, |_| {});
    scheduler.add(request(1, 2, 9)).unwrap();
    step(&mut scheduler);
    let mut urgent = request(2, 40, 9);
    urgent.priority = -1;
    scheduler.add(urgent).unwrap();
    scheduler.add(request(3, 40, 9)).unwrap();
    assert_eq!(chunks(&mut scheduler), [(1, 1), (2, 15)]);
    assert_eq!(chunks(&mut scheduler), [(2, 15), (1, 1)]);
    assert_eq!(chunks(&mut scheduler), [(2, 10), (1, 1), (3, 5)]);
}

#[test]
fn a_prefill_beside_a_decode_is_held_to_the_mixed_limit() {
    let mut scheduler = scheduler(64, |config| config.mixed_prefill_tokens = Some(5));
    scheduler.add(request(1, 14, 3)).unwrap();
    scheduler.add(request(2, 9, 1)).unwrap();
    scheduler.add(request(3, 40, 1)).unwrap();
    assert_eq!(chunks(&mut scheduler), [(1, 14), (2, 2)]);
    assert_eq!(chunks(&mut scheduler), [(1, 1), (2, 5)]);
    assert_eq!(chunks(&mut scheduler), [(1, 1), (2, 2), (3, 3)]);
    assert_eq!(chunks(&mut scheduler), [(3, 16)]);
}

#[test]
fn a_prompt_or_span_that_needs_a_whole_step_gets_the_next_one() {
    for chunked in [true, false] {
        let mut scheduler = scheduler(64, |config| {
            config.chunked_prefill = chunked;
            config.max_model_len = 16;
        });
        scheduler.add(request(1, 1, 9)).unwrap();
        scheduler.add(request(2, 1, 9)).unwrap();
        let mut whole = request(3, 15, 1);
        if chunked {
            whole.media.push(MediaItem::new(Digest([0; 32]), Some(0..15)));
            whole.media[0].bidirectional = true;
        }
        scheduler.add(whole).unwrap();
        assert_eq!(chunks(&mut scheduler), [(1, 1), (2, 1)]);
        assert_eq!(chunks(&mut scheduler), [(1, 1), (3, 15)]);
        assert_eq!(chunks(&mut scheduler), [(1, 1), (2, 1)]);
    }
}

#[test]
fn a_step_is_not_lost_when_the_span_that_claimed_it_is_preempted() {
    let mut scheduler = scheduler(9, |_| {});
    scheduler.add(request(1, 4, 9)).unwrap();
    let mut late_span = request(2, 32, 1);
    late_span.media.push(MediaItem::new(Digest([0; 32]), Some(16..32)));
    late_span.media[0].bidirectional = true;
    scheduler.add(late_span).unwrap();
    assert_eq!(chunks(&mut scheduler), [(1, 4), (2, 12)]);
    assert_eq!(chunks(&mut scheduler), [(1, 1), (2, 4)]);
    let batch = step(&mut scheduler).unwrap();
    assert_eq!((batch.sequences, batch.preempted), (vec![1], vec![2]));
}

#[test]
fn the_lowest_priority_is_admitted_last_and_preempted_first() {
    let mut scheduler = scheduler(4, |_| {});
    for (id, priority) in [(1, 5), (2, 0), (3, 0)] {
        let mut request = request(id, 4, 4);
        request.priority = priority;
        scheduler.add(request).unwrap();
    }
    assert_eq!(step(&mut scheduler).unwrap().sequences, [2, 3, 1]);
    assert_eq!(step(&mut scheduler).unwrap().preempted, [1]);
    drain(&mut scheduler);
    assert_eq!(scheduler.stats().generation_tokens, 12);
}

#[test]
fn an_endless_stream_of_higher_priorities_starves_nobody() {
    let mut scheduler = scheduler(8, |_| {});
    let mut patient = request(0, 20, 12);
    patient.priority = i64::MAX;
    scheduler.add(patient).unwrap();
    let mut ids = 1..;
    let mut num_samples = 0;
    for _ in 0..1000 {
        while scheduler.stats().num_waiting < 4 {
            let mut urgent = request(ids.next().unwrap(), 3, 5);
            urgent.priority = i64::MIN;
            scheduler.add(urgent).unwrap();
        }
        num_samples += usize::from(step(&mut scheduler).unwrap().sample_sequences.contains(&0));
    }
    assert_eq!(num_samples, 12);
}

#[test]
fn samples_of_one_prompt_prefill_it_once() {
    let mut scheduler =
        scheduler(64, |config| config.groups.push(KvGroup::new(Attention::Window(8), 64)));
    for id in 0..10 {
        scheduler.add(Request::new(id, (0..50).collect(), 1)).unwrap();
    }
    // Each of the others computes only the 2 tokens past the last whole block.
    assert_eq!(num_rows(&drain(&mut scheduler)), 50 + 9 * 2);
}

#[test]
fn a_second_question_about_an_image_skips_its_encoder_and_its_prefill() {
    let mut scheduler = scheduler(64, |_| {});
    for (id, key, expected) in [(0, 1, (1, 20)), (1, 1, (0, 4)), (2, 2, (1, 20))] {
        let mut request = Request::new(id, [vec![9; 18], vec![id as u32; 2]].concat(), 1);
        request.media.push(MediaItem::new(Digest([key; 32]), Some(2..18)));
        request.media[0].bidirectional = true;
        scheduler.add(request).unwrap();
        let batches = drain(&mut scheduler);
        let num_encoded = batches.iter().flat_map(|batch| &batch.encoder_runs).count();
        assert_eq!((num_encoded, num_rows(&batches)), expected);
    }
}

#[test]
fn an_item_that_spans_chunks_is_encoded_once_despite_a_reset() {
    let mut scheduler = scheduler(64, |config| config.max_num_batched_tokens = 4);
    let mut request = request(0, 16, 1);
    request.media.push(MediaItem::new(Digest([0; 32]), Some(0..16)));
    scheduler.add(request).unwrap();
    assert_eq!(step(&mut scheduler).unwrap().encoder_runs.len(), 1);
    assert!(scheduler.reset_prefix_cache().evicted_outputs.is_empty());
    assert!(drain(&mut scheduler).iter().all(|batch| batch.encoder_runs.is_empty()));
}

#[test]
fn a_huge_pool_touches_only_the_blocks_that_the_work_needs() {
    for (attention, max_cached, resident) in
        [(Attention::Full, 0, 50), (Attention::Full, 10, 60), (Attention::Window(8), 0, 6)]
    {
        let mut scheduler = scheduler(500_000_000, |config| {
            config.groups[0].attention = attention;
            config.groups[0].max_cached_blocks = max_cached;
        });
        for id in 0..5 {
            scheduler.add(request(id, 190, 10)).unwrap();
            drain(&mut scheduler);
        }
        assert_eq!(scheduler.stats().pools[0].resident, resident);
        assert!(scheduler.reset_prefix_cache().blocks[0].iter().copied().eq(0..resident as i32));
    }
}

#[test]
fn free_blocks_are_reused_lowest_first_and_before_released_ones() {
    let mut scheduler = scheduler(64, |config| config.prefix_caching = false);
    for id in 0..4 {
        scheduler.add(request(id, 1, 9)).unwrap();
    }
    step(&mut scheduler);
    scheduler.abort(0);
    assert_eq!(scheduler.release_idle(0.0).blocks, [[0]]);
    scheduler.abort(3);
    scheduler.abort(2);
    scheduler.add(request(4, 15, 1)).unwrap();
    assert_eq!(step(&mut scheduler).unwrap().block_tables[0].row(1).unwrap(), [2, 3, 0, 4]);
}

#[test]
fn the_cache_evicts_the_oldest_prompt_from_its_end() {
    let mut scheduler = scheduler(7, |_| {});
    let mut num_cached = |id, prompt_len| {
        scheduler.add(request(id, prompt_len, 1)).unwrap();
        drain(&mut scheduler)[0].admitted[0].num_cached_tokens
    };
    let hits = [(1, 13), (2, 13), (3, 5), (2, 13), (1, 13)].map(|(id, len)| num_cached(id, len));
    assert_eq!(hits, [0, 0, 0, 12, 8]);
}
