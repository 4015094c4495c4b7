//! Memory, disk and open files.

use std::fs;

use quantloom::gguf::{Value, Writer};
use serde_json::json;

use crate::harness::{Folder, GgufFile, MOE, PROSE, Scratch, fixture};

/// The peak resident size of a command that must succeed, as Linux reports it while the command runs. What `wait4`
/// reports would include this process's own.
#[cfg(target_os = "linux")]
fn peak_bytes(scratch: &Scratch, line: &str) -> u64 {
    use std::process::Stdio;
    let mut child = scratch.command(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut peak = 0;
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let kib =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse().ok());
        peak = kib.unwrap_or(peak);
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success() && peak > 0, "quantloom {line}");
    peak << 10
}

#[cfg(target_os = "linux")]
#[test]
fn a_job_stays_within_the_memory_that_it_asks_for() {
    let scratch = Scratch::new();
    let mut random = fastrand::Rng::with_seed(1);
    let prose = fs::read_to_string(fixture(PROSE)).unwrap();
    let words: Vec<_> = prose.split_whitespace().collect();
    let long_text: Vec<_> = (0..400_000).map(|_| words[random.usize(..words.len())]).collect();
    scratch.write("long.txt", long_text.join(" "));
    for job in [
        "convert @qwen3/hf -o e --bpw 4 --tokens 1024 --calibration long.txt".into(),
        format!("convert {MOE} -o a --bits 4 --method fit"),
        format!("convert {MOE} -o b --bpw 4 --tokens 64"),
        "convert @qwen35/hf -o c --bpw 4 --tokens 4096".into(),
        format!("calibrate {MOE} -o d.gguf --tokens 4096"),
        format!("score {MOE} a --text {PROSE} --windows 2"),
    ] {
        let message = String::from_utf8(scratch.exits(1, &format!("{job} --max-memory 10MiB")).stderr).unwrap();
        let needed: u64 = message.split_once("needs ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
        let peak = peak_bytes(&scratch, &format!("{job} --max-memory {needed}MiB"));
        assert!(peak <= needed << 20, "{job}: {} MiB, and it asked for {needed}", peak >> 20);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_gguf_with_millions_of_array_items_takes_little_memory() {
    let scratch = Scratch::new();
    let mut model = GgufFile::load(&fixture("qwen3/gguf"));
    model.set("qwen3.padding", Value::Array(vec![Value::U8(0); (1 << 23) - 10_000]));
    model.save(&scratch.path("m.gguf"));
    assert!(peak_bytes(&scratch, "inspect m.gguf") < 100 << 20);
}

#[test]
fn plan_and_calibrate_check_the_disk_before_they_start() {
    let scratch = Scratch::new();
    let tokenizer = Folder::load(&fixture("qwen3/hf"));
    // Each token leaves 2,049 states of 128 kB, and the text has terabytes of them.
    let config = json!({
        "model_type": "llama", "hidden_size": 1 << 16, "intermediate_size": 32, "num_hidden_layers": 1024,
        "vocab_size": 640, "num_attention_heads": 1, "head_dim": 32, "rms_norm_eps": 1e-5,
    });
    scratch.hollow_of("m", config.to_string());
    scratch.write("m/tokenizer.json", tokenizer.json["tokenizer"].to_string());
    for job in ["plan m --bpw 9", "calibrate m --sensitivity -o out.gguf"] {
        scratch.refuses(&format!("{job} --max-memory 1TB"), &["not enough disk space"]);
    }
}

#[test]
fn more_shards_than_open_files_are_read() {
    let scratch = Scratch::new();
    let model = Folder::llama(&json!({"num_hidden_layers": 30}));
    model.save(&scratch.path("whole"));
    Folder { tensors: Default::default(), ..model.clone() }.save(&scratch.path("split"));
    fs::remove_file(scratch.path("split/model.safetensors")).unwrap();
    let mut index = json!({});
    for (number, tensor) in model.tensors.clone().into_iter().enumerate() {
        let file = format!("model-{number:05}.safetensors");
        index["weight_map"][&tensor.0] = file.clone().into();
        Folder { tensors: [tensor].into(), ..Folder::default() }.save(&scratch.path("one"));
        fs::rename(scratch.path("one/model.safetensors"), scratch.path("split").join(file)).unwrap();
    }
    scratch.write("split/model.safetensors.index.json", index.to_string());

    // llama.cpp allows a shard without tensors.
    let mut gguf = GgufFile::load(&fixture("qwen3/gguf"));
    gguf.save(&scratch.path("whole.gguf"));
    gguf.set("split.count", Value::U16(270));
    for number in 0..270 {
        gguf.set("split.no", Value::U16(number));
        let path = scratch.path(&format!("split-{:05}-of-00270.gguf", number + 1));
        match number {
            135 => gguf.save(&path),
            _ => drop(Writer::new(fs::File::create(path).unwrap(), &gguf.metadata, &[]).unwrap()),
        }
    }

    assert!(model.tensors.len() > 256);
    for (whole, split) in [("whole", "split"), ("whole.gguf", "split-00001-of-00270.gguf")] {
        let options = "--bits 4 --method stock --force";
        let ended = scratch.under_ulimit("-n 256", &format!("convert {split} -o out {options}"));
        assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
        Folder::load(&scratch.path("out"))
            .assert_same_tensors(&scratch.build("expected", &format!("{whole} {options}")));
    }
}
