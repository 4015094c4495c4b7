//! What a build holds, and what happens to the folder that it goes into.

use safetensors::Dtype;
use serde_json::json;

use crate::harness::{Folder, IMATRIX, MOE, Scratch, assert_noted, number};

#[test]
fn every_packed_module_has_the_format_that_its_loader_path_states() {
    let build = Scratch::new().build("out", &format!("{MOE} --bpw 3.8 --imatrix {IMATRIX}"));
    let table = &build.config()["quantization"];
    let modules: Vec<&str> = build.tensors.keys().filter_map(|name| name.strip_suffix(".scales")).collect();
    for module in &modules {
        let (entry, width) = (table.get(module).unwrap_or(table), |part| {
            *build.tensors[&format!("{module}.{part}")].shape.last().unwrap() as f64
        });
        assert_eq!(
            width("weight") * 32.0 / number(&entry["bits"]),
            width("scales") * number(&entry["group_size"]),
            "{module}"
        );
    }
    let entries: Vec<_> = table
        .as_object()
        .unwrap()
        .keys()
        .filter(|key| !["bits", "group_size", "mode"].contains(&key.as_str()))
        .collect();
    assert!(
        entries.len() > 20
            && entries.iter().all(|key| key.starts_with("language_model.") && modules.contains(&key.as_str()))
    );
    assert_eq!(table, &build.config()["quantization_config"]);

    let in_f32: Vec<_> =
        build.tensors.iter().filter(|(_, stored)| stored.dtype == Dtype::F32).map(|(name, _)| name).collect();
    assert!(in_f32.len() == 3 && in_f32.iter().all(|name| name.ends_with("A_log")));
    assert_eq!(build.tensors["language_model.model.layers.0.mlp.shared_expert_gate.weight"].shape[0], 1);
}

#[test]
fn a_tied_model_that_stores_its_head_gets_none() {
    let (scratch, mut model) = (Scratch::new(), Folder::llama(&json!({})));
    model.edit("config")["tie_word_embeddings"] = json!(true);
    model.save(&scratch.path("m"));
    let build = scratch.build("out", "m --bpw 5 --method fit");
    assert!(
        !build.config().to_string().contains("lm_head") && build.tensors.keys().all(|name| !name.contains("lm_head"))
    );
}

#[test]
fn odd_widths_get_a_smaller_group_or_stay_float_and_are_counted() {
    let scratch = Scratch::new();
    Folder::llama(&json!({"hidden_size": 96, "intermediate_size": 80})).save(&scratch.path("m"));
    for options in ["--bits 4 --method stock", "--bits 4 --tokens 64", "--bpw 7 --tokens 64"] {
        let result = scratch.run(&format!("convert m -o out --force {options}"));
        assert_noted(&result, "up_proj (width 96)");
        assert_noted(&result, "stay in float: model.layers.0.mlp.down_proj (width 80)");
        let build = Folder::load(&scratch.path("out"));
        assert_eq!(build.tensors["model.layers.0.mlp.up_proj.scales"].shape, [80, 3]);
        assert_eq!(build.tensors["model.layers.0.mlp.down_proj.weight"].dtype, Dtype::BF16);
        assert_eq!(result["bytes"], scratch.path("out/model.safetensors").metadata().unwrap().len());
    }
}

#[test]
fn a_value_past_float16_is_an_error_that_names_the_tensor() {
    let scratch = Scratch::new();
    for name in ["model.norm.weight", "model.layers.1.self_attn.v_proj.weight"] {
        let mut model = Folder::llama(&json!({}));
        model.poke(name, 1e5);
        model.save(&scratch.path("m"));
        for method in ["stock", "fit"] {
            scratch.refuses(&format!("convert m -o out --bits 4 --method {method} --dtype f16"), &[name, "float16"]);
        }
        scratch.run("convert m -o wide --force --bits 4 --method fit");
    }
}

#[test]
fn force_replaces_only_a_model_and_never_the_source() {
    let (scratch, stock) = (Scratch::new(), "--bits 4 --method stock");
    scratch.run(&format!("convert {MOE} -o out {stock}"));
    scratch.write("out/model-00007-of-00009.safetensors", "stale");
    scratch.refuses(&format!("convert {MOE} -o out {stock}"), &["--force"]);
    scratch.run(&format!("convert {MOE} -o out {stock} --no-mtp --force"));
    assert_eq!(
        Vec::from_iter(scratch.names("out").into_iter().filter(|name| name.ends_with(".safetensors"))),
        ["model.safetensors"]
    );

    scratch.refuses(&format!("convert out -o ./out/ {stock} --force"), &["in use"]);
    std::fs::create_dir(scratch.path("papers")).unwrap();
    scratch.write("papers/config.json", "{}");
    scratch.refuses(&format!("convert {MOE} -o papers {stock} --force"), &["not a model"]);
    assert_eq!(scratch.names("papers"), ["config.json"]);

    Folder::llama(&json!({})).save(&scratch.path("original"));
    let before = scratch.files("original");
    scratch.refuses(&format!("convert {MOE} -o original {stock} --force"), &["not an MLX build"]);
    assert!(scratch.files("original") == before);
}

#[test]
fn a_killed_run_leaves_no_model_and_the_next_one_cleans_up() {
    let scratch = Scratch::new();
    let mut child =
        scratch.command(&format!("convert {MOE} -o out --bits 4")).stderr(std::process::Stdio::null()).spawn().unwrap();
    while !scratch.path(".out.partial/build/tokenizer.json").exists() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(scratch.names(""), [".out.partial"]);
    scratch.run(&format!("convert {MOE} -o out --bits 4 --method stock"));
    assert_eq!(scratch.names(""), ["out"]);
}

#[test]
fn bytes_depend_on_neither_threads_nor_memory() {
    let scratch = Scratch::new();
    for options in [format!("--imatrix {IMATRIX}"), "--tokens 4500".into()] {
        let build = |limits| scratch.build("out", &format!("{MOE} --bpw 3.2 {options} --force {limits}"));
        assert!(build("--threads 1 --max-memory 290MiB").tensors == build("--threads 5").tensors, "{options}");
    }
}

#[test]
fn wrong_calls_exit_2() {
    let scratch = Scratch::new();
    for target in [
        "",
        "--bits 7",
        "--bits 4 --bpw 3",
        "--size 47,5GB",
        "--bpw nan",
        "--bpw 4 --group 32",
        "--bits 4 --mtp x --no-mtp",
    ] {
        scratch.exits(2, &format!("convert {MOE} -o out {target}"));
    }
    scratch.exits(2, &format!("score {MOE} {MOE}"));
}

#[test]
fn the_config_states_the_float_type_at_both_levels() {
    let build = Scratch::new().build("out", "@qwen35/hf --bits 4 --method stock --dtype f16");
    assert_eq!(build.config()["text_config"]["dtype"], "float16");
    assert!(!build.config().to_string().contains("bfloat16"));
}

#[test]
fn the_memory_that_a_refusal_asks_for_is_enough() {
    let (scratch, line) = (Scratch::new(), format!("convert {MOE} -o out --bits 4 --tokens 64 --max-memory"));
    let message = String::from_utf8(scratch.exits(1, &format!("{line} 10MiB")).stderr).unwrap();
    let needed = message.split_once("needs ").unwrap().1.split(' ').next().unwrap();
    scratch.run(&format!("{line} {needed}MiB"));
}
