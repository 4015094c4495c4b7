//! Times the command, and takes its peak memory, on generated checkpoints with the geometry of a 122B model.
//!
//!     cargo bench --bench scale -- [LAYERS...] [calibrated]
//!
//! The default is 4 and 12 layers, which needs 50 GB in `TMPDIR`. `calibrated` adds a calibrated conversion of the first.

mod generate;

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use wait4::Wait4;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn timed(layers: usize, folder: &Path, job: &str, arguments: &[&dyn AsRef<std::ffi::OsStr>]) -> Result<()> {
    let (started, mut command) = (Instant::now(), Command::new(env!("CARGO_BIN_EXE_quantloom")));
    command.args(job.split(' ')).args(arguments).current_dir(folder).stdout(Stdio::from(std::io::stderr()));
    let ended = command.spawn()?.wait4()?;
    if !ended.status.success() {
        return Err(format!("{job} failed").into());
    }
    println!("| {layers} | `{job}` | {:.0} s | {} MiB |", started.elapsed().as_secs_f64(), ended.rusage.maxrss >> 20);
    Ok(())
}

fn main() -> Result<()> {
    let mut sizes: Vec<usize> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    if sizes.is_empty() {
        sizes = vec![4, 12];
    }
    println!("| Layers | Job | Time | Peak memory |\n|---|---|---|---|");
    for (index, &layers) in sizes.iter().enumerate() {
        let scratch = tempfile::tempdir()?;
        let (folder, text) = (scratch.path(), generate::fixture("prose.txt"));
        // Q8_0 and a 3-bit build of it.
        let (needed, free) = (3_700_000_000 * (layers as u64 + 2), fs4::available_space(folder)?);
        if needed > free {
            return Err(format!("{layers} layers need {needed} bytes in TMPDIR, and {free} are free").into());
        }
        let (source, imatrix) = generate::checkpoint(folder, layers)?;
        timed(layers, folder, "convert -o out --bpw 3 --imatrix", &[&imatrix, &source])?;
        timed(layers, folder, "score --windows 1 --text", &[&text, &source, &"out"])?;
        if index == 0 && std::env::args().any(|argument| argument == "calibrated") {
            timed(layers, folder, "convert -o out --force --bpw 4.5 --tokens 256", &[&source])?;
        }
    }
    Ok(())
}
