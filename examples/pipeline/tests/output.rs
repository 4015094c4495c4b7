//! What a build holds, and what happens to the folder that it goes into.

use safetensors::Dtype;
use serde_json::json;

use crate::harness::{Folder, IMATRIX, MOE, MOE_HEAD, PROSE, Scratch, Stored, assert_noted, number};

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
    model.tensors.insert("lm_head.weight".into(), model.tensors["model.embed_tokens.weight"].clone());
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
fn a_users_file_is_kept_or_the_run_is_refused() {
    let scratch = Scratch::new();
    let convert = format!("convert {MOE} -o out --bits 4 --method stock --no-mtp --force");
    let graft = format!("graft out --from {MOE_HEAD}");
    scratch.run(&convert);
    for (name, cause) in
        [("model_lora.safetensors", "never deleted"), ("vocab.json", "never deleted"), ("kl.svg", "rename it")]
    {
        scratch.write(&format!("out/{name}"), "mine");
        let before = scratch.files("out");
        scratch.refuses(&convert, &[name, cause]);
        assert!(scratch.files("out") == before);
        match name {
            "model_lora.safetensors" => scratch.refuses(&graft, &[name, "never deleted"]),
            _ => drop(scratch.run(&graft)),
        }
        assert_eq!(scratch.read(&format!("out/{name}")), "mine");
        std::fs::remove_file(scratch.path("out").join(name)).unwrap();
    }
    std::fs::remove_file(scratch.path("out/quantloom.json")).unwrap();
    scratch.refuses(&convert, &["no quantloom.json", "delete it yourself"]);
}

#[test]
fn the_users_files_are_in_the_folder_at_every_moment_of_a_replacement() {
    let scratch = Scratch::new();
    let convert = "convert @qwen3/hf -o out --bits 4 --method stock --force";
    scratch.run(convert);
    std::fs::create_dir(scratch.path("out/notes")).unwrap();
    let notes: Vec<String> = (0..200)
        .map(|number| format!("out/notes/{number}"))
        .chain((0..200).map(|number| format!("out/{number}")))
        .collect();
    notes.iter().for_each(|name| scratch.write(name, "mine"));
    let folder = || std::os::unix::fs::MetadataExt::ino(&scratch.path("out").metadata().unwrap());
    let before = folder();
    let mut child = scratch.command(convert).stdout(std::process::Stdio::null()).spawn().unwrap();
    while folder() == before {
        assert!(child.try_wait().unwrap().is_none_or(|status| status.success()));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(notes.iter().all(|name| scratch.read(name) == "mine"));
}

#[test]
fn a_folder_with_only_finders_file_is_empty() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("out")).unwrap();
    scratch.write("out/.DS_Store", "view");
    scratch.run("convert @qwen3/hf -o out --bits 4 --method stock");
    assert_eq!(scratch.run("verify out")["passed"], true);
}

#[test]
fn activations_past_float16_are_refused_wherever_the_model_runs() {
    let scratch = Scratch::new();
    let mut model = Folder::llama(&json!({}));
    for part in ["gate", "up"] {
        let stored = model.tensors.get_mut(&format!("model.layers.1.mlp.{part}_proj.weight")).unwrap();
        let values: Vec<f32> = stored.values().iter().map(|value| value * 1024.0).collect();
        *stored = Stored::f32(&stored.shape, &values);
    }
    model.save(&scratch.path("m"));
    let words = ["layers.1.mlp", "float16", "bf16"];
    scratch.refuses("convert m -o out --bits 8 --tokens 64 --dtype f16", &words);
    scratch.refuses("plan m --bpw 8 --tokens 64 --dtype f16", &words);
    scratch.run("convert m -o narrow --bits 8 --method stock --dtype f16");
    scratch.refuses(&format!("score m narrow --text {PROSE} --windows 1"), &words);
    scratch.run("convert m -o wide --bits 8 --tokens 64");
    scratch.run(&format!("score m wide --text {PROSE} --windows 1"));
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
