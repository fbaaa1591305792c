//! Prints a greedy continuation of 32 tokens.
//!
//! `cargo run --release -p snugllm --example generate -- DIR "A prompt" [BUDGET_MIB]`

use std::io::Write;
use std::process::ExitCode;

use snugllm::{Engine, Finish, Options, Sampling};

fn run() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (folder, prompt, mebibytes) = match &arguments[..] {
        [folder, prompt] => (folder, prompt, None),
        [folder, prompt, budget] => (folder, prompt, Some(budget.parse::<u32>()?)),
        _ => return Err("give a packed folder, a prompt, and perhaps a budget in MiB".into()),
    };
    let memory_budget = mebibytes.map(|count| (count as usize) << 20);
    let mut engine = Engine::open(folder, Options { memory_budget, ..Options::default() })?;
    let mut out = std::io::stdout();
    for delta in engine.stream(&**prompt, &Sampling { max_tokens: 32, ..Sampling::default() })? {
        let delta = delta?;
        write!(out, "{}", delta.text)?;
        out.flush()?;
        match delta.finish {
            Some(Finish::Failed(reason)) => return Err(reason.into()),
            Some(Finish::FittedContext) => {
                return Err("the context is full: raise the budget".into());
            }
            _ => {}
        }
    }
    Ok(writeln!(out)?)
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
