//! The MTP head: kept, dropped, taken from elsewhere, or grafted.

use serde_json::json;

use crate::harness::{DENSE, Expected, Folder, GgufFile, MOE, MOE_HEAD, Scratch, assert_noted, fixture, number};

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
