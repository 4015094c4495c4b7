//! Hub ids and `verify --remote` through the command. `quantloom-hub` tests the client itself.

#[path = "../../../crates/hub/tests/hub/mock.rs"]
mod mock;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use self::mock::{Answer, COMMIT, Mock};
use crate::harness::{DENSE, Scratch, assert_noted};

const STOCK: &str = "--bits 4 --method stock";

fn serve(scratch: &mut Scratch, files: BTreeMap<String, Vec<u8>>) -> Mock {
    let hub = Mock::start(files);
    scratch.1 = Some(hub.endpoint.clone());
    hub
}

#[test]
fn a_hub_id_is_downloaded_once_into_the_standard_cache() {
    let mut scratch = Scratch::new();
    let mut files = scratch.files("@qwen35/hf");
    files.insert("README.md".into(), "---\nlicense: mit\n---\n".into());
    let hub = serve(&mut scratch, files);
    let mut cut = Some(1000);
    hub.misbehave(move |_, answer| answer.cut_at = cut.take_if(|_| answer.body.len() > 10_000));
    let line = format!("convert org/name -o out --force {STOCK}");
    assert_noted(&scratch.run(&line), "trying again in 1s");
    assert!(hub.take_requests().iter().all(|request| request.head.contains("bearer secret")));

    let build = scratch.build("again", &format!("org/name@refs/pr/1 {STOCK}"));
    assert!(hub.take_requests().iter().all(|request| request.path.starts_with("/api/")));
    let source = &build.json["quantloom"]["source"];
    assert!(source["repository"] == "org/name" && source["revision"] == COMMIT);
    assert!(build.texts["README.md"].contains("license: \"mit\"\nbase_model: \"org/name\""));
    assert_eq!(scratch.read("hf-home/hub/models--org--name/refs/main"), COMMIT);
    build.assert_same_tensors(&scratch.build("local", &format!("@qwen35/hf {STOCK}")));

    scratch.refuses(&line.replace("org/name", "org/other"), &["org/other", "404"]);
    hub.misbehave(|_, answer| *answer = Answer::empty(503, &[]));
    assert_noted(&scratch.run(&line), "cached copy");
    hub.take_requests();
    for mistyped in ["local/nothing", "models/tiny.gguf"] {
        scratch.refuses(&line.replace("org/name", mistyped), &[mistyped, "No such file"]);
    }
    let mut offline = scratch.command(&line);
    offline.env("HF_HUB_OFFLINE", "True").env("HOME", scratch.path("")).env("HF_HOME", "~/hf-home");
    assert!(offline.output().unwrap().status.success());
    assert!(hub.take_requests().is_empty());
}

#[test]
fn one_of_several_ggufs_is_named_by_its_quant() {
    let mut scratch = Scratch::new();
    let files = scratch.files("@qwen35moe/gguf").into_iter().map(|(name, bytes)| (format!("q/{name}"), bytes));
    let _hub = serve(&mut scratch, files.collect());
    scratch.refuses("plan org/name --bits 4", &["q/tiny-qwen35moe-Q4_K_M.gguf", "q/tiny-qwen35moe-Q8_0.gguf"]);
    let build = scratch.build("out", &format!("org/name:q8_0 {STOCK}"));
    assert_eq!(build.json["quantloom"]["source"]["files"].as_array().unwrap().len(), 3);
    let mut offline = scratch.command(&format!("plan org/name:q/tiny-qwen35moe-Q8_0.gguf {STOCK}"));
    assert!(offline.env("HF_HUB_OFFLINE", "1").output().unwrap().status.success());
}

#[test]
fn a_published_build_is_compared_without_a_token_or_its_weights() {
    let mut scratch = Scratch::new();
    scratch.run(&format!("convert {DENSE} -o out {STOCK}"));
    let mut files = scratch.files("out");
    files.insert(".gitattributes".into(), Vec::new());
    let hub = serve(&mut scratch, files);
    let lines = ["verify --remote org/name@main", "verify out --remote org/name"];
    lines.iter().for_each(|line| assert_eq!(scratch.run(line)["passed"], true));
    assert!(
        hub.take_requests()
            .iter()
            .all(|request| !request.head.contains("authorization") && !request.path.ends_with(".safetensors"))
    );

    let mut served = hub.served();
    ["model.safetensors", "config.json"].iter().for_each(|name| served.files.get_mut(*name).unwrap()[9] ^= 1);
    served.files.get_mut("tokenizer.json").unwrap().pop();
    served.files.remove("bits.svg");
    served.files.insert("old/model.safetensors".into(), Vec::new());
    drop(served);
    for line in lines {
        let found: Value = serde_json::from_slice(&scratch.exits(1, &format!("{line} --json")).stdout).unwrap();
        let named: Vec<_> = found["problems"]
            .as_array()
            .unwrap()
            .iter()
            .map(|p| p.as_str().unwrap().split(':').next().unwrap())
            .collect();
        assert_eq!(named, ["bits.svg", "tokenizer.json", "config.json", "model.safetensors", "old/model.safetensors"]);
    }
    hub.served().files.remove("quantloom.json");
    scratch.refuses(lines[0], &["org/name@main", "quantloom.json"]);
    scratch.exits(2, "verify --remote name");
}

#[test]
fn shards_are_downloaded_under_the_names_that_their_index_gives() {
    let mut scratch = Scratch::new();
    let mut files = scratch.files("@qwen3/hf");
    let weights = files.remove("model.safetensors").unwrap();
    let names = safetensors::SafeTensors::deserialize(&weights).unwrap();
    let map: Value = names.names().into_iter().map(|name| (name, "part-1.safetensors")).collect();
    files.insert("model.safetensors.index.json".into(), json!({"weight_map": map}).to_string().into());
    files.insert("part-1.safetensors".into(), weights);
    let _hub = serve(&mut scratch, files);
    scratch
        .build("out", &format!("org/name {STOCK}"))
        .assert_same_tensors(&scratch.build("local", &format!("@qwen3/hf {STOCK}")));
}
