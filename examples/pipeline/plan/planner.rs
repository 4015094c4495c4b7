//! Solves a recipe's allocation problem, and explains the solution.

use bytesize::ByteSize;

use super::constraints::{constrained, format_of, unconstrained};
use super::costs::{CostTable, Unit};
use super::file::Plan;
use super::layout::{layout, tensor_bytes};
use super::recipe::{Recipe, Target};
use super::report::{FrontierPoint, Overruled, PlanReport};
use crate::alloc::{self, Budget, Choice, Problem, Solution};
use crate::arch::Model;
use crate::{Error, Result};

pub(super) struct Planner<'a> {
    model: &'a Model,
    recipe: &'a Recipe,
    costs: &'a CostTable,
    problem: Problem,
    /// The trunk's tensors that are never quantized.
    small_bytes: u64,
}

/// A plan, and how it was found if there was a budget.
pub(super) struct Chosen {
    pub plan: Plan,
    search: Option<Search>,
}

struct Search {
    solution: Solution,
    /// The bytes that the matrices were allowed.
    allowed: u64,
}

impl<'a> Planner<'a> {
    pub fn new(model: &'a Model, costs: &'a CostTable, recipe: &'a Recipe) -> Result<Self> {
        let small = model.trunk().filter(|tensor| !tensor.is_matrix());
        let small_bytes = small.map(|tensor| tensor_bytes(tensor, None)).sum();
        Ok(Self { model, recipe, costs, problem: constrained(model, costs, recipe)?, small_bytes })
    }

    fn to_plan(&self, solution: &Solution) -> Result<Plan> {
        let formats = self.problem.chosen(solution).map(|(item, choice)| (item.name.clone(), format_of(choice)));
        Plan::new(self.recipe.dtype(), formats.collect()).with_head(self.model, self.recipe.mtp_bits)
    }

    fn file_bytes(&self, plan: &Plan) -> u64 {
        layout(self.model, plan).file_bytes()
    }

    pub fn choose(&self) -> Result<Chosen> {
        let smallest = self.problem.smallest()?;
        let least = self.to_plan(&smallest)?;
        let least_bytes = self.file_bytes(&least);
        let least_bpw = self.model.bits_per_weight(smallest.bytes + self.small_bytes);
        let too_small = |asked: String| {
            let size = ByteSize(least_bytes).display().si();
            let bpw = (least_bpw * 1e3).ceil() / 1e3;
            let least = format!("the smallest build takes {least_bytes} bytes ({size}), at {bpw} bits per weight");
            Error::Refused(format!("a budget of {asked} cannot be met: {least}"))
        };
        match self.recipe.target {
            Target::Uniform(_) => Ok(Chosen { plan: least, search: None }),
            Target::Plan(ref given) => Ok(Chosen { plan: self.complete(given)?, search: None }),
            Target::Size(bytes) if bytes >= least_bytes => {
                self.search(bytes - least_bytes + smallest.bytes, bytes, smallest)
            }
            Target::Size(bytes) => Err(too_small(format!("{bytes} bytes"))),
            Target::BitsPerWeight(bpw) if bpw >= least_bpw => {
                let allowed = self.model.bytes_at(bpw).saturating_sub(self.small_bytes).max(smallest.bytes);
                self.search(allowed, u64::MAX, smallest)
            }
            Target::BitsPerWeight(bpw) => Err(too_small(format!("{bpw} bits per weight"))),
        }
    }

    fn complete(&self, given: &Plan) -> Result<Plan> {
        let plan = Plan::new(self.recipe.dtype(), given.tensors.clone()).with_head(self.model, self.recipe.mtp_bits)?;
        plan.check(self.model)?;
        Ok(plan)
    }

    /// Headers grow with the plan by a few digits, so the first try can pass a limit on the files.
    fn search(&self, mut allowed: u64, file_limit: u64, smallest: Solution) -> Result<Chosen> {
        loop {
            let solution = self.solve(&self.problem, allowed, self.recipe.max_read_bytes)?;
            let plan = self.to_plan(&solution)?;
            let excess = self.file_bytes(&plan).saturating_sub(file_limit);
            if excess == 0 {
                return Ok(Chosen { plan, search: Some(Search { solution, allowed }) });
            }
            allowed = solution.bytes.saturating_sub(excess).max(smallest.bytes);
            if solution.bytes == smallest.bytes {
                return Ok(Chosen {
                    plan: self.to_plan(&smallest)?,
                    search: Some(Search { solution: smallest, allowed }),
                });
            }
        }
    }

    fn solve(&self, problem: &Problem, bytes: u64, max_read: Option<u64>) -> Result<Solution> {
        let traffic = max_read.map(|cap| cap.saturating_sub(self.small_bytes));
        match problem.solve(Budget { bytes, traffic }, self.recipe.solver) {
            // The user's figures include the small tensors.
            Err(alloc::Error::TrafficTooSmall { smallest, .. }) => {
                Err(alloc::Error::TrafficTooSmall { cap: max_read.unwrap_or(0), smallest: smallest + self.small_bytes }
                    .into())
            }
            solved => Ok(solved?),
        }
    }

    /// Adds to `report` what the plan costs, and what its constraints do.
    pub fn explain(&self, chosen: &Chosen, report: &mut PlanReport) -> Result<()> {
        let Some(given) = self.choices_in(&chosen.plan) else { return Ok(()) };
        report.cost = Some(given.iter().map(|choice| choice.error).sum());
        report.cost_unit = Some(self.costs.unit);
        report.costs_given = self.recipe.costs.is_some();
        report.predicted_kl = report.cost.filter(|_| self.costs.unit == Unit::Nats && !report.costs_given);

        let Some(Search { solution, allowed }) = &chosen.search else { return Ok(()) };
        report.gap = Some(solution.gap());
        if self.recipe.max_read_bytes.is_some() {
            report.uncapped_cost = Some(self.solve(&self.problem, *allowed, None)?.error);
        }
        let free = self.solve(&unconstrained(self.model, self.costs)?, *allowed, self.recipe.max_read_bytes)?;
        report.unconstrained_cost = Some(free.error);
        report.overruled = self.overruled(&free, &given);
        Ok(())
    }

    /// Each item's choice in a plan, if the costs have them all.
    fn choices_in(&self, plan: &Plan) -> Option<Vec<&Choice>> {
        let items = self.model.matrices().zip(self.problem.items());
        items
            .map(|(tensor, item)| item.choices.iter().find(|choice| format_of(choice) == plan.format(tensor)))
            .collect()
    }

    fn overruled(&self, free: &Solution, given: &[&Choice]) -> Vec<Overruled> {
        let mut overruled = Vec::new();
        for (index, reason) in self.problem.violations(&free.picks).into_iter().enumerate() {
            let item = &self.problem.items()[index];
            let (wanted, given) = (&item.choices[free.picks[index]], given[index]);
            if let Some(reason) = reason
                && wanted != given
            {
                overruled.push(Overruled {
                    name: item.name.clone(),
                    reason: reason.to_owned(),
                    wanted: format_of(wanted),
                    given: format_of(given),
                    extra_bytes: given.bytes as i64 - wanted.bytes as i64,
                });
            }
        }
        overruled
    }

    /// The best plans at other sizes, around the one that `report` describes.
    pub fn frontier(&self, report: &PlanReport) -> Result<Vec<FrontierPoint>> {
        let matrices = report.tensors.iter().filter(|tensor| !tensor.mtp);
        let all_else = report.bytes - matrices.map(|tensor| tensor.bytes).sum::<u64>();
        let point = |(bytes, cost)| FrontierPoint {
            bytes: bytes + all_else,
            bpw: self.model.bits_per_weight(bytes + self.small_bytes),
            cost,
        };
        let any_budget = Recipe { target: Target::Size(0), ..self.recipe.clone() };
        Ok(constrained(self.model, self.costs, &any_budget)?.frontier()?.into_iter().map(point).collect())
    }
}
