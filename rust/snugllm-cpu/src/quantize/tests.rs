use half::{bf16, f16};

use super::*;

const WIDTH: usize = 200;
const NUM_ROWS: usize = 37;
const EVEN: [f32; WIDTH] = [1.0; WIDTH];
const TARGETS: [Target; 3] = [
    Target::Int8 { group_size: 128 },
    Target::Grid { bits: 4, group_size: 64, importance: &EVEN },
    Target::Fp8 { peak: None },
];

/// Bell-shaped values that all three source types hold exactly.
fn weights() -> Vec<f32> {
    let mut state = 1u64;
    let mut draw = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 58) as f32 - 31.5
    };
    (0..NUM_ROWS * WIDTH).map(|_| (draw() + draw() + draw() + draw()) / 1024.0).collect()
}

fn run(isa: Isa, values: &[f32], target: Target) -> Result<Quantized> {
    Quantizer::new(1, isa)?.quantize(Source::Float32(values), WIDTH, target)
}

fn e4m3(code: u8) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let size = (fraction + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - 7);
    if code < 128 { size } else { -size }
}

fn errors(isa: Isa, values: &[f32], target: Target) -> Vec<f32> {
    let out = run(isa, values, target).unwrap();
    let num_groups = target.num_groups(WIDTH).unwrap();
    let restore = |at: usize| {
        let group = |size: usize| at / WIDTH * num_groups + at % WIDTH / size;
        let code = f32::from(out.codes[at]);
        match target {
            Target::Int8 { group_size } => (code - 128.0) * out.scales[group(group_size)],
            Target::Grid { group_size, .. } => {
                (code - out.zeros[group(group_size)]) * out.scales[group(group_size)]
            }
            Target::Fp8 { .. } => e4m3(out.codes[at]) * out.scales[at / WIDTH],
        }
    };
    (0..values.len()).map(|at| restore(at) - values[at]).collect()
}

fn groups(values: &[f32], size: usize) -> impl Iterator<Item = &[f32]> {
    values.chunks(WIDTH).flat_map(move |row| row.chunks(size))
}

fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |most, each| most.max(each.abs()))
}

#[test]
fn int8_is_within_half_a_step() {
    for (isa, size) in Isa::available().into_iter().flat_map(|isa| [(isa, 1.0), (isa, 1e-4)]) {
        let values: Vec<_> = weights().iter().map(|each| each * size).collect();
        let errors = errors(isa, &values, TARGETS[0]);
        for (values, errors) in groups(&values, 128).zip(groups(&errors, 128)) {
            assert!(peak(errors) <= 0.501 * (peak(values) / 127.0 + 6e-8), "{isa:?}");
        }
    }
}

#[test]
fn fp8_picks_the_nearest_code() {
    let values = weights();
    for (isa, top) in Isa::available().into_iter().flat_map(|isa| [(isa, None), (isa, Some(0.5))]) {
        let out = run(isa, &values, Target::Fp8 { peak: top }).unwrap();
        for (row, values) in values.chunks(WIDTH).enumerate() {
            assert_eq!(out.scales[row], top.unwrap_or(peak(values)) / 448.0);
            for (value, &code) in values.iter().zip(&out.codes[row * WIDTH..]) {
                let miss = |code: u8| (e4m3(code) - value / out.scales[row]).abs();
                assert!(
                    (0..255).filter(|&other| other != 127).all(|other| miss(code) <= miss(other))
                );
            }
        }
    }
}

#[test]
fn the_search_beats_plain_rounding() {
    (2..=6).for_each(check_search);
}

fn check_search(bits: usize) {
    let (values, top_code) = (weights(), ((1 << bits) - 1) as f32);
    let target = Target::Grid { bits, group_size: 64, importance: &EVEN };
    let plain_error = |group: &[f32]| {
        let low = group.iter().fold(0.0f32, |least, each| least.min(*each));
        let step = (group.iter().fold(0.0f32, |most, each| most.max(*each)) - low) / top_code;
        group.iter().map(|x| (((x - low) / step).round() * step + low - x).powi(2)).sum::<f32>()
    };
    let plain: f32 = groups(&values, 64).map(plain_error).sum();
    for isa in Isa::available() {
        let searched: f32 = errors(isa, &values, target).iter().map(|each| each * each).sum();
        assert!(searched < 0.88 * plain, "{isa:?} {bits}: {searched} against {plain}");
    }
}

#[test]
fn important_columns_are_rounded_more_closely() {
    let importance: Vec<_> = (0..WIDTH).map(|at| if at % 40 == 0 { 100.0 } else { 1.0 }).collect();
    let on_them = |importance| {
        let errors =
            errors(Isa::best(), &weights(), Target::Grid { bits: 4, group_size: 64, importance });
        errors.iter().step_by(40).map(|each| each * each).sum::<f32>()
    };
    assert!(on_them(&importance) < 0.2 * on_them(&EVEN));
}

#[test]
fn scales_and_zeros_are_storable() {
    let out = run(Isa::best(), &weights(), TARGETS[1]).unwrap();
    assert!(out.codes.iter().all(|&code| code < 16));
    assert!(out.scales.iter().all(|&scale| f16::from_f32(scale).to_f32() == scale));
    assert!(out.zeros.iter().all(|&zero| f32::from((zero * 16.0) as u8) == zero * 16.0));
}

#[test]
fn flat_and_one_sided_groups_survive() {
    let rows: [fn(usize) -> f32; 6] = [
        |_| 0.0,
        |_| 0.37,
        |_| -5.0,
        |at| 1.0 + at as f32 / 1e3,
        |at| -1.0 - at as f32 / 1e3,
        |at| if at == 7 { 900.0 } else { 0.0 },
    ];
    let values: Vec<_> = rows.iter().flat_map(|row| (0..WIDTH).map(row)).collect();
    for (isa, target) in
        Isa::available().into_iter().flat_map(|isa| TARGETS.map(|each| (isa, each)))
    {
        let errors = errors(isa, &values, target);
        for (values, errors) in values.chunks(WIDTH).zip(errors.chunks(WIDTH)) {
            assert!(errors.iter().all(|error| error.abs() <= peak(values) / 25.0), "{isa:?}");
        }
    }
}

#[test]
fn threads_source_types_and_neighbouring_rows_change_nothing() {
    let values = weights();
    let halves: Vec<_> = values.iter().map(|&each| f16::from_f32(each).to_bits()).collect();
    let brains: Vec<_> = values.iter().map(|&each| bf16::from_f32(each).to_bits()).collect();
    let mut threaded = Quantizer::new(3, Isa::best()).unwrap();
    for target in TARGETS {
        let expected = run(Isa::best(), &values, target).unwrap();
        for source in [Source::Float16(&halves), Source::Bfloat16(&brains)] {
            assert_eq!(threaded.quantize(source, WIDTH, target).unwrap(), expected);
        }
        let tail = run(Isa::best(), &values[5 * WIDTH..], target).unwrap();
        assert!(expected.codes.ends_with(&tail.codes) && expected.scales.ends_with(&tail.scales));
    }
}

#[test]
fn bad_input_is_refused() {
    for (target, bad) in TARGETS.into_iter().flat_map(|t| [(t, f32::NAN), (t, f32::NEG_INFINITY)]) {
        let mut values = weights();
        values[20 * WIDTH + 3] = bad;
        assert!(run(Isa::best(), &values, target).is_err());
    }
    let refuses = |values: &[f32], target| run(Isa::best(), values, target).is_err();
    assert!(refuses(&[1e9; WIDTH], TARGETS[0]) && refuses(&[1e9; WIDTH], TARGETS[1]));
    assert!(refuses(&[0.0; WIDTH + 1], TARGETS[0]));
    assert!(refuses(&EVEN, Target::Int8 { group_size: 0 }));
    assert!(refuses(&EVEN, Target::Grid { bits: 4, group_size: 32, importance: &[0.0; WIDTH] }));
    assert!(refuses(&EVEN, Target::Grid { bits: 4, group_size: 32, importance: &[1.0] }));
}
