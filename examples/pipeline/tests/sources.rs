//! However a source is stored, the build is the same, or the fault is named.

use quantloom::gguf::Value;
use safetensors::Dtype;
use serde_json::json;

use crate::harness::{DENSE, Folder, GgufFile, MOE, Scratch, Stored, assert_noted, fixture};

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
    let edits: [(Edit, &[&str]); 7] = [
        (|m| m.edit("config")["model_type"] = json!("mamba"), &["\"mamba\"", "not supported"]),
        (|m| m.edit("config")["intermediate_size"] = json!(96), &["gate_proj", "[128, 64]", "[96, 64]"]),
        (|m| m.edit("config")["hidden_size"] = json!("64"), &["hidden_size", "whole number"]),
        (|m| drop(m.tensors.insert("model.extra.weight".into(), Stored::f32(&[1], &[0.0]))), &["model.extra.weight"]),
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
