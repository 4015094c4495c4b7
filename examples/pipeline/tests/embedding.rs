//! What another tool does with the library: its own weights and sink, progress, cancelling, and kinds of failure.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use quantloom::arch::{Naming, Store, StoreError};
use quantloom::checkpoint::Spec;
use quantloom::plan::Method;
use quantloom::{
    Calibration, Corpus, Error, ErrorKind, Event, Head, Progress, Recipe, Runtime, Sink, Source, Stage, Target, Text,
    Trial, convert, convert_into,
};
use serde_json::json;

use crate::harness::{Folder, PROSE, Scratch, fixture};

struct Decoded(BTreeMap<String, (Vec<usize>, Vec<f32>)>);

impl Store for Decoded {
    fn naming(&self) -> Naming {
        Naming::Safetensors
    }

    fn names(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }

    fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.0.get(name)?.0)
    }

    fn read(&self, name: &str, start: usize, out: &mut [f32]) -> Result<(), StoreError> {
        out.copy_from_slice(&self.0[name].1[start..][..out.len()]);
        Ok(())
    }
}

/// A folder's model with nothing of it on disk.
fn supplied(folder: &Folder, with_files: bool) -> quantloom::Result<Source> {
    let tensors = folder.tensors.iter().map(|(name, stored)| (name.clone(), (stored.shape.clone(), stored.values())));
    let mut files = folder.texts.clone();
    files.extend(folder.json.iter().map(|(name, value)| (format!("{name}.json"), value.to_string())));
    files.retain(|_, _| with_files);
    Source::from_store(
        "mine",
        folder.config().clone(),
        Decoded(tensors.collect()),
        files,
        &Head::Keep,
        &Runtime::default(),
    )
}

/// Keeps every byte, and fails a test if one comes twice.
#[derive(Default)]
struct Collected {
    tensors: Mutex<BTreeMap<String, Vec<Option<u8>>>>,
    files: Mutex<BTreeMap<String, Vec<u8>>>,
}

impl Sink for Collected {
    fn begin(&self, tensors: &[Spec]) -> io::Result<()> {
        let unwritten = tensors.iter().map(|spec| (spec.name.clone(), vec![None; spec.bytes() as usize]));
        self.tensors.lock().unwrap().extend(unwritten);
        Ok(())
    }

    fn write(&self, tensor: &str, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let mut tensors = self.tensors.lock().unwrap();
        for (place, &byte) in tensors.get_mut(tensor).unwrap()[offset..][..bytes.len()].iter_mut().zip(bytes) {
            assert!(place.replace(byte).is_none());
        }
        Ok(())
    }

    fn file(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        self.files.lock().unwrap().insert(name.into(), contents.into());
        Ok(())
    }
}

fn recipe(tokens: usize) -> Recipe {
    Recipe { tokens: Some(tokens), ..Recipe::new(Target::BitsPerWeight(4.0)) }
}

/// A runtime that has no folder to write to.
fn homeless() -> Runtime<'static> {
    Runtime { scratch: "/no/such/folder".into(), ..Runtime::default() }
}

#[test]
fn from_memory_into_a_sink_gives_the_bytes_of_a_folder() {
    let (scratch, model) = (Scratch::new(), Folder::load(&fixture("qwen35/hf")));
    let source = supplied(&model, true).unwrap();
    let stock = Recipe { method: Some(Method::Stock), tokens: None, ..recipe(0) };
    // The build is read back from memory, and with the least limit that works, from a file.
    let tight = match convert_into(
        &source,
        &recipe(256),
        None,
        &Collected::default(),
        &Runtime { max_memory: 1, ..homeless() },
    ) {
        Err(Error::OutOfMemory { needed, .. }) => Runtime { max_memory: needed, ..Runtime::default() },
        other => panic!("{other:?}"),
    };
    for (recipe, runtime, options) in [
        (stock, homeless(), "--method stock"),
        (recipe(256), homeless(), "--tokens 256"),
        (recipe(256), tight, "--tokens 256"),
    ] {
        let sink = Collected::default();
        convert_into(&source, &recipe, None, &sink, &runtime).unwrap();
        let expected = scratch.build("out", &format!("@qwen35/hf --bpw 4 {options} --force"));
        let bytes = expected
            .tensors
            .iter()
            .map(|(name, stored)| (name.clone(), stored.bytes.iter().copied().map(Some).collect()));
        assert!(sink.tensors.into_inner().unwrap() == bytes.collect(), "{options}");
        let files = sink.files.into_inner().unwrap();
        assert!(files["config.json"] == scratch.files("out")["config.json"] && files.contains_key("tokenizer.json"));
    }
}

#[test]
fn a_supplied_model_is_published_scored_and_told_from_others() {
    let (scratch, runtime) = (Scratch::new(), Runtime::default());
    let mut model = Folder::load(&fixture("qwen3/hf"));
    let source = supplied(&model, true).unwrap();
    convert(&source, &recipe(64), &scratch.path("out"), false, &runtime).unwrap();
    assert_eq!(scratch.run("verify out")["passed"], true);

    let trial = Trial::of_text(&Text::of(&source).unwrap(), &fixture(PROSE), 1, 64).unwrap();
    let build = [Source::open(scratch.path("out"), &Head::Keep, &runtime).unwrap()];
    let mut options =
        quantloom::score::ScoreOptions { save_reference: Some(scratch.path("reference")), ..Default::default() };
    assert!(quantloom::score(&source, &build, &trial, &options, &runtime).unwrap().candidates[0].summary.kl < 0.1);
    options.reference = options.save_reference.take();
    model.poke("model.norm.weight", 3.0);
    let error = quantloom::score(&supplied(&model, true).unwrap(), &build, &trial, &options, &runtime).unwrap_err();
    assert!(error.to_string().contains("another source"), "{error}");
}

#[test]
fn a_model_without_a_tokenizer_is_calibrated_on_tokens() {
    let (scratch, runtime) = (Scratch::new(), homeless());
    let source = supplied(&Folder::load(&fixture("qwen3/hf")), false).unwrap();
    let corpus = Corpus::of_windows(&source, vec![(0..200).collect()], vec![(200..260).collect()]).unwrap();
    let calibration = Calibration::run(&source, &corpus, &runtime).unwrap();
    let (sink, recipe) = (Collected::default(), Recipe::new(Target::BitsPerWeight(8.0)));
    assert!(convert_into(&source, &recipe, Some(&calibration), &sink, &runtime).unwrap().measured_kl.unwrap() < 0.01);
    assert_eq!(Vec::from_iter(sink.files.into_inner().unwrap().into_keys()), ["config.json"]);

    let error = quantloom::convert_calibrated(&source, &recipe, &calibration, &scratch.path("out"), false, &runtime);
    assert!(error.unwrap_err().to_string().contains("no tokenizer") && scratch.names("").is_empty());
    assert!(Corpus::of_windows(&source, vec![vec![640; 64]], Vec::new()).is_err());
}

/// Keeps each stage's total and how far it came, and cancels half way through one.
#[derive(Default)]
struct Listener {
    stages: Mutex<Vec<(Stage, u64, u64)>>,
    cancels_in: Option<Stage>,
    is_cancelled: AtomicBool,
}

impl Progress for Listener {
    fn event(&self, event: Event) {
        let mut stages = self.stages.lock().unwrap();
        match event {
            Event::Began { stage, total, .. } => stages.push((stage, total, 0)),
            Event::Advanced { stage, done, total, .. } => {
                let current = stages.last_mut().unwrap();
                assert_eq!((current.0, current.1), (stage, total));
                current.2 = current.2.max(done);
                self.is_cancelled.fetch_or(self.cancels_in == Some(stage) && 2 * done > total, Ordering::SeqCst);
            }
            _ => {}
        }
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::SeqCst)
    }
}

#[test]
fn a_cancelled_run_goes_on_and_ends_with_the_same_bytes() {
    let scratch = Scratch::new();
    let source = supplied(&Folder::load(&fixture("qwen3moe/hf")), true).unwrap();
    let run = |name: &str, cancels_in| {
        let progress = Listener { cancels_in, ..Listener::default() };
        let runtime = Runtime { progress: &progress, save_every: Duration::ZERO, ..Runtime::default() };
        let kind = convert(&source, &recipe(128), &scratch.path(name), false, &runtime).err().map(|error| error.kind());
        (kind, progress.stages.into_inner().unwrap())
    };
    let (_, whole) = run("whole", None);
    let order = [Stage::ForwardSweep, Stage::BackwardSweep, Stage::Pricing, Stage::Rounding];
    assert_eq!(Vec::from_iter(whole.iter().map(|&(stage, ..)| stage))[..4], order);
    assert!(whole.iter().all(|&(stage, total, done)| done == total || stage == Stage::Hashing), "{whole:?}");

    for stage in order.into_iter().chain([Stage::Running]) {
        assert_eq!(run("out", Some(stage)).0, Some(ErrorKind::Cancelled), "{stage:?}");
        assert!(!scratch.path("out").exists());
    }
    let (failure, rest) = run("out", None);
    assert!(failure.is_none() && rest[0].1 == 0 && rest[1].1 == 0 && rest[3].1 < whole[3].1 / 2, "{rest:?}");
    assert!(scratch.files("out") == scratch.files("whole"));
}

struct Full;

impl Sink for Full {
    fn begin(&self, _: &[Spec]) -> io::Result<()> {
        Ok(())
    }

    fn write(&self, _: &str, _: usize, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::StorageFull.into())
    }

    fn file(&self, _: &str, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn failures_are_told_apart_by_kind() {
    let mut scratch = Scratch::new();
    for (name, field, value) in [
        ("family", "model_type", json!("mamba")),
        ("activation", "hidden_act", json!("gelu")),
        ("malformed", "hidden_size", json!("wide")),
        ("misshapen", "vocab_size", json!(100)),
    ] {
        let mut model = Folder::llama(&json!({}));
        model.edit("config")[field] = value;
        model.save(&scratch.path(name));
    }
    let kind = |scratch: &Scratch, output: std::process::Output| {
        assert!(!scratch.path("out").exists());
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["kind"].clone()
    };
    for (arguments, expected) in [
        ("family --bits 4", "unsupported_model"),
        ("activation --bits 4", "unsupported_model"),
        ("malformed --bits 4", "bad_input"),
        ("misshapen --bits 4", "bad_input"),
        ("./missing --bits 4", "bad_input"),
        ("@qwen3/hf --size 1kB", "bad_input"),
        ("@qwen3/hf --bits 4 --max-memory 1MB", "out_of_memory"),
    ] {
        assert_eq!(
            kind(&scratch, scratch.exits(1, &format!("convert {arguments} -o out --json"))),
            expected,
            "{arguments}"
        );
    }
    assert_eq!(kind(&scratch, scratch.under_ulimit("-f 8", "convert @qwen3/hf --bits 4 -o out --json")), "out_of_disk");

    // A hub that answers with no JSON.
    let hub = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    scratch.1 = Some(format!("http://{}", hub.local_addr().unwrap()));
    std::thread::spawn(move || {
        for mut stream in hub.incoming().flatten() {
            _ = io::Read::read(&mut stream, &mut [0; 4096]);
            _ = io::Write::write_all(
                &mut stream,
                b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nConnection: close\r\n\r\n?",
            );
        }
    });
    assert_eq!(kind(&scratch, scratch.exits(1, "convert org/name --bits 4 -o out --json")), "network");

    let source = Source::open(fixture("qwen3/hf"), &Head::Keep, &Runtime::default()).unwrap();
    let error = convert_into(&source, &recipe(64), None, &Full, &Runtime::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfDisk);
}
