//! Random configurations and requests, small enough to be always short of room.

use fastrand::Rng;
use snugllm_core::{Attention, Digest, KvGroup, MediaItem, Request, SchedulerConfig};

pub fn config(rng: &mut Rng) -> SchedulerConfig {
    let mut config = SchedulerConfig::new(Vec::new(), rng.usize(1..=4), rng.usize(12..=32));
    config.max_num_seqs = rng.usize(1..=6);
    config.chunked_prefill = rng.u8(..6) > 0;
    let least = if config.chunked_prefill { config.max_num_seqs } else { config.max_model_len };
    config.max_num_batched_tokens = least + rng.usize(..12);
    config.mixed_prefill_tokens = (rng.u8(..4) == 0).then(|| rng.usize(1..6));
    config.prefix_caching = rng.u8(..8) > 0;
    config.encoder_cache_rows = rng.usize(..12);
    config.num_position_axes = rng.usize(1..=2);
    if rng.u8(..5) < 2 {
        config.state_slots = rng.usize(1..=12);
        config.max_snapshots = rng.usize(..10);
        config.snapshot_margin = rng.usize(1..4);
    }

    let mut kinds: Vec<_> = (0..rng.usize(1..=3))
        .map(|_| if rng.bool() { Attention::Full } else { Attention::Window(rng.usize(1..10)) })
        .collect();
    if rng.u8(..4) == 0 {
        kinds.insert(rng.usize(..=kinds.len()), Attention::Cross(rng.usize(1..8)));
    }
    for kind in kinds {
        let (length, step) = (config.max_model_len, config.max_num_batched_tokens);
        let one = kind.blocks_needed(config.block_size, length, step, 1);
        let mut group = KvGroup::new(kind, (one * rng.usize(3..=10)).div_ceil(4));
        if rng.u8(..4) == 0 {
            group.max_cached_blocks = rng.usize(..4);
        }
        config.groups.push(group);
    }
    config
}

pub fn request(rng: &mut Rng, id: u64, config: &SchedulerConfig) -> Request {
    let length = rng.usize(1..config.max_model_len * 2 / 3);
    let prompt = (0..length).map(|_| u32::from(rng.u8(..8) == 0)).collect();
    let mut request = Request::new(id, prompt, rng.usize(1..20));
    request.priority = rng.i64(-1..=1);
    request.score_prompt = rng.u8(..5) == 0;
    request.cache_salt = (rng.u8(..8) == 0).then(|| vec![0; rng.usize(..2)]);
    if rng.u8(..5) == 0 {
        request.stop_token_ids.push(1);
    }
    if rng.u8(..5) == 0 {
        let position = |index: usize| index as u32 / 2 + u32::from(rng.u8(..10) == 0);
        request.rotary_positions =
            Some((0..length * config.num_position_axes).map(position).collect());
    }
    if config.groups.iter().any(|group| matches!(group.attention, Attention::Cross(_))) {
        request.cross_key = Some(Digest([rng.u8(2..4); 32]));
    }

    let mut start = if rng.bool() { rng.usize(..3) } else { length };
    while start + 6 <= length {
        let shapes: [&[(usize, usize)]; 3] = [&[(0, 2)], &[(0, 6)], &[(0, 1), (3, 6)]];
        let spans = shapes[rng.usize(..3)].iter().map(|(from, to)| start + from..start + to);
        let mut item = MediaItem::new(Digest([rng.u8(..2); 32]), spans);
        item.bidirectional = rng.bool();
        start = item.spans.last().unwrap().end + rng.usize(..3);
        request.media.push(item);
    }
    request
}
