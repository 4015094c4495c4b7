//! `quantloom score`.

use serde_json::{Value, json};

use crate::harness::{DENSE, Folder, MOE, PROSE, Scratch, Stored, number};

const WINDOWS: &str = "--windows 4 --length 96";

fn with_builds(bits: &[u8]) -> Scratch {
    let scratch = Scratch::new();
    bits.iter().for_each(|bits| drop(scratch.run(&format!("convert {MOE} -o b{bits} --bits {bits} --method fit"))));
    scratch
}

#[test]
fn candidates_are_ranked_compared_in_pairs_and_their_heads_measured() {
    let scratch = with_builds(&[3, 6]);
    let line = format!("score @qwen35moe/hf b3 b6 {MOE} --text {PROSE} {WINDOWS} --cycles 47.7,31.8");
    let report = scratch.run(&line);
    let kls: Vec<f64> =
        report["candidates"].as_array().unwrap().iter().map(|candidate| number(&candidate["kl"])).collect();
    assert!(kls.is_sorted_by(|a, b| a > b) && report["candidates"][0]["positions"] == 384);
    let pair = &report["pairs"][0]["kl_difference"];
    assert!((number(&pair["mean"]) - (kls[0] - kls[1])).abs() < 1e-12 && number(&pair["p"]) < 0.05);
    let rate = |rates: &Value| number(&rates[0]["rate"]);
    assert!((0.5..0.8).contains(&rate(&report["source_mtp_acceptance"])));
    assert!((rate(&report["candidates"][1]["mtp_acceptance"]) - rate(&report["source_mtp_acceptance"])).abs() < 0.05);
    assert!(report["candidates"][1]["draft_depth"]["depths"][1]["gain"].is_f64());
    assert!(scratch.text(&line).contains("Perplexity sees no difference"));
}

#[test]
fn wide_logits_score_zero_against_themselves_live_or_saved() {
    let (scratch, mut model) = (Scratch::new(), Folder::llama(&json!({})));
    let wide: Vec<f32> = model.tensors["lm_head.weight"].values().iter().map(|value| value * 32.0).collect();
    model.tensors.insert("lm_head.weight".into(), Stored::f32(&[640, 64], &wide));
    model.save(&scratch.path("m"));
    let score = format!("score m m --text {PROSE} {WINDOWS}");
    let live = scratch.run(&format!("{score} --save-reference r.safetensors"));
    let candidate = &live["candidates"][0];
    assert!(
        number(&candidate["kl"]) < 1e-12
            && candidate["top1"] == 1.0
            && number(&candidate["ppl_reference"]) > 30f64.exp()
    );
    assert_eq!(scratch.run(&format!("{score} --reference r.safetensors")), live);

    scratch.refuses(
        &format!("score m m --text {PROSE} --windows 3 --length 96 --reference r.safetensors"),
        &["other tokens"],
    );
    scratch.refuses(&format!("{score} --save-reference m/model.safetensors"), &["never replaced"]);
    model.poke("model.layers.0.mlp.up_proj.weight", 0.25);
    model.save(&scratch.path("m"));
    scratch.refuses(&format!("{score} --reference r.safetensors"), &["another source"]);
}

#[test]
fn a_tight_memory_limit_gives_the_same_figures_or_the_amount_needed() {
    let scratch = with_builds(&[4]);
    let score = format!("score {MOE} b4 --text {PROSE} --windows 1 --length 600 --threads 2");
    let message = String::from_utf8(scratch.exits(1, &format!("{score} --max-memory 1MiB")).stderr).unwrap();
    let needed = message.split("needs ").nth(1).unwrap().split(' ').next().unwrap();
    let [tight, free] = [format!("--max-memory {needed}MiB"), String::new()]
        .map(|limit| scratch.run(&format!("{score} {limit}"))["candidates"][0].clone());
    assert!((number(&tight["kl"]) / number(&free["kl"]) - 1.0).abs() < 1e-4 && tight["top1"] == free["top1"]);
}

#[test]
fn suites_score_only_targets_gate_by_default_and_select_by_calibration() {
    let scratch = with_builds(&[2, 8]);
    scratch.run(&format!("convert {MOE} -o stock2 --bits 2 --method stock"));
    let case = |id, language, split, prompt: &[u32]| json!({"id": id, "language": language, "split": split, "tokens": prompt, "target": [257, 300, 301]});
    let cases = [
        case("a", "EN", "Calibration", &[5; 9]),
        case("b", "en", "heldout", &[270, 271]),
        case("c", "de", "heldout", &[280]),
    ];
    scratch.write("suite.json", format!("\u{feff}{:#}", json!({"version": 1, "cases": cases})).replace('\n', "\r\n"));
    let report = scratch.run(&format!("score {MOE} stock2 b2 b8 --suite suite.json --no-gates"));
    assert_eq!(
        [&report["candidates"][0]["positions"], &report["candidates"][0]["languages"]["en"]["positions"]],
        [12, 8]
    );
    let calibration = |index: usize| number(&report["candidates"][index]["splits"]["calibration"]["kl"]);
    assert_eq!(report["selection"], json!({"selected": usize::from(calibration(1) < calibration(0)), "controls": [2]}));

    assert_eq!(
        scratch.run(&format!("score {MOE} b8 --suite builtin"))["candidates"][0]["cases"].as_array().unwrap().len(),
        18
    );
    assert!(
        String::from_utf8(scratch.exits(1, &format!("score {MOE} stock2 --suite builtin")).stdout)
            .unwrap()
            .contains("of language de")
    );
    scratch.exits(0, &format!("score {MOE} stock2 --text {PROSE} {WINDOWS}"));
    scratch.exits(1, &format!("score {MOE} stock2 --text {PROSE} {WINDOWS} --gates"));
}

#[test]
fn what_cannot_be_compared_is_an_error_and_never_a_number() {
    let (scratch, model, text) = (Scratch::new(), Folder::llama(&json!({})), format!("--text {PROSE} {WINDOWS}"));
    model.save(&scratch.path("m"));
    scratch.refuses(&format!("score {MOE} {DENSE} {text}"), &["another model"]);
    scratch.refuses(&format!("score m m --text {PROSE} --windows 99"), &["prose.txt", "need 50688"]);

    let mut other = model.clone();
    let vocabulary = &mut other.edit("tokenizer")["model"]["vocab"];
    (vocabulary["!"], vocabulary["#"]) = (vocabulary["#"].clone(), vocabulary["!"].clone());
    other.save(&scratch.path("swapped"));
    scratch.refuses(&format!("score m swapped {text}"), &["swapped", "tokenizer"]);

    for name in ["lm_head.weight", "model.layers.0.mlp.down_proj.weight"] {
        let mut huge = model.clone();
        huge.poke(name, 3e38);
        huge.save(&scratch.path("huge"));
        scratch.refuses(&format!("score m huge {text}"), &["huge", "not finite"]);
    }
    let case = |rest: &str| format!(r#"{{"version": 1, "cases": [{{"id": "x", "language": "en", {rest}}}]}}"#);
    let suites = [
        (case(r#""split": "test", "text": "a", "target": "b""#), "\"split\" must be"),
        (case(r#""split": "heldout", "text": "a", "tokens": [1], "target": "b""#), "exactly one of"),
        (case(r#""split": "heldout", "text": "a""#), "missing field `target`"),
        (case(r#""split": "heldout", "tokens": [640], "target": "b""#), "outside the vocabulary"),
        ("{\"version\": 1,\n\"cases\": [".into(), "line 2"),
    ];
    for (suite, message) in suites {
        scratch.write("suite.json", suite);
        scratch.refuses("score m m --suite suite.json", &[message]);
    }
}
