//! The `quantloom` command: parses flags, calls the pipeline, and prints.

mod args;
mod commands;
mod console;
mod plan_text;
mod score_text;
mod table;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use quantloom::Runtime;

use crate::console::{Console, printable, report};

/// The system allocator hands each batch's matrices back to the kernel, and then pays to fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type AnyError = Box<dyn std::error::Error>;

fn main() -> ExitCode {
    let (cli, console) = (args::Cli::parse(), Console::new());
    let outcome = run(&cli, &console);
    let notes = console.finish();
    let (document, succeeded) = match outcome {
        Ok(mut outcome) if cli.json => {
            outcome.json["notes"] = notes.into();
            (format!("{:#}\n", outcome.json), outcome.passed)
        }
        Ok(outcome) => (printable(&outcome.text), outcome.passed),
        Err(error) => {
            report(&format!("error: {error}"));
            (
                if cli.json {
                    format!("{:#}\n", serde_json::json!({"error": error.to_string()}))
                } else {
                    String::new()
                },
                false,
            )
        }
    };
    match std::io::stdout().write_all(document.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => report(&format!("error: standard output: {error}")),
        _ if succeeded => return ExitCode::SUCCESS,
        _ => {}
    }
    ExitCode::FAILURE
}

fn run(cli: &args::Cli, console: &Console) -> Result<commands::Outcome, AnyError> {
    rayon::ThreadPoolBuilder::new().num_threads(cli.threads.map_or(0, usize::from)).build_global()?;
    let defaults = Runtime::default();
    commands::run(
        &cli.command,
        &Runtime {
            max_memory: cli.max_memory.unwrap_or(defaults.max_memory),
            save_every: Duration::from_secs(cli.save_every),
            progress: console,
            ..defaults
        },
    )
}
