//! Our forward pass and our builds against what transformers computed.

use quantloom::{Head, Runtime, Source, Text, Trial, checkpoint};

use crate::harness::{DENSE, Expected, Folder, MOE, PROSE, Scratch, fixture};

#[test]
fn the_forward_pass_gives_the_oracles_logits_mtp_included() {
    for (oracle, outputs) in [("qwen35moe", 2), ("qwen35", 2), ("kolibri", 1), ("qwen3", 1), ("qwen3moe", 1)] {
        let expected = Expected::of(oracle);
        let found = expected.run(&fixture(&format!("{oracle}/hf")));
        assert_eq!(found.len(), outputs);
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
    ] {
        let kls = Expected::of(oracle).kl(&fixture(path));
        assert!(kls.iter().all(|&kl| kl < limit), "{path}: {kls:?}");
    }
}

#[test]
fn builds_at_8_bits_stay_close_from_either_format_in_either_type() {
    let scratch = Scratch::new();
    let cases = [
        ("qwen35moe", MOE, "--method stock"),
        ("qwen35moe", "@qwen35moe/hf", "--method fit --dtype f16"),
        ("qwen35", DENSE, "--method fit --no-mtp"),
        ("qwen35", "@qwen35/hf", "--tokens 512"),
        ("kolibri", "@kolibri/gguf", "--tokens 512"),
        ("qwen3", "@qwen3/gguf", "--method stock"),
        ("qwen3moe", "@qwen3moe/hf", "--tokens 512"),
    ];
    for (oracle, source, options) in cases {
        scratch.run(&format!("convert {source} -o out --force --bits 8 {options}"));
        let kls = Expected::of(oracle).kl(&scratch.path("out"));
        assert!(kls[0] < 0.004 && kls.iter().all(|&kl| kl < 0.03), "{source}: {kls:?}");
    }
}

/// The figures are from `llama-perplexity -f prose.txt -c 128`, which scores the second half of each window.
#[test]
fn qwen3_ggufs_have_llama_cpps_perplexity() {
    for (path, theirs) in [("qwen3/gguf", 174.4346), ("qwen3moe/gguf", 158.0481)] {
        let runtime = Runtime::default();
        let open = || Source::open(fixture(path), &Head::Keep, &runtime).unwrap();
        let mut trial = Trial::of_text(&Text::of(&open()).unwrap(), &fixture(PROSE), 7, 128).unwrap();
        trial.cases.iter_mut().for_each(|case| case.scored = 64..127);
        let mut report = quantloom::score(&open(), &[open()], &trial, &Default::default(), &runtime).unwrap();
        let ours = report.candidates.remove(0).summary.perplexity.unwrap().ppl_reference;
        assert!((ours / theirs - 1.0).abs() < 2e-3, "{path}: {ours}");
    }
}

#[test]
fn qwen3_settings_that_mlx_would_ignore_are_refused() {
    let (scratch, yarn) = (
        Scratch::new(),
        r#"{"rope_type": "yarn", "rope_theta": 1e6, "factor": 4, "original_max_position_embeddings": 64}"#,
    );
    for (field, value, named) in
        [("rope_parameters", yarn, "rope_scaling"), ("use_sliding_window", "true", "use_sliding_window")]
    {
        let mut model = Folder::load(&fixture("qwen3moe/hf"));
        model.edit("config")[field] = serde_json::from_str(value).unwrap();
        model.save(&scratch.path("model"));
        scratch.refuses("convert model -o out --bits 4", &[named, "MLX ignores"]);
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
