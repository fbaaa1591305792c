//! An inference loop around a model of your own.
//!
//! The model here is one layer of attention over integers. It answers five questions about one
//! picture, first with room to spare and then with so few KV blocks that sequences are preempted.

use std::collections::{BTreeMap, HashMap};

use snugllm_core::{
    Attention, Batch, Digest, Error, KvGroup, MediaCache, MediaItem, OutputId, Payload, Request,
    Scheduler, SchedulerConfig, SchedulerStats,
};

const BLOCK_SIZE: usize = 4;
const VOCAB_SIZE: u32 = 97;
const PLACEHOLDER: u32 = 0;
const PICTURE: &[u8] = b"a snug cat";

/// Your side: the KV memory, the encoder's outputs and the forward pass.
struct Model {
    /// One value for each slot.
    kv: Vec<u32>,
    encoded: HashMap<OutputId, Vec<u32>>,
}

impl Model {
    fn encode(&mut self, batch: &Batch, pixels: &HashMap<u64, Payload>) {
        for output in &batch.evicted_outputs {
            self.encoded.remove(output);
        }
        for run in &batch.encoder_runs {
            let rows = pixels[&run.sequence].iter().map(|&pixel| pixel.into());
            self.encoded.insert(run.output, rows.collect());
        }
    }

    fn step(&mut self, batch: &Batch) -> Vec<Option<u32>> {
        let mut hidden: Vec<u32> = batch.token_ids.iter().map(|&id| id as u32).collect();
        let slices = batch.media_slices.iter();
        let media = slices.flat_map(|slice| &self.encoded[&slice.output][slice.rows.clone()]);
        for (&row, &embedding) in batch.media_rows.iter().zip(media) {
            hidden[row as usize] = embedding;
        }

        // All rows write before any attends: sequences in one batch may share a prefix.
        for (&slot, &value) in batch.slots[0].iter().zip(&hidden) {
            self.kv[slot as usize] = value;
        }
        let sample = |&row: &i32| {
            let sequence = batch.query_starts.partition_point(|&start| start <= row) - 1;
            let table = batch.block_tables[0].row(sequence)?;
            let slot = |at: usize| table[at / BLOCK_SIZE] as usize * BLOCK_SIZE + at % BLOCK_SIZE;
            let visible = 0..=batch.last_visible[row as usize] as usize;
            Some(visible.fold(1, |sum, at| (sum * 31 + self.kv[slot(at)]) % VOCAB_SIZE))
        };
        batch.sample_rows.iter().map(sample).collect()
    }
}

/// Preprocesses a file unless it is cached. The entry is pinned while the payload lives.
fn preprocess(cache: &mut MediaCache, key: Digest, file: &[u8]) -> Payload {
    cache.get(&key).unwrap_or_else(|| {
        let mut pixels = cache.reserve(file.len()).expect("the picture fits in the cache");
        pixels.copy_from_slice(file);
        pixels.make_ascii_uppercase();
        cache.insert(key, pixels)
    })
}

type Answers = BTreeMap<u64, Vec<u32>>;

fn answer(num_blocks: usize, cache: &mut MediaCache) -> Result<(Answers, SchedulerStats), Error> {
    let groups = vec![KvGroup::new(Attention::Full, num_blocks)];
    let mut config = SchedulerConfig::new(groups, BLOCK_SIZE, 32);
    config.max_num_seqs = 4;
    config.max_num_batched_tokens = 8;
    config.encoder_cache_rows = PICTURE.len();
    let mut scheduler = Scheduler::new(config)?;
    let mut model = Model { kv: vec![0; num_blocks * BLOCK_SIZE], encoded: HashMap::new() };

    let mut pixels = HashMap::new();
    for id in 0..5 {
        let key = Digest::of(&[PICTURE, b"options that change the pixels"]);
        pixels.insert(id, preprocess(cache, key, PICTURE));
        let prompt = [&[1, 2], &[PLACEHOLDER; PICTURE.len()][..], &[10 + id as u32]].concat();
        let mut request = Request::new(id, prompt, 10);
        request.media.push(MediaItem::new(key, Some(2..2 + PICTURE.len())));
        scheduler.add(request)?;
    }

    let clock = std::time::Instant::now();
    let mut answers = Answers::new();
    while let Some(batch) = scheduler.schedule()? {
        model.encode(&batch, &pixels);
        let samples = model.step(&batch);
        for (id, &token) in batch.sample_sequences.iter().zip(&samples) {
            answers.entry(*id).or_default().extend(token);
        }
        for finished in scheduler.update(&samples, clock.elapsed().as_secs_f64())? {
            pixels.remove(&finished.sequence);
        }
    }

    // A real engine would hand these blocks' pages back to the operating system.
    let released = scheduler.release_idle(clock.elapsed().as_secs_f64());
    let stats = scheduler.stats();
    println!(
        "{num_blocks} blocks: {} touched, {} of {} prompt tokens from the cache, {} preemptions",
        released.blocks[0].len(),
        stats.prefix_cache_hits,
        stats.prompt_tokens,
        stats.num_preemptions,
    );
    Ok((answers, stats))
}

fn main() -> Result<(), Error> {
    let mut cache = MediaCache::new(1 << 20);
    let (roomy, _) = answer(1000, &mut cache)?;
    let (tight, stats) = answer(8, &mut cache)?;
    assert!(stats.prefix_cache_hits > 0 && stats.num_preemptions > 0);
    assert_eq!(roomy, tight);

    let media = cache.stats();
    println!("media cache: {} hits, {} miss", media.hits, media.misses);
    println!("the same answers both times:");
    for (id, tokens) in tight {
        println!("  {id}: {tokens:?}");
    }
    Ok(())
}
