//! Seeded property tests: random workloads through the scheduler and a toy model.
//!
//! The vocabulary has two tokens and there are few media keys, so prefixes collide all the time.
//! Every row of every batch must equal the same row computed alone, with no cache.

mod driver;
mod model;
mod steering;
mod workload;

use driver::{Coverage, Driver};

/// Set `SNUGLLM_SEEDS` to try more.
const NUM_SEEDS: u64 = 900;

#[test]
fn every_row_is_right_every_request_ends_and_no_block_leaks() {
    let num_seeds = std::env::var("SNUGLLM_SEEDS").map_or(NUM_SEEDS, |text| text.parse().unwrap());
    let mut coverage = Coverage::default();
    for seed in 0..num_seeds {
        println!("seed {seed}");
        Driver::new(seed, &mut coverage).run();
    }
    println!("{coverage:#?}");
    // Each of these paths must have been taken often, or the rest shows little.
    assert_eq!(coverage.len(), 21, "{coverage:#?}");
    assert!(coverage.values().all(|&count| count >= 20), "{coverage:#?}");
}
