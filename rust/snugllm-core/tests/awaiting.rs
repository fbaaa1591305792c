//! Sequences whose media are made between steps.

use snugllm_core::{
    Attention, AwaitedMedia, Batch, Digest, KvGroup, MediaItem, Request, Scheduler, SchedulerConfig,
};

fn scheduler(kinds: &[Attention]) -> Scheduler {
    let groups = kinds.iter().map(|&kind| KvGroup::new(kind, 64)).collect();
    let mut config = SchedulerConfig::new(groups, 4, 100);
    (config.encoder_cache_rows, config.awaits_media) = (16, true);
    Scheduler::new(config).unwrap()
}

/// Its prompt is two items of four tokens, and one more token.
fn pictures(id: u64, name: u8) -> Request {
    let mut request = Request::new(id, vec![7; 9], 1);
    for index in 0..2 {
        let span: Vec<_> = std::iter::once(4 * index..4 * index + 4).collect();
        request.media.push(MediaItem::new(Digest::of(&[&[name, index as u8]]), span));
    }
    request
}

fn step(scheduler: &mut Scheduler) -> Option<Batch> {
    let batch = scheduler.schedule().unwrap()?;
    scheduler.update(&vec![Some(0); batch.sample_rows.len()], 0.0).unwrap();
    Some(batch)
}

fn awaited(sequence: u64, item: Option<usize>) -> Option<AwaitedMedia> {
    Some(AwaitedMedia { sequence, item })
}

#[test]
fn text_goes_on_and_starts_while_an_item_is_awaited() {
    let mut scheduler = scheduler(&[Attention::Full]);
    scheduler.add(pictures(0, 0)).unwrap();
    assert!(step(&mut scheduler).is_none());
    scheduler.add(Request::new(1, vec![1; 3], 50)).unwrap();
    scheduler.add(pictures(2, 2)).unwrap();
    let admitted = step(&mut scheduler).unwrap().admitted;
    assert_eq!(admitted.iter().map(|each| each.sequence).collect::<Vec<_>>(), [0, 1]);
    for (sequence, item) in [(0, 0), (0, 1), (2, 0), (2, 1)] {
        assert_eq!(step(&mut scheduler).unwrap().sequences, [1]);
        assert_eq!(scheduler.awaited_media(), awaited(sequence, Some(item)));
        scheduler.offer_media();
        let runs = step(&mut scheduler).unwrap().encoder_runs;
        assert_eq!(
            runs.iter().map(|run| (run.sequence, run.item)).collect::<Vec<_>>(),
            [(sequence, item)]
        );
    }
    scheduler.add(pictures(3, 0)).unwrap();
    assert_eq!(step(&mut scheduler).unwrap().sample_sequences, [1, 3], "its items are cached");
}

#[test]
fn an_abort_or_a_restart_ends_the_wait_and_the_offer() {
    let mut scheduler = scheduler(&[Attention::Full]);
    scheduler.add(pictures(0, 0)).unwrap();
    step(&mut scheduler);
    scheduler.offer_media();
    scheduler.restart();
    assert!(step(&mut scheduler).is_none());
    scheduler.abort(0);
    assert_eq!(scheduler.awaited_media(), None);
    scheduler.add(Request::new(1, vec![1; 3], 1)).unwrap();
    assert_eq!(step(&mut scheduler).unwrap().admitted.len(), 1);
}

#[test]
fn cross_attention_keys_are_awaited_unless_they_are_cached() {
    let mut scheduler = scheduler(&[Attention::Full, Attention::Cross(6)]);
    let heard = |id| {
        let mut request = Request::new(id, vec![1; 3], 1);
        request.cross_key = Some(Digest::of(&[b"sound"]));
        request
    };
    scheduler.add(heard(0)).unwrap();
    assert!(step(&mut scheduler).is_none());
    assert_eq!(scheduler.awaited_media(), awaited(0, None));
    scheduler.offer_media();
    assert_eq!(step(&mut scheduler).unwrap().cross_runs.len(), 1);
    scheduler.add(heard(1)).unwrap();
    assert!(step(&mut scheduler).unwrap().cross_runs.is_empty());
}
