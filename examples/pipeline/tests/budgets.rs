//! Targets, policies, floors and plans.

use quantloom::gguf::{Gguf, Kind, Writer};
use serde_json::{Value, json};

use crate::harness::{IMATRIX, MOE, Scratch, assert_noted, fixture, number};

fn plan(scratch: &Scratch, options: &str) -> Value {
    scratch.run(&format!("plan {MOE} --imatrix {IMATRIX} {options}"))
}

/// The bits of the trunk's tensors of one role, by layer.
fn bits(plan: &Value, role: &str) -> Vec<u64> {
    let tensors =
        plan["tensors"].as_array().unwrap().iter().filter(|tensor| tensor["role"] == role && tensor["mtp"] == false);
    tensors.map(|tensor| tensor["format"]["bits"].as_u64().unwrap_or(16)).collect()
}

#[test]
fn size_bounds_the_files_and_is_nearly_filled() {
    let scratch = Scratch::new();
    for (typed, budget) in [("2.6MB", 2_600_000), ("3.1~mb", 3_100_000), ("4MiB", 4 << 20), ("9000000", 9_000_000)] {
        let result = scratch.run(&format!("convert {MOE} -o out --force --size {typed} --imatrix {IMATRIX}"));
        let shards = scratch.names("out").into_iter().filter(|name| name.ends_with(".safetensors"));
        let bytes: u64 = shards.map(|name| scratch.path(&format!("out/{name}")).metadata().unwrap().len()).sum();
        assert!(result["bytes"] == bytes && (budget / 100 * 99..=budget).contains(&bytes), "{typed}: {bytes}");
    }
    assert!((3.49..=3.5).contains(&number(&plan(&scratch, "--bpw 3.5")["bpw"])));
}

#[test]
fn a_budget_that_is_too_small_names_the_smallest_that_works() {
    let scratch = Scratch::new();
    let message =
        String::from_utf8(scratch.exits(1, &format!("convert {MOE} -o out --size 1MB --method fit")).stderr).unwrap();
    let smallest: u64 = message.split("takes ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert_eq!(plan(&scratch, &format!("--size {smallest}"))["bytes"], smallest);
    scratch.refuses(&format!("convert {MOE} -o out --method fit --size {}", smallest - 1), &[&smallest.to_string()]);
}

#[test]
fn the_default_protects_what_the_raw_metric_starves_and_says_so() {
    let scratch = Scratch::new();
    let (default, raw) = (plan(&scratch, "--bpw 2.7"), plan(&scratch, "--bpw 2.7 --metric raw"));
    for (role, floor) in [("router", 8), ("head", 4), ("ssm_out", 3)] {
        assert!(bits(&default, role).iter().all(|&bits| bits >= floor), "{role}");
    }
    assert_eq!(bits(&default, "expert_gate"), bits(&default, "expert_up"));
    assert!(bits(&default, "expert_down").iter().zip(bits(&default, "expert_up")).all(|(&down, up)| down >= up));
    assert!(bits(&raw, "ssm_out").contains(&2) && raw["overruled"] == json!([]));
    assert!(number(&default["unconstrained_cost"]) < number(&default["cost"]) && number(&default["gap"]) < 1e-4);
    assert!(number(&plan(&scratch, "--bpw 2.7 --solver greedy")["cost"]) >= number(&default["cost"]));
    let text = scratch.text(&format!("plan {MOE} --imatrix {IMATRIX} --bpw 2.7 --frontier"));
    assert!(
        ["expert_down", "overruled by", "one token reads", "without the constraints"]
            .iter()
            .all(|words| text.contains(words)),
        "{text}"
    );
}

#[test]
fn policies_stand_alone_or_constrain_a_budget() {
    let scratch = Scratch::new();
    let alone = plan(&scratch, "--policy Experts23");
    assert_eq!(["expert_gate", "expert_down", "shared_down"].map(|role| bits(&alone, role)), [[2; 4], [3; 4], [8; 4]]);
    assert_eq!(bits(&plan(&scratch, "--bits 3"), "router"), [8; 8]);

    scratch
        .write("p.toml", "\u{feff}version = 1\r\n[[rule]]\r\nroles = ['Expert_Up']\r\nlayers = [1, 2]\r\nbits = 6\r\n");
    let mixed = plan(&scratch, "--policy p.toml --bpw 3.3");
    assert!(
        bits(&mixed, "expert_up")[1..3] == [6, 6]
            && bits(&mixed, "expert_up")[0] < 6
            && (3.28..=3.3).contains(&number(&mixed["bpw"]))
    );
    scratch.write("p.toml", "version = 1\n[[rule]]\nroles = ['expert']\nbits = 6\n");
    scratch.refuses(&format!("plan {MOE} --policy p.toml"), &["p.toml", "no role \"expert\""]);
}

#[test]
fn floors_come_from_the_header_of_another_build() {
    let (scratch, mixed) =
        (Scratch::new(), std::fs::read(fixture("qwen35moe/gguf/tiny-qwen35moe-Q4_K_M.gguf")).unwrap());
    scratch.write("header.gguf", &mixed[..40_000]);
    let floored = plan(&scratch, "--bits 2 --floors-from header.gguf");
    assert_eq!([bits(&floored, "expert_up"), bits(&floored, "head")], [vec![4; 4], vec![6]]);
    assert!(bits(&floored, "expert_down").iter().all(|bits| [5, 8].contains(bits)));
    assert_eq!(
        bits(&plan(&scratch, &format!("--bits 2 --floors-from header.gguf --floors-from {MOE}")), "expert_up"),
        [8; 4]
    );
    scratch.refuses(&format!("plan {MOE} --bits 2 --floors-from @qwen35/gguf"), &["another model"]);
}

#[test]
fn a_cap_on_bytes_read_moves_bits_to_the_experts_at_a_cost() {
    let scratch = Scratch::new();
    let cap = number(&plan(&scratch, "--bpw 4")["read_bytes_per_token"]) * 0.9;
    let capped = plan(&scratch, &format!("--bpw 4 --max-read {cap:.0}"));
    assert!(
        number(&capped["read_bytes_per_token"]) <= cap && number(&capped["uncapped_cost"]) < number(&capped["cost"])
    );
    scratch.refuses(&format!("plan {MOE} --method fit --bpw 4 --max-read 1kB"), &["the least is"]);
}

#[test]
fn a_written_plan_gives_the_same_build_and_can_be_edited() {
    let (scratch, convert) = (Scratch::new(), format!("{MOE} --imatrix {IMATRIX}"));
    plan(&scratch, "--size 3MB -o plan.json");
    scratch
        .build("a", &format!("{convert} --plan plan.json"))
        .assert_same_tensors(&scratch.build("b", &format!("{convert} --size 3MB")));

    let (mut file, head): (Value, _) =
        (serde_json::from_slice(&std::fs::read(scratch.path("plan.json")).unwrap()).unwrap(), "language_model.lm_head");
    file["tensors"][head] = json!(null);
    scratch.write("float.json", file.to_string());
    assert_eq!(
        scratch.build("c", &format!("{convert} --plan float.json")).tensors[&format!("{head}.weight")].shape,
        [640, 256]
    );
    file["tensors"][head] = json!({"bits": 7, "group": 64});
    scratch.write("bad.json", file.to_string());
    scratch.refuses(&format!("convert {convert} -o d --plan bad.json"), &["bad.json", head, "7 bits"]);
    scratch.refuses(&format!("plan {convert} --bits 4 -o a/config.json"), &["never replaced"]);
    scratch.refuses("convert @qwen35/hf -o d --plan plan.json", &["does not fit"]);
}

#[test]
fn a_constraint_that_applies_to_nothing_is_noted() {
    let scratch = Scratch::new();
    scratch.write("p.toml", "version = 1\n[[rule]]\nroles = ['expert_up']\nbits = 2\n[[tie]]\nroles = ['attn_q']");
    let planned = scratch.run("plan @qwen3/hf --policy p.toml");
    ["rule 1 applies to no tensor", "tie 1 applies to no tensor"].iter().for_each(|note| assert_noted(&planned, note));
}

#[test]
fn a_users_costs_and_solver_are_recorded_and_predict_no_kl() {
    let (scratch, recipe) = (Scratch::new(), "@qwen3/hf --bpw 4 --tokens 64");
    assert!(scratch.run(&format!("plan {recipe} --save-costs costs.json"))["predicted_kl"].is_f64());
    let build = scratch.build("out", &format!("{recipe} --costs costs.json --solver greedy"));
    let manifest = &build.json["quantloom"];
    let table: Value = serde_json::from_str(&scratch.read("costs.json")).unwrap();
    assert_eq!(manifest["allocation"]["costs_sha256"], quantloom::checkpoint::sha256(table.to_string().as_bytes()));
    assert_eq!(manifest["allocation"]["solver"], "greedy");
    assert!(manifest["report"]["predicted_kl"].is_null() && manifest["frontier"] == json!([]));
}

#[test]
fn floors_come_from_the_newest_ggml_types_too() {
    let scratch = Scratch::new();
    let model = Gguf::open(fixture("qwen3/gguf")).unwrap();
    let kind_of = |name: &str| match name {
        _ if name.contains("ffn_down") => Kind::Q1_0,
        _ if name.contains("ffn_gate") => Kind::Q2_0,
        _ if name.contains("ffn_up") => Kind::NVFP4,
        _ => Kind::F32,
    };
    let table: Vec<_> = model.tensors().iter().map(|t| (t.name.clone(), t.shape.clone(), kind_of(&t.name))).collect();
    Writer::new(std::fs::File::create(scratch.path("header.gguf")).unwrap(), model.metadata(), &table).unwrap();
    let floored = scratch.run("plan @qwen3/hf --bits 2 --floors-from header.gguf");
    assert_eq!(["mlp_down", "mlp_gate", "mlp_up"].map(|role| bits(&floored, role)), [[2; 2], [2; 2], [4; 2]]);
}
