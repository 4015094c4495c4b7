//! Turns a recipe into a plan.

use super::costs::{CostTable, Unit};
use super::evidence::{Calibrating, Evidence};
use super::file::Plan;
use super::planner::Planner;
use super::recipe::{Recipe, Target};
use super::report::{FrontierPoint, PlanReport, describe};
use crate::arch::{Model, Weights};
use crate::calibrate::{Depth, Purpose, Statistics};
use crate::error::abridged;
use crate::source::Source;
use crate::{Result, Runtime};

/// A plan, the costs that it was made from, and what follows from it.
#[derive(Clone, Debug)]
pub struct Planned {
    /// The plan.
    pub plan: Plan,
    /// The costs, if any were needed or could predict the KL.
    pub costs: Option<CostTable>,
    /// What follows from the plan.
    pub report: PlanReport,
    /// The best plans at other sizes, if there are costs.
    pub frontier: Vec<FrontierPoint>,
}

impl Planned {
    /// The frontier if its costs are a KL that we measured, at one point for each twentieth of a bit.
    pub fn predicted_frontier(&self) -> Vec<FrontierPoint> {
        let mut points = if self.report.predicted_kl.is_some() { self.frontier.clone() } else { Vec::new() };
        points.dedup_by_key(|point| (point.bpw * 20.0) as u32);
        points
    }
}

/// Makes the plan that [`convert`](crate::convert()) would, calibrating first if the recipe's costs need it.
///
/// # Errors
/// If the target cannot be met (the message gives the smallest that can), constraints contradict each other, an
/// input does not belong to this model, or calibration fails.
pub fn plan(source: &Source, recipe: &Recipe, runtime: &Runtime) -> Result<Planned> {
    let recipe = &recipe.settled();
    let imatrix = Evidence::gather(source, recipe, recipe.calibrates(), runtime)?.imatrix.unwrap_or_default();
    let has_costs = recipe.costs.is_some() || imatrix.has_sensitivity();
    if has_costs || !recipe.calibrates() || !recipe.needs_costs() {
        return plan_with(source, recipe, &imatrix, true, runtime);
    }
    let calibrating = Calibrating::for_recipe(source, recipe, runtime)?;
    Source::remember_contents(&[source])?;
    let purpose = Purpose { activation_limit: recipe.dtype().activation_limit(), ..Purpose::new(Depth::Backward) };
    let calibration = calibrating.finish(source, purpose, runtime)?;
    plan_with(source, recipe, calibration.statistics(), true, runtime)
}

/// `explain` asks for costs even where the target leaves nothing to choose.
pub(crate) fn plan_with(
    source: &Source,
    recipe: &Recipe,
    statistics: &Statistics,
    explain: bool,
    runtime: &Runtime,
) -> Result<Planned> {
    let model = source.model();
    let is_worth_pricing = recipe.has_budget() || explain || statistics.has_sensitivity();
    let costs = match &recipe.costs {
        Some(given) => Some(given.clone()),
        None if is_worth_pricing => Some(CostTable::measure(source, statistics, recipe, runtime)?),
        None => None,
    };
    let blank = CostTable::blank(model, Unit::Raw);
    let planner = Planner::new(model, costs.as_ref().unwrap_or(&blank), recipe)?;
    let chosen = planner.choose()?;

    let mut report = describe(model, &chosen.plan, recipe.context);
    let mut frontier = Vec::new();
    if costs.is_some() {
        planner.explain(&chosen, &mut report)?;
        frontier = planner.frontier(&report)?;
    }
    note_narrow_tensors(model, recipe, &chosen.plan, runtime);
    note_unused_budget(recipe, &report, runtime);
    Ok(Planned { plan: chosen.plan, costs, report, frontier })
}

fn note_narrow_tensors(model: &Model, recipe: &Recipe, plan: &Plan, runtime: &Runtime) {
    let group = if let Target::Uniform(format) = recipe.target { format.group() } else { 64 };
    let mut narrowed = Vec::new();
    let mut in_float = Vec::new();
    for tensor in model.tensors().iter().filter(|tensor| tensor.is_matrix() && !tensor.columns().is_multiple_of(group))
    {
        let list = if plan.format(tensor).is_some() { &mut narrowed } else { &mut in_float };
        list.push(format!("{} (width {})", tensor.module(), tensor.columns()));
    }
    for (names, what) in [(narrowed, "get a smaller group"), (in_float, "stay in float")] {
        if !names.is_empty() {
            runtime
                .note(format!("groups of {group} do not divide these tensors, so they {what}: {}", abridged(&names)));
        }
    }
}

fn note_unused_budget(recipe: &Recipe, report: &PlanReport, runtime: &Runtime) {
    let used = match recipe.target {
        Target::Size(bytes) => report.bytes as f64 / bytes as f64,
        Target::BitsPerWeight(bpw) => report.bpw / bpw,
        _ => return,
    };
    if used < 0.99 {
        let percent = 100.0 * used;
        runtime.note(format!(
            "the plan uses {percent:.1}% of the budget: no allowed step up both fits and lowers the error"
        ));
    }
}
