//! Long runs: kills, full disks, changed inputs and rivals.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use crate::harness::{IMATRIX, MOE, PROSE, Scratch, assert_noted};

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
    let [whole, resumed] = ["whole.gguf", "out.gguf"].map(|name| std::fs::read(scratch.path(name)).unwrap());
    assert!(whole == resumed);
}

#[test]
fn a_disk_that_fills_at_any_stage_costs_no_progress_and_leaves_no_model() {
    let (scratch, line) = (Scratch::new(), format!("convert {MOE} --bpw 3.2 --tokens 512 -o out --save-every 0"));
    // A limit on file sizes, in blocks of 512 bytes or more, makes writes fail as a full disk does and needs no root.
    for blocks in [0, 8, 600, 1200, 1800, 2400] {
        let (ours, mut limited) = (scratch.command(&line), Command::new("sh"));
        limited.args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" \"$@\"")]);
        let ended =
            limited.arg(ours.get_program()).args(ours.get_args()).current_dir(scratch.path("")).output().unwrap();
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
    let mut weights = std::fs::read(scratch.path("@qwen35/gguf/tiny-qwen35-Q8_0.gguf")).unwrap();
    scratch.write("m.gguf", &weights);
    scratch.write("text", scratch.read(PROSE));
    let mut child = start(&scratch, line);
    await_saves(&scratch, "out", &mut child, 3);
    assert!(Command::new("kill").args(["-STOP", &child.id().to_string()]).status().unwrap().success());
    scratch.refuses(line, &["another run"]);
    child.kill().and_then(|()| child.wait()).unwrap();
    scratch.refuses(&line.replace("--bits 3", "--size 1kB"), &["cannot be met"]);
    assert!(saves(&scratch, "out")[0].is_some());

    // The same size and time of modification, and other weights.
    let (modified, middle) = (scratch.path("m.gguf").metadata().unwrap().modified().unwrap(), weights.len() / 2);
    weights[middle..][..3400].iter_mut().for_each(|byte| *byte &= 0x0f);
    scratch.write("m.gguf", weights);
    std::fs::File::options().write(true).open(scratch.path("m.gguf")).unwrap().set_modified(modified).unwrap();
    assert_noted(&scratch.run(line), "starting again");
    scratch.run(&line.replace("-o out", "-o whole"));
    assert!(scratch.files("out") == scratch.files("whole"));
}
