use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use snugllm_store::{ALIGNMENT, Crew, Error, Extent, Home, Slots, Store};

const PIECES: usize = 24;
/// No multiple of the alignment, so most pieces start inside a block.
const PIECE_BYTES: usize = 5000;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A file of one extent, whose piece `n` is all `n`.
struct Packed(PathBuf, Extent);

impl Packed {
    fn new(name: &str, piece_bytes: usize, is_paged: bool) -> Self {
        let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("store-{name}"));
        let mut bytes: Vec<_> = (0..PIECES).flat_map(|n| vec![n as u8; piece_bytes]).collect();
        let (len, checksums) =
            (bytes.len(), bytes.chunks(piece_bytes).map(crc32fast::hash).collect());
        bytes.resize(len.next_multiple_of(ALIGNMENT), 0);
        std::fs::write(&path, bytes).unwrap();
        Self(path, Extent { file: 0, offset: 0, len, piece_bytes, checksums, is_paged })
    }

    fn open(&self, num_slots: usize) -> Result<Store, Error> {
        let (paths, extents) = (std::slice::from_ref(&self.0), vec![self.1.clone()]);
        Store::open(paths, extents, num_slots * 3 * ALIGNMENT, 2, false)
    }

    fn spoil(&self, piece: usize) {
        let mut bytes = std::fs::read(&self.0).unwrap();
        bytes[piece * self.1.piece_bytes + 7] ^= 1;
        std::fs::write(&self.0, bytes).unwrap();
    }
}

struct Alone;

impl Crew for Alone {
    fn num_threads(&self) -> usize {
        1
    }

    fn share_out(&mut self, count: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        (0..count).step_by(3).rev().for_each(|first| work(first..count.min(first + 3)));
    }

    fn rest(&self) {}
}

fn holds(at: *const u8, len: usize, value: usize) -> bool {
    // SAFETY: the store has lent these bytes.
    unsafe { std::slice::from_raw_parts(at, len) }.iter().all(|&byte| usize::from(byte) == value)
}

#[test]
fn every_piece_arrives_whole_with_any_slots_guesses_and_loans() {
    let (packed, mut state) = (Packed::new("any", PIECE_BYTES, true), 1u64);
    let mut draw = |end: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % end
    };
    for num_slots in [2, 3, 7, PIECES] {
        let pager = packed.open(num_slots).unwrap().pager.unwrap();
        pager.allow_borrowing(HUGE_PAGE_BYTES).unwrap();
        for round in 0..400 {
            // Only the two loans together make a huge page.
            pager.borrow(HUGE_PAGE_BYTES / 2 - usize::from(round < 200 || draw(4) == 0));
            pager.borrow_spare(HUGE_PAGE_BYTES / 2 - usize::from(draw(4) == 0));
            let odds = 1 + draw(6);
            let pieces: Vec<_> = (0..PIECES).filter(|_| draw(odds) == 0).collect();
            let guesses = [draw(PIECES), draw(PIECES), draw(PIECES)];
            let chosen: Vec<_> = pieces.iter().map(|&piece| (piece, 1.0)).collect();
            let mut reading = match round % 3 {
                0 => pager.read_passing(pieces.clone(), &guesses),
                _ => pager.read_experts(0..PIECES, &chosen),
            };
            if round % 3 == 1 {
                reading.guess(guesses.map(|piece| (piece, draw(5) as f32 / 4.0)));
            }
            // In waves, and sometimes given up half way.
            let places = Vec::from_iter(0..pieces.len() / (1 + draw(5) / 4));
            for wave in places.chunks(1 + draw(5)) {
                let mut left = wave.to_vec();
                while !left.is_empty() {
                    for (place, at) in reading.any_of(&left, &mut Alone).unwrap().pieces {
                        assert!(holds(at, PIECE_BYTES, pieces[place]));
                        reading.done(place);
                        left.retain(|&each| each != place);
                    }
                }
            }
        }
        pager.borrow_spare(0);
        let traffic = pager.traffic();
        assert!(traffic.hits > 0 && traffic.slot_bytes <= num_slots * 3 * ALIGNMENT);
    }
}

#[test]
fn a_certain_guess_is_read_once_and_a_guessed_piece_keeps_its_slot() {
    let pager = Packed::new("guessed", PIECE_BYTES, true).open(4).unwrap().pager.unwrap();
    let take = |chosen: &[(usize, f32)], guesses: &[(usize, f32)]| {
        let mut reading = pager.read_experts(0..PIECES, chosen);
        reading.guess(guesses.iter().copied());
        for (place, &(piece, _)) in chosen.iter().enumerate() {
            assert!(holds(reading.one(place, &mut Alone).unwrap(), PIECE_BYTES, piece));
            reading.done(place);
        }
    };
    take(&[(0, 0.1), (1, 1.0), (2, 1.0)], &[]);
    take(&[(3, 1.0)], &[(0, 0.5), (4, 1.0)]);
    take(&[(0, 1.0), (4, 1.0)], &[]);
    let traffic = pager.traffic();
    assert_eq!((traffic.queries, traffic.hits, traffic.foreseen), (6, 1, 1));
}

#[test]
fn a_damaged_piece_fails_only_those_who_need_it() {
    let packed = Packed::new("damaged", PIECE_BYTES, true);
    let pager = packed.open(4).unwrap().pager.unwrap();
    packed.spoil(5);
    assert!(holds(pager.read_passing(vec![4], &[5]).one(0, &mut Alone).unwrap(), 0, 4));
    let error = pager.read_passing(vec![5], &[]).one(0, &mut Alone).unwrap_err();
    assert!(error.to_string().contains("damaged is damaged"), "{error}");
    packed.spoil(5);
    let mut reading = pager.read_passing(vec![5, 20], &[]);
    assert!(holds(reading.one(0, &mut Alone).unwrap(), PIECE_BYTES, 5));
    drop(reading);
    std::fs::write(&packed.0, []).unwrap();
    assert!(matches!(pager.read_passing(vec![9], &[]).one(0, &mut Alone), Err(Error::Read { .. })));
}

#[test]
fn a_piece_that_is_checked_in_parts_is_refused_wherever_it_is_damaged() {
    let (packed, len) = (Packed::new("parts", 300_001, true), 300_001);
    let mut bytes = std::fs::read(&packed.0).unwrap();
    for (piece, at) in [(1, 0), (2, len / 2), (3, len - 1)] {
        bytes[piece * len + at] ^= 1;
    }
    std::fs::write(&packed.0, bytes).unwrap();
    let pager = packed.open(100).unwrap().pager.unwrap();
    for piece in 0..5 {
        // Each but the first has been read on a guess.
        let outcome = pager.read_passing(vec![piece], &[piece + 1]).one(0, &mut Alone);
        match piece {
            1..=3 => assert!(matches!(outcome, Err(Error::Damaged { .. }))),
            _ => assert!(holds(outcome.unwrap(), len, piece)),
        }
    }
}

#[test]
fn what_was_read_beside_a_damaged_piece_is_read_again() {
    let packed = Packed::new("mended", PIECE_BYTES, true);
    let (bytes, pager) =
        (std::fs::read(&packed.0).unwrap(), packed.open(PIECES).unwrap().pager.unwrap());
    (0..PIECES).for_each(|piece| packed.spoil(piece));
    assert!(pager.read_passing(vec![0, 1, 2, 3], &[]).one(0, &mut Alone).is_err());
    std::fs::write(&packed.0, bytes).unwrap();
    for piece in 0..4 {
        let at = pager.read_passing(vec![piece], &[]).one(0, &mut Alone).unwrap();
        assert!(holds(at, PIECE_BYTES, piece));
    }
}

#[test]
fn mapped_bytes_are_checked_and_never_change_as_they_move() {
    let packed = Packed::new("mapped", 700_001, false);
    let store = packed.open(0).unwrap();
    let Home::Memory { pages, .. } = &store.extents[0].1 else { panic!("it is not in memory") };
    let mut is_settled = false;
    while !is_settled {
        is_settled = store.is_settled();
        assert!((0..PIECES).all(|n| holds(pages.as_ptr().wrapping_add(n * 700_001), 999, n)));
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    drop(store);
    packed.spoil(23);
    assert!(matches!(packed.open(0), Err(Error::Damaged { .. })));
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_that_is_written_over_is_refused_or_no_longer_matters() {
    for is_late in [false, true] {
        let packed = Packed::new("written", 300_001, false);
        let (bytes, store) = (std::fs::read(&packed.0).unwrap(), packed.open(0).unwrap());
        let Home::Memory { pages, .. } = &store.extents[0].1 else { panic!("it is on disk") };
        let is_right =
            || (0..PIECES).all(|n| holds(pages.as_ptr().wrapping_add(n * 300_001), 300_001, n));
        let settle = || {
            while !store.is_settled() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        };
        if is_late {
            settle();
        }
        for other in [vec![9; bytes.len()], vec![], bytes.clone()] {
            // A file's times move by the kernel's ticks.
            std::thread::sleep(std::time::Duration::from_millis(20));
            let written = std::fs::metadata(&packed.0).unwrap().modified().unwrap();
            std::fs::write(&packed.0, &other).unwrap();
            std::fs::File::open(&packed.0).unwrap().set_modified(written).unwrap();
            settle();
            match store.recheck() {
                Ok(()) => assert!(is_right()),
                Err(_) => assert!(other != bytes && !(is_late && has_huge_pages())),
            }
        }
    }
}

#[cfg(target_os = "linux")]
fn has_huge_pages() -> bool {
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    setting.is_ok_and(|it| !it.contains("[never]"))
}

#[test]
fn a_store_that_is_dropped_in_mid_move_keeps_no_pages() {
    let packed = Packed::new("dropped", 700_001, false);
    let store = packed.open(0).unwrap();
    let Home::Memory { pages, .. } = store.extents[0].1.clone() else { panic!("it is on disk") };
    drop(store);
    assert_eq!((Arc::strong_count(&pages), Arc::weak_count(&pages)), (1, 0));
}

#[test]
fn an_extent_outside_its_file_is_refused() {
    let mut packed = Packed::new("outside", PIECE_BYTES, true);
    packed.1.offset = ALIGNMENT as u64;
    assert!(matches!(packed.open(4), Err(Error::Invalid(_))));
}

#[test]
fn fewer_slots_than_a_token_uses_still_hit() {
    let (mut slots, mut hits) = (Slots::new(10, 40), [0; 50]);
    for (step, layer) in (0..40).step_by(2).cycle().take(20 * 50).enumerate() {
        slots.count(layer..layer + 2, [(layer, 1.0 + layer as f32)].into_iter());
        match slots.slot_of(layer) {
            Some(_) => hits[step / 20] += 1,
            None => _ = slots.place(layer, |_| true),
        }
    }
    // Once it has settled, all slots hit but the one that the misses pass through.
    assert!(hits[3..].iter().all(|&each| each == 9), "{hits:?}");
}
