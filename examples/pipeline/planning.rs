//! Turns a target into a plan, and explains it.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::affine::Format;
use crate::alloc::{self, Budget, Problem, Solution};
use crate::arch::{Model, Weights};
use crate::constraints::{constrained, format_of, matrices, unconstrained};
use crate::error::abridged;
use crate::output::{layout, tensor_bytes};
use crate::{
    Calibration, Corpus, CostTable, Error, MemoryEstimate, Metric, Plan, Recipe, Result, Runtime, Source, Statistics,
    Target, Unit,
};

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
    /// The frontier if its costs are KL, at one point for each twentieth of a bit.
    pub fn predicted_frontier(&self) -> Vec<FrontierPoint> {
        let mut points = if self.report.cost_unit == Some(Unit::Nats) { self.frontier.clone() } else { Vec::new() };
        points.dedup_by_key(|point| (point.bpw * 20.0) as u32);
        points
    }
}

/// Sizes and predictions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PlanReport {
    /// The size of all weight files.
    pub bytes: u64,
    /// The trunk's tensor bits over its parameters.
    pub bpw: f64,
    /// The tensor bytes of the MTP head.
    pub mtp_bytes: u64,
    /// The bytes that decoding one token reads.
    pub read_bytes_per_token: u64,
    /// What running the build takes.
    pub memory: MemoryEstimate,
    /// The Python file that mlx-lm must be allowed to run, where it lacks the architecture.
    pub model_file: Option<String>,
    /// The KL that measured sensitivity predicts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_kl: Option<f64>,
    /// The plan's total cost.
    pub cost: Option<f64>,
    /// What that measures.
    pub cost_unit: Option<Unit>,
    /// The share of the cost that a better plan could still remove, at most.
    pub gap: Option<f64>,
    /// The cost at the same size without floors, pins, orderings and ties.
    pub unconstrained_cost: Option<f64>,
    /// The cost at the same size without the cap on bytes read.
    pub uncapped_cost: Option<f64>,
    /// Where a constraint overruled the metric.
    pub overruled: Vec<Overruled>,
    /// Every matrix.
    pub tensors: Vec<PlannedTensor>,
}

/// One matrix of a plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedTensor {
    /// The MLX module path.
    pub name: String,
    /// Its role.
    pub role: String,
    /// Its layer.
    pub layer: Option<usize>,
    /// Whether it belongs to the MTP head.
    pub mtp: bool,
    /// Its format, or `None` for float.
    pub format: Option<Format>,
    /// Its weights.
    pub parameters: u64,
    /// Its size.
    pub bytes: u64,
}

/// A tensor whose format the metric alone would have chosen against a constraint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overruled {
    /// The MLX module path.
    pub name: String,
    /// The constraint.
    pub reason: String,
    /// What the metric wanted.
    pub wanted: Option<Format>,
    /// What it got.
    pub given: Option<Format>,
    /// The bytes that this took from other tensors.
    pub extra_bytes: i64,
}

/// The least cost at one size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FrontierPoint {
    /// About the size of all weight files.
    pub bytes: u64,
    /// The trunk's bits per weight.
    pub bpw: f64,
    /// The cost.
    pub cost: f64,
}

/// Makes the plan that [`convert`](crate::convert) would, calibrating first if the recipe's costs need it.
///
/// # Errors
/// If the target cannot be met (the message gives the smallest that can), constraints contradict each other, an
/// input does not belong to this model, or calibration fails.
pub fn plan(source: &Source, recipe: &Recipe, runtime: &Runtime) -> Result<Planned> {
    let imatrix = prepare(source, recipe, runtime)?.0;
    let informed = recipe.costs.is_some() || imatrix.has_sensitivity();
    let calibration = (recipe.calibrates() && recipe.needs_costs() && !informed)
        .then(|| {
            Calibration::sweep(source, &Corpus::for_recipe(source, recipe, runtime)?, false, None, runtime, &|_| Ok(()))
        })
        .transpose()?;
    plan_with(source, recipe, calibration.as_ref().map_or(&imatrix, Calibration::statistics), true, runtime)
}

/// Everything that can be refused before the long work: returns the checked imatrix and about the output's size.
pub(crate) fn prepare(source: &Source, recipe: &Recipe, runtime: &Runtime) -> Result<(Statistics, u64)> {
    let model = source.model();
    let imatrix = recipe.imatrix.as_deref().map(Statistics::open).transpose()?;
    imatrix.iter().try_for_each(|imatrix| imatrix.review(model, 1.0, runtime))?;
    let imatrix = imatrix.unwrap_or_default();
    let unit = match (&recipe.costs, recipe.metric) {
        (Some(costs), _) => costs.unit,
        (None, Metric::Raw) => Unit::Raw,
        _ if recipe.calibrates() || imatrix.has_sensitivity() => Unit::Nats,
        _ => Unit::RoleWeighted,
    };
    let planner = Planner::new(model, &CostTable::blank(model, unit), recipe)?;
    if let Some(policy) = &recipe.policy {
        for idle in policy.constrain(&mut unconstrained(model, &CostTable::blank(model, unit))?)? {
            runtime.note(format!("{idle} applies to no tensor of this model"));
        }
    }
    let smallest = layout(model, &planner.choose()?.0).file_bytes();
    let largest = 2 * model.tensors().iter().map(|tensor| tensor.values() as u64).sum::<u64>();
    let asked = match recipe.target {
        Target::Size(bytes) => bytes,
        Target::BitsPerWeight(bpw) => (bpw / 8.0 * model.parameters() as f64) as u64,
        _ => 0,
    };
    Ok((imatrix, asked.min(largest).max(smallest)))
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
    let priced = recipe.has_budget() || explain || statistics.has_sensitivity();
    let costs = match &recipe.costs {
        Some(costs) => Some(costs.clone()),
        None => priced.then(|| CostTable::measure(source, statistics, recipe, runtime)).transpose()?,
    };
    let planner = Planner::new(model, costs.as_ref().unwrap_or(&CostTable::blank(model, Unit::Raw)), recipe)?;
    let (plan, solved) = planner.choose()?;
    let mut report = describe(model, &plan, recipe.context);
    let mut frontier = Vec::new();
    if let Some(costs) = &costs {
        planner.explain(costs, &plan, solved, &mut report)?;
        let free = Recipe { target: Target::Size(0), ..recipe.clone() };
        let outside =
            report.bytes - report.tensors.iter().filter(|tensor| !tensor.mtp).map(|tensor| tensor.bytes).sum::<u64>();
        let point = |(bytes, cost)| FrontierPoint {
            bytes: bytes + outside,
            bpw: bits_per_weight(model, bytes + planner.small_bytes),
            cost,
        };
        frontier = constrained(model, costs, &free)?.frontier()?.into_iter().map(point).collect();
    }
    notes(model, recipe, &report, runtime);
    Ok(Planned { plan, costs, report, frontier })
}

fn bits_per_weight(model: &Model, trunk_bytes: u64) -> f64 {
    8.0 * trunk_bytes as f64 / model.parameters() as f64
}

struct Planner<'a> {
    model: &'a Model,
    recipe: &'a Recipe,
    problem: Problem,
    /// The trunk's tensors that are never quantized.
    small_bytes: u64,
}

impl<'a> Planner<'a> {
    fn new(model: &'a Model, costs: &CostTable, recipe: &'a Recipe) -> Result<Self> {
        let small_bytes =
            model.trunk().filter(|tensor| !tensor.is_matrix()).map(|tensor| tensor_bytes(tensor, None)).sum();
        Ok(Self { model, recipe, problem: constrained(model, costs, recipe)?, small_bytes })
    }

    fn to_plan(&self, solution: &Solution) -> Result<Plan> {
        let formats = self.problem.chosen(solution).map(|(item, choice)| (item.name.clone(), format_of(choice)));
        Plan::new(self.recipe.dtype(), formats.collect()).with_head(self.model, self.recipe.mtp_bits)
    }

    /// The plan, and where there was a budget, the solution and what the matrices were allowed.
    fn choose(&self) -> Result<(Plan, Option<(Solution, u64)>)> {
        let (model, smallest) = (self.model, self.problem.smallest()?);
        let least = self.to_plan(&smallest)?;
        let (least_bytes, least_bpw) =
            (layout(model, &least).file_bytes(), bits_per_weight(model, smallest.bytes + self.small_bytes));
        let too_small = |asked: String| {
            let (size, bpw) = (ByteSize(least_bytes).display().si(), (least_bpw * 1e3).ceil() / 1e3);
            Error::Refused(format!(
                "{asked} cannot be met: the smallest build takes {least_bytes} bytes ({size}), at {bpw} bits per weight"
            ))
        };
        let (mut allowed, file_limit) = match &self.recipe.target {
            Target::Uniform(_) => return Ok((least, None)),
            Target::Plan(plan) => {
                let plan =
                    Plan::new(self.recipe.dtype(), plan.tensors.clone()).with_head(model, self.recipe.mtp_bits)?;
                return plan.check(model).map(|()| (plan, None));
            }
            &Target::Size(bytes) if bytes >= least_bytes => (bytes - least_bytes + smallest.bytes, bytes),
            &Target::BitsPerWeight(bpw) if bpw >= least_bpw => {
                let bytes = (bpw / 8.0 * model.parameters() as f64) as u64;
                (bytes.saturating_sub(self.small_bytes).max(smallest.bytes), u64::MAX)
            }
            Target::Size(bytes) => return Err(too_small(format!("a budget of {bytes} bytes"))),
            Target::BitsPerWeight(bpw) => return Err(too_small(format!("a budget of {bpw} bits per weight"))),
        };
        // Headers grow with the plan by a few digits, so the first try can pass a limit on the files.
        loop {
            let solution = self.solve(&self.problem, allowed, self.recipe.max_read_bytes)?;
            let plan = self.to_plan(&solution)?;
            match layout(model, &plan).file_bytes().saturating_sub(file_limit) {
                0 => return Ok((plan, Some((solution, allowed)))),
                excess => allowed = solution.bytes.saturating_sub(excess).max(smallest.bytes),
            }
            if solution.bytes == smallest.bytes {
                return Ok((least, Some((smallest, allowed))));
            }
        }
    }

    fn solve(&self, problem: &Problem, bytes: u64, max_read: Option<u64>) -> Result<Solution> {
        let budget = Budget { bytes, traffic: max_read.map(|cap| cap.saturating_sub(self.small_bytes)) };
        Ok(problem.solve(budget, self.recipe.solver).map_err(|error| match error {
            alloc::Error::TrafficTooSmall { smallest, .. } => {
                alloc::Error::TrafficTooSmall { cap: max_read.unwrap_or(0), smallest: smallest + self.small_bytes }
            }
            other => other,
        })?)
    }

    fn explain(
        &self,
        costs: &CostTable,
        plan: &Plan,
        solved: Option<(Solution, u64)>,
        report: &mut PlanReport,
    ) -> Result<()> {
        let items = self.problem.items();
        let given = matrices(self.model)
            .zip(items)
            .map(|(tensor, item)| item.choices.iter().find(|c| format_of(c) == plan.format(tensor)));
        let Some(given) = given.collect::<Option<Vec<_>>>() else { return Ok(()) };
        report.cost = Some(given.iter().map(|choice| choice.error).sum());
        (report.cost_unit, report.predicted_kl) = (Some(costs.unit), report.cost.filter(|_| costs.unit == Unit::Nats));
        let Some((solution, allowed)) = solved else { return Ok(()) };
        report.gap = Some(solution.gap());
        if self.recipe.max_read_bytes.is_some() {
            report.uncapped_cost = Some(self.solve(&self.problem, allowed, None)?.error);
        }
        let free = self.solve(&unconstrained(self.model, costs)?, allowed, self.recipe.max_read_bytes)?;
        report.unconstrained_cost = Some(free.error);
        for (index, reason) in self.problem.violations(&free.picks).into_iter().enumerate() {
            let (wanted, given) = (&items[index].choices[free.picks[index]], given[index]);
            report.overruled.extend(reason.filter(|_| wanted != given).map(|reason| Overruled {
                name: items[index].name.clone(),
                reason: reason.to_owned(),
                wanted: format_of(wanted),
                given: format_of(given),
                extra_bytes: given.bytes as i64 - wanted.bytes as i64,
            }));
        }
        Ok(())
    }
}

pub(crate) fn describe(model: &Model, plan: &Plan, context: usize) -> PlanReport {
    let (mut report, mut trunk_bytes) =
        (PlanReport { bytes: layout(model, plan).file_bytes(), ..PlanReport::default() }, 0);
    for tensor in model.tensors() {
        let (format, bytes) = (plan.format(tensor), tensor_bytes(tensor, plan.format(tensor)));
        if tensor.mtp {
            report.mtp_bytes += bytes;
        } else {
            trunk_bytes += bytes;
            report.read_bytes_per_token += (bytes as f64 * model.read_share(tensor)).ceil() as u64;
        }
        if tensor.is_matrix() {
            let (name, role, parameters) =
                (tensor.module().to_owned(), tensor.role.name().to_owned(), tensor.values() as u64);
            report.tensors.push(PlannedTensor {
                name,
                role,
                layer: tensor.layer,
                mtp: tensor.mtp,
                format,
                parameters,
                bytes,
            });
        }
    }
    let (memory, model_file) =
        (MemoryEstimate::of(model, report.bytes, context), model.model_file.map(|(name, _)| name.into()));
    PlanReport { bpw: bits_per_weight(model, trunk_bytes), memory, model_file, ..report }
}

fn notes(model: &Model, recipe: &Recipe, report: &PlanReport, runtime: &Runtime) {
    let group = if let Target::Uniform(format) = recipe.target { format.group() } else { 64 };
    let narrow = model.tensors().iter().filter(|tensor| tensor.is_matrix()).zip(&report.tensors);
    let narrow: Vec<_> = narrow.filter(|(tensor, _)| !tensor.columns().is_multiple_of(group)).collect();
    for (in_float, what) in [(false, "get a smaller group"), (true, "stay in float")] {
        let names = narrow.iter().filter(|(_, planned)| planned.format.is_none() == in_float);
        let names: Vec<_> =
            names.map(|(tensor, planned)| format!("{} (width {})", planned.name, tensor.columns())).collect();
        if !names.is_empty() {
            runtime
                .note(format!("groups of {group} do not divide these tensors, so they {what}: {}", abridged(&names)));
        }
    }
    let used = match recipe.target {
        Target::Size(bytes) => report.bytes as f64 / bytes as f64,
        Target::BitsPerWeight(bpw) => report.bpw / bpw,
        _ => 1.0,
    };
    if used < 0.99 {
        runtime.note(format!(
            "the plan uses {:.1}% of the budget: no allowed step up both fits and lowers the error",
            100.0 * used
        ));
    }
}
