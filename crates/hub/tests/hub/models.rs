//! Which files are fetched.

use quantloom_hub::ErrorKind;
use serde_json::json;

use crate::harness::Trial;

#[test]
fn a_folder_gets_what_its_runtime_would_load() {
    let wanted = [
        "LICENSE",
        "adapter_config.json",
        "additional_chat_templates/tool_use.jinja",
        "chat_template.jinja",
        "config.json",
        "extra/mtp.safetensors",
        "merges.txt",
        "model-1.safetensors",
        "model-mtp.safetensors",
        "mtp.safetensors",
        "part-2.safetensors",
        "tokenizer.json",
        "vocab.json",
    ];
    let unwanted =
        ["consolidated.safetensors", "onnx/config.json", "original/model.safetensors", "pytorch_model.bin", "x.gguf"];
    let trial = Trial::new(&[&wanted[..], &unwanted].concat());
    let shards =
        json!({"a": "model-1.safetensors", "b": "part-2.safetensors", "c": "extra/mtp.safetensors", "d": "stale"});
    trial
        .hub
        .served()
        .files
        .insert("model.safetensors.index.json".into(), json!({"weight_map": shards}).to_string().into());
    let folder = trial.fetch("org/name").unwrap();
    let fetched: Vec<_> = wanted.into_iter().chain(unwanted).filter(|name| folder.join(name).exists()).collect();
    assert_eq!(fetched, wanted);
}

#[test]
fn what_cannot_be_converted_is_refused_by_name_before_any_download() {
    let cases: [(&[&str], &str); 5] = [
        (&["config.json", "pytorch_model-00001-of-00002.bin"], "PyTorch pickles (pytorch_model-00001-of-00002.bin)"),
        (&["adapter_config.json", "adapter_model.safetensors", "config.json"], "only an adapter"),
        (&["model.safetensors"], "no config.json"),
        (&["x-00001-of-00002.gguf"], "lacks the shard x-00002-of-00002.gguf"),
        (&["mmproj-F16.gguf"], "none of its GGUFs"),
    ];
    for (names, words) in cases {
        let trial = Trial::new(names);
        trial.assert_refuses("org/name", ErrorKind::BadInput, &[words]);
        assert!(trial.hub.take_requests().iter().all(|request| request.path.starts_with("/api/")));
    }
}

#[test]
fn a_quant_picks_its_model_or_lists_the_choices() {
    let trial = Trial::new(&[
        "Q8_0/x-Q8_0-00001-of-00002.gguf",
        "Q8_0/x-Q8_0-00002-of-00002.gguf",
        "MTP/x-Q8_0.gguf",
        "mmproj-x-Q8_0.gguf",
        "mtp-x-Q8_0.gguf",
        "imatrix-Q8_0.gguf",
        "x.imatrix.gguf",
        "x-BF16.gguf",
        "x.f16.gguf",
        "x-Q6_K.gguf",
        "x-Q6_K_L.gguf",
        "x-UD-Q6_K.gguf",
        "x-UD-Q2_K_XL.gguf",
        "x-imatrix-IQ4_XS.gguf",
        "big-Q5_0.gguf",
        "small-Q5_0.gguf",
    ]);
    for (wanted, file) in [
        ("q8_0", "Q8_0/x-Q8_0-00001-of-00002.gguf"),
        ("F16", "x.f16.gguf"),
        ("Q6_K", "x-Q6_K.gguf"),
        ("ud-q6_k", "x-UD-Q6_K.gguf"),
        ("Q2_K_XL", "x-UD-Q2_K_XL.gguf"),
        ("IQ4_XS", "x-imatrix-IQ4_XS.gguf"),
        ("mtp-x-Q8_0.gguf", "mtp-x-Q8_0.gguf"),
        ("Q8_0/x-Q8_0-00002-of-00002.gguf", "Q8_0/x-Q8_0-00001-of-00002.gguf"),
    ] {
        assert_eq!(trial.fetch(&format!("org/name:{wanted}")).unwrap(), trial.in_snapshot(file));
    }
    assert!(trial.in_snapshot("Q8_0/x-Q8_0-00002-of-00002.gguf").exists());
    trial.assert_refuses("org/name:Q5_0", ErrorKind::BadInput, &["FILE.gguf: big-Q5_0.gguf, small-Q5_0.gguf"]);
    for id in ["org/name", "org/name:Q4_XS"] {
        trial.assert_refuses(id, ErrorKind::BadInput, &["FILE.gguf: Q8_0/x-Q8_0.gguf, big-Q5_0.gguf,"]);
    }
}

#[test]
fn the_only_model_needs_no_name() {
    for names in [["x-Q8_0.gguf", "mtp-x.gguf", "mmproj.gguf"], ["x-MTP-Q8_0.gguf", "mtp-x.gguf", "imatrix.gguf"]] {
        let trial = Trial::new(&names);
        assert_eq!(trial.fetch("org/name").unwrap(), trial.in_snapshot(names[0]));
    }
}

#[test]
fn no_listed_name_leaves_the_cache() {
    for name in ["../../x.gguf", "/x.gguf"] {
        Trial::new(&[name]).assert_refuses("org/name", ErrorKind::Network, &["malformed", name]);
    }
}
