//! Sequences that sit out steps.

use snugllm_core::{Attention, KvGroup, Request, Scheduler, SchedulerConfig};

fn scheduler(num_blocks: usize) -> Scheduler {
    let groups = vec![KvGroup::new(Attention::Full, num_blocks)];
    Scheduler::new(SchedulerConfig::new(groups, 4, 100)).unwrap()
}

/// The sequences that it sampled, and how many tokens it computed.
fn step(scheduler: &mut Scheduler) -> Option<(Vec<u64>, usize)> {
    let batch = scheduler.schedule().unwrap()?;
    scheduler.update(&vec![Some(0); batch.sample_rows.len()], 0.0).unwrap();
    Some((batch.sample_sequences, batch.token_ids.len()))
}

#[test]
fn others_run_and_start_while_one_is_paused_and_it_loses_nothing() {
    let mut scheduler = scheduler(64);
    scheduler.add(Request::new(0, vec![1; 3], 20)).unwrap();
    assert_eq!(step(&mut scheduler), Some((vec![0], 3)));
    assert!(scheduler.set_paused(0, true));
    assert_eq!(step(&mut scheduler), None);
    scheduler.add(Request::new(1, vec![2; 3], 20)).unwrap();
    assert_eq!(step(&mut scheduler), Some((vec![1], 3)));
    assert_eq!(step(&mut scheduler), Some((vec![1], 1)));
    assert!(scheduler.set_paused(0, false));
    assert_eq!(step(&mut scheduler), Some((vec![0, 1], 2)));
    assert!(!scheduler.set_paused(2, true));
}

#[test]
fn one_that_is_preempted_while_paused_is_not_sampled_until_it_is_let_back_in() {
    let mut scheduler = scheduler(2);
    scheduler.add(Request::new(0, vec![1; 4], 2)).unwrap();
    scheduler.add(Request::new(1, vec![2; 3], 2)).unwrap();
    assert_eq!(step(&mut scheduler), Some((vec![0, 1], 7)));
    scheduler.set_paused(1, true);
    assert_eq!(step(&mut scheduler), Some((vec![0], 1)));
    assert_eq!(scheduler.stats().num_preemptions, 1);
    assert_eq!(step(&mut scheduler), None);
    scheduler.set_paused(1, false);
    assert_eq!(step(&mut scheduler), Some((vec![1], 4)));
}
