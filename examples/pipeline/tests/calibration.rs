//! Calibration and compensated rounding.

use serde_json::json;

use crate::harness::{DENSE, Expected, GgufFile, IMATRIX, MOE, PROSE, Scratch, assert_noted, fixture, number};

#[test]
fn an_imatrix_of_ours_agrees_with_llama_cpps() {
    let scratch = Scratch::new();
    scratch.run(&format!("calibrate @qwen35moe/hf --calibration {PROSE} --tokens 1024 -o ours.gguf"));
    let (ours, theirs) =
        (GgufFile::load(&scratch.path("ours.gguf")), GgufFile::load(&fixture("qwen35moe/imatrix-prose.gguf")));
    for (name, (shape, sums)) in &theirs.tensors {
        let (our_shape, our_sums) = &ours.tensors[name];
        // llama.cpp ran the Q8_0 file, so a few tokens took other experts.
        let gap = sums.iter().zip(our_sums).map(|(a, b)| (a - b).abs()).sum::<f32>() / sums.iter().sum::<f32>();
        assert!(our_shape == shape && gap < 0.03, "{name}: {gap}");
    }
    assert!(
        ["output", "blk.4.nextn.eh_proj", "blk.4.ffn_down_exps"]
            .iter()
            .all(|name| ours.tensors.contains_key(&format!("{name}.weight.in_sum2")))
    );

    assert_noted(&scratch.run(&format!("calibrate {MOE} --tokens 64 -o few.gguf")), "saw fewer than 32 tokens");
    scratch.run(&format!("calibrate {DENSE} --tokens 64 -o joined.gguf"));
    assert!(GgufFile::load(&scratch.path("joined.gguf")).tensors.contains_key("blk.0.attn_qkv_gate.weight.in_sum2"));
    scratch.write("notes.gguf", "mine");
    scratch.refuses(&format!("calibrate {DENSE} --tokens 64 -o notes.gguf"), &["never replaced"]);
}

#[test]
fn stored_sensitivity_predicts_the_kl_of_a_fit() {
    let scratch = Scratch::new();
    scratch.run(&format!("calibrate @qwen35/hf --calibration {PROSE} --sensitivity -o s.gguf"));
    let predicted = number(&scratch.run("convert @qwen35/hf -o out --bpw 4.5 --imatrix s.gguf")["predicted_kl"]);
    let measured =
        number(&scratch.run(&format!("score @qwen35/hf out --text {PROSE} --windows 2"))["candidates"][0]["kl"]);
    assert!((1.0 / 1.5..1.5).contains(&(predicted / measured)), "{predicted} {measured}");
    let frontier = scratch.run("plan @qwen35/hf --imatrix s.gguf --frontier")["frontier"].clone();
    assert!(
        frontier
            .as_array()
            .unwrap()
            .is_sorted_by(|a, b| number(&a["bytes"]) < number(&b["bytes"]) && number(&a["cost"]) > number(&b["cost"]))
    );
}

#[test]
fn the_default_beats_a_fit_of_equal_size() {
    for (oracle, source) in [("qwen35moe", MOE), ("kolibri", "@kolibri/hf")] {
        let (scratch, expected) = (Scratch::new(), Expected::of(oracle));
        let result = scratch.run(&format!("convert {source} -o default --bpw 3 --tokens 4096"));
        assert!(result["method"] == "compensated" && result["predicted_kl"].is_f64() && result["measured_kl"].is_f64());
        scratch.run(&format!("convert {source} -o fit --bpw 3 --method fit"));
        let [default, fit] = ["default", "fit"].map(|name| expected.kl(&scratch.path(name))[0]);
        assert!(default < 0.8 * fit, "{oracle}: {default} {fit}");
    }
}

#[test]
fn chat_lines_and_only_the_calibration_cases_of_a_suite_are_read() {
    let (scratch, long) = (Scratch::new(), "the river and the town ".repeat(9));
    let tokens =
        |file: &str| scratch.run(&format!("calibrate {DENSE} --calibration {file} -o i.gguf"))["tokens"].clone();
    scratch
        .write("chat.JSONL", format!("\u{feff}{}\r\n\r\n", json!({"messages": [{"role": "user", "content": long}]})));
    scratch.write("rendered.txt", format!("<|im_start|>user\n{long}<|im_end|>\n"));
    assert_eq!(tokens("chat.JSONL"), tokens("rendered.txt"));

    let case = |split, token: u32| json!({"id": split, "language": "en", "split": split, "tokens": vec![token; 40], "target": []});
    scratch
        .write("suite.json", json!({"version": 1, "cases": [case("calibration", 1), case("heldout", 2)]}).to_string());
    assert_eq!(tokens("suite.json"), 41);

    scratch.write("bad.jsonl", "{\"text\": \"a\"}\n{\"prompt\": \"b\"}");
    scratch.refuses(&format!("calibrate {DENSE} --calibration bad.jsonl -o i.gguf"), &["bad.jsonl", "line 2"]);
    scratch.refuses(&format!("convert {DENSE} -o out --bits 4 --max-memory 60MiB"), &["needs", "MiB"]);
}

#[test]
fn the_classic_fit_is_priced_in_nats_too() {
    let built = Scratch::new().run("convert @qwen3/hf -o out --bpw 3.5 --fit classic --tokens 2048");
    let ratio = number(&built["predicted_kl"]) / number(&built["measured_kl"]);
    assert!((0.3..3.0).contains(&ratio), "{ratio}");
}

#[test]
fn the_card_names_the_statistics_that_were_used() {
    let (scratch, line) =
        (Scratch::new(), format!("convert {MOE} -o out --force --bits 4 --method fit --imatrix {IMATRIX}"));
    assert_noted(&scratch.run(&format!("{line} --calibration builtin")), "imatrix.gguf: it is not used");
    let card = scratch.read("out/README.md");
    assert!(!card.contains("importance matrix") && card.contains("tokens of builtin suite"));
    scratch.run(&line);
    assert!(scratch.read("out/README.md").contains("importance matrix"));
}

#[test]
fn a_calibration_token_outside_the_vocabulary_names_its_file() {
    let scratch = Scratch::new();
    let case = json!({"id": "a", "language": "en", "split": "calibration", "tokens": vec![9999; 40], "target": [1]});
    scratch.write("suite.json", json!({"version": 1, "cases": [case]}).to_string());
    scratch.refuses(&format!("calibrate {MOE} --calibration suite.json -o x.gguf"), &["suite.json", "token 9999"]);
}
