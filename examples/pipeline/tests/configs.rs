//! Sources are read as their own runtimes read them, or refused by name.

use ndarray::{Array2, s};
use quantloom::gguf;
use serde_json::{Value, json};

use crate::harness::{Expected, Folder, GgufFile, Scratch, Stored, assert_noted, fixture};

const STOCK: &str = "--bits 8 --method stock";
const YARN_GGUF: &str = "yarn/gguf/tiny-yarn-BF16.gguf";

/// An oracle with these fields set at the level of its text model.
fn oracle_with(oracle: &str, changes: &Value) -> Folder {
    let mut model = Folder::load(&fixture(&format!("{oracle}/hf")));
    let config = model.edit("config");
    let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
    text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    model
}

fn largest_gap(found: &Array2<f32>, expected: &Array2<f32>) -> f32 {
    (found - expected).abs().fold(0.0, |a, &b| a.max(b))
}

/// Saves `model` as `name`, and converts it into `name-out` without rounding. Returns the command's result.
fn convert_exactly(scratch: &Scratch, name: &str, model: &Folder) -> Value {
    model.save(&scratch.path(name));
    scratch.write("float.toml", "version = 1\n[[rule]]\nbits = 16");
    scratch.run(&format!("convert {name} -o {name}-out --policy float.toml --method stock --no-mtp"))
}

/// Both `model` and its build must give the oracle's logits. Returns the build's config.
#[track_caller]
fn assert_computes(oracle: &str, model: &Folder) -> Value {
    let scratch = Scratch::new();
    convert_exactly(&scratch, "m", model);
    let expected = Expected::of(oracle);
    for folder in ["m", "m-out"] {
        let gap = largest_gap(&expected.run(&scratch.path(folder))[0], &expected.logits("logits"));
        assert!(gap < 1e-3, "{oracle} {folder}: {gap}");
    }
    Folder::load(&scratch.path("m-out")).config().clone()
}

#[test]
fn a_yarn_scaling_takes_the_place_of_default_rope_parameters() {
    let scaling = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64});
    let beside = |theta: f64| {
        let default = json!({"rope_type": "default", "rope_theta": theta});
        oracle_with("yarn", &json!({"rope_parameters": default, "rope_scaling": scaling}))
    };
    let config = assert_computes("yarn", &beside(1e4));
    assert_eq!(config["rope_scaling"]["rope_type"], "yarn");

    // transformers loses the displaced theta, and falls back on 10,000.
    assert_computes("yarn", &beside(1e6));
    assert_noted(&convert_exactly(&Scratch::new(), "m", &beside(1e6)), "so rope_theta is 10000");
}

#[test]
fn yarns_options_give_transformers_logits_through_fields_that_mlx_reads() {
    let gain = |strength: f64| 1.0 + 0.1 * strength * 4f64.ln();
    let variants = [
        ("mscale", json!({"mscale": 3.0, "mscale_all_dim": 0.5}), gain(3.0) / gain(0.5)),
        ("lone_mscale", json!({"mscale": 3.0}), gain(1.0)),
        ("attention_factor", json!({"attention_factor": 0.8}), 0.8),
        ("betas", json!({"beta_fast": 4.0, "beta_slow": 0.25}), gain(1.0)),
    ];
    let scratch = Scratch::new();
    let expected = Expected::of("yarn");
    for (variant, fields, amplitude) in variants {
        let mut model = Folder::load(&fixture("yarn/hf"));
        model.edit("config")["rope_parameters"].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        convert_exactly(&scratch, variant, &model);
        let build = format!("{variant}-out");
        for folder in [variant, &build] {
            let found = expected.run(&scratch.path(folder))[0].slice(s![88..96, ..]).to_owned();
            assert!(largest_gap(&found, &expected.logits(variant)) < 1e-3, "{folder}");
        }
        let scaling = Folder::load(&scratch.path(&build)).config()["rope_scaling"].clone();
        let in_mlx =
            gain(scaling["mscale"].as_f64().unwrap_or(1.0)) / gain(scaling["mscale_all_dim"].as_f64().unwrap_or(0.0));
        assert!((in_mlx - amplitude).abs() < 1e-9, "{variant}: {scaling}");
    }
}

#[test]
fn what_mlx_cannot_compute_is_refused_by_name() {
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64});
    let custom_code = json!({"AutoModelForCausalLM": "modeling.Mine"});
    let irregular = ["linear_attention", "full_attention", "linear_attention", "linear_attention"];
    let cases = [
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("qwen3", json!({"rope_parameters": {"rope_theta": 1e6, "partial_rotary_factor": 0.5}}), "partial_rotary"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "\"dynamic\""),
        ("llama", json!({"rope_scaling": {"rope_type": "longrope"}}), "\"longrope\""),
        ("llama", json!({"rope_scaling": {"rope_type": "yarn", "factor": 2, "truncate": false}}), "truncate"),
        ("llama", json!({"rope_parameters": {"full_attention": yarn}}), "each kind of layer"),
        ("llama", json!({"hidden_act": "gelu"}), "hidden_act"),
        ("llama", json!({"is_causal": false}), "is_causal"),
        ("llama", json!({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}), "per_layer_config"),
        ("llama", json!({"auto_map": custom_code, "scale_depth": 1.4}), "scale_depth"),
        ("granite", json!({"head_dim": 32}), "head_dim"),
        ("qwen3", json!({"attention_bias": true}), "attention_bias"),
        ("qwen3moe", json!({"rope_scaling": yarn}), "rope_scaling"),
        ("qwen3moe", json!({"use_sliding_window": true, "sliding_window": 8}), "use_sliding_window"),
        ("qwen35", json!({"layer_types": irregular}), "layer_types"),
    ];
    let scratch = Scratch::new();
    for (oracle, changes, named) in cases {
        oracle_with(oracle, &changes).save(&scratch.path("m"));
        scratch.refuses(&format!("convert m -o out {STOCK}"), &[named]);
    }
}

#[test]
fn fields_that_transformers_ignores_change_nothing_and_never_reach_mlx() {
    let windows = ["sliding_attention", "full_attention"];
    let changes = json!({
        "rope_traditional": true, "layer_types": windows, "sliding_window": 4, "hidden_act": "swish",
        "scale_depth": 1.4, "text_config": {"hidden_size": 1}, "auto_map": {"AutoTokenizer": ["mine.Tokenizer", null]},
    });
    let mut llama = Folder::load(&fixture("llama/hf"));
    llama.edit("config").as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let config = assert_computes("llama", &llama);
    assert_eq!((&config["rope_traditional"], config.get("layer_types")), (&json!(false), None));

    assert_computes("qwen3", &oracle_with("qwen3", &json!({"use_sliding_window": true, "sliding_window": 4})));
    assert_computes("kolibri", &oracle_with("kolibri", &json!({"attention_bias": true})));
    let changes = json!({"norm_topk_prob": false, "full_attention_interval": 2});
    let text = &assert_computes("qwen35moe", &oracle_with("qwen35moe", &changes))["text_config"];
    assert_eq!([&text["norm_topk_prob"], &text["full_attention_interval"]], [&json!(true), &json!(4)]);
}

#[test]
fn absent_fields_take_transformers_defaults_and_are_spelled_out() {
    let mut model = oracle_with("qwen35", &json!({"rope_parameters": null, "rope_theta": 1e7, "rms_norm_eps": null}));
    model.edit("config")["text_config"]["tie_word_embeddings"] = Value::Null;
    let text = &assert_computes("qwen35", &model)["text_config"];
    assert_eq!(
        text["rope_parameters"],
        json!({"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25})
    );
    assert_eq!([&text["rms_norm_eps"], &text["tie_word_embeddings"]], [&json!(1e-6), &json!(true)]);

    let config = assert_computes("kolibri", &oracle_with("kolibri", &json!({"layer_types": null, "rope_theta": null})));
    assert_eq!([&config["layer_types"][4], &config["rope_theta"]], [&json!("full_attention"), &json!(1e4)]);
}

#[test]
fn custom_code_with_only_known_fields_is_converted_as_the_stock_class() {
    let changes = json!({"auto_map": {"AutoConfig": "mine.Config"}, "unsloth_version": "1", "pretraining_tp": 2});
    let (scratch, mut model) = (Scratch::new(), oracle_with("llama", &changes));
    assert_noted(&convert_exactly(&scratch, "m", &model), "LlamaForCausalLM");
    model.tensors.insert("model.layers.0.self_attn.sinks".into(), Stored::f32(&[1], &[0.0]));
    model.save(&scratch.path("m"));
    scratch.refuses(&format!("convert m -o out {STOCK}"), &["self_attn.sinks", "auto_map"]);
}

#[test]
fn an_mlx_build_is_read_as_mlx_lm_reads_it() {
    let scratch = Scratch::new();
    let expected = Expected::of("granite");
    let mut build = scratch.build("out", &format!("@granite/hf {STOCK}"));
    let before = expected.run(&scratch.path("out"));
    let ignored = json!({"rope_type": "linear", "factor": 8.0, "rope_theta": 10.0});
    build.edit("config")["rope_parameters"] = ignored;
    build.edit("config").as_object_mut().unwrap().remove("tie_word_embeddings");
    build.save(&scratch.path("edited"));
    assert_eq!(expected.run(&scratch.path("edited")), before);

    let mut with_code = build.clone();
    with_code.edit("config")["model_file"] = json!("mine.py");
    with_code.save(&scratch.path("edited"));
    scratch.refuses(&format!("convert edited -o other {STOCK}"), &["model_file"]);
    build.tensors.insert("model.extra.weight".into(), Stored::f32(&[1], &[0.0]));
    build.save(&scratch.path("edited"));
    scratch.refuses(&format!("convert edited -o other {STOCK}"), &["model.extra.weight", "mlx-lm does not load"]);
}

#[test]
fn gguf_keys_that_mlx_cannot_follow_are_refused_by_name() {
    use gguf::Value::{Array, Bool, F32, U32};
    let cases = [
        (YARN_GGUF, "qwen3.attention.causal", Bool(false)),
        (YARN_GGUF, "prism.hadamard.version", U32(1)),
        (YARN_GGUF, "general.type", "adapter".into()),
        (YARN_GGUF, "qwen3.rope.scaling.type", "longrope".into()),
        (YARN_GGUF, "qwen3.rope.dimension_count", U32(16)),
        (YARN_GGUF, "qwen3.attention.head_count_kv", Array(vec![U32(2), U32(4)])),
        ("llama/gguf", "llama.rope.scaling.attn_factor", F32(0.5)),
        ("qwen3moe/gguf", "qwen3moe.expert_group_count", U32(2)),
        ("kolibri/gguf", "kolibri1.expert_gating_func", U32(1)),
        ("qwen35/gguf", "qwen35.ssm.v_head_reordered", Bool(false)),
    ];
    let scratch = Scratch::new();
    for (source, key, value) in cases {
        let mut file = GgufFile::load(&fixture(source));
        file.set(key, value);
        file.save(&scratch.path("m.gguf"));
        scratch.refuses(&format!("convert m.gguf -o out {STOCK}"), &["m.gguf", key]);
    }
}

#[test]
fn gguf_keys_that_llama_cpp_ignores_are_named_in_a_note() {
    let scratch = Scratch::new();
    let mut file = GgufFile::load(&fixture(YARN_GGUF));
    file.set("qwen3.rope.scaling.yarn_beta_fast", gguf::Value::F32(2.0));
    file.save(&scratch.path("m.gguf"));
    assert_noted(&scratch.run(&format!("convert m.gguf -o out {STOCK}")), "qwen3.rope.scaling.yarn_beta_fast");
    assert_eq!(Folder::load(&scratch.path("out")).config()["rope_scaling"]["beta_fast"], 32.0);
}
