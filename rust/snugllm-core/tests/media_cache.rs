use fastrand::Rng;
use snugllm_core::{Digest, MediaCache, Payload};

const KIB: usize = 1024;

fn key(byte: u8) -> Digest {
    Digest([byte; 32])
}

fn put(cache: &mut MediaCache, byte: u8, num_bytes: usize) -> Option<Payload> {
    let mut reservation = cache.reserve(num_bytes)?;
    reservation.fill(byte);
    Some(cache.insert(key(byte), reservation))
}

fn present(cache: &MediaCache) -> Vec<u8> {
    (0..=u8::MAX).filter(|&byte| cache.contains(&key(byte))).collect()
}

#[test]
fn the_least_recently_used_entry_that_is_not_pinned_goes_first() {
    let mut cache = MediaCache::new(32 * KIB);
    let _pinned = put(&mut cache, 1, 10 * KIB);
    put(&mut cache, 2, 10 * KIB);
    put(&mut cache, 3, 10 * KIB);
    cache.get(&key(2));
    put(&mut cache, 4, 10 * KIB);
    assert_eq!(present(&cache), [1, 2, 4]);
    cache.shrink(0);
    assert_eq!(present(&cache), [1]);
}

#[test]
fn an_item_that_cannot_fit_evicts_nothing() {
    let mut cache = MediaCache::new(32 * KIB);
    put(&mut cache, 1, 10 * KIB);
    let _pinned = put(&mut cache, 2, 10 * KIB);
    for num_bytes in [25 * KIB, 96 * KIB, usize::MAX] {
        assert!(cache.reserve(num_bytes).is_none());
    }
    assert_eq!(present(&cache), [1, 2]);
    assert!(MediaCache::new(0).reserve(0).is_none());
    assert!(MediaCache::new(usize::MAX).reserve(usize::MAX / 2 + 1).is_none());
}

#[test]
fn another_caches_reservation_cannot_pass_the_cap() {
    let mut small = MediaCache::new(KIB);
    let reservation = MediaCache::new(32 * KIB).reserve(10 * KIB).unwrap();
    assert_eq!(small.insert(key(1), reservation).len(), 10 * KIB);
    assert_eq!(present(&small), []);
}

#[test]
fn all_live_bytes_are_counted_and_never_pass_the_cap() {
    let mut rng = Rng::with_seed(0);
    let mut cache = MediaCache::new(20 * KIB);
    let size = |byte: u8| usize::from(byte) * 400;
    let mut held: Vec<(u8, Payload)> = Vec::new();
    for _ in 0..5000 {
        let byte = rng.u8(1..20);
        match rng.u8(..40) {
            0 => cache.clear(),
            1..10 => held.extend(cache.get(&key(byte)).map(|payload| (byte, payload))),
            10..22 => held.extend(put(&mut cache, byte, size(byte)).map(|payload| (byte, payload))),
            _ if !held.is_empty() => {
                let (byte, payload) = held.swap_remove(rng.usize(..held.len()));
                assert_eq!(*payload, vec![byte; size(byte)]);
            }
            _ => {}
        }
        let used_bytes = cache.stats().used_bytes;
        let entry_bytes: usize = present(&cache).into_iter().map(|byte| size(byte) + 256).sum();
        assert!((entry_bytes..=20 * KIB).contains(&used_bytes));
        assert!(!held.is_empty() || used_bytes == entry_bytes);
    }
    assert!(cache.stats().evictions > 100 && cache.stats().hits > 100);
}
