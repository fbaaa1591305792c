//! The hit rates of the slots' policy on a trace of routing, with 6 to 50% of the experts held.
//!
//! `cargo run --release -p snugllm-store --example replay -- TRACE.jsonl EXPERTS`
//!
//! Each line of the trace is a token: `{"layers": [[expert, ...], ...]}`. The first quarter of the
//! tokens is not scored.

use snugllm_store::Slots;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, path, count] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give a trace, and the number of experts in a layer".into());
    };
    let (count, mut tokens) = (count.parse::<usize>()?, Vec::<Vec<Vec<usize>>>::new());
    for line in std::fs::read_to_string(path)?.lines() {
        let mut token: serde_json::Value = serde_json::from_str(line)?;
        tokens.push(serde_json::from_value(token["layers"].take())?);
    }
    let num_pieces = tokens[0].len() * count;
    for share in [0.06, 0.125, 0.25, 0.5] {
        let mut slots = Slots::new((share * num_pieces as f64) as usize, num_pieces);
        let (mut hits, mut queries) = (0, 0);
        for (index, token) in tokens.iter().enumerate() {
            if index == tokens.len() / 4 {
                (hits, queries) = (0, 0);
            }
            for (first, chosen) in (0..).step_by(count).zip(token) {
                let pieces: Vec<_> = chosen.iter().map(|expert| first + expert).collect();
                slots.count(first..first + count, pieces.iter().map(|&piece| (piece, 1.0)));
                for &piece in &pieces {
                    queries += 1;
                    match slots.slot_of(piece) {
                        Some(_) => hits += 1,
                        None => _ = slots.place(piece, |holder| !pieces.contains(&holder)),
                    }
                }
            }
        }
        println!("{:4.1}% held: {:.1}% hit", 100.0 * share, 100.0 * hits as f64 / queries as f64);
    }
    Ok(())
}
