//! The ledger against a plain sum, and under threads.

use fastrand::Rng;
use snugllm_core::Ledger;

const CAPACITY: usize = 1000;

#[test]
fn a_claim_grows_exactly_when_it_fits() {
    let mut rng = Rng::with_seed(0);
    let ledger = Ledger::new([("a", CAPACITY), ("b", 1)]);
    let mut claims: Vec<_> = (0..4).map(|_| ledger.claim("a").unwrap()).collect();
    let (mut held, mut peak) = ([0; 4], 0);
    for _ in 0..2000 {
        let (index, bytes, headroom) = (rng.usize(..4), rng.usize(1..600), rng.usize(..300));
        match rng.u8(..5) {
            0 => (claims[index], held[index]) = (ledger.claim("a").unwrap(), 0),
            1 => {
                claims[index].shrink(bytes);
                held[index] -= bytes.min(held[index]);
            }
            _ => {
                let fits = held.iter().sum::<usize>() + bytes + headroom <= CAPACITY;
                let fits_alone = held[index] + bytes + headroom <= CAPACITY;
                let result = claims[index].grow(bytes, headroom);
                let expected = if fits { Ok(()) } else { Err(fits_alone) };
                assert_eq!(result.map_err(|shortage| shortage.is_passing()), expected);
                held[index] += if fits { bytes } else { 0 };
            }
        }
        let used = held.iter().sum();
        peak = peak.max(used);
        let usage = ledger.usage().map(|(name, pool)| (name, pool.used_bytes, pool.peak_bytes));
        assert!(usage.eq([("a", used, peak), ("b", 0, 0)]));
    }
    assert!(claims[0].grow(usize::MAX, 0).is_err() && ledger.claim("c").is_none());
}

#[test]
fn threads_never_pass_the_capacity_together() {
    let ledger = Ledger::new([("a", CAPACITY)]);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..1000 {
                    let mut claim = ledger.claim("a").unwrap();
                    while claim.grow(300, 0).is_ok() {}
                }
            });
        }
    });
    let (_, pool) = ledger.usage().next().unwrap();
    assert_eq!((pool.used_bytes, pool.peak_bytes), (0, 900));
}
