//! The sampler against one that sorts the whole vocabulary, in double precision.

use std::collections::HashMap;

use super::noise::Noise;
use super::row::CHUNK;
use super::{Sample, Sampler, SamplerSettings};
use crate::pool::Pool;
use crate::simd::Isa;

const BANNED: f64 = f64::NEG_INFINITY;

fn by_falling_value(values: &[f64]) -> Vec<usize> {
    let mut ids: Vec<_> = (0..values.len()).collect();
    ids.sort_by(|&a, &b| values[b].partial_cmp(&values[a]).unwrap());
    ids
}

fn naive_edit(
    raw: &[f32],
    settings: &SamplerSettings,
    output: &[u32],
    mask: Option<&[u32]>,
) -> Vec<f64> {
    let edit = |(id, &logit): (u32, &f32)| {
        let extended = [output, &[id]].concat();
        if settings.allowed_token_ids.as_ref().is_some_and(|ids| !ids.contains(&id))
            || mask.is_some_and(|words| words[id as usize / 32] & (1 << (id % 32)) == 0)
            || settings.bad_words.iter().any(|word| extended.ends_with(word))
            || (output.len() < settings.min_tokens && settings.stop_token_ids.contains(&id))
        {
            return BANNED;
        }
        let bias = settings.logit_bias.iter().find(|each| each.0 == id);
        let mut logit = f64::from(logit) + bias.map_or(0.0, |each| each.1);
        let count = output.iter().filter(|&&each| each == id).count() as f64;
        if count > 0.0 || settings.prompt_token_ids.contains(&id) {
            logit *= settings.repetition_penalty.powf(-logit.signum());
        }
        logit - count * settings.frequency_penalty - count.min(1.0) * settings.presence_penalty
    };
    (0..).zip(raw).map(edit).collect()
}

/// Each token's weight before top-p, and the ids of the nucleus.
fn naive_filter(logits: &[f64], settings: &SamplerSettings) -> (Vec<f64>, Vec<usize>) {
    let order = by_falling_value(logits);
    let mut weights = vec![0.0; logits.len()];
    let top_k = if settings.top_k == 0 { usize::MAX } else { settings.top_k };
    for &id in order.iter().take(top_k) {
        let weight = ((logits[id] - logits[order[0]]) / settings.temperature).exp();
        weights[id] = if weight >= settings.min_p { weight } else { 0.0 };
    }
    let mut room = settings.top_p * weights.iter().sum::<f64>();
    let fits = |&id: &usize| {
        let fits = room > 0.0 && weights[id] > 0.0;
        room -= weights[id];
        fits
    };
    let nucleus = order.into_iter().take_while(fits).collect();
    (weights, nucleus)
}

fn naive_choose(logits: &[f64], settings: &SamplerSettings, step: usize) -> Option<u32> {
    let order = by_falling_value(logits);
    if settings.temperature == 0.0 || logits[order[0]] == BANNED {
        return (logits[order[0]] > BANNED).then_some(order[0] as u32);
    }
    let (weights, nucleus) = naive_filter(logits, settings);
    let time = |&id: &usize| {
        let times = Noise::new(settings.seed, step).chunk(id / CHUNK);
        (times.least() + times.lag(id % CHUNK)) / weights[id]
    };
    nucleus.into_iter().min_by(|a, b| time(a).total_cmp(&time(b))).map(|id| id as u32)
}

struct Dice(fastrand::Rng);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0.usize(..limit)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn ids(&mut self, count: usize, vocab_size: usize) -> Vec<u32> {
        (0..count).map(|_| self.below(vocab_size) as u32).collect()
    }

    /// In eighths, so that ties are common and edits are exact.
    fn logits(&mut self, count: usize) -> Vec<f32> {
        let spread = self.pick(&[1, 16, 160]);
        (0..count).map(|_| self.below(spread) as f32 / 8.0 - 5.0).collect()
    }

    fn settings(&mut self, vocab_size: usize) -> SamplerSettings {
        SamplerSettings {
            prompt_token_ids: self.ids(20, vocab_size + 2),
            output_token_ids: Vec::new(),
            seed: self.below(1 << 40) as u64,
            temperature: self.pick(&[0.0, 0.01, 0.7, 1.0, 2.0]),
            top_p: self.pick(&[1.0, 1.0, 0.9137, 0.3137, 1e-9]),
            top_k: self.pick(&[0, 0, 1, 3, 40, 500, usize::MAX]),
            min_p: self.pick(&[0.0, 0.0, 0.05, 1.0]),
            presence_penalty: self.pick(&[0.0, 0.5, -2.0]),
            frequency_penalty: self.pick(&[0.0, 0.25, -1.0]),
            repetition_penalty: self.pick(&[1.0, 2.0, 0.5]),
            min_tokens: self.pick(&[0, 3]),
            stop_token_ids: self.ids(2, vocab_size + 2),
            logit_bias: vec![(self.below(vocab_size) as u32, self.pick(&[20.0, -1.5, BANNED]))],
            allowed_token_ids: (self.below(4) == 0).then(|| self.ids(4, vocab_size)),
            bad_words: (1..self.below(5)).map(|len| self.ids(len, vocab_size.min(3))).collect(),
            pooled_from: None,
            num_logprobs: self.pick(&[None, Some(0), Some(5), Some(usize::MAX)]),
            logprob_token_ids: Vec::new(),
        }
    }
}

fn check_logprobs(raw: &[f32], sample: &Sample, count: Option<usize>) {
    assert_eq!(sample.logprobs.is_some(), count.is_some());
    let (Some(logprobs), Some(count)) = (&sample.logprobs, count) else { return };
    let logits: Vec<_> = raw.iter().copied().map(f64::from).collect();
    let order = by_falling_value(&logits);
    let likeliest = order.iter().take(count).map(|&id| id as u32);
    assert!([sample.token_id].into_iter().chain(likeliest).eq(logprobs.token_ids.iter().copied()));
    assert_eq!(order[logprobs.rank - 1], sample.token_id as usize);
    let normalizer = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
    for (&id, &value) in logprobs.token_ids.iter().zip(&logprobs.values) {
        assert!((logits[id as usize] - normalizer - f64::from(value)).abs() < 5e-6);
    }
}

#[test]
fn tokens_and_logprobs_equal_the_naive_ones_on_every_isa() {
    const NUM_ROWS: usize = 24;
    let mut pool = Pool::new(2, &[], false).unwrap();
    for isa in Isa::available() {
        let mut dice = Dice(fastrand::Rng::with_seed(1));
        for vocab_size in [1, 3, 127, 128, 129, 1500] {
            let mut sampler = Sampler::new(isa, vocab_size).unwrap();
            let sequences: Vec<_> = (0..NUM_ROWS as u64).collect();
            let all: Vec<_> = sequences.iter().map(|_| dice.settings(vocab_size)).collect();
            for (&id, settings) in sequences.iter().zip(&all) {
                sampler.add(id, settings.clone()).unwrap();
            }
            let mut outputs = vec![Vec::new(); NUM_ROWS];
            for _ in 0..8 {
                let rows: Vec<_> = sequences.iter().map(|_| dice.logits(vocab_size)).collect();
                let word = |_| dice.pick(&[0, u32::MAX, 0x8421_F00D]);
                let words: Vec<_> = (0..vocab_size.div_ceil(32)).map(word).collect();
                let masks = HashMap::from([(dice.below(NUM_ROWS), &words[..])]);
                let samples =
                    sampler.sample(&mut pool, &rows.concat(), &sequences, &masks).unwrap();
                for (index, sample) in samples.iter().enumerate() {
                    let (raw, settings, output) = (&rows[index], &all[index], &mut outputs[index]);
                    let logits = naive_edit(raw, settings, output, masks.get(&index).copied());
                    let expected = naive_choose(&logits, settings, output.len());
                    assert_eq!(
                        sample.as_ref().map(|each| each.token_id),
                        expected,
                        "{isa:?} {settings:?}"
                    );
                    output.extend(expected);
                    sample.iter().for_each(|each| check_logprobs(raw, each, settings.num_logprobs));
                }
            }
        }
    }
}

#[test]
fn draws_pass_a_chi_square_test_over_steps_and_over_seeds() {
    const NUM_DRAWS: usize = 20_000;
    let mut pool = Pool::new(1, &[], false).unwrap();
    let raw: Vec<_> = (0..300).map(|id| (id * 37 % 101) as f32 / 25.0).collect();
    let logits: Vec<_> = raw.iter().copied().map(f64::from).collect();
    let cases = [(1.0, 0, 1.0, 0.0), (0.7, 0, 0.3, 0.0), (1.5, 50, 0.9, 0.0), (1.0, 0, 1.0, 0.2)];
    for (temperature, top_k, top_p, min_p) in cases {
        let base = SamplerSettings { temperature, top_k, top_p, min_p, ..Default::default() };
        let (weights, nucleus) = naive_filter(&logits, &base);
        let total: f64 = nucleus.iter().map(|&id| weights[id]).sum();
        for draws_per_seed in [1, NUM_DRAWS] {
            let mut sampler = Sampler::new(Isa::best(), raw.len()).unwrap();
            let mut counts = vec![0.0; raw.len()];
            for draw in 0..NUM_DRAWS {
                if draw % draws_per_seed == 0 {
                    sampler.add(0, SamplerSettings { seed: draw as u64, ..base.clone() }).unwrap();
                }
                let samples = sampler.sample(&mut pool, &raw, &[0], &HashMap::new()).unwrap();
                counts[samples[0].as_ref().unwrap().token_id as usize] += 1.0;
            }
            assert_eq!(nucleus.iter().map(|&id| counts[id]).sum::<f64>(), NUM_DRAWS as f64);
            let term = |&id: &usize| {
                let expected = weights[id] / total * NUM_DRAWS as f64;
                (counts[id] - expected).powi(2) / expected
            };
            let (statistic, freedom) =
                (nucleus.iter().map(term).sum::<f64>(), nucleus.len() as f64 - 1.0);
            assert!(
                (statistic - freedom).abs() < 4.0 * (2.0 * freedom).sqrt(),
                "{statistic} for {base:?}"
            );
        }
    }
}

#[test]
fn a_row_that_is_no_distribution_fails_alone() {
    let mut pool = Pool::new(1, &[], false).unwrap();
    for isa in Isa::available() {
        let mut sampler = Sampler::new(isa, 200).unwrap();
        sampler.add(0, SamplerSettings::default()).unwrap();
        for (bad, places) in [
            (f32::NAN, 0..1),
            (f32::INFINITY, 150..151),
            (f32::NAN, 199..200),
            (BANNED as f32, 0..200),
        ] {
            let mut logits = vec![0.0; 400];
            logits[places].fill(bad);
            let samples = sampler.sample(&mut pool, &logits, &[0, 0], &HashMap::new()).unwrap();
            assert!(samples[0].is_none() && samples[1].is_some());
            let scores = sampler.score(&mut pool, &logits, &[7, 7], &[2, 2]).unwrap();
            assert!(scores[0].values[0].is_nan());
            assert_eq!((&scores[1].token_ids[..], scores[1].rank), (&[7, 0, 1][..], 8));
        }
    }
}

#[test]
fn extreme_settings_still_give_an_allowed_token() {
    let mut pool = Pool::new(1, &[], false).unwrap();
    let mut sampler = Sampler::new(Isa::best(), 4).unwrap();
    let logits = [f32::MAX, 3.0, BANNED as f32, f32::MIN];
    for extreme in [f64::from_bits(1), 1e-30, 1e30, f64::MAX] {
        let settings = SamplerSettings {
            temperature: extreme,
            top_p: extreme.min(1.0),
            repetition_penalty: extreme,
            frequency_penalty: -extreme,
            logit_bias: vec![(1, extreme), (2, extreme)],
            ..Default::default()
        };
        sampler.add(0, settings).unwrap();
        for _ in 0..20 {
            let samples = sampler.sample(&mut pool, &logits, &[0], &HashMap::new()).unwrap();
            assert_ne!(samples[0].as_ref().unwrap().token_id, 2);
        }
    }
}

#[test]
fn a_pool_wins_when_it_is_likelier_as_a_whole() {
    let mut pool = Pool::new(1, &[], false).unwrap();
    let mut sampler = Sampler::new(Isa::best(), 4).unwrap();
    sampler.add(0, SamplerSettings { pooled_from: Some(2), ..Default::default() }).unwrap();
    for (odds, expected) in [([0.4f32, 0.1, 0.2, 0.3], 3), ([0.5, 0.1, 0.1, 0.3], 0)] {
        let samples = sampler.sample(&mut pool, &odds.map(f32::ln), &[0], &HashMap::new());
        assert_eq!(samples.unwrap()[0].as_ref().unwrap().token_id, expected);
    }
}

#[test]
fn two_distributions_with_one_seed_agree_as_often_as_their_distance_allows() {
    const NUM_DRAWS: usize = 4000;
    let mut pool = Pool::new(1, &[], false).unwrap();
    let logits =
        |tilt: f32| (0..500).map(move |id| (id * 37 % 101) as f32 / 20.0 + tilt * (id % 7) as f32);
    let [near, far] = [0.0, 0.2].map(|tilt| {
        let total: f32 = logits(tilt).map(f32::exp).sum();
        logits(tilt).map(move |logit| logit.exp() / total)
    });
    let distance = near.zip(far).map(|(p, q)| (p - q).abs()).sum::<f32>() / 2.0;
    let mut sampler = Sampler::new(Isa::best(), 500).unwrap();
    let settings = SamplerSettings { temperature: 1.0, seed: 7, ..Default::default() };
    sampler.add(0, settings.clone()).unwrap();
    let (rows, mut output, mut num_agreed) =
        (Vec::from_iter(logits(0.0).chain(logits(0.2))), Vec::new(), 0);
    for _ in 0..NUM_DRAWS {
        sampler
            .add(1, SamplerSettings { output_token_ids: output.clone(), ..settings.clone() })
            .unwrap();
        let samples = sampler.sample(&mut pool, &rows, &[0, 1], &HashMap::new()).unwrap();
        num_agreed += usize::from(samples[0] == samples[1]);
        output.push(samples[0].as_ref().unwrap().token_id);
    }
    let share = num_agreed as f32 / NUM_DRAWS as f32;
    assert!(((1.0 - distance) / (1.0 + distance)..1.0 - distance).contains(&share), "{share}");
}
