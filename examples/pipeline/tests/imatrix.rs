//! Importance matrices from llama.cpp.

use quantloom::{Calibration, Corpus, Head, Recipe, Runtime, Source, Target, convert_calibrated};

use crate::harness::{DENSE, Expected, Folder, GgufFile, IMATRIX, MOE, Scratch, assert_noted, fixture, number};

#[test]
fn either_layout_lowers_the_error_and_uncovered_tensors_are_listed() {
    let (scratch, expected) = (Scratch::new(), Expected::of("qwen35moe"));
    let kl = |options: &str| {
        let result = scratch.run(&format!("convert {MOE} -o out --force --bits 3 {options}"));
        (expected.kl(&scratch.path("out"))[0], result)
    };
    let ((modern, result), legacy, stock) =
        (kl(&format!("--imatrix {IMATRIX}")), kl("--imatrix @qwen35moe/imatrix.dat").0, kl("--method stock").0);
    assert!(modern < 0.8 * stock && (legacy / modern - 1.0).abs() < 0.1, "{modern} {legacy} {stock}");
    assert_noted(&result, "or else evenly: output.weight, blk.4.nextn.eh_proj.weight");
}

#[test]
fn an_expert_that_was_never_routed_to_gets_even_weights() {
    let (scratch, sparse) = (Scratch::new(), "@qwen35moe/imatrix-sparse.gguf");
    assert_noted(&scratch.run(&format!("convert {MOE} -o with --bits 4 --imatrix {sparse}")), "never routed to");
    let counts = GgufFile::load(&fixture(sparse)).tensors["blk.0.ffn_down_exps.weight.counts"].1.clone();
    let builds =
        [Folder::load(&scratch.path("with")), scratch.build("without", &format!("{MOE} --bits 4 --method fit"))];
    let [with, without] = builds
        .map(|build| build.tensors["language_model.model.layers.0.mlp.switch_mlp.down_proj.weight"].bytes.clone());
    let same: Vec<bool> =
        with.chunks(with.len() / 8).zip(without.chunks(with.len() / 8)).map(|(a, b)| a == b).collect();
    assert!(same.contains(&true) && same.contains(&false));
    assert_eq!(same, Vec::from_iter(counts.iter().map(|&count| count == 0.0)));
}

#[test]
fn an_entry_under_a_joined_name_serves_all_its_parts() {
    let (scratch, mut file) = (Scratch::new(), GgufFile::load(&fixture(IMATRIX)));
    file.tensors = file
        .tensors
        .into_iter()
        .filter(|(name, _)| !name.contains("ffn_up_exps"))
        .map(|(n, t)| (n.replace("ffn_gate_exps", "ffn_gate_up_exps"), t))
        .collect();
    file.save(&scratch.path("joined.dat"));
    let build = |name, imatrix| scratch.build(name, &format!("{MOE} --bits 3 --imatrix {imatrix}"));
    build("a", "joined.dat").assert_same_tensors(&build("b", IMATRIX));
}

#[test]
fn a_bad_entry_or_another_models_imatrix_is_refused() {
    let scratch = Scratch::new();
    for value in [f32::NAN, f32::INFINITY] {
        let mut file = GgufFile::load(&fixture(IMATRIX));
        file.tensors.get_mut("blk.2.ssm_out.weight.in_sum2").unwrap().1[7] = value;
        file.save(&scratch.path("bad.gguf"));
        scratch.refuses(
            &format!("convert {MOE} -o out --bits 4 --imatrix bad.gguf"),
            &["bad.gguf", "blk.2.ssm_out.weight", "NaN"],
        );
    }
    scratch
        .refuses(&format!("convert {DENSE} -o out --bits 4 --imatrix {IMATRIX}"), &["imatrix.gguf", "another model"]);
    scratch.refuses(&format!("convert {MOE} -o out --bits 4 --imatrix {DENSE}"), &["not an imatrix"]);
}

#[test]
fn a_sample_of_rows_plans_as_well_as_all_of_them() {
    let (scratch, plan) = (Scratch::new(), format!("plan {MOE} --imatrix {IMATRIX}"));
    let best = scratch.run(&format!("{plan} --bpw 3.5 --sample-rows 100000 --save-costs all.json"));
    scratch.run(&format!("{plan} --bpw 3.5 -o sampled.json"));
    let sampled = scratch.run(&format!("{plan} --plan sampled.json --costs all.json"));
    assert!((1.0..1.02).contains(&(number(&sampled["cost"]) / number(&best["cost"]) + 1e-9)));
}

#[test]
fn measured_sensitivities_lead_to_the_best_method() {
    let scratch = Scratch::new();
    for (options, method) in [("--sensitivity", "compensated"), ("", "fit")] {
        scratch.run(&format!("calibrate @qwen3/hf --tokens 512 {options} -o stats.gguf"));
        let built = scratch.run("convert @qwen3/hf --bpw 4 --imatrix stats.gguf -o out --force");
        assert_eq!(built["method"], method);
        assert_eq!(scratch.run("plan @qwen3/hf --bpw 4 --imatrix stats.gguf")["cost"], built["cost"]);
    }
}

#[test]
fn another_models_calibration_is_refused() {
    let (scratch, runtime) = (Scratch::new(), Runtime::default());
    let open = |name: &str| Source::open(scratch.path(name), &Head::Keep, &runtime).unwrap();
    let source = open("@qwen3/hf");
    let corpus = Corpus::leading(&source, None, Some(64), &runtime).unwrap();
    let calibration = Calibration::run(&source, &corpus, &runtime).unwrap();

    let same = Folder::load(&fixture("qwen3/hf"));
    let mut tuned = same.clone();
    tuned.poke("model.layers.1.mlp.up_proj.weight", 0.5);
    let mut stretched = same.clone();
    stretched.edit("config")["rope_parameters"]["rope_theta"] = 5e6.into();
    let recipe = Recipe::new(Target::BitsPerWeight(5.0));
    for (name, model) in [("tuned", tuned), ("stretched", stretched), ("same", same)] {
        model.save(&scratch.path(name));
        let built = convert_calibrated(&open(name), &recipe, &calibration, &scratch.path("out"), false, &runtime);
        assert_eq!(built.is_err_and(|error| error.to_string().contains("another model")), name != "same", "{name}");
    }
    assert!(scratch.path("out/config.json").exists());
}
