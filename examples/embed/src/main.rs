//! Uses quantloom as a library, and asserts what a tool may rely on. From the repository's root:
//!
//! ```sh
//! cargo run --manifest-path examples/embed/Cargo.toml -- fixtures/qwen3/hf
//! ```

mod listener;
mod storage;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use quantloom::arch::Tokenization;
use quantloom::arch::serde_json::{self, Value};
use quantloom::calibrate::calibrate_fully;
use quantloom::{Calibration, Corpus, ErrorKind, Head, Recipe, Runtime, Source, Stage, Target, Text, convert_into};

use crate::listener::Listener;
use crate::storage::{Build, MemorySink, MemoryStore};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Enough for a demonstration. A real build wants far more, such as `Corpus::spread` takes from the built-in text.
const CALIBRATION_TEXT: &str = "The weaver counted her threads twice before she sat down at the loom, \
    since a pattern that begins one thread short cannot be mended at the end.";

fn main() -> Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or("usage: quantloom-embed SAFETENSORS_FOLDER")?);
    let store = MemoryStore::load(&folder)?;
    let config: Value = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    let tokenizer_files = read_tokenizer_files(&folder)?;

    // From here on, the model comes from memory alone.
    let listener = Listener::default();
    let runtime = Runtime { progress: &listener, ..Runtime::default() };
    let open =
        |config| Source::from_store("mine", config, store.clone(), tokenizer_files.clone(), &Head::Drop, &runtime);
    let source = open(config.clone())?;
    let tokens = Text::of(&source)?.encode(CALIBRATION_TEXT)?;
    let corpus = Corpus::of_windows(&source, vec![tokens], Vec::new())?;
    let calibration = Calibration::run(&source, &corpus, &runtime)?;

    let build = quantize(&source, &calibration, &runtime)?;
    assert!(build.tensors.keys().any(|name| name.ends_with(".scales")), "no tensor was packed");
    assert!(build.files.contains_key("config.json"), "the build has no config");
    println!("received {} tensors and {} files", build.tensors.len(), build.files.len());

    let weights_rounded = listener.units_done(Stage::Rounding);
    assert!(weights_rounded > 0, "no progress was reported");
    println!("heard of {weights_rounded} weights rounded");

    let rebuilt = cancel_and_resume(&source, &corpus)?;
    assert!(rebuilt == build, "the resumed job gave other bytes");
    println!("resumed, and received the same bytes");

    let mut wrong_width = config.clone();
    wrong_width["hidden_size"] = 4096.into();
    assert_fails(open(wrong_width), ErrorKind::BadInput);

    let mut unknown_architecture = config;
    unknown_architecture["model_type"] = "mamba".into();
    assert_fails(open(unknown_architecture), ErrorKind::UnsupportedModel);

    let cramped = Runtime { max_memory: 1000, ..Runtime::default() };
    assert_fails(quantize(&source, &calibration, &cramped), ErrorKind::OutOfMemory);
    Ok(())
}

/// The chat template and the stop tokens have files of their own, so the library is asked which ones it needs.
fn read_tokenizer_files(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut texts = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if Tokenization::reads(&name) {
            let text = fs::read_to_string(folder.join(&name))?;
            texts.insert(name, text);
        }
    }
    Ok(texts)
}

/// Makes the best build of five bits per weight, with no folder in between.
fn quantize(source: &Source, calibration: &Calibration, runtime: &Runtime) -> quantloom::Result<Build> {
    let recipe = Recipe::new(Target::BitsPerWeight(5.0));
    let sink = MemorySink::default();
    convert_into(source, &recipe, Some(calibration), &sink, runtime)?;
    Ok(sink.into_build())
}

/// Cancels a calibration, resumes it, and builds from it. Only a job that writes a file or a folder can resume.
fn cancel_and_resume(source: &Source, corpus: &Corpus) -> Result<Build> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("calibration.safetensors");

    // This job is over long before the usual time to save, so it saves at every step.
    let impatient = Listener::cancelling_in(Stage::BackwardSweep);
    let runtime = Runtime { progress: &impatient, save_every: Duration::ZERO, ..Runtime::default() };
    assert_fails(calibrate_fully(source, corpus, &path, &runtime), ErrorKind::Cancelled);
    assert!(!path.exists(), "the cancelled job left an output");

    // To resume, after a cancellation as after a kill, make the same call again.
    let patient = Listener::default();
    let runtime = Runtime { progress: &patient, ..runtime };
    calibrate_fully(source, corpus, &path, &runtime)?;
    assert_eq!(patient.units_done(Stage::ForwardSweep), 0, "finished work was done again");

    let calibration = Calibration::open(&path)?;
    Ok(quantize(source, &calibration, &runtime)?)
}

fn assert_fails<T>(result: quantloom::Result<T>, expected: ErrorKind) {
    let Err(error) = result else { panic!("succeeded, but {expected:?} was expected") };
    assert_eq!(error.kind(), expected, "{error}");
    println!("{expected:?}: {error} ({})", advice(error.kind()));
}

/// The kind decides what to do about a failure. The message is only for people.
fn advice(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::BadInput => "correct the input",
        ErrorKind::UnsupportedModel => "choose another model",
        ErrorKind::OutOfMemory => "raise the memory limit",
        ErrorKind::OutOfDisk => "make room, and call again",
        ErrorKind::Network => "call again later",
        ErrorKind::Cancelled => "call again to resume",
        _ => "show the message",
    }
}
