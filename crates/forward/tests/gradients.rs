//! The backward pass of every architecture against finite differences, and chunks against whole sequences.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use ndarray::{Array2, ArrayView2, Axis, s};
use quantloom_arch::{Model, Role, Weights};
use quantloom_forward::{Batch, Carry, Matrix, Observer, Route, Runner, Site, Tape};
use serde_json::{Value, json};

#[derive(Clone)]
struct Random(Model, Vec<Vec<f32>>);

impl Weights for Random {
    fn model(&self) -> &Model {
        &self.0
    }

    fn read_rows(&self, id: usize, rows: Range<usize>, out: &mut [f32]) -> Result<(), quantloom_arch::Error> {
        out.copy_from_slice(&self.1[id][rows.start * self.0[id].columns()..][..out.len()]);
        Ok(())
    }
}

fn random(rng: &mut fastrand::Rng, shape: (usize, usize)) -> Matrix {
    Matrix::from_shape_simple_fn(shape, || 2.0 * rng.f32() - 1.0)
}

/// The large epsilon keeps the norm of a nearly silent head smooth enough for finite differences.
fn models() -> Vec<Random> {
    let common = json!({
        "hidden_size": 24, "vocab_size": 600, "num_hidden_layers": 2, "rms_norm_eps": 1e-2, "rope_theta": 100.0,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 20,
        "num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 10, "full_attention_interval": 2, "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 36,
        "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0,
        "sliding_window": 5,
    });
    let windows = ["sliding_attention", "full_attention"];
    let configs = [
        json!({"model_type": "llama", "attention_bias": true, "mlp_bias": true}),
        json!({"model_type": "granitemoe", "tie_word_embeddings": true, "head_dim": 6}),
        json!({"model_type": "qwen3_5", "partial_rotary_factor": 0.5, "mtp_num_hidden_layers": 1}),
        json!({"model_type": "qwen3_5_moe", "partial_rotary_factor": 0.5, "mtp_num_hidden_layers": 1}),
        json!({"model_type": "qwen3"}),
        json!({"model_type": "qwen3_moe", "norm_topk_prob": true, "mlp_only_layers": [0]}),
        json!({"model_type": "kolibri1", "layer_types": windows}),
        json!({"model_type": "kolibri1", "layer_types": windows, "norm_topk_prob": true}),
    ];
    let mut rng = fastrand::Rng::with_seed(11);
    let build = |own: Value| {
        let config: Value = [&common, &own].into_iter().flat_map(|part| part.as_object().unwrap().clone()).collect();
        let model = Model::from_config(&config).unwrap();
        let values = model.tensors().iter().map(|tensor| {
            let values = random(&mut rng, (1, tensor.values()));
            let values = if tensor.role == Role::Small {
                values * 0.5 + 0.7
            } else {
                values * (3.0 / tensor.columns() as f32).sqrt()
            };
            values.into_iter().collect()
        });
        let values = values.collect();
        Random(model, values)
    };
    configs.map(build).into()
}

fn sequences(lengths: &[usize]) -> Vec<Vec<u32>> {
    let mut rng = fastrand::Rng::with_seed(5);
    lengths.iter().map(|&length| (0..length).map(|_| rng.u32(..600)).collect()).collect()
}

/// Sums gradients times inputs, which is the gradient at the weights.
struct WeightGradients<'a>(&'a Model, Mutex<HashMap<usize, Matrix>>);

impl Observer for WeightGradients<'_> {
    fn gradients(
        &self,
        site: Site,
        _: &Batch,
        _: &Route,
        first_row: usize,
        inputs: ArrayView2<f32>,
        gradients: ArrayView2<f32>,
    ) {
        let (tensor, mut all) = (&self.0[site.tensor], self.1.lock().unwrap());
        let first = tensor.expert_rows(site.expert).start + first_row;
        let sum = all.entry(site.tensor).or_insert_with(|| Array2::zeros((tensor.rows(), tensor.columns())));
        sum.slice_mut(s![first..first + gradients.ncols(), ..]).scaled_add(1.0, &gradients.t().dot(&inputs));
    }
}

/// Checks `gradient` against the slope of `loss` along itself and along a random direction. A step can flip a router,
/// so the best of a few step sizes counts.
fn check(name: &str, gradient: &Matrix, loss: impl Fn(&Matrix) -> f64) {
    let unit = |matrix: Matrix| &matrix / matrix.pow2().sum().sqrt();
    let norm = f64::from(gradient.pow2().sum().sqrt());
    for direction in [unit(gradient.clone()), unit(random(&mut fastrand::Rng::with_seed(1), gradient.dim()))] {
        let slope = |step: f32| (loss(&(&direction * step)) - loss(&(&direction * -step))) / f64::from(2.0 * step);
        let miss = |step| (slope(step) - f64::from((gradient * &direction).sum())).abs() / norm;
        assert!([1e-2, 3e-3, 1e-3, 3e-4].into_iter().any(|step| miss(step) < 2e-3), "{name}: off by {}", miss(1e-3));
    }
}

/// Checks the gradients at the states and at every projection that `backward` shows to its observer.
fn check_all(
    weights: &Random,
    states: &Matrix,
    backward: impl Fn(Runner) -> Matrix,
    loss: impl Fn(&Random, Matrix) -> f64,
) -> usize {
    let observer = WeightGradients(&weights.0, Mutex::default());
    check(weights.0.model_type, &backward(Runner::new(weights).observed_by(&observer)), |step| {
        loss(weights, states + step)
    });
    let gradients = observer.1.into_inner().unwrap();
    for (&id, gradient) in &gradients {
        check(&weights.0[id].name, gradient, |step| {
            let mut moved = weights.clone();
            moved.1[id].iter_mut().zip(step).for_each(|(value, step)| *value += step);
            loss(&moved, states.clone())
        });
    }
    gradients.len()
}

#[test]
fn every_block_and_projection_has_the_gradient_of_its_forward_pass() {
    let (batch, mut rng) = (&Batch::pack(&sequences(&[70, 1, 6]), 100)[0], fastrand::Rng::with_seed(3));
    for weights in models() {
        let mut projections = 0;
        for block in &weights.0.blocks {
            let (states, probe) = (random(&mut rng, (77, 24)), random(&mut rng, (77, 24)));
            let backward = |runner: Runner| runner.block_backward(block, batch, &states, probe.clone()).unwrap();
            projections += check_all(&weights, &states, backward, |weights, states| {
                let out = Runner::new(weights).block(block, batch, states, &mut Carry::default()).unwrap();
                out.iter().zip(&probe).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
            });
        }
        assert_eq!(
            projections,
            weights.0.trunk().filter(|tensor| tensor.is_matrix() && tensor.layer.is_some()).count()
        );
    }
}

fn log_probabilities(weights: &Random, states: Matrix) -> Array2<f64> {
    let runner = Runner::new(weights);
    let logits = runner.logits(runner.norm(weights.0.final_norm, states).unwrap().view()).unwrap().mapv(f64::from);
    &logits - logits.exp().sum_axis(Axis(1)).ln().insert_axis(Axis(1))
}

#[test]
fn the_head_has_the_gradient_of_its_sampled_labels() {
    let (batch, states) = (&Batch::pack(&sequences(&[9]), 9)[0], random(&mut fastrand::Rng::with_seed(4), (9, 24)));
    for weights in &models()[..2] {
        let labels = Runner::new(weights).head_backward(batch, &states, 8).unwrap().0;
        check_all(
            weights,
            &states,
            |runner| runner.head_backward(batch, &states, 8).unwrap().1,
            |weights, states| {
                let all = log_probabilities(weights, states);
                -labels.iter().enumerate().map(|(row, &label)| all[[row, label as usize]]).sum::<f64>()
            },
        );
    }
}

#[test]
fn labels_are_drawn_from_the_models_own_output() {
    let (weights, state) = (&models()[0], random(&mut fastrand::Rng::with_seed(6), (1, 24)));
    let (batch, states) = (
        &Batch::pack(&sequences(&[8000]), 8000)[0],
        state.broadcast((8000, 24)).unwrap().as_standard_layout().into_owned(),
    );
    let (labels, expected) =
        (Runner::new(weights).head_backward(batch, &states, 1).unwrap().0, log_probabilities(weights, state).exp());
    for tokens in (0..600).step_by(40).map(|first| first..first + 40) {
        let share = labels.iter().filter(|&&label| tokens.contains(&(label as usize))).count() as f64 / 8000.0;
        assert!((share - expected.slice(s![0, tokens]).sum()).abs() < 0.011);
    }
}

#[test]
fn any_chunk_size_and_a_tape_on_disk_give_the_same_states_and_drafts() {
    let (sequences, folder) = (sequences(&[150, 3, 41]), tempfile::tempdir().unwrap());
    for weights in models() {
        let run = |rows: usize, memory: u64| {
            let (runner, batches, tape) =
                (Runner::new(&weights), Batch::pack(&sequences, rows), Tape::new(memory, folder.path()));
            runner.run(&batches, &tape, 0, &|| {}).unwrap();
            let (mut values, mut carries) = (vec![Vec::new(); 4], Vec::new());
            for (index, batch) in batches.iter().enumerate() {
                let states = tape.get((0, index)).unwrap();
                let drafts =
                    weights.0.mtp.iter().flat_map(|_| {
                        runner.drafts(batch, &states, &vec![batch.tokens.clone(); 3], &mut carries).unwrap()
                    });
                values
                    .iter_mut()
                    .zip([states.clone()].into_iter().chain(drafts))
                    .for_each(|(values, matrix)| values.extend(matrix));
            }
            values.concat()
        };
        let whole = run(1000, u64::MAX);
        for rows in [1, 2, 7, 64] {
            let gap = run(rows, 500).iter().zip(&whole).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(gap < 1e-4, "{} in chunks of {rows}: {gap}", weights.0.model_type);
        }
    }
}
