//! However a source is stored, the build is the same, or the fault is named.

use quantloom::gguf::Value;
use safetensors::Dtype;
use serde_json::json;

use crate::harness::{DENSE, Expected, Folder, GgufFile, MOE, Scratch, Stored, assert_noted, fixture};

const STOCK: &str = "--bits 4 --method stock";

#[test]
fn a_first_shard_without_tensors_and_a_head_in_the_last_change_nothing() {
    let (scratch, whole) = (Scratch::new(), GgufFile::load(&fixture(MOE)));
    let mut shards = [
        GgufFile { metadata: whole.metadata.clone(), ..GgufFile::default() },
        GgufFile::default(),
        GgufFile::default(),
    ];
    for (name, tensor) in whole.tensors {
        shards[if name == "output.weight" { 2 } else { 1 }].tensors.insert(name, tensor);
    }
    for (no, shard) in shards.iter_mut().enumerate() {
        shard.set("split.no", Value::U16(no as u16));
        shard.set("split.count", Value::U16(3));
        shard.save(&scratch.path(&format!("m-0000{}-of-00003.gguf", no + 1)));
    }
    let split = scratch.build("split", &format!("m-00002-of-00003.gguf {STOCK}"));
    split.assert_same_tensors(&scratch.build("whole", &format!("{MOE} {STOCK}")));
    assert_eq!(split.config()["text_config"]["tie_word_embeddings"], false);

    std::fs::remove_file(scratch.path("m-00003-of-00003.gguf")).unwrap();
    scratch.refuses(&format!("convert . -o out {STOCK}"), &["m-00003-of-00003.gguf", "missing"]);
}

#[test]
fn one_tensor_per_expert_equals_the_fused_layout_in_numeric_order() {
    let (scratch, mut config) = (Scratch::new(), Folder::load(&fixture("qwen35moe/hf")).config().clone());
    (config["text_config"]["num_experts"], config["text_config"]["moe_intermediate_size"]) = (json!(12), json!(32));
    config["text_config"]["mtp_num_hidden_layers"] = json!(0);
    let stacked = Folder::random(config);
    let (mut apart, mut fused) = (stacked.clone(), stacked.clone());
    for (name, stack) in stacked.tensors.iter().filter(|(name, _)| name.contains("switch_mlp")) {
        let (hf, values) = (name.replace("language_model.model", "model.language_model"), stack.values());
        _ = (apart.tensors.remove(name), fused.tensors.remove(name));
        for (expert, values) in values.chunks(32 * 256).enumerate() {
            apart
                .tensors
                .insert(hf.replace("switch_mlp", &format!("experts.{expert}")), Stored::f32(&stack.shape[1..], values));
        }
        if name.contains("down_proj") {
            fused.tensors.insert(hf.replace("switch_mlp.down_proj.weight", "experts.down_proj"), stack.clone());
        } else if name.contains("gate_proj") {
            let up = stacked.tensors[&name.replace("gate_proj", "up_proj")].values();
            let both: Vec<f32> =
                values.chunks(32 * 256).zip(up.chunks(32 * 256)).flat_map(|(gate, up)| [gate, up].concat()).collect();
            fused.tensors.insert(
                hf.replace("switch_mlp.gate_proj.weight", "experts.gate_up_proj"),
                Stored::f32(&[12, 64, 256], &both),
            );
        }
    }
    let builds = [("a", apart), ("f", fused), ("s", stacked)].map(|(name, folder)| {
        folder.save(&scratch.path(name));
        scratch.build(&format!("{name}-out"), &format!("{name} {STOCK}"))
    });
    builds[0].assert_same_tensors(&builds[2]);
    builds[1].assert_same_tensors(&builds[2]);
}

#[test]
fn fp8_is_read_with_its_block_scales_or_refused() {
    let (scratch, name) = (Scratch::new(), "model.layers.0.mlp.down_proj.weight");
    let mut plain =
        Folder::llama(&json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 48]}}));
    let (codes, scales) = (
        [(0x38, 1.0), (0xc4, -3.0), (0x7e, 448.0), (0x01, 0.001953125), (0x00, 0.0)],
        [0.5, 0.25, 2.0, 4.0, 0.125, 1.0],
    );
    let decoded: Vec<f32> = (0..64 * 128).map(|i| codes[i % 5].1 * scales[i / 128 / 48 * 3 + i % 128 / 48]).collect();
    let mut fp8 = plain.clone();
    plain.tensors.insert(name.into(), Stored::f32(&[64, 128], &decoded));
    fp8.tensors.insert(
        name.into(),
        Stored { dtype: Dtype::F8_E4M3, shape: vec![64, 128], bytes: (0..64 * 128).map(|i| codes[i % 5].0).collect() },
    );
    fp8.save(&scratch.path("bare"));
    scratch.refuses(&format!("convert bare -o out {STOCK}"), &[name, "FP8", "no scales"]);

    fp8.tensors.insert(format!("{name}_scale_inv"), Stored::f32(&[2, 3], &scales));
    fp8.save(&scratch.path("fp8"));
    plain.save(&scratch.path("plain"));
    scratch.build("a", &format!("fp8 {STOCK}")).assert_same_tensors(&scratch.build("b", &format!("plain {STOCK}")));
}

#[test]
fn an_earlier_quantization_and_code_to_run_never_reach_the_output() {
    let (scratch, old) =
        (Scratch::new(), json!({"bits": 2, "group_size": 32, "lm_head": {"bits": 3, "group_size": 32}}));
    Folder::llama(&json!({"quantization": old, "quantization_config": old, "model_file": "run.py"}))
        .save(&scratch.path("m"));
    let config = scratch.build("out", &format!("m {STOCK}")).config().clone();
    let ours = json!({"group_size": 64, "bits": 4, "mode": "affine"});
    assert_eq!(
        (&config["quantization"], &config["quantization_config"], config.get("model_file")),
        (&ours, &ours, None)
    );
}

#[test]
fn a_vision_tower_goes_with_its_config_and_a_note() {
    let scratch = Scratch::new();
    assert_noted(&scratch.run(&format!("convert @qwen35/hf -o out {STOCK}")), "vision tower");
    let build = Folder::load(&scratch.path("out"));
    assert!(build.config().get("vision_config").is_none() && build.tensors.keys().all(|name| !name.contains("visual")));
}

#[test]
fn what_is_unknown_missing_or_misshapen_is_refused_by_name() {
    let (scratch, good) = (Scratch::new(), Folder::llama(&json!({})));
    type Edit = fn(&mut Folder);
    let edits: [(Edit, &[&str]); 6] = [
        (|m| m.edit("config")["model_type"] = json!("mamba"), &["\"mamba\"", "not supported"]),
        (|m| m.edit("config")["intermediate_size"] = json!(96), &["gate_proj", "[128, 64]", "[96, 64]"]),
        (|m| m.edit("config")["hidden_size"] = json!("64"), &["hidden_size", "whole number"]),
        (|m| drop(m.tensors.remove("model.norm.weight")), &["model.norm.weight", "missing"]),
        (|m| drop(m.json.remove("tokenizer")), &["tokenizer.json", "missing"]),
        (|m| m.poke("model.layers.1.mlp.up_proj.weight", f32::NAN), &["layers.1.mlp.up_proj", "not finite"]),
    ];
    for (index, (edit, words)) in edits.into_iter().enumerate() {
        let mut model = good.clone();
        edit(&mut model);
        model.save(&scratch.path(&format!("m{index}")));
        scratch.refuses(&format!("convert m{index} -o out {STOCK}"), &[words, &[&format!("m{index}")]].concat());
    }
    let bytes = std::fs::read(fixture(DENSE)).unwrap();
    scratch.write("cut.gguf", &bytes[..bytes.len() - 100]);
    scratch.refuses(&format!("convert cut.gguf -o out {STOCK}"), &["cut.gguf", "truncated"]);
}

fn renamed(model: &Folder, rename: impl Fn(&str) -> String) -> Folder {
    let tensors = model.tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();
    Folder { tensors, ..model.clone() }
}

#[test]
fn prefixes_and_spellings_change_nothing() {
    type Rename = fn(&str) -> String;
    let cases: [(&str, Rename); 7] = [
        ("qwen35", |name| name.replace("model.visual.", "model.language_model.visual.")),
        ("qwen35", |name| name.replace("language_model.", "language_model.language_model.language_model.")),
        ("qwen35", |name| name.replace("language_model.", "")),
        ("qwen3", |name| name.replacen("model.", "", 1)),
        ("qwen3", |name| name.replace("model.embed_tokens", "lm_head")),
        ("granite", |name| {
            name.replace("input_linear.weight", "experts.gate_up_proj").replace("router.layer", "router")
        }),
        ("kolibri", |name| name.replace("moe.router.expert_bias", "mlp.gate.e_score_correction_bias")),
    ];
    for (oracle, rename) in cases {
        let scratch = Scratch::new();
        let original = Folder::load(&fixture(&format!("{oracle}/hf")));
        let changed = renamed(&original, rename);
        assert!(changed.tensors != original.tensors);
        changed.save(&scratch.path("m"));
        let expected = scratch.build("expected", &format!("@{oracle}/hf {STOCK}"));
        scratch.build("out", &format!("m {STOCK}")).assert_same_tensors(&expected);
    }
}

#[test]
fn a_tensor_under_two_prefixes_is_refused() {
    let (scratch, mut model) = (Scratch::new(), Folder::llama(&json!({})));
    model.tensors.insert("norm.weight".into(), model.tensors["model.norm.weight"].clone());
    model.save(&scratch.path("m"));
    scratch.refuses(&format!("convert m -o out {STOCK}"), &["\"norm.weight\"", "\"model.norm.weight\""]);
}

#[test]
fn a_stored_head_unties_the_model_only_if_it_differs() {
    let scratch = Scratch::new();
    let mut llama = Folder::load(&fixture("llama/hf"));
    llama.edit("config")["tie_word_embeddings"] = json!(true);
    llama.save(&scratch.path("llama"));
    assert_noted(&scratch.run("convert llama -o out --bits 8 --method stock"), "not tied");
    assert_eq!(Folder::load(&scratch.path("out")).config()["tie_word_embeddings"], false);
    assert!(Expected::of("llama").kl(&scratch.path("out"))[0] < 0.004);

    let mut tied = Folder::load(&fixture("qwen35/hf"));
    let embedding = tied.tensors["model.language_model.embed_tokens.weight"].clone();
    let mut values = embedding.values();
    for last_differs in [false, true] {
        *values.last_mut().unwrap() += f32::from(last_differs);
        tied.tensors.insert("lm_head.weight".into(), Stored::f32(&embedding.shape, &values));
        tied.save(&scratch.path("m"));
        let build = scratch.build("out", &format!("m {STOCK} --force"));
        assert_eq!(build.tensors.contains_key("language_model.lm_head.weight"), last_differs);
        assert_eq!(build.config()["text_config"]["tie_word_embeddings"], !last_differs);
        assert!(build.tensors.contains_key("language_model.mtp.fc.weight"));
    }
}

#[test]
fn tensors_that_transformers_ignores_are_dropped_with_a_note() {
    let (scratch, mut model) = (Scratch::new(), Folder::load(&fixture("qwen3/hf")));
    let scale = "model.layers.0.mlp.up_proj.weight_scale";
    for name in ["v_head.summary.weight", "model.layers.0.self_attn.q_proj.bias", scale] {
        model.tensors.insert(name.into(), Stored::f32(&[1], &[2.0]));
    }
    model.save(&scratch.path("m"));
    assert_noted(&scratch.run(&format!("convert m -o out {STOCK}")), "q_proj.bias, v_head.summary.weight");
    Folder::load(&scratch.path("out")).assert_same_tensors(&scratch.build("plain", &format!("@qwen3/hf {STOCK}")));

    model.edit("config")["quantization_config"] = json!({"quant_method": "compressed-tensors"});
    model.save(&scratch.path("m"));
    scratch.refuses(&format!("convert m -o other {STOCK}"), &[scale, "quantization_config"]);
}

/// Saves `model` as the one shard of a series, with an index that names `indexed` as its file.
fn save_as_shard(scratch: &Scratch, model: &Folder, indexed: &str) {
    model.save(&scratch.path("m"));
    std::fs::rename(scratch.path("m/model.safetensors"), scratch.path("m/model-00001-of-00001.safetensors")).unwrap();
    let names = model.tensors.keys().cloned().chain(["long.gone.weight".to_owned()]);
    let weight_map: serde_json::Value = names.map(|name| (name, indexed)).collect();
    scratch.write("m/model.safetensors.index.json", json!({"weight_map": weight_map}).to_string());
}

#[test]
fn a_stale_index_is_no_obstacle() {
    let (scratch, model) = (Scratch::new(), Folder::load(&fixture("qwen3/hf")));
    let expected = scratch.build("expected", &format!("@qwen3/hf {STOCK}"));
    for indexed in ["model-00001-of-00001.safetensors", "model-00001-of-00002.safetensors"] {
        save_as_shard(&scratch, &model, indexed);
        scratch.write("m/._model-00001-of-00001.safetensors", "Mac OS X");
        scratch.build("out", &format!("m {STOCK} --force")).assert_same_tensors(&expected);
    }
    std::fs::remove_file(scratch.path("m/model-00001-of-00001.safetensors")).unwrap();
    scratch.refuses(&format!("convert m -o other {STOCK}"), &["model-00001-of-00002.safetensors", "missing"]);
    model.save(&scratch.path("m"));
    assert_noted(&scratch.run(&format!("convert m -o out {STOCK} --force")), "so the model is model.safetensors");
}

#[test]
fn of_two_models_in_a_folder_transformers_choice_is_used_and_named() {
    let (scratch, single) = (Scratch::new(), Folder::load(&fixture("qwen3/hf")));
    let mut sharded = single.clone();
    sharded.poke("model.norm.weight", 8.0);
    save_as_shard(&scratch, &sharded, "model-00001-of-00001.safetensors");
    single.save(&scratch.path("m"));
    let result = scratch.run(&format!("convert m -o out {STOCK}"));
    assert_noted(&result, "the model is model.safetensors; not read: model-00001-of-00001.safetensors");
    let norm = |build: &str| Folder::load(&scratch.path(build)).tensors["model.norm.weight"].values();
    assert_eq!(norm("out"), single.tensors["model.norm.weight"].values());

    scratch.run(&format!("convert m/model-00001-of-00001.safetensors -o named {STOCK}"));
    let mut config = single.config().clone();
    config["transformers_weights"] = json!("model.safetensors.index.json");
    scratch.write("m/config.json", config.to_string());
    scratch.run(&format!("convert m -o configured {STOCK}"));
    assert_eq!([norm("named")[3], norm("configured")[3]], [8.0; 2]);
}

#[test]
fn an_adapter_beside_full_weights_is_named_and_one_alone_is_refused() {
    let scratch = Scratch::new();
    Folder::llama(&json!({})).save(&scratch.path("m"));
    scratch.write("m/adapter_config.json", r#"{"peft_type": "LORA"}"#);
    scratch.write("m/adapter_model.safetensors", "");
    assert_noted(&scratch.run(&format!("convert m -o out {STOCK}")), "model.safetensors, without the LoRA adapter");
    for name in ["m/model.safetensors", "m/config.json"] {
        std::fs::remove_file(scratch.path(name)).unwrap();
    }
    scratch.refuses(&format!("convert m -o other {STOCK}"), &["only a LoRA adapter", "merge"]);
}

#[test]
fn other_tools_quantizations_and_pickles_are_refused_by_name() {
    let scratch = Scratch::new();
    let module = "model.layers.0.mlp.up_proj";
    let cases = [
        (json!("awq"), &["qweight"][..], Dtype::I32, "AWQ"),
        (json!("gptq"), &["qweight"], Dtype::I32, "GPTQ"),
        (json!("bitsandbytes"), &["weight"], Dtype::U8, "bitsandbytes"),
        (json!(null), &["weight", "weight.absmax"], Dtype::U8, "bitsandbytes"),
        (json!("compressed-tensors"), &["weight"], Dtype::I8, "compressed-tensors"),
    ];
    for (method, parts, dtype, tool) in cases {
        let mut model = Folder::llama(&json!({"quantization_config": {"quant_method": method}}));
        model.tensors.remove(&format!("{module}.weight"));
        let packed = Stored { dtype, shape: vec![4, 1], bytes: vec![0; dtype.bitsize() / 2] };
        model.tensors.extend(parts.iter().map(|part| (format!("{module}.{part}"), packed.clone())));
        model.save(&scratch.path("m"));
        scratch.refuses(&format!("convert m -o out {STOCK}"), &[tool, module, "float model"]);
    }
    std::fs::rename(scratch.path("m/model.safetensors"), scratch.path("m/pytorch_model.bin")).unwrap();
    scratch.refuses(&format!("convert m -o out {STOCK}"), &["pytorch_model.bin", "as safetensors"]);
}

#[test]
fn a_folder_of_ggufs_is_one_despite_the_shadow_of_a_safetensors_file() {
    let scratch = Scratch::new();
    std::fs::copy(fixture(DENSE), scratch.path("m.gguf")).unwrap();
    scratch.write("._model.safetensors", "Mac OS X");
    assert_eq!(scratch.run("inspect .")["kind"], "gguf");
}

#[test]
fn additional_chat_templates_are_among_a_sources_files() {
    let scratch = Scratch::new();
    Folder::llama(&json!({})).save(&scratch.path("m"));
    std::fs::create_dir(scratch.path("m/additional_chat_templates")).unwrap();
    scratch.write("m/additional_chat_templates/tool_use.jinja", "{{ tools }}");
    let source = quantloom::Source::open(scratch.path("m"), &Default::default(), &Default::default()).unwrap();
    assert!(quantloom::Origin::of(&source).unwrap().files.iter().any(|file| file.name.ends_with("tool_use.jinja")));
}

#[test]
fn inspect_knows_every_kind() {
    let scratch = Scratch::new();
    scratch.run(&format!("convert {MOE} -o out {STOCK}"));
    for (path, kind) in [(MOE, "gguf"), ("@qwen35moe/hf", "safetensors"), ("out", "mlx")] {
        let found = scratch.run(&format!("inspect {path}"));
        assert_eq!(
            [&found["kind"], &found["parameters"], &found["mtp_head"], &found["problems"]],
            [&json!(kind), &json!(5238800), &json!(true), &json!([])]
        );
        assert!(scratch.text(&format!("inspect {path}")).contains("qwen3_5_moe"));
    }
    let [modern, legacy] =
        ["imatrix-sparse.gguf", "imatrix.dat"].map(|name| scratch.run(&format!("inspect @qwen35moe/{name}")));
    assert_eq!((&modern["kind"], &modern["entries"]), (&legacy["kind"], &legacy["entries"]));
    assert!(modern["cold_experts"]["blk.0.ffn_down_exps.weight"].is_array());
    scratch.refuses("inspect @prose.txt", &["prose.txt", "neither"]);
}

#[test]
fn inspect_lists_a_missing_tokenizer() {
    let (scratch, mut model) = (Scratch::new(), Folder::llama(&json!({})));
    model.json.remove("tokenizer");
    model.save(&scratch.path("m"));
    assert!(scratch.run("inspect m")["problems"][0].as_str().unwrap().contains("tokenizer.json"));
}

#[test]
fn a_missing_file_can_be_told_from_a_bad_one() {
    let scratch = Scratch::new();
    let kind = |name| match quantloom::Source::open(scratch.path(name), &Default::default(), &Default::default()) {
        Err(quantloom::Error::File(error)) => error.io_kind,
        _ => panic!("{name} should not open"),
    };
    scratch.write("bad.gguf", "not a model");
    let missing = Some(std::io::ErrorKind::NotFound);
    assert_eq!(["no.gguf", "no.safetensors", "bad.gguf"].map(kind), [missing, missing, None]);
}
