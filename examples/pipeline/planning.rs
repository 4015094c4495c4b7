//! Turns a target into a plan, and explains it.

use bytesize::ByteSize;

use crate::alloc::{self, Budget, Problem, Solution};
use crate::arch::{Model, Weights};
use crate::calibrate::Purpose;
use crate::constraints::{constrained, format_of, matrices, unconstrained};
use crate::output::{layout, tensor_bytes};
use crate::report::{describe, notes};
use crate::{
    Calibration, Corpus, CostTable, Error, FrontierPoint, Overruled, Plan, PlanReport, Recipe, Result, Runtime, Source,
    Statistics, Target, Unit, identity,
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
    /// The frontier if its costs are a KL that we measured, at one point for each twentieth of a bit.
    pub fn predicted_frontier(&self) -> Vec<FrontierPoint> {
        let mut points = if self.report.predicted_kl.is_some() { self.frontier.clone() } else { Vec::new() };
        points.dedup_by_key(|point| (point.bpw * 20.0) as u32);
        points
    }
}

/// Makes the plan that [`convert`](crate::convert) would, calibrating first if the recipe's costs need it.
///
/// # Errors
/// If the target cannot be met (the message gives the smallest that can), constraints contradict each other, an
/// input does not belong to this model, or calibration fails.
pub fn plan(source: &Source, recipe: &Recipe, runtime: &Runtime) -> Result<Planned> {
    let recipe = &recipe.settled();
    let imatrix = prepare(source, recipe, recipe.calibrates(), runtime)?.imatrix.unwrap_or_default();
    let informed = recipe.costs.is_some() || imatrix.has_sensitivity();
    let calibration = (recipe.calibrates() && recipe.needs_costs() && !informed)
        .then(|| {
            let watch = identity::watch(&[source])?;
            let corpus = Corpus::for_recipe(source, recipe, runtime)?;
            let purpose =
                Purpose { rounding: false, activation_limit: recipe.dtype().activation_limit(), output_bytes: 0 };
            let calibration = Calibration::sweep(source, &corpus, purpose, None, runtime)?;
            watch.check()?;
            Ok::<_, Error>(calibration)
        })
        .transpose()?;
    plan_with(source, recipe, calibration.as_ref().map_or(&imatrix, Calibration::statistics), true, runtime)
}

/// What was found out before the long work.
pub(crate) struct Prepared {
    /// The checked imatrix, unless there is none or calibration takes its place.
    pub imatrix: Option<Statistics>,
    /// About the output's size.
    pub bytes: u64,
}

/// Refuses whatever can be refused before the long work.
pub(crate) fn prepare(source: &Source, recipe: &Recipe, calibrates: bool, runtime: &Runtime) -> Result<Prepared> {
    let (model, mut imatrix) = (source.model(), None);
    if let Some(path) = &recipe.imatrix {
        let statistics = Statistics::open(path)?;
        // What it leaves uncovered does not matter beside calibration, but one for another model is still a mistake.
        statistics.review(model, 1.0, if calibrates { &() } else { runtime.progress })?;
        imatrix = Some(statistics).filter(|statistics| !calibrates || statistics.has_sensitivity());
        if imatrix.is_none() {
            runtime.note(format!("{}: it is not used, since calibration gathers its own statistics", path.display()));
        }
    }
    let measured = recipe.unit(calibrates || imatrix.as_ref().is_some_and(Statistics::has_sensitivity));
    let unit = recipe.costs.as_ref().map_or(measured, |costs| costs.unit);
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
    Ok(Prepared { imatrix, bytes: asked.min(largest).max(smallest) })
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
            bpw: model.bits_per_weight(bytes + planner.small_bytes),
            cost,
        };
        frontier = constrained(model, costs, &free)?.frontier()?.into_iter().map(point).collect();
    }
    notes(model, recipe, &report, runtime);
    Ok(Planned { plan, costs, report, frontier })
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
            (layout(model, &least).file_bytes(), model.bits_per_weight(smallest.bytes + self.small_bytes));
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
        report.cost_unit = Some(costs.unit);
        report.costs_given = self.recipe.costs.is_some();
        report.predicted_kl = report.cost.filter(|_| costs.unit == Unit::Nats && !report.costs_given);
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
