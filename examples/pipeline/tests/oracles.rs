//! Our forward pass and our builds against what transformers computed.

use crate::harness::{DENSE, Expected, MOE, Scratch, fixture};

#[test]
fn the_forward_pass_gives_the_oracles_logits_mtp_included() {
    for (oracle, outputs) in [("qwen35moe", 2), ("qwen35", 2), ("kolibri", 1)] {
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
    ];
    for (oracle, source, options) in cases {
        scratch.run(&format!("convert {source} -o out --force --bits 8 {options}"));
        let kls = Expected::of(oracle).kl(&scratch.path("out"));
        assert!(kls[0] < 0.004 && kls.iter().all(|&kl| kl < 0.03), "{source}: {kls:?}");
    }
}
