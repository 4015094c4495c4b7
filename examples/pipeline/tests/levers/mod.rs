//! Each lever of `docs/method.md` is on by default and reaches every tensor that it is meant for. The tests of
//! `quantloom-affine` and `quantloom-imatrix` show that its arithmetic helps.
//!
//! A tiny model's KL moves by a fifth when any code changes early on, so no test here compares two coarse builds by it.

mod costs;
mod drift;
mod fit;
mod hessians;

use std::path::Path;

use ndarray::Array2;
use quantloom::affine::{Dtype, Format};
use quantloom::arch::{Tensor, TensorId, Weights};
use quantloom::plan::{Plan, Tuning};
use quantloom::{Calibration, Corpus, Head, Recipe, Runtime, Source, Target, convert_calibrated};
use serde_json::json;

use crate::harness::{Folder, Scratch, Stored, fixture};

const TOKENS: usize = 1024;

fn open(path: &Path) -> Source {
    Source::open(path, &Head::Drop, &Runtime::default()).unwrap()
}

fn format(bits: usize) -> Format {
    Format::new(bits, 32).unwrap()
}

/// One expert of a tensor, or all of a tensor that is no stack.
fn matrix(model: &Source, id: TensorId, expert: usize) -> Array2<f32> {
    let tensor = &model.model()[id];
    let values = model.rows(id, tensor.expert_rows(expert)).unwrap();
    Array2::from_shape_vec((tensor.outputs(), tensor.columns()), values).unwrap()
}

/// A recipe that gives each matrix these bits, or leaves it in float.
fn recipe(source: &Source, bits: impl Fn(&Tensor) -> Option<usize>) -> Recipe {
    let formats = source.model().matrices().map(|tensor| (tensor.module().to_owned(), bits(tensor).map(format)));
    Recipe::new(Target::Plan(Plan::new(Dtype::Bf16, formats.collect())))
}

fn without_corrections() -> Tuning {
    Tuning { input_correction: 0.0, output_correction: 0.0, stream_correction: 0.0, ..Tuning::default() }
}

/// Two layers of random weights. Its stream is two bands wide, so that output feedback has rows to pass errors to.
fn random_moe() -> Folder {
    Folder::random(json!({
        "model_type": "qwen3_moe", "hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 64,
        "num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": true, "num_hidden_layers": 2, "vocab_size": 640,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
    }))
}

/// The same function, with a massive first input to the down projections of layer 0: the mark of an attention sink.
fn with_sink(mut model: Folder) -> Folder {
    const GAIN: f32 = 1024.0;
    for (name, stored) in model.tensors.iter_mut().filter(|(name, _)| name.contains("layers.0.mlp")) {
        let [.., rows, columns] = stored.shape[..] else { continue };
        let mut values = stored.values();
        for (index, value) in values.iter_mut().enumerate() {
            if name.contains("up_proj") && (index / columns).is_multiple_of(rows) {
                *value *= GAIN;
            } else if name.contains("down_proj") && index.is_multiple_of(columns) {
                *value /= GAIN;
            }
        }
        *stored = Stored::f32(&stored.shape, &values);
    }
    model
}

/// A model and one calibration of it, for any number of builds.
struct Calibrated {
    source: Source,
    calibration: Calibration,
    _scratch: Scratch,
}

struct Build {
    weights: Source,
    /// On held-back text, if there is any.
    kl: Option<f64>,
    _scratch: Scratch,
}

impl Calibrated {
    fn fixture(name: &str) -> Self {
        Self::new(&Folder::load(&fixture(&format!("{name}/hf"))))
    }

    fn new(model: &Folder) -> Self {
        Self::on(model, |source| Corpus::spread(source, None, Some(TOKENS), 0.0, &Runtime::default()).unwrap())
    }

    fn on(model: &Folder, corpus: impl Fn(&Source) -> Corpus) -> Self {
        let scratch = Scratch::new();
        model.save(&scratch.path("model"));
        let source = open(&scratch.path("model"));
        let calibration = Calibration::run(&source, &corpus(&source), &Runtime::default()).unwrap();
        Self { source, calibration, _scratch: scratch }
    }

    fn build(&self, tuning: Tuning, bits: impl Fn(&Tensor) -> Option<usize>) -> Build {
        self.build_by(&Recipe { tuning, ..recipe(&self.source, bits) })
    }

    fn build_by(&self, recipe: &Recipe) -> Build {
        let scratch = Scratch::new();
        let path = scratch.path("build");
        let built = convert_calibrated(&self.source, recipe, &self.calibration, &path, false, &Runtime::default());
        Build { kl: built.unwrap().measured_kl, weights: open(&path), _scratch: scratch }
    }
}

impl Build {
    fn differs_from(&self, other: &Self) -> bool {
        let differs =
            |tensor: &Tensor| self.weights.whole(tensor.id).unwrap() != other.weights.whole(tensor.id).unwrap();
        self.weights.model().matrices().any(differs)
    }
}

#[test]
fn switching_off_any_one_setting_changes_the_default_build() {
    let (model, on) = (Calibrated::fixture("qwen3"), Tuning::default());
    let build = |tuning| model.build(tuning, |_| Some(3));
    let default = build(on);
    assert!(!build(on).differs_from(&default));
    for (setting, off) in [
        ("token_power", Tuning { token_power: 0.0, ..on }),
        ("damping", Tuning { damping: 0.0, ..on }),
        ("shrinkage", Tuning { shrinkage: 0.0, ..on }),
        ("output feedback", Tuning { output_damping: None, ..on }),
        ("output_damping", Tuning { output_damping: Some(0.0), ..on }),
        ("grids", Tuning { grids: 1, ..on }),
        ("sweeps", Tuning { sweeps: 0, ..on }),
        ("restore_gain_to_bits", Tuning { restore_gain_to_bits: 2, ..on }),
    ] {
        assert!(build(off).differs_from(&default), "{setting}");
    }
}

#[test]
fn a_quarter_of_the_text_is_cut_into_short_windows() {
    let (scratch, text) = (Scratch::new(), "@qwen3/hf --tokens 2048");
    scratch.run(&format!("calibrate {text} --full -o saved"));
    let saved = Calibration::open(&scratch.path("saved")).unwrap();
    assert_eq!(saved.windows().iter().filter(|window| window.len() == 32).count(), 2048 / 4 / 32);

    let cost = |options: &str| scratch.run(&format!("plan {text} --bpw 4 {options}"))["cost"].as_f64().unwrap();
    assert_eq!(cost(""), cost("--calibration saved"));
}

#[test]
fn lone_first_tokens_protect_what_the_text_never_shows_until_the_sink_is_built() {
    // Sixteen distinct tokens excite few of the stream's directions.
    let narrow = |source: &Source| Corpus::of_windows(source, vec![Vec::from_iter(300..316); 64], Vec::new()).unwrap();
    let model = Calibrated::on(&with_sink(random_moe()), narrow);
    let values_of = |block: usize| model.source.model().blocks[block].branches[0].inputs[2];
    let builds = |id: TensorId| {
        let bits = |tensor: &Tensor| (tensor.id == id).then_some(3);
        // Damping and shrinkage guard unseen directions too, and would hide the difference.
        let on = Tuning { damping: 0.001, shrinkage: 0.0, ..without_corrections() };
        [on, Tuning { first_tokens: 0, ..on }].map(|tuning| model.build(tuning, bits))
    };

    let runner = quantloom::forward::Runner::new(&model.source);
    let vocabulary = runner.embed(&Vec::from_iter(0..640)).unwrap();
    let inputs = runner.norm(model.source.model().blocks[0].norm, vocabulary).unwrap();
    let [with, without] = builds(values_of(0)).map(|build| {
        let error = matrix(&build.weights, values_of(0), 0) - matrix(&model.source, values_of(0), 0);
        inputs.dot(&error.t()).pow2().sum()
    });
    assert!(with < 0.9 * without, "{with} {without}");

    let [with, without] = builds(values_of(2));
    assert!(!with.differs_from(&without));
}
