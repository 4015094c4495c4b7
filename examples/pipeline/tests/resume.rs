//! Long runs: kills, full disks, changed inputs and rivals.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use quantloom::{Corpus, Head, Progress, Recipe, Runtime, Source, Target, Text, Trial};

use crate::harness::{Folder, IMATRIX, MOE, PROSE, Scratch, assert_noted, fixture};

/// Starts a command that saves after every step.
fn start(scratch: &Scratch, line: &str) -> Child {
    scratch.command(&format!("{line} --save-every 0")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

fn saves(scratch: &Scratch, output: &str) -> [Option<SystemTime>; 2] {
    let record = |name| scratch.path(&format!(".{output}.partial/journal/{name}.record"));
    ["calibration", "shards"].map(|name| record(name).metadata().and_then(|file| file.modified()).ok())
}

/// Waits for `count` more saves, or for the end.
fn await_saves(scratch: &Scratch, output: &str, child: &mut Child, count: usize) {
    for _ in 0..count {
        let before = saves(scratch, output);
        while saves(scratch, output) == before && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

fn signal(child: &Child, name: &str) {
    assert!(Command::new("kill").args([name, &child.id().to_string()]).status().unwrap().success());
}

/// Kills a command again and again, at random moments after some progress, until it ends. Returns how often.
fn kill_until_done(scratch: &Scratch, output: &str, line: &str) -> usize {
    let mut random = fastrand::Rng::with_seed(5);
    for kills in 0..500 {
        let mut child = start(scratch, &format!("{line} --threads {}", 1 + kills % 3));
        await_saves(scratch, output, &mut child, random.usize(1..4));
        std::thread::sleep(Duration::from_micros(random.u64(..3000)));
        child.kill().unwrap();
        let status = child.wait().unwrap();
        if scratch.path(output).exists() {
            return kills;
        }
        assert_eq!(status.code(), None, "it was not killed, but failed");
    }
    panic!("the runs make no progress")
}

#[test]
fn a_conversion_that_is_killed_again_and_again_ends_with_the_same_bytes() {
    for (options, least) in [("--tokens 1024".to_owned(), 6), (format!("--imatrix {IMATRIX}"), 2)] {
        let (scratch, line) = (Scratch::new(), format!("convert {MOE} --bpw 3.2 {options}"));
        scratch.run(&format!("{line} -o whole"));
        assert!(kill_until_done(&scratch, "out", &format!("{line} -o out")) >= least);
        assert!(scratch.files("out") == scratch.files("whole"), "{options}");
        // The last kill may have come before the sibling was removed.
        scratch.exits(1, &format!("{line} -o out"));
        assert_eq!(scratch.names(""), ["out", "whole"]);
    }
}

#[test]
fn so_does_a_calibration() {
    let (scratch, line) = (Scratch::new(), format!("calibrate {MOE} --tokens 1024 --sensitivity"));
    scratch.run(&format!("{line} -o whole.gguf"));
    assert!(kill_until_done(&scratch, "out.gguf", &format!("{line} -o out.gguf")) >= 3);
    let [whole, resumed] = ["whole.gguf", "out.gguf"].map(|name| fs::read(scratch.path(name)).unwrap());
    assert!(whole == resumed);
}

#[test]
fn a_disk_that_fills_at_any_stage_costs_no_progress_and_leaves_no_model() {
    let (scratch, line) = (Scratch::new(), format!("convert {MOE} --bpw 3.2 --tokens 512 -o out --save-every 0"));
    // A limit on file sizes, in blocks of 512 bytes or more, makes writes fail as a full disk does and needs no root.
    for blocks in [0, 8, 600, 1200, 1800, 2400] {
        let ended = scratch.under_ulimit(&format!("-f {blocks}"), &line);
        let message = String::from_utf8(ended.stderr).unwrap();
        assert!(
            ended.status.code() == Some(1) && message.contains("too large") && message.contains("out"),
            "{message}"
        );
        assert!(scratch.names("").iter().all(|name| name == ".out.partial"));
    }
    assert_noted(&scratch.run(&line), "going on where an earlier run stopped");
    scratch.run(&line.replace("-o out --save-every 0", "-o whole"));
    assert!(scratch.files("out") == scratch.files("whole") && scratch.names("") == ["out", "whole"]);
}

#[test]
fn a_rival_is_refused_and_a_changed_input_is_noticed() {
    let (scratch, line) = (Scratch::new(), "convert m.gguf --bits 3 --calibration text --tokens 512 -o out");
    let mut weights = fs::read(scratch.path("@qwen35/gguf/tiny-qwen35-Q8_0.gguf")).unwrap();
    scratch.write("m.gguf", &weights);
    scratch.write("text", scratch.read(PROSE));
    let mut child = start(&scratch, line);
    await_saves(&scratch, "out", &mut child, 3);
    signal(&child, "-STOP");
    scratch.refuses(line, &["another run"]);
    child.kill().and_then(|()| child.wait()).unwrap();
    scratch.refuses(&line.replace("--bits 3", "--size 1kB"), &["cannot be met"]);
    assert!(saves(&scratch, "out")[0].is_some());

    // The same size and time of modification, and other weights.
    let (modified, middle) = (scratch.path("m.gguf").metadata().unwrap().modified().unwrap(), weights.len() / 2);
    weights[middle..][..3400].iter_mut().for_each(|byte| *byte &= 0x0f);
    scratch.write("m.gguf", weights);
    fs::File::options().write(true).open(scratch.path("m.gguf")).unwrap().set_modified(modified).unwrap();
    assert_noted(&scratch.run(line), "starting again");
    scratch.run(&line.replace("-o out", "-o whole"));
    assert!(scratch.files("out") == scratch.files("whole"));
}

/// Calls a function whenever the stage of this name gets on.
struct During<F> {
    stage: &'static str,
    is_on: AtomicBool,
    call: F,
}

impl<F> During<F> {
    fn new(stage: &'static str, call: F) -> Self {
        Self { stage, is_on: false.into(), call }
    }
}

impl<F: Fn() + Sync> Progress for During<F> {
    fn stage(&self, name: &str, _: u64) {
        self.is_on.store(name.starts_with(self.stage), Ordering::SeqCst);
    }

    fn advance(&self, _: u64) {
        if self.is_on.load(Ordering::SeqCst) {
            (self.call)();
        }
    }
}

/// Every file below `folder`, with its contents.
fn tree(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| if path.is_dir() { tree(&path) } else { vec![(path.clone(), fs::read(path).unwrap())] })
        .collect()
}

#[test]
fn saved_work_that_is_cut_changed_or_deleted_is_done_again() {
    let scratch = Scratch::new();
    let (output, partial) = (scratch.path("out"), scratch.path(".out.partial"));
    let source = Source::open(fixture("qwen3moe/hf"), &Head::Keep, &Runtime::default()).unwrap();
    let recipe = Recipe { tokens: Some(64), ..Recipe::new(Target::BitsPerWeight(5.0)) };
    let convert = |progress: &dyn Progress, save_every| {
        let runtime = Runtime { progress, save_every, ..Runtime::default() };
        quantloom::convert(&source, &recipe, &output, false, &runtime).unwrap();
        let files = scratch.files("out");
        fs::remove_dir_all(&output).unwrap();
        files
    };
    // What a kill leaves when the last block is rounded.
    let left = OnceLock::new();
    let whole = convert(&During::new("running", || _ = left.get_or_init(|| tree(&partial))), Duration::ZERO);
    let left = left.into_inner().unwrap();
    let saved = left.iter().filter(|(path, _)| path.extension().is_none_or(|end| end == "record" || end == "part"));
    assert!(saved.clone().count() >= 8);

    for (damaged, bytes) in saved {
        let flipped: Vec<u8> = bytes.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at % 997 == 20)).collect();
        for replacement in [Some(&bytes[..bytes.len() / 2]), Some(&flipped), None] {
            for (path, bytes) in &left {
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, bytes).unwrap();
            }
            replacement.map_or_else(|| fs::remove_file(damaged), |bytes| fs::write(damaged, bytes)).unwrap();
            assert!(convert(&(), Duration::MAX) == whole, "{}", damaged.display());
        }
    }
}

/// Gives a file other permissions, another link and another time, and leaves its content.
fn touch(path: &Path) {
    fs::set_permissions(path, PermissionsExt::from_mode(0o600)).unwrap();
    _ = fs::hard_link(path, path.with_extension("link"));
    fs::File::options().write(true).open(path).unwrap().set_modified(SystemTime::now()).unwrap();
}

/// Changes the last weight of a file, and leaves its size and time.
fn tamper(path: &Path) {
    let (file, before) = (fs::File::options().write(true).open(path).unwrap(), path.metadata().unwrap());
    file.write_all_at(&[0x11, 0x3e], before.len() - 2).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
}

#[test]
fn an_input_has_changed_when_its_content_has() {
    // On one thread, a source is hashed before anything else is done.
    let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    for (job, stage) in [("convert", "backward"), ("calibrate", "forward"), ("plan", "forward"), ("score", "running")] {
        for (change, stands) in [(touch as fn(&Path), true), (tamper, false)] {
            let scratch = Scratch::new();
            Folder::load(&fixture("qwen3/hf")).save(&scratch.path("m"));
            let (weights, output) = (scratch.path("m/model.safetensors"), scratch.path("out"));
            let recipe = Recipe { tokens: Some(64), ..Recipe::new(Target::BitsPerWeight(5.0)) };
            let progress = During::new(stage, || change(&weights));
            let run = || {
                let runtime = &Runtime { progress: &progress, ..Runtime::default() };
                let source = Source::open(scratch.path("m"), &Head::Keep, runtime)?;
                let corpus = Corpus::leading(&source, None, Some(64), runtime)?;
                let trial = Trial::of_text(&Text::of(&source)?, &fixture(PROSE), 1, 64)?;
                let other = [Source::open(fixture("qwen3/hf"), &Head::Keep, runtime)?];
                match job {
                    "convert" => quantloom::convert(&source, &recipe, &output, false, runtime).map(drop),
                    "calibrate" => quantloom::calibrate(&source, &corpus, false, &output, runtime).map(drop),
                    "plan" => quantloom::plan(&source, &recipe, runtime).map(drop),
                    _ => quantloom::score(&source, &other, &trial, &Default::default(), runtime).map(drop),
                }
            };
            match one_thread.install(run) {
                Ok(()) => assert!(stands, "{job}"),
                Err(error) => {
                    assert!(!stands && error.to_string().contains("model.safetensors: it changed"), "{job}: {error}");
                    assert!(!output.exists());
                }
            }
        }
    }
}

#[test]
fn saved_work_outlasts_a_change_of_permissions() {
    let (scratch, line) = (Scratch::new(), "convert m --bits 3 --tokens 2048 -o out --threads 1");
    Folder::load(&fixture("qwen35/hf")).save(&scratch.path("m"));
    let mut child = start(&scratch, line);
    await_saves(&scratch, "out", &mut child, 2);
    child.kill().and_then(|()| child.wait()).unwrap();
    touch(&scratch.path("m/model.safetensors"));
    assert_noted(&scratch.run(line), "going on where an earlier run stopped");
}
