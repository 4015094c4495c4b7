//! A calibration as a file.

use std::fs;

use quantloom::arch::Weights;
use quantloom::{Calibration, Corpus, Head, Runtime, Source};
use safetensors::SafeTensors;

use crate::harness::{Folder, MOE, PROSE, Scratch, fixture};

#[test]
fn a_build_from_the_file_has_the_bytes_of_one_from_the_text() {
    let scratch = Scratch::new();
    for (source, options) in
        [(MOE, "--bpw 3.5"), ("@qwen35/hf", "--bits 3 --no-mtp"), ("@qwen3moe/hf", "--bpw 5 --method fit")]
    {
        let text = format!("--calibration {PROSE} --tokens 600");
        scratch.run(&format!("calibrate {source} {text} --full -o saved"));
        scratch.run(&format!("convert {source} {options} {text} -o from-text --force"));
        scratch.run(&format!("convert {source} {options} --calibration saved -o from-file --force --threads 1"));
        assert!(scratch.files("from-file") == scratch.files("from-text"), "{source}");
        let cost = |calibration: &str| scratch.run(&format!("plan {source} {options} {calibration}"))["cost"].clone();
        assert!(cost("--calibration saved").is_f64() && cost("--calibration saved") == cost(&text));
    }
}

#[test]
fn its_parts_open_from_rust_and_with_any_safetensors_reader() {
    let (scratch, runtime) = (Scratch::new(), Runtime::default());
    let source = Source::open(fixture("qwen3/hf"), &Head::Keep, &runtime).unwrap();
    // More than one batch.
    let corpus = Corpus::spread(&source, None, Some(4200), 0.25, &runtime).unwrap();
    let run = Calibration::run(&source, &corpus, &runtime).unwrap();
    run.save(&scratch.path("first")).unwrap();
    let opened = Calibration::open(&scratch.path("first")).unwrap();
    opened.save(&scratch.path("second")).unwrap();
    let bytes = fs::read(scratch.path("first")).unwrap();
    assert!(bytes == fs::read(scratch.path("second")).unwrap());
    assert_eq!(SafeTensors::deserialize(&bytes).unwrap().tensor("states.4").unwrap().shape(), [4200, 64]);

    assert_eq!(opened.model_digest(), &source.digest(&runtime).unwrap());
    assert_eq!((opened.windows(), opened.token_norms()), (run.windows(), run.token_norms()));
    let last = *opened.windows().last().unwrap().last().unwrap() as usize;
    let embedded = source.rows(source.model().embedding, last..last + 1).unwrap();
    assert_eq!(opened.states(0).unwrap().row(4199).to_vec(), embedded);
    let module = "model.layers.1.mlp.down_proj";
    assert_eq!(opened.output_moments(module).unwrap(), run.output_moments(module).unwrap());
    assert!(opened.output_moments("model.layers.1.mlp.up_proj").unwrap().is_empty() && opened.states(5).is_err());
}

#[test]
fn another_model_a_damaged_file_and_a_later_version_are_refused() {
    let scratch = Scratch::new();
    scratch.run("calibrate @qwen3/hf --tokens 256 --full -o saved");
    let convert = |source| format!("convert {source} --bpw 5 --calibration saved -o out");
    let mut tuned = Folder::load(&fixture("qwen3/hf"));
    tuned.poke("model.layers.0.mlp.up_proj.weight", 0.5);
    tuned.save(&scratch.path("tuned"));
    scratch.refuses(&convert("tuned"), &["tuned", "another model"]);
    scratch.refuses(&convert("@qwen3moe/hf"), &["another model"]);
    scratch.refuses(&format!("{} --tokens 64", convert("@qwen3/hf")), &["saved", "256 tokens"]);
    scratch.refuses("calibrate @qwen3/hf --tokens 64 --full -o tuned/model.safetensors", &["never replaced"]);
    scratch.refuses("calibrate @qwen3/hf --calibration saved -o out.gguf", &["saved", "no text"]);

    let bytes = fs::read(scratch.path("saved")).unwrap();
    let find =
        |text: &str| bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len();
    let version = find(r#"\"version\":"#);
    for (at, words) in [
        (version, "has version 0"),
        (find("[["), "damaged"),
        (bytes.len() / 2, "damaged"),
        (bytes.len() - 9000, "damaged"),
    ] {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1;
        scratch.write("saved", damaged);
        scratch.refuses(&convert("@qwen3/hf"), &["saved", words]);
    }
    scratch.write("saved", &bytes[..bytes.len() / 2]);
    scratch.refuses(&convert("@qwen3/hf"), &["saved", "truncated"]);
}
