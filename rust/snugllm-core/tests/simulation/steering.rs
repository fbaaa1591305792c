//! A draft model's sequences, whose samples are replaced again and again.

use fastrand::Rng;
use snugllm_core::{Attention, KvGroup, Request, Scheduler, SchedulerConfig};

use crate::model::{self, Paged};

const LENGTH: usize = 48;

#[test]
fn every_row_of_a_steered_sequence_is_right_and_right_samples_are_not_computed_again() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let kinds = [Attention::Full, Attention::Window(rng.usize(1..8))];
        let groups = kinds.map(|kind| KvGroup::new(kind, 4 * LENGTH)).to_vec();
        let config = SchedulerConfig::new(groups, rng.usize(1..=4), LENGTH);
        let (mut scheduler, mut paged) =
            (Scheduler::new(config.clone()).unwrap(), Paged::new(&config));
        // Later sequences find the blocks of earlier ones.
        for id in 0..3 {
            let mut real = vec![0; rng.usize(1..9)];
            scheduler.add(Request::new(id, real.clone(), LENGTH)).unwrap();
            assert!(scheduler.steer(id, &[]));
            for round in 0..6 {
                let mut guessed = real.clone();
                for depth in 0..rng.usize(1..5) {
                    let batch = scheduler.schedule().unwrap().unwrap();
                    let request = Request::new(id, guessed.clone(), 1);
                    let embed = |(&token, &at): (&i32, &i32)| {
                        model::embed(&request, token as u64, [at as u64].into_iter())
                    };
                    let mut states =
                        Vec::from_iter(batch.token_ids.iter().zip(&batch.positions).map(embed));
                    paged.run(&batch, &mut states);
                    let (tokens, expected) = model::reference(&request, &config);
                    assert_eq!(states.last(), expected.get(guessed.len() - 1), "seed {seed}");
                    assert!(round == 0 || states.len() <= if depth == 0 { 2 } else { 1 });
                    guessed = tokens;
                    scheduler.update(&[guessed.last().copied()], 0.0).unwrap();
                }
                let mut taken = guessed[real.len()..rng.usize(real.len()..=guessed.len())].to_vec();
                taken.extend((rng.u8(..8) > 0).then(|| rng.u32(..2)));
                assert!(scheduler.steer(id, &taken));
                real.extend(taken);
            }
            assert!(!scheduler.steer(id, &[0; LENGTH]) && scheduler.abort(id));
        }
        assert!(scheduler.stats().pools.iter().all(|pool| pool.used == 0));
    }
}
