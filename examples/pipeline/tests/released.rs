//! What the first release wrote still opens whole. `fixtures/released/README.md` says how it was made.

use std::fs;

use quantloom::{CostTable, Manifest, Plan, Receipt};
use serde_json::{Value, json};

use crate::harness::{Folder, Scratch, fixture, number};

/// Every field of `stored` is in `read`, with the same value.
#[track_caller]
fn assert_holds(read: &Value, stored: &Value, at: &str) {
    match (read, stored) {
        (_, Value::Object(fields)) => fields.iter().for_each(|(key, value)| assert_holds(&read[key], value, key)),
        (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
            ours.iter().zip(theirs).for_each(|(ours, theirs)| assert_holds(ours, theirs, at));
        }
        _ => assert_eq!(read, stored, "{at}"),
    }
}

#[test]
fn plans_cost_tables_manifests_and_receipts_lose_no_field() {
    let folder = fixture("released");
    let read = [
        ("plan.json", json!(Plan::read(&folder.join("plan.json")).unwrap())),
        ("costs.json", json!(CostTable::read(&folder.join("costs.json")).unwrap())),
        ("build/quantloom.json", json!(Manifest::read(&folder.join("build")).unwrap())),
        ("receipt.json", json!(Receipt::read(&folder.join("receipt.json")).unwrap())),
    ];
    for (name, read) in read {
        assert_holds(&read, &serde_json::from_slice(&fs::read(folder.join(name)).unwrap()).unwrap(), name);
    }
}

#[test]
fn statistics_costs_and_a_policy_give_the_plan_that_they_gave() {
    let scratch = Scratch::new();
    let stored = Plan::read(&fixture("released/plan.json")).unwrap();
    for costs in ["--imatrix @released/statistics.gguf", "--costs @released/costs.json"] {
        scratch.run(&format!("plan @qwen3/hf --bpw 4 --policy @released/policy.toml {costs} -o plan.json"));
        assert_eq!(Plan::read(&scratch.path("plan.json")).unwrap(), stored, "{costs}");
    }
}

#[test]
fn a_build_verifies_replays_and_takes_a_new_card() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("build")).unwrap();
    scratch.files("@released/build").iter().for_each(|(name, bytes)| scratch.write(&format!("build/{name}"), bytes));
    scratch.run("verify build");
    scratch.run("score @qwen3/hf build --replay @released/receipt.json");
    let anew = scratch.run("score @qwen3/hf build --suite @released/suite.json --no-gates");
    let recorded = Receipt::read(&fixture("released/receipt.json")).unwrap().report.candidates[0].summary.kl;
    assert!((number(&anew["candidates"][0]["kl"]) / recorded - 1.0).abs() < 0.01);

    scratch.run("card build --receipt @released/receipt.json");
    assert_eq!(Folder::load(&scratch.path("build")).texts["README.md"].matches("## Measured results").count(), 1);
    scratch.run("verify build");
    scratch.run("convert @qwen3/hf --plan @released/plan.json --method stock -o build --force");
}

#[test]
fn a_saved_reference_of_each_model_is_taken() {
    let scratch = Scratch::new();
    for name in scratch.names("@released/references") {
        let (model, container) = name.trim_end_matches(".safetensors").split_once('-').unwrap();
        let source = match (model, container) {
            ("qwen35moe", "gguf") => crate::harness::MOE.into(),
            _ => format!("@{model}/{container}"),
        };
        let trial = format!("--text @prose.txt --windows 1 --length 4 --reference @released/references/{name}");
        assert!(
            number(&scratch.run(&format!("score {source} {source} {trial}"))["candidates"][0]["kl"]) < 1e-6,
            "{name}"
        );
    }
}
