//! Clocks for calls and for programs.

use std::fmt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use wait4::Wait4;

use crate::Result;

/// The shortest time, in seconds, of the runs that start within half a second. There are at least two.
pub fn fastest(run: impl Fn()) -> f64 {
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.len() < 2 || started.elapsed() < Duration::from_millis(500) {
        let start = Instant::now();
        run();
        times.push(start.elapsed().as_secs_f64());
    }
    times.into_iter().fold(f64::MAX, f64::min)
}

/// What one run of a program took.
#[derive(Clone, Copy)]
pub struct Usage {
    pub seconds: f64,
    pub peak_bytes: Option<u64>,
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let digits = if self.seconds < 10.0 { 2 } else { 1 };
        write!(f, "{:.digits$} s", self.seconds)?;
        self.peak_bytes.map_or(Ok(()), |bytes| write!(f, ", {} MiB", bytes >> 20))
    }
}

/// The faster of two runs, unless the first is long. A first run also pays for cold caches and untouched memory.
pub fn warm(run: impl Fn() -> Result<Usage>) -> Result<Usage> {
    let first = run()?;
    let second = if first.seconds < 12.0 { run()? } else { first };
    Ok(if second.seconds < first.seconds { second } else { first })
}

/// Runs a program, and fails with the end of its messages if it does.
pub fn program(command: &mut Command) -> Result<Usage> {
    let (log, started) = (tempfile::NamedTempFile::new()?, Instant::now());
    let ended = command.stdout(Stdio::null()).stderr(log.reopen()?).spawn()?.wait4()?;
    if !ended.status.success() {
        let messages = std::fs::read_to_string(log)?;
        return Err(format!("{command:?} failed: {}", messages.lines().last().unwrap_or_default()).into());
    }
    Ok(Usage { seconds: started.elapsed().as_secs_f64(), peak_bytes: Some(ended.rusage.maxrss) })
}

/// Runs the command in `folder`. Each word of `line` is one argument.
pub fn quantloom(folder: &std::path::Path, line: &str) -> Result<Usage> {
    // Beside the benchmark if it was copied elsewhere with the command, and otherwise where cargo built it.
    let beside = Some(std::env::current_exe()?.with_file_name("quantloom")).filter(|path| path.is_file());
    let mut command = Command::new(beside.unwrap_or(env!("CARGO_BIN_EXE_quantloom").into()));
    program(command.args(line.split(' ')).current_dir(folder))
}
