//! Our forward pass and our builds against what transformers computed.

use quantloom::{Head, Runtime, Source, Text, Trial, checkpoint, gguf};

use crate::harness::{DENSE, Expected, GgufFile, MOE, PROSE, Scratch, fixture};

#[test]
fn the_forward_pass_gives_the_oracles_logits_mtp_included() {
    for oracle in ["qwen35moe", "qwen35", "kolibri", "qwen3", "qwen3moe", "llama", "granite", "yarn"] {
        let expected = Expected::of(oracle);
        let found = expected.run(&fixture(&format!("{oracle}/hf")));
        assert_eq!(found.len(), if oracle.starts_with("qwen35") { 2 } else { 1 });
        for (found, name) in found.iter().zip(["logits", "mtp_logits"]) {
            let gap = (found - expected.logits(name)).abs().fold(0.0, |a: f32, &b| a.max(b));
            assert!(gap < 1e-3, "{oracle} {name}: {gap}");
        }
    }
}

#[test]
fn ggufs_in_every_layout_stay_close_to_the_oracles() {
    let mixed = "qwen35moe/gguf/tiny-qwen35moe-Q4_K_M.gguf";
    for (oracle, path, limit) in [
        ("qwen35moe", MOE, 2e-3),
        ("qwen35moe", mixed, 0.012),
        ("qwen35", DENSE, 2e-4),
        ("kolibri", "kolibri/gguf", 2e-3),
        ("qwen3", "qwen3/gguf", 1e-8),
        ("qwen3moe", "qwen3moe/gguf", 1e-8),
        ("llama", "llama/gguf", 1e-8),
        ("granite", "granite/gguf", 1e-8),
        ("yarn", "yarn/gguf", 1e-8),
    ] {
        let kls = Expected::of(oracle).kl(&fixture(path));
        assert!(kls.iter().all(|&kl| kl < limit), "{path}: {kls:?}");
    }
}

/// Each case is an oracle, a source of it and the options of a conversion.
fn assert_close_at_8_bits(cases: &[(&str, &str, &str)]) {
    let scratch = Scratch::new();
    for (oracle, source, options) in cases {
        scratch.run(&format!("convert {source} -o out --force --bits 8 {options}"));
        let kls = Expected::of(oracle).kl(&scratch.path("out"));
        assert!(kls[0] < 0.004 && kls.iter().all(|&kl| kl < 0.03), "{source}: {kls:?}");
    }
}

#[test]
fn builds_at_8_bits_stay_close_from_either_format_in_either_type() {
    assert_close_at_8_bits(&[
        ("qwen35moe", MOE, "--method stock"),
        ("qwen35moe", "@qwen35moe/hf", "--method fit --dtype f16"),
        ("qwen35", DENSE, "--method fit --no-mtp"),
        ("qwen35", "@qwen35/hf", "--tokens 512"),
        ("qwen3", "@qwen3/gguf", "--method stock"),
        ("granite", "@granite/hf", "--method fit"),
        ("yarn", "@yarn/gguf", "--method stock"),
    ]);
}

#[test]
fn calibrated_builds_of_other_families_stay_close() {
    assert_close_at_8_bits(&[
        ("kolibri", "@kolibri/gguf", "--tokens 512"),
        ("qwen3moe", "@qwen3moe/hf", "--tokens 512"),
        ("llama", "@llama/gguf", "--tokens 512"),
    ]);
}

/// The figures are from `llama-perplexity -f prose.txt -c 128`, which scores the second half of each window, with
/// `--override-kv` for the changed keys.
#[test]
fn ggufs_have_llama_cpps_perplexity() {
    let cases = [
        ("qwen3", None, 174.4346),
        ("qwen3moe", None, 158.0481),
        ("llama", None, 182.5594),
        ("granite", None, 151.0484),
        ("granite", Some(("granitemoe.residual_scale", 0.0)), 498.5906),
        ("yarn", None, 180.9260),
        ("yarn", Some(("qwen3.rope.scaling.attn_factor", 0.5)), 240.6527),
        ("yarn", Some(("qwen3.rope.scaling.yarn_attn_factor", 0.5)), 180.9260),
    ];
    let scratch = Scratch::new();
    for (oracle, change, theirs) in cases {
        let mut file = GgufFile::load(&fixture(&format!("{oracle}/gguf")));
        file.metadata.extend(change.map(|(key, value)| (key.to_owned(), gguf::Value::F32(value))));
        file.save(&scratch.path("m.gguf"));
        let runtime = Runtime::default();
        let open = || Source::open(scratch.path("m.gguf"), &Head::Keep, &runtime).unwrap();
        let mut trial = Trial::of_text(&Text::of(&open()).unwrap(), &fixture(PROSE), 7, 128).unwrap();
        trial.cases.iter_mut().for_each(|case| case.scored = 64..127);
        let mut report = quantloom::score(&open(), &[open()], &trial, &Default::default(), &runtime).unwrap();
        let ours = report.candidates.remove(0).summary.perplexity.unwrap().ppl_reference;
        assert!((ours / theirs - 1.0).abs() < 2e-3, "{oracle} {change:?}: {ours}");
    }
}

/// The hashes are from x86-64 with AVX-512. CI runs this on aarch64 too.
#[test]
fn stock_and_fit_give_the_same_bytes_on_every_processor() {
    let scratch = Scratch::new();
    let hash = |options: &str| {
        scratch.run(&format!("convert {MOE} -o out --force {options}"));
        let files = scratch.files("out").into_iter().filter(|(name, _)| name.ends_with(".safetensors"));
        checkpoint::sha256(&files.flat_map(|(_, bytes)| bytes).collect::<Vec<_>>())[..16].to_owned()
    };
    let options = [
        "--bits 3 --method stock",
        "--bits 5 --method stock --dtype f16",
        "--bpw 3.5 --imatrix @qwen35moe/imatrix.gguf",
    ];
    assert_eq!(options.map(hash), ["d9432346b0c2b67e", "ffcb580f4f29ad83", "8db2ae6ffe079693"]);
}
