//! Manifests, `verify`, and score receipts.

use std::fs;

use quantloom::checkpoint::sha256;
use serde_json::{Value, json};

use crate::harness::{DENSE, Folder, IMATRIX, MOE, MOE_HEAD, PROSE, Scratch, fixture, number};

#[track_caller]
fn assert_faulted(scratch: &Scratch, folder: &str, words: &str) {
    let found = String::from_utf8(scratch.exits(1, &format!("verify {folder}")).stdout).unwrap();
    assert!(found.lines().any(|line| line.starts_with("problem") && line.contains(words)), "no {words:?} in {found}");
}

#[test]
fn a_manifest_holds_every_hash_and_no_local_path() {
    let (scratch, mut model) = (Scratch::new(), Folder::load(&fixture("qwen35moe/hf")));
    model.edit("tokenizer_config")["name_or_path"] = json!(scratch.path("m"));
    model.save(&scratch.path("m"));
    scratch.write("mine.toml", "version = 1\n[[rule]]\nroles = ['attn_q']\nbits = 8");
    let [model, policy] = ["m", "mine.toml"].map(|name| scratch.path(name).display().to_string());
    let options = format!("--bpw 3 --policy {policy} --imatrix {IMATRIX} --calibration {PROSE} --tokens 64");
    let manifest = scratch.build("out", &format!("{model} {options}")).json["quantloom"].clone();
    let digest = |name: &str| {
        let (path, bytes) = (scratch.path(name), fs::read(scratch.path(name)).unwrap());
        json!({"name": path.file_name().unwrap().to_str(), "bytes": bytes.len(), "sha256": sha256(&bytes)})
    };
    let names = scratch.names("out").into_iter().filter(|name| name != "quantloom.json");
    assert_eq!(manifest["files"], Value::from_iter(names.map(|name| digest(&format!("out/{name}")))));
    assert_eq!([&manifest["imatrix"], &manifest["calibration"]["file"]], [IMATRIX, PROSE].map(digest).each_ref());
    assert_eq!(manifest["source"]["files"][0], digest("m/model.safetensors"));
    assert_eq!(manifest["tool"]["binary_sha256"], digest(env!("CARGO_BIN_EXE_quantloom"))["sha256"]);
    assert_eq!(manifest["quality_qualified"], false);

    scratch
        .run(&format!("score {model} {} --text {PROSE} --windows 1 --receipt r.json", scratch.path("out").display()));
    scratch.run("card out --receipt r.json");
    let local = [scratch.path(""), fixture("")].map(|path| path.display().to_string());
    for (name, bytes) in scratch.files("out").into_iter().chain([("r.json".into(), scratch.read("r.json").into())]) {
        assert!(local.iter().all(|path| !String::from_utf8_lossy(&bytes).contains(path)), "{name}");
    }
}

#[test]
fn verify_names_any_file_that_is_flipped_cut_removed_or_added() {
    let scratch = Scratch::new();
    scratch.run(&format!("convert {MOE} -o out --bits 3 --method stock"));
    scratch.write("out/.DS_Store", "");
    assert_eq!(scratch.run("verify out")["passed"], true);
    for (name, bytes) in scratch.files("out").into_iter().filter(|(name, _)| !name.starts_with('.')) {
        let (path, mut flipped) = (format!("out/{name}"), bytes.clone());
        flipped[if name == "quantloom.json" { 0 } else { bytes.len() - 3 }] ^= 1;
        for damaged in [&flipped, &bytes[..bytes.len() / 2]] {
            scratch.write(&path, damaged);
            assert_faulted(&scratch, "out", &name);
        }
        fs::remove_file(scratch.path(&path)).unwrap();
        assert_faulted(&scratch, "out", &name);
        scratch.write(&path, bytes);
    }
    scratch.write("out/notes.txt", "mine");
    assert_faulted(&scratch, "out", "notes.txt");
    fs::remove_file(scratch.path("out/notes.txt")).unwrap();
    scratch.write(
        "out/quantloom.json",
        scratch.read("out/quantloom.json").replace("qualified\": false", "qualified\": true"),
    );
    assert_faulted(&scratch, "out", "quality_qualified");
}

#[test]
fn verify_checks_another_tools_build_as_far_as_it_applies() {
    let scratch = Scratch::new();
    scratch.run(&format!("convert {MOE} -o out --bits 3 --method stock"));
    ["quantloom.json", "README.md"].iter().for_each(|name| fs::remove_file(scratch.path("out").join(name)).unwrap());
    assert!(scratch.run("verify out")["skipped"].to_string().contains("hashes"));
    let (norm, head) = ("language_model.model.norm", "language_model.lm_head");
    let faults = [
        ("config", "/text_config/hidden_size".to_owned(), json!(512), "the config implies"),
        ("config", "/quantization/bits".into(), json!(4), "config.json gives it"),
        ("config", format!("/quantization/{norm}"), json!({"bits": 4, "group_size": 64}), "stored in float"),
        ("config", "/mtp_num_hidden_layers".into(), json!(0), "mtp_num_hidden_layers"),
        ("config", "/model_file".into(), json!("gone.py"), "gone.py"),
        (
            "model.safetensors.index",
            format!("/weight_map/{head}.scales"),
            json!("model-mtp.safetensors"),
            "does not place",
        ),
        ("model.safetensors.index", "/metadata/total_size".into(), json!(7), "total_size"),
    ];
    for (file, pointer, value, words) in faults {
        let (path, (parent, key)) = (format!("out/{file}.json"), pointer.rsplit_once('/').unwrap());
        let (sound, mut edited): (_, Value) =
            (scratch.read(&path), serde_json::from_str(&scratch.read(&path)).unwrap());
        edited.pointer_mut(parent).unwrap()[key] = value;
        scratch.write(&path, edited.to_string());
        assert_faulted(&scratch, "out", words);
        scratch.write(&path, sound);
    }
    scratch.write("out/config.json", scratch.read("out/config.json").replace("qwen3_5_moe", "unheard_of"));
    assert!(scratch.run("verify out")["skipped"].to_string().contains("unheard_of"));
    scratch.write("out/model-old.safetensors", "");
    assert_faulted(&scratch, "out", "model-old.safetensors");
}

#[test]
fn neither_a_graft_nor_a_card_update_vouches_for_a_damaged_file() {
    let scratch = Scratch::new();
    scratch.run(&format!("convert {MOE} -o out --bits 3 --method stock --no-mtp"));
    let mut bytes = fs::read(scratch.path("out/model.safetensors")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    scratch.write("out/model.safetensors", bytes);
    scratch.refuses(&format!("graft out --from {MOE_HEAD}"), &["model.safetensors", "manifest"]);
    scratch.run("card out");
    assert_faulted(&scratch, "out", "model.safetensors");
}

#[test]
fn a_receipt_replays_on_its_own_models_and_notices_edited_figures() {
    let scratch = Scratch::new();
    for (name, method) in [("a", "stock"), ("b", "fit")] {
        scratch.run(&format!("convert {DENSE} -o {name} --bits 2 --method {method}"));
    }
    scratch.exits(1, &format!("score {DENSE} a b --suite builtin --max-kl 0.001 --receipt r.json"));
    let mut receipt: Value = serde_json::from_str(&scratch.read("r.json")).unwrap();
    let (cases, report) = (receipt["cases"].as_array().unwrap(), &receipt["report"]);
    assert!(
        cases
            .iter()
            .any(|case| case["text"].as_str().unwrap().starts_with("<|im_start|>") && case["tokens"][9].is_u64())
    );
    assert!(report["selection"]["selected"].is_u64() && report["gates"]["kl"] == 0.001 && report["passed"] == false);
    assert_eq!(report["candidates"][1]["cases"].as_array().unwrap().len(), cases.len());

    assert_eq!(scratch.run(&format!("score {DENSE} a b --replay r.json --threads 1"))["replay_differences"], json!([]));
    scratch.refuses(&format!("score {DENSE} b a --replay r.json"), &["not the receipt's a"]);
    receipt["report"]["candidates"][0]["kl"] = json!(0.9 * number(&receipt["report"]["candidates"][0]["kl"]));
    scratch.write("r.json", receipt.to_string());
    let said = scratch.exits(1, &format!("score {DENSE} a b --replay r.json")).stdout;
    assert!(String::from_utf8(said).unwrap().contains("differs: report.candidates[0].kl"));
}
