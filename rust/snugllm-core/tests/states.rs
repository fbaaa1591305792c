//! Where snapshots of recurrent state are taken, and who gains by them.

use snugllm_core::{Attention, Batch, KvGroup, Request, Scheduler, SchedulerConfig};

const ANSWER: u32 = 9999;

fn scheduler(change: impl FnOnce(&mut SchedulerConfig)) -> Scheduler {
    let mut config = SchedulerConfig::new(vec![KvGroup::new(Attention::Full, 512)], 16, 1024);
    config.state_slots = 16;
    change(&mut config);
    Scheduler::new(config).unwrap()
}

fn text(first: u32, len: u32) -> Vec<u32> {
    (first..first + len).collect()
}

fn finish(scheduler: &mut Scheduler, now: f64) -> Vec<Batch> {
    let mut batches = Vec::new();
    while let Some(batch) = scheduler.schedule().unwrap() {
        scheduler.update(&vec![Some(ANSWER); batch.sample_rows.len()], now).unwrap();
        batches.push(batch);
    }
    batches
}

/// Runs the prompts together, and gives each one's number of cached tokens.
fn hits(scheduler: &mut Scheduler, prompts: &[Vec<u32>], max_tokens: usize) -> Vec<usize> {
    for (id, prompt) in prompts.iter().enumerate() {
        scheduler.add(Request::new(id as u64, prompt.clone(), max_tokens)).unwrap();
    }
    let admitted = finish(scheduler, 0.0).into_iter().flat_map(|batch| batch.admitted);
    admitted.map(|each| each.num_cached_tokens).collect()
}

#[test]
fn the_next_turn_goes_on_from_the_answer() {
    let mut scheduler = scheduler(|_| {});
    hits(&mut scheduler, &[text(0, 100)], 70);
    assert_eq!(scheduler.stats().states.unwrap().cached, 2);
    let next = [text(0, 100), vec![ANSWER; 70], text(500, 20)].concat();
    assert_eq!(hits(&mut scheduler, &[next], 1), [160]);
}

#[test]
fn the_next_turn_hits_when_the_template_drops_the_end_of_the_prompt() {
    for length in 90..110 {
        let mut scheduler = scheduler(|_| {});
        hits(&mut scheduler, &[text(0, length)], 70);
        let next = [text(0, length - 8), text(500, 40)].concat();
        assert_eq!(hits(&mut scheduler, &[next], 1), [(length as usize - 8) / 16 * 16]);
    }
}

#[test]
fn choices_fork_from_one_snapshot() {
    assert_eq!(hits(&mut scheduler(|_| {}), &vec![text(0, 110); 4], 3), [0, 96, 96, 96]);
}

#[test]
fn a_system_prompt_hits_from_its_third_use_and_outlasts_many_answers() {
    let mut scheduler = scheduler(|config| config.max_snapshots = 8);
    let asking = |user: u32| [text(0, 70), text(1000 * user, 40)].concat();
    let prompts: Vec<_> = (1..=6).map(asking).collect();
    assert_eq!(hits(&mut scheduler, &prompts, 200), [0, 0, 64, 64, 64, 64]);
    assert_eq!(hits(&mut scheduler, &[asking(7)], 1), [64]);
}

#[test]
fn sequences_wait_for_a_slot_and_one_slot_is_enough() {
    let mut scheduler = scheduler(|config| config.state_slots = 1);
    (0..3).for_each(|id| scheduler.add(Request::new(id, text(0, 50), 20)).unwrap());
    let batches = finish(&mut scheduler, 0.0);
    assert!(batches.len() == 60 && batches.iter().all(|batch| batch.sequences.len() == 1));
}

#[test]
fn a_long_chat_keeps_hitting_after_its_first_blocks_have_aged() {
    let mut scheduler = scheduler(|_| {});
    for (turn, expected) in [0, 80, 144].into_iter().enumerate() {
        let prompt = text(0, 100 + 64 * turn as u32);
        scheduler.add(Request::new(0, prompt, 1)).unwrap();
        let batches = finish(&mut scheduler, 1.0 + turn as f64);
        assert_eq!(batches[0].admitted[0].num_cached_tokens, expected);
        scheduler.release_idle(turn as f64);
    }
}
