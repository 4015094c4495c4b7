//! Builds against Hessians that are formed here as `docs/method.md` states them. Route weights, an expert's prior and
//! the growth of damping have no setting, so nothing else would show their loss.

use ndarray::Array2;
use quantloom::affine::{Compensator, Dtype, Effort, OutputMetric};
use quantloom::arch::{Branch, TensorId, Weights};
use quantloom::forward::{Batch, Carry, Route, Runner};
use quantloom::imatrix::{Hessian, token_weights, unscaled_token_weights};
use quantloom::plan::Tuning;

use super::{Build, Calibrated, TOKENS, format, matrix, random_moe, without_corrections};
use crate::harness::{Folder, fixture};

const BITS: usize = 3;
/// How many times too few the tokens are.
const SCARCITY: f32 = 16_384.0 / TOKENS as f32;

/// A build without drift correction, so that each matrix follows from its Hessian alone.
struct Twin {
    model: Calibrated,
    build: Build,
    batch: Batch,
}

impl Twin {
    fn new() -> Self {
        let model = Calibrated::new(&random_moe());
        let build = model.build(without_corrections(), |_| Some(BITS));
        let batch = Batch::pack(model.calibration.windows(), TOKENS).remove(0);
        Self { model, build, batch }
    }

    fn runner(&self) -> Runner<'_> {
        Runner::new(&self.build.weights).approximate()
    }

    /// A block's branch, and what the build feeds it.
    fn enter(&self, number: usize) -> (&Branch, Array2<f32>) {
        let (runner, blocks) = (self.runner(), &self.model.source.model().blocks);
        let mut states = runner.embed(&self.batch.tokens).unwrap();
        for block in &blocks[..number] {
            states = runner.block(block, &self.batch, states, &mut Carry::default()).unwrap();
        }
        (&blocks[number].branches[0], runner.norm(blocks[number].norm, states).unwrap())
    }

    fn output_metric(&self, id: TensorId) -> OutputMetric {
        let panels = self.model.calibration.output_moments(self.model.source.model()[id].module()).unwrap();
        OutputMetric::new(&panels, Tuning::default().output_damping.unwrap() * SCARCITY).unwrap()
    }

    /// Sums in another order may tip a few rows. Another Hessian changes nearly all.
    #[track_caller]
    fn assert_rounded_under(&self, id: TensorId, expert: usize, hessian: &Hessian, outputs: Option<&OutputMetric>) {
        let (format, damping) = (format(BITS), Tuning::default().damping * SCARCITY.sqrt());
        let compensator = Compensator::new(hessian.matrix().view(), format.group(), damping).unwrap();
        let weights = matrix(&self.model.source, id, expert);
        let expected = compensator.round(weights.view(), format, Dtype::Bf16, Effort::default(), outputs).unwrap();

        let (expected, found) = (expected.decode(), matrix(&self.build.weights, id, expert));
        let same = expected.outer_iter().zip(found.outer_iter()).filter(|(ours, theirs)| ours == theirs).count();
        let name = &self.model.source.model()[id].name;
        assert!(4 * same > 3 * found.nrows(), "{name}: {same} of {} rows", found.nrows());
    }
}

/// Of `inputs`, which are the rows of `route`. Each counts by its gradient norm, and its route weight to `power`.
fn weighted(inputs: &Array2<f32>, norms: &[f32], route: &Route, power: i32) -> Hessian {
    let tokens = token_weights(norms, Tuning::default().token_power);
    let weights: Vec<f32> = route.weighted_rows().map(|(row, weight)| tokens[row] * weight.powi(power)).collect();
    let mut hessian = Hessian::new(inputs.ncols());
    hessian.add(inputs.view(), &weights, None);
    hessian
}

fn shrunk(mut hessian: Hessian) -> Hessian {
    hessian.shrink(None, Tuning::default().shrinkage);
    hessian
}

fn of_all_tokens(inputs: &Array2<f32>, norms: &[f32]) -> Hessian {
    shrunk(weighted(inputs, norms, &Route::all(TOKENS), 0))
}

#[test]
fn attention_is_rounded_for_weighted_tokens_with_output_feedback_and_more_damping_when_they_are_few() {
    let twin = Twin::new();
    let (branch, inputs) = twin.enter(0);
    let norms = &twin.model.calibration.token_norms()[0];
    let hessian = of_all_tokens(&inputs, &norms.inputs);
    for &id in &branch.inputs {
        twin.assert_rounded_under(id, 0, &hessian, Some(&twin.output_metric(id)));
    }

    let inner = twin.runner().inner(branch, 0, &twin.batch, inputs.view(), &mut Carry::default()).unwrap();
    let hessian = of_all_tokens(&inner, &norms.outputs);
    twin.assert_rounded_under(branch.output, 0, &hessian, Some(&twin.output_metric(branch.output)));
}

#[test]
fn an_experts_tokens_count_by_route_weight_and_its_inputs_lean_on_the_layers() {
    let twin = Twin::new();
    let (branch, inputs) = twin.enter(1);
    let norms = &twin.model.calibration.token_norms()[1];
    let layer = of_all_tokens(&inputs, &norms.inputs);
    twin.assert_rounded_under(branch.gate.tensor().unwrap(), 0, &layer, None);

    for route in twin.runner().routes(&branch.gate, inputs.view()).unwrap() {
        let (expert, routed) = (route.expert, route.gather(inputs.view()).into_owned());
        let mut own = weighted(&routed, &norms.inputs, &route, 1);
        own.shrink(Some(&layer), Tuning::default().shrinkage / 2.0);
        for &id in &branch.inputs {
            twin.assert_rounded_under(id, expert, &own, None);
        }

        let inner = twin.runner().inner(branch, expert, &twin.batch, routed.view(), &mut Carry::default()).unwrap();
        let hessian = shrunk(weighted(&inner, &norms.outputs, &route, 2));
        twin.assert_rounded_under(branch.output, expert, &hessian, Some(&twin.output_metric(branch.output)));
    }
}

#[test]
fn the_embedding_is_rounded_under_its_own_hessian() {
    let twin = Twin::new();
    let hessian = shrunk(twin.model.calibration.embedding_hessian().clone());
    twin.assert_rounded_under(twin.model.source.model().embedding, 0, &hessian, None);
}

#[test]
fn a_tied_embeddings_hessian_is_that_of_its_lookups_plus_that_of_the_head() {
    let mut untied = Folder::load(&fixture("qwen3/hf"));
    untied.edit("config")["tie_word_embeddings"] = false.into();
    untied.tensors.insert("lm_head.weight".into(), untied.tensors["model.embed_tokens.weight"].clone());
    let lookups = Calibrated::new(&untied).calibration.embedding_hessian().matrix();

    let Calibrated { source, calibration, .. } = &Calibrated::fixture("qwen3");
    let last = calibration.states(source.model().blocks.len()).unwrap();
    let last = Runner::new(source).norm(source.model().final_norm, last).unwrap();
    let mut head = Hessian::new(last.ncols());
    head.add(last.view(), &unscaled_token_weights(calibration.head_norms(), 0.5), None);
    let head = head.matrix();

    let gap = (calibration.embedding_hessian().matrix() - &lookups - &head).pow2().sum();
    let smaller = lookups.pow2().sum().min(head.pow2().sum());
    assert!(gap < 0.01 * smaller, "{gap} {smaller}");
}
