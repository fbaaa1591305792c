//! Answers a batch of prompts, from JSON on standard input to JSON on standard output.
//!
//! ```sh
//! echo '{"prompts": ["Once", [{"role": "user", "content": "Hi"}]], "sampling": {"max_tokens": 9}}' |
//!     cargo run --release -p snugllm --example batch -- DIR
//! ```

use snugllm::{Engine, Options, Prompt, Sampling};

#[derive(serde::Deserialize)]
struct Job {
    prompts: Vec<Prompt>,
    #[serde(default)]
    sampling: Sampling,
    #[serde(default)]
    options: Options,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args().nth(1).ok_or("give a packed folder")?;
    let job: Job = serde_json::from_reader(std::io::stdin())?;
    let mut engine = Engine::open(folder, job.options).map_err(|error| error.to_string())?;
    let answers = engine.generate(job.prompts, &job.sampling)?;
    Ok(serde_json::to_writer(std::io::stdout(), &answers)?)
}
