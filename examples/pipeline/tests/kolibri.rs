//! Kolibri, its policies, and the classic refit.

use safetensors::Dtype;
use serde_json::json;

use crate::harness::{Expected, Folder, MOE, Scratch, fixture, number};

#[test]
fn the_policies_give_the_published_sizes_at_the_real_geometry() {
    let scratch = Scratch::new();
    scratch.hollow("kolibri-1");
    for (policy, size) in [("mixed2", "24.66"), ("mixed23", "28.60"), ("q8", "83.65")] {
        let plan = scratch.run(&format!("plan kolibri-1 --policy {policy} --method stock --sample-rows 1"));
        assert_eq!(format!("{:.2}", number(&plan["bytes"]) / 1e9), size);
    }
}

#[test]
fn mixed23_keeps_what_it_should_at_source_precision() {
    let (scratch, source) = (Scratch::new(), Folder::load(&fixture("kolibri/hf")));
    let build = scratch.build("out", "@kolibri/hf --policy mixed23 --tokens 256");
    for name in ["model.embed_tokens.weight", "lm_head.weight", "model.layers.2.mlp.gate.weight", "model.norm.weight"] {
        assert!(build.tensors[name] == source.tensors[name], "{name}");
    }
    let bias = &build.tensors["model.layers.2.mlp.expert_bias"];
    assert!(
        bias.dtype == Dtype::F32 && bias.values() == source.tensors["model.layers.2.moe.router.expert_bias"].values()
    );
    let format =
        |module: &str| &build.json["quantloom"]["plan"]["tensors"][format!("model.layers.2.mlp.{module}_proj")];
    let expected = [(2, 128), (3, 64), (8, 64)].map(|(bits, group)| json!({"bits": bits, "group": group}));
    assert_eq!(["switch_mlp.up", "switch_mlp.down", "shared_experts.down"].map(format), expected.each_ref());
    assert!(build.texts[build.config()["model_file"].as_str().unwrap()].contains("class ModelArgs"));
    assert!(build.texts["README.md"].contains("--trust-remote-code"));
    scratch.run(&format!("convert {MOE} -o other --policy mixed23 --method stock"));
}

#[test]
fn q8_is_close_to_the_oracle_from_either_container() {
    for source in ["@kolibri/hf", "@kolibri/gguf"] {
        let scratch = Scratch::new();
        scratch.run(&format!("convert {source} -o out --policy q8 --tokens 1024"));
        assert!(Expected::of("kolibri").kl(&scratch.path("out"))[0] < 0.004, "{source}");
    }
}

#[test]
fn the_classic_refit_reports_what_it_changed_and_never_sees_a_heldout_case() {
    let scratch = Scratch::new();
    let refit = |name: &str, heldout: u32| {
        let case = |split, first: u32| json!({"id": split, "language": "en", "split": split, "tokens": Vec::from_iter(first..first + 200), "target": []});
        scratch.write(
            "suite.json",
            json!({"version": 1, "cases": [case("calibration", 1), case("heldout", heldout)]}).to_string(),
        );
        let result = scratch
            .run(&format!("convert @kolibri/hf -o {name} --policy mixed2 --fit classic --calibration suite.json"));
        (result["fit_statistics"].clone(), Folder::load(&scratch.path(name)))
    };
    let ((statistics, build), (_, other)) = (refit("a", 300), refit("b", 400));
    assert!(build.tensors == other.tensors && number(&statistics["error"]) < 0.8 * number(&statistics["stock_error"]));

    let stock = scratch.build("stock", "@kolibri/hf --policy mixed2 --method stock");
    let module = "model.layers.1.mlp.switch_mlp.up_proj";
    let grids = |build: &Folder| {
        let [scales, biases] = ["scales", "biases"].map(|part| build.tensors[&format!("{module}.{part}")].values());
        scales.into_iter().zip(biases).collect::<Vec<_>>()
    };
    let moved = grids(&build).into_iter().zip(grids(&stock)).filter(|(ours, theirs)| ours != theirs).count();
    assert_eq!(build.json["quantloom"]["fit_statistics"][module]["improved"], moved);
}
