//! The `quantloom` command: parses flags, calls the pipeline, and prints.

mod allocator;
mod args;
mod commands;
mod console;
mod plan_text;
mod score_text;
mod table;

use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use quantloom::Runtime;
use quantloom::printable;
use serde_json::{Value, json};

use crate::commands::{AnyError, Outcome};
use crate::console::{Console, report_error};

const WRONG_CALL: u8 = 2;

fn main() -> ExitCode {
    let cli = match args::Cli::try_parse() {
        Ok(cli) => cli,
        // clap quotes arguments as they are, and they may be the names of downloaded files.
        Err(error) if error.use_stderr() && !arguments_are_printable() => {
            report_error(error.to_string().trim_start_matches("error: "));
            return ExitCode::from(WRONG_CALL);
        }
        Err(error) => error.exit(),
    };
    let console = Console::new();
    let outcome = run(&cli, &console);
    let notes = console.finish();
    let outcome = match outcome {
        Ok(mut outcome) => {
            outcome.json["notes"] = notes.into();
            outcome
        }
        Err(error) => {
            report_error(&error.to_string());
            let json = json!({"error": error.to_string(), "kind": kind_of(error)});
            Outcome { lines: Vec::new(), json, passed: false }
        }
    };
    let lines = if cli.json { json_lines(&outcome.json) } else { outcome.lines };
    match console::print(&lines) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => report_error(&format!("standard output: {error}")),
        _ if outcome.passed => return ExitCode::SUCCESS,
        _ => {}
    }
    ExitCode::FAILURE
}

fn kind_of(error: AnyError) -> quantloom::ErrorKind {
    let ours = error.downcast::<quantloom::Error>().map(|error| *error);
    let ours = ours.or_else(|error| error.downcast::<quantloom::checkpoint::Error>().map(|error| (*error).into()));
    ours.map_or(quantloom::ErrorKind::BadInput, |error| error.kind())
}

fn arguments_are_printable() -> bool {
    std::env::args_os().all(|argument| {
        let text = argument.to_string_lossy();
        printable(&text) == text
    })
}

fn json_lines(document: &Value) -> Vec<String> {
    format!("{document:#}").lines().map(String::from).collect()
}

fn run(cli: &args::Cli, console: &Console) -> Result<Outcome, AnyError> {
    rayon::ThreadPoolBuilder::new().num_threads(cli.threads.map_or(0, usize::from)).build_global()?;
    let defaults = Runtime::default();
    let runtime = Runtime {
        max_memory: cli.max_memory.unwrap_or(defaults.max_memory),
        save_every: Duration::from_secs(cli.save_every),
        progress: console,
        ..defaults
    };
    commands::run(&cli.command, &runtime)
}
