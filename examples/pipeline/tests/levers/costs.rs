//! The factors in a cost table, and the solver that reads it.

use quantloom::affine::OutputMetric;
use quantloom::alloc::Solver;
use quantloom::arch::{Role, Tensor, Weights};
use quantloom::calibrate::Statistics;
use quantloom::plan::{CostTable, Method};
use quantloom::{Recipe, Runtime, Source, Target, plan};
use serde_json::json;

use super::{Calibrated, format, open, random_moe, with_sink};
use crate::harness::{Folder, Scratch, fixture, number};

fn priced(source: &Source, statistics: &Statistics, method: Method) -> CostTable {
    let recipe = Recipe { method: Some(method), ..Recipe::new(Target::BitsPerWeight(4.0)) };
    CostTable::measure(source, statistics, &recipe, &Runtime::default()).unwrap()
}

fn cost(table: &CostTable, tensor: &Tensor, bits: usize) -> f64 {
    table.tensors[tensor.module()].iter().find(|cost| cost.format == format(bits)).unwrap().cost
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64, tensor: &Tensor) {
    assert!((found / expected - 1.0).abs() < tolerance, "{}: {found}, not {expected}", tensor.name);
}

#[test]
fn values_and_outputs_count_six_times_up_to_the_experts_that_build_the_sink() {
    for (model, factor) in [(random_moe(), 6.0), (Folder::llama(&json!({})), 1.0)] {
        let models = [Calibrated::new(&model), Calibrated::new(&with_sink(model))];
        let [plain, sunk] =
            models.each_ref().map(|model| priced(&model.source, model.calibration.statistics(), Method::Fit));
        for tensor in models[0].source.model().matrices().filter(|tensor| tensor.name.contains("self_attn")) {
            let feeds_sink = tensor.layer == Some(0) && matches!(tensor.role, Role::AttnV | Role::AttnOut);
            let expected = if feeds_sink { factor } else { 1.0 };
            assert_near(cost(&sunk, tensor, 4) / cost(&plain, tensor, 4), expected, 0.1, tensor);
        }
    }
}

#[test]
fn two_bits_count_twice_without_compensation() {
    let source = open(&fixture("qwen3/hf"));
    let [fit, compensated] =
        [Method::Fit, Method::Compensated].map(|method| priced(&source, &Statistics::default(), method));
    for tensor in source.model().matrices() {
        for (bits, factor) in [(2, 2.0), (3, 1.0)] {
            assert_near(cost(&fit, tensor, bits) / cost(&compensated, tensor, bits), factor, 1e-6, tensor);
        }
    }
}

#[test]
fn unmeasured_tensors_count_by_role_and_depth() {
    // All matrices are drawn alike, so their relative errors are the same and only the weights set them apart.
    let scratch = Scratch::new();
    Folder::llama(&json!({"num_hidden_layers": 4})).save(&scratch.path("model"));
    let source = open(&scratch.path("model"));
    let table = priced(&source, &Statistics::default(), Method::Fit);
    let find = |role, layer| source.model().matrices().find(|t| t.role == role && t.layer == layer).unwrap();
    let unit = cost(&table, find(Role::AttnOut, Some(2)), 4);
    for (role, layer, weight) in [
        (Role::AttnQ, Some(2), 0.4),
        (Role::MlpUp, Some(2), 2.3),
        (Role::MlpDown, Some(2), 2.5),
        (Role::AttnOut, Some(0), 3.0),
        (Role::Head, None, 16.4),
    ] {
        let tensor = find(role, layer);
        assert_near(cost(&table, tensor, 4) / unit, weight, 0.2, tensor);
    }
}

#[test]
fn a_plan_counts_on_what_compensation_gains_within_and_across_rows() {
    let Calibrated { source, calibration, .. } = &Calibrated::fixture("qwen3");
    let statistics = calibration.statistics();
    let [fit, compensated] = [Method::Fit, Method::Compensated].map(|method| priced(source, statistics, method));
    let share = |tensor: &Tensor| cost(&compensated, tensor, 3) / cost(&fit, tensor, 3);
    for tensor in source.model().matrices() {
        assert!(share(tensor) < 0.9, "{}: {}", tensor.name, share(tensor));
    }

    // Both read the same inputs, but only the queries have more than one band of rows.
    let attention = &source.model().blocks[0].branches[0];
    let [queries, keys] = [0, 1].map(|index| &source.model()[attention.inputs[index]]);
    let panels = calibration.output_moments(queries.module()).unwrap();
    let across_rows = f64::from(OutputMetric::new(&panels, 0.2).unwrap().remaining_share());
    assert!(across_rows < 0.85, "{across_rows}");
    assert_near(share(queries) / share(keys), across_rows, 0.3, queries);
}

#[test]
fn the_default_solver_beats_the_greedy_in_the_library_and_the_command() {
    let scratch = Scratch::new();
    let source = open(&fixture("qwen3/hf"));
    let costs = priced(&source, &Statistics::default(), Method::Fit);
    costs.write(&scratch.path("costs.json")).unwrap();

    let cost_of = |recipe: &Recipe| plan(&source, recipe, &Runtime::default()).unwrap().report.cost.unwrap();
    // At some budgets the greedy happens to be right.
    let (mut library, mut command, mut greedy) = (0.0, 0.0, 0.0);
    for bpw in [3.3, 3.7, 4.1, 4.9] {
        let default = Recipe { costs: Some(costs.clone()), ..Recipe::new(Target::BitsPerWeight(bpw)) };
        library += cost_of(&default);
        greedy += cost_of(&Recipe { solver: Solver::Greedy, ..default });
        command += number(&scratch.run(&format!("plan @qwen3/hf --bpw {bpw} --costs costs.json"))["cost"]);
    }
    assert!(library < greedy && command < greedy, "{library} and {command} against {greedy}");
}
