//! The MTP head: kept, dropped, taken from elsewhere, or grafted.

use serde_json::json;

use crate::harness::{
    DENSE, Expected, Folder, GgufFile, MOE, MOE_HEAD, Scratch, Stored, assert_noted, fixture, number,
};

const FIT: &str = "--bits 8 --method fit";
const NORM: &str = "language_model.model.layers.0.input_layernorm.weight";
const CONVOLUTION: &str = "language_model.model.layers.0.linear_attn.conv1d.weight";

#[test]
fn with_a_head_norms_are_raw_and_without_one_converted() {
    let (scratch, original) = (Scratch::new(), Folder::load(&fixture("qwen35moe/hf")));
    let minus_one = original.tensors["model.language_model.layers.0.input_layernorm.weight"].values();
    for source in [MOE, "@qwen35moe/hf"] {
        let with = scratch.build("with", &format!("{source} {FIT} --force"));
        assert_eq!(
            (with.tensors[NORM].values(), &with.tensors[CONVOLUTION].shape[..]),
            (minus_one.clone(), &[384, 1, 4][..])
        );
        assert!(with.tensors["language_model.mtp.norm.weight"] == original.tensors["mtp.norm.weight"]);
        assert_eq!(
            [&with.config()["mtp_num_hidden_layers"], &with.config()["text_config"]["mtp_num_hidden_layers"]],
            [&json!(1); 2]
        );
        assert_eq!(with.config()["quantization"]["language_model.mtp.fc"], json!({"group_size": 64, "bits": 4}));

        let without = scratch.build("without", &format!("{source} {FIT} --force --no-mtp"));
        assert_eq!(without.tensors[NORM].values(), Vec::from_iter(minus_one.iter().map(|value| value + 1.0)));
        assert_eq!(without.tensors[CONVOLUTION].shape, [384, 4, 1]);
        assert!(
            without.tensors.keys().all(|name| !name.contains("mtp."))
                && !without.config().to_string().contains("mtp_num")
        );
    }
}

#[test]
fn a_graft_equals_a_conversion_with_the_head() {
    let scratch = Scratch::new();
    let direct = scratch.build("direct", &format!("{MOE} {FIT} --mtp {MOE_HEAD}"));
    scratch.run(&format!("convert {MOE} -o out {FIT} --no-mtp"));
    scratch.write("out/README.md", "mine");
    for _ in 0..2 {
        scratch.run(&format!("graft out --from {MOE_HEAD}"));
        let grafted = Folder::load(&scratch.path("out"));
        grafted.assert_same_tensors(&direct);
        assert!(grafted.json.iter().all(|(name, json)| name == "quantloom" || *json == direct.json[name]));
        for field in ["plan", "mtp_source", "fit_statistics"] {
            assert_eq!(grafted.json["quantloom"][field], direct.json["quantloom"][field]);
        }
        assert!(["mine\n", "holds an MTP head"].iter().all(|words| grafted.texts["README.md"].contains(words)));
        scratch.run("verify out");
    }
    let index = &direct.json["model.safetensors.index"]["weight_map"];
    assert!(
        direct.tensors.keys().all(
            |name| index[name] == if name.contains("mtp.") { "model-mtp.safetensors" } else { "model.safetensors" }
        )
    );
    assert!(Expected::of("qwen35moe").kl(&scratch.path("out"))[1] < 0.03);
}

#[test]
fn a_graft_that_fails_leaves_the_build_as_it_was() {
    let (scratch, mut head) = (Scratch::new(), GgufFile::load(&fixture(MOE_HEAD)));
    let before = scratch.build("out", &format!("{MOE} {FIT} --no-mtp"));
    head.tensors.get_mut("blk.4.attn_v.weight").unwrap().1[0] = f32::NAN;
    head.save(&scratch.path("nan.gguf"));
    scratch.refuses("graft out --from nan.gguf", &["nan.gguf", "blk.4.attn_v.weight"]);
    scratch.refuses(&format!("graft out --from {DENSE}"), &["does not fit"]);
    scratch.refuses("graft out --from @kolibri/hf", &["no MTP head"]);
    let after = Folder::load(&scratch.path("out"));
    assert!(after.tensors == before.tensors && after.json == before.json);
}

#[test]
fn a_head_that_is_declared_but_absent_is_noted_or_if_asked_for_refused() {
    let (scratch, mut folder, mut file) =
        (Scratch::new(), Folder::load(&fixture("qwen35/hf")), GgufFile::load(&fixture(DENSE)));
    folder.tensors.retain(|name, _| !name.starts_with("mtp."));
    folder.save(&scratch.path("hf"));
    file.tensors.retain(|name, _| !name.starts_with("blk.4."));
    file.save(&scratch.path("m.gguf"));
    for source in ["hf", "m.gguf"] {
        assert_noted(&scratch.run(&format!("convert {source} -o out --force {FIT}")), "declares an MTP head");
        assert!(!Folder::load(&scratch.path("out")).config().to_string().contains("mtp_num"));
        scratch.refuses(&format!("convert {source} -o other {FIT} --mtp {source}"), &["no MTP head"]);
    }
}

/// The dense oracle's trunk and head, each with the config.
fn trunk_and_head() -> (Folder, Folder) {
    let mut trunk = Folder::load(&fixture("qwen35/hf"));
    let tensors = trunk.tensors.extract_if(.., |name, _| name.starts_with("mtp.")).collect();
    let head = Folder { tensors, ..trunk.clone() };
    (trunk, head)
}

/// Norms as true multipliers, and convolutions as MLX shapes them.
fn convert_form(part: &mut Folder) {
    for (name, tensor) in &mut part.tensors {
        if name.ends_with("conv1d.weight") {
            tensor.shape.swap(1, 2);
        } else if name.contains("norm") && !name.contains("linear_attn") {
            *tensor = Stored::f32(&tensor.shape, &Vec::from_iter(tensor.values().iter().map(|value| value + 1.0)));
        }
    }
}

#[test]
fn a_converted_trunk_and_its_head_each_have_their_own_form() {
    let scratch = Scratch::new();
    let (mut trunk, raw_head) = trunk_and_head();
    convert_form(&mut trunk);
    let mut converted_head = raw_head.clone();
    convert_form(&mut converted_head);
    for prefix in ["language_model.model.", "model.", "model.language_model."] {
        for head in [&raw_head, &converted_head] {
            let mut model = head.clone();
            let renamed =
                trunk.tensors.iter().map(|(name, t)| (name.replace("model.language_model.", prefix), t.clone()));
            model.tensors.extend(renamed);
            model.save(&scratch.path("m"));
            let kls = Expected::of("qwen35").kl(&scratch.path("m"));
            assert!(kls.len() == 2 && kls.iter().all(|&kl| kl < 1e-6), "{prefix}: {kls:?}");
        }
    }
}

#[test]
fn a_head_in_its_own_file_is_found_beside_the_index_or_by_name() {
    let scratch = Scratch::new();
    let expected = scratch.build("expected", &format!("@qwen35/hf {FIT}"));
    let (trunk, head) = trunk_and_head();
    trunk.save(&scratch.path("m"));
    let weight_map: serde_json::Value = trunk.tensors.keys().map(|name| (name.clone(), "model.safetensors")).collect();
    scratch.write("m/model.safetensors.index.json", json!({"weight_map": weight_map}).to_string());
    head.save(&scratch.path("head"));
    std::fs::rename(scratch.path("head/model.safetensors"), scratch.path("lone.safetensors")).unwrap();
    scratch.build("named", &format!("m {FIT} --mtp lone.safetensors")).assert_same_tensors(&expected);

    std::fs::rename(scratch.path("lone.safetensors"), scratch.path("m/model-mtp.safetensors")).unwrap();
    for options in ["", "--mtp m/model-mtp.safetensors"] {
        let result = scratch.run(&format!("convert m -o out --force {FIT} {options}"));
        assert!(!result["notes"].to_string().contains("no tensors"), "{}", result["notes"]);
        Folder::load(&scratch.path("out")).assert_same_tensors(&expected);
    }
}

#[test]
fn a_build_has_the_head_beside_it_only_if_mlx_lm_would_load_that_file() {
    let scratch = Scratch::new();
    scratch.run(&format!("convert @qwen35/hf -o out {FIT} --no-mtp"));
    trunk_and_head().1.save(&scratch.path("head"));
    std::fs::rename(scratch.path("head/model.safetensors"), scratch.path("out/mtp.safetensors")).unwrap();
    assert_eq!(scratch.run("inspect out")["mtp_head"], false);
    std::fs::rename(scratch.path("out/mtp.safetensors"), scratch.path("out/model-mtp.safetensors")).unwrap();
    let kls = Expected::of("qwen35").kl(&scratch.path("out"));
    assert!(kls.len() == 2 && kls.iter().all(|&kl| kl < 0.004), "{kls:?}");
}

#[test]
fn a_head_with_an_embedding_of_its_own_is_refused_with_the_way_out() {
    let (scratch, mut model) = (Scratch::new(), Folder::load(&fixture("qwen35/hf")));
    let copy = model.tensors["model.language_model.embed_tokens.weight"].clone();
    model.tensors.insert("mtp.embed_tokens.weight".into(), copy);
    model.save(&scratch.path("m"));
    scratch.run(&format!("convert m -o out {FIT}"));
    model.poke("mtp.embed_tokens.weight", 3.0);
    model.save(&scratch.path("m"));
    scratch.refuses(&format!("convert m -o other {FIT}"), &["mtp.embed_tokens.weight", "--no-mtp"]);
    scratch.run(&format!("convert m -o other {FIT} --no-mtp"));
}

#[test]
fn the_head_of_the_122b_geometry_has_its_published_size() {
    let scratch = Scratch::new();
    scratch.hollow("qwen35-122b");
    let plan = scratch.run("plan qwen35-122b --bits 4 --method stock --sample-rows 1");
    let head = plan["tensors"].as_array().unwrap().iter().filter(|tensor| tensor["mtp"] == true);
    let parameters: f64 = head.map(|tensor| number(&tensor["parameters"])).sum();
    assert_eq!(format!("{:.4} {:.2}", parameters / 1e9, number(&plan["mtp_bytes"]) / 1e9), "2.5237 1.42");
}

#[test]
fn mtp_bits_overrule_a_plan() {
    let scratch = Scratch::new();
    let [coarse, fine] = [("4", "plan.json"), ("8", "fine.json")].map(|(bits, file)| {
        scratch.run(&format!("plan {MOE} --bits 4 --mtp-bits {bits} -o {file}"))["mtp_bytes"].clone()
    });
    assert_ne!(coarse, fine);
    assert_eq!(scratch.run(&format!("plan {MOE} --plan plan.json --mtp-bits 8"))["mtp_bytes"], fine);
    assert_eq!(scratch.run(&format!("plan {MOE} --plan fine.json"))["mtp_bytes"], fine);
}
