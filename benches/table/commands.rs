//! Every command on a tiny model and on the user's, beside the peers.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use quantloom::checkpoint::FileDigest;

use crate::Result;
use crate::generate::fixture;
use crate::measure::{self, Usage};

/// llama.cpp's pass over 8 windows of 512 tokens through each GGUF given. With two, it keeps all logits, as KL needs.
const LLAMA_PASS: &str = "
import os, sys, llama_cpp
for path in sys.argv[1:]:
    threads = len(os.sched_getaffinity(0)) if sys.platform == 'linux' else os.cpu_count()
    llama = llama_cpp.Llama(path, n_ctx=512, n_threads_batch=threads, logits_all=len(sys.argv) > 2, verbose=False)
    ids = llama.tokenize(open('text', 'rb').read(30000))
    for window in range(8):
        llama.reset()
        llama.eval(ids[512 * window : 512 * (window + 1)])
";

enum Peer {
    None,
    /// Copying the source's weights, and then hashing them.
    CopyAndHash,
    Program(&'static str, &'static [&'static str]),
}

/// In order, since later jobs read what earlier ones wrote. `{}` is the thread count.
const JOBS: [(&str, &[Peer]); 8] = [
    (
        "convert hf --bits 4 --method stock -o stock{}",
        &[
            Peer::CopyAndHash,
            Peer::Program("mlx_lm.convert", &["python", "-m", "mlx_lm", "convert", "--hf-path", "hf", "-q"]),
        ],
    ),
    (
        "calibrate bf16.gguf --calibration text --tokens 4096 -o imatrix.gguf",
        &[Peer::Program("llama.cpp pass", &["python", "-c", LLAMA_PASS, "bf16.gguf"])],
    ),
    ("plan q8_0.gguf --bpw 3.5 --imatrix imatrix.gguf", &[Peer::None]),
    (
        "convert q8_0.gguf --bpw 4.5 --imatrix imatrix.gguf --no-mtp -o fit{}",
        &[Peer::Program(
            "llama-quantize",
            &["llama-quantize", "--allow-requantize", "--imatrix", "imatrix.gguf", "q8_0.gguf", "k.gguf", "Q4_K_S"],
        )],
    ),
    (
        "score bf16.gguf q8_0.gguf --text text",
        &[Peer::Program("llama.cpp passes", &["python", "-c", LLAMA_PASS, "bf16.gguf", "q8_0.gguf"])],
    ),
    ("verify fit{}", &[Peer::None]),
    ("card fit{}", &[Peer::None]),
    ("inspect q8_0.gguf", &[Peer::None]),
];

/// For the tiny model, which alone has an MTP head and calibrates in seconds.
const TINY_JOBS: [(&str, &[Peer]); 2] =
    [("graft fit{} --from hf", &[Peer::None]), ("convert hf --bpw 3.5 --tokens 4096 -o best{}", &[Peer::None])];

impl Peer {
    fn run(&self, folder: &Path, ours: Usage) -> Result<String> {
        let (name, usage) = match self {
            Self::None => return Ok(String::new()),
            Self::CopyAndHash => ("copy and hash", measure::warm(|| copy_and_hash(folder))?),
            Self::Program(name, line) => {
                let run = || {
                    remove(&folder.join("mlx_model"))?;
                    measure::program(Command::new(line[0]).args(&line[1..]).current_dir(folder))
                };
                (*name, measure::warm(run)?)
            }
        };
        Ok(format!("{name} {usage} ({:.1}×)", usage.seconds / ours.seconds))
    }
}

fn copy_and_hash(folder: &Path) -> Result<Usage> {
    let (files, started) = (fs::read_dir(folder.join("hf"))?, Instant::now());
    for path in files.flatten().map(|entry| entry.path()).filter(|path| path.is_file()) {
        fs::copy(&path, folder.join("copy"))?;
        FileDigest::of(&path)?;
    }
    let seconds = started.elapsed().as_secs_f64();
    fs::remove_file(folder.join("copy"))?;
    Ok(Usage { seconds, peak_bytes: None })
}

/// Takes an earlier run's output folder away.
fn remove(output: &Path) -> std::io::Result<()> {
    if output.is_dir() { fs::remove_dir_all(output) } else { Ok(()) }
}

fn rows<'a>(name: &str, inputs: [PathBuf; 3], jobs: impl Iterator<Item = &'a (&'a str, &'a [Peer])>) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (folder, text) = (scratch.path(), fixture("../examples/pipeline/calibrate/texts/calibration.txt"));
    for (link, path) in ["hf", "bf16.gguf", "q8_0.gguf", "text"].into_iter().zip(inputs.into_iter().chain([text])) {
        symlink(path.canonicalize().map_err(|error| format!("{}: {error}", path.display()))?, folder.join(link))?;
    }
    for (job, peers) in jobs {
        let run = |threads: usize| {
            let job = job.replace("{}", &threads.to_string());
            measure::warm(|| {
                job.split(" -o ").skip(1).try_for_each(|output| remove(&folder.join(output)))?;
                measure::quantloom(folder, &format!("{job} --threads {threads}"))
            })
        };
        let (one, all) = (run(1)?, run(rayon::current_num_threads().max(2))?);
        let failed = |error| {
            eprintln!("a peer was not timed: {error}");
            String::new()
        };
        let peers = peers.iter().map(|peer| peer.run(folder, all).unwrap_or_else(failed));
        let peers: Vec<String> = peers.filter(|cell| !cell.is_empty()).collect();
        let job = job.split(" -o ").next().unwrap_or(job).replace("{}", "");
        println!("| {name} | `{job}` | {one} | {all} | {} |", peers.join("; "));
    }
    Ok(())
}

pub fn table(models: &[String]) -> Result<()> {
    println!("| Model | Job | One thread | All threads | Peer (times ours) |\n|---|---|---|---|---|");
    let tiny = ["hf", "gguf/tiny-qwen35-Q8_0.gguf", "gguf/tiny-qwen35-Q8_0.gguf"];
    rows("tiny", tiny.map(|name| fixture(&format!("qwen35/{name}"))), JOBS.iter().chain(&TINY_JOBS))?;
    for model in models.iter().map(|model| model.trim_end_matches('/')) {
        let inputs = ["", "-bf16.gguf", "-q8_0.gguf"].map(|ending| format!("{model}{ending}").into());
        rows(model.rsplit('/').next().unwrap_or(model), inputs, JOBS.iter())?;
    }
    Ok(())
}
