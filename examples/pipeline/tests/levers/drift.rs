//! Drift correction. Only the embedding is coarse, and no correction changes it. So all builds meet the same drift,
//! and what sets them apart is the correction and not the luck of rounding.

use std::collections::BTreeSet;

use quantloom::arch::{Role, Tensor, Weights};
use quantloom::plan::Tuning;

use super::{Build, Calibrated, without_corrections};
use crate::harness::{Folder, Stored, fixture};

fn drifting(model: &Calibrated, tuning: Tuning) -> Build {
    model.build(tuning, |tensor| Some(if tensor.role == Role::Embedding { 2 } else { 8 }))
}

/// The input, the output and the stream correction, each alone at its default strength.
fn corrections() -> [Tuning; 3] {
    let (on, off) = (Tuning::default(), without_corrections());
    [
        Tuning { input_correction: on.input_correction, ..off },
        Tuning { output_correction: on.output_correction, ..off },
        Tuning { stream_correction: on.stream_correction, ..off },
    ]
}

fn squared_change(model: &Calibrated, build: &Build, tensor: &Tensor) -> f32 {
    let [before, after] = [&model.source, &build.weights].map(|weights| weights.whole(tensor.id).unwrap());
    before.iter().zip(after).map(|(before, after)| (before - after).powi(2)).sum()
}

#[test]
fn each_correction_moves_all_the_projections_of_its_kind_and_no_others() {
    let model = Calibrated::fixture("qwen3moe");
    let plain = drifting(&model, without_corrections());
    let inputs = vec!["attn_k", "attn_q", "attn_v", "expert_gate", "expert_up", "head", "router"];
    let outputs = vec!["attn_out", "expert_down"];
    for (tuning, roles) in corrections().iter().zip([&inputs, &outputs, &outputs]) {
        let build = drifting(&model, *tuning);
        let mut moved = BTreeSet::new();
        for tensor in model.source.model().matrices() {
            let ratio = squared_change(&model, &build, tensor) / squared_change(&model, &plain, tensor);
            if ratio > 2.0 {
                moved.insert(tensor.role.name());
            }
        }
        assert_eq!(&Vec::from_iter(moved), roles);
    }
}

#[test]
fn each_correction_alone_brings_a_build_closer_to_its_source() {
    let model = Calibrated::fixture("llama");
    let kl = |tuning| drifting(&model, tuning).kl.unwrap();
    let plain = kl(without_corrections());
    let shares = corrections().map(|tuning| kl(tuning) / plain);
    assert!(shares.iter().all(|&share| share < 0.95), "{shares:?}");
}

#[test]
fn the_ridge_holds_back_each_correction_and_the_clip_those_of_outputs() {
    let model = Calibrated::fixture("llama");
    let [input, output, stream] = corrections();
    for (name, on, is_clipped) in [("input", input, false), ("output", output, true), ("stream", stream, true)] {
        let default = drifting(&model, on);
        let matters = |off| drifting(&model, off).differs_from(&default);
        assert!(matters(Tuning { ridge: 0.0, ..on }), "{name}");
        assert_eq!(matters(Tuning { clip: f32::INFINITY, ..on }), is_clipped, "{name}");
    }
}

#[test]
fn the_stream_correction_allows_for_a_multiplier_on_the_branches() {
    let original = Folder::load(&fixture("granite/hf"));
    // The same function, with branches four times as loud and a quarter of the multiplier.
    let mut louder = Folder::load(&fixture("granite/hf"));
    let multiplier = &mut louder.edit("config")["residual_multiplier"];
    *multiplier = (multiplier.as_f64().unwrap() / 4.0).into();
    for (name, stored) in &mut louder.tensors {
        if name.contains("o_proj") || name.contains("output_linear") {
            let values: Vec<f32> = stored.values().iter().map(|value| 4.0 * value).collect();
            *stored = Stored::f32(&stored.shape, &values);
        }
    }

    let [_, _, stream] = corrections();
    let [original, louder] = [original, louder].map(|model| {
        let model = Calibrated::new(&model);
        let experts = model.source.model().matrices().find(|tensor| tensor.role == Role::ExpertDown).unwrap();
        squared_change(&model, &drifting(&model, stream), experts)
    });
    assert!((louder / original / 16.0 - 1.0).abs() < 0.01, "{louder} against {original}");
}
