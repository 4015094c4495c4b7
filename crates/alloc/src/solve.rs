//! Solving a [`Problem`]: from its items to bundles, through the knapsack, and back.

use crate::Error;
use crate::bundle::{Bundle, bundles};
use crate::knapsack::{self, Picked, Point};
use crate::problem::{Choice, Item, Problem};
use crate::search::search;

/// How often the range of prices for traffic is halved, on a logarithmic scale.
const PRICE_STEPS: usize = 20;

/// What a plan may spend.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The most bytes.
    pub bytes: u64,
    /// The most traffic. It is met by pricing traffic, so such a plan is good but not proven best.
    pub traffic: Option<u64>,
}

impl Budget {
    /// A budget of bytes alone.
    pub fn bytes(bytes: u64) -> Self {
        Self { bytes, traffic: None }
    }
}

/// How to search.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Solver {
    /// Always takes the step that removes the most error per byte.
    Greedy,
    /// The default. Finds the optimum. If that would take more than a fixed amount of work, [`Solution::gap`] is above zero.
    #[default]
    Exact,
}

/// One pick per item, and what they add up to.
#[derive(Clone, Debug, PartialEq)]
pub struct Solution {
    /// Each item's index into its choices.
    pub picks: Vec<usize>,
    /// The total size.
    pub bytes: u64,
    /// The total error.
    pub error: f64,
    /// The total traffic.
    pub traffic: u64,
    /// An error that no allowed plan within the budget can go below.
    pub bound: f64,
}

impl Solution {
    /// The share of the error that a better plan could still remove, at most. It assumes no negative errors.
    pub fn gap(&self) -> f64 {
        if self.error == 0.0 { 0.0 } else { ((self.error - self.bound) / self.error.abs()).max(0.0) }
    }
}

impl Problem {
    /// Each item with the choice that a solution of this problem gives it.
    pub fn chosen<'a>(&'a self, solution: &'a Solution) -> impl Iterator<Item = (&'a Item, &'a Choice)> {
        self.items().iter().zip(&solution.picks).map(|(item, &pick)| (item, &item.choices[pick]))
    }

    /// The plan with the fewest bytes.
    ///
    /// # Errors
    /// [`Error::Item`] if the constraints contradict each other.
    pub fn smallest(&self) -> Result<Solution, Error> {
        let bundles = bundles(self, 0.0)?;
        let solution = self.solution(&bundles, &vec![0; bundles.len()], 0.0);
        Ok(Solution { bound: solution.error, ..solution })
    }

    /// The plan with the least error within `budget`.
    ///
    /// # Errors
    /// [`Error::BudgetTooSmall`] or [`Error::TrafficTooSmall`] with the least that would do, and [`Error::Item`] if
    /// the constraints contradict each other.
    pub fn solve(&self, budget: Budget, solver: Solver) -> Result<Solution, Error> {
        let free = self.solve_priced(budget.bytes, solver, 0.0)?;
        let Some(cap) = budget.traffic.filter(|&cap| free.traffic > cap) else { return Ok(free) };
        let scale = self.smallest()?.error.abs().max(f64::MIN_POSITIVE) / free.traffic as f64;
        let mut cheap = scale * 1e-12;
        let mut dear = scale * 1e9;
        let mut fitting = self.solve_priced(budget.bytes, solver, dear)?;
        if fitting.traffic > cap {
            return Err(Error::TrafficTooSmall { cap, smallest: fitting.traffic });
        }
        let mut bound = free.bound;
        for _ in 0..PRICE_STEPS {
            let price = cheap.sqrt() * dear.sqrt();
            let solution = self.solve_priced(budget.bytes, solver, price)?;
            bound = bound.max(solution.bound - price * cap as f64);
            if solution.traffic > cap {
                cheap = price;
                continue;
            }
            dear = price;
            if solution.error < fitting.error {
                fitting = solution;
            }
        }
        Ok(Solution { bound, ..fitting })
    }

    fn solve_priced(&self, budget: u64, solver: Solver, traffic_price: f64) -> Result<Solution, Error> {
        let bundles = bundles(self, traffic_price)?;
        let points = points(&bundles);
        let smallest = points.iter().map(|front| front[0].bytes).sum();
        if smallest > budget {
            return Err(Error::BudgetTooSmall { budget, smallest });
        }
        let (greedy, relaxation) = knapsack::greedy(&points, budget);
        let Picked { picks, bound } = match (solver, relaxation) {
            (Solver::Exact, Some(relaxation)) => search(&points, budget, &relaxation, greedy.picks),
            _ => greedy,
        };
        Ok(self.solution(&bundles, &picks, bound))
    }

    /// Bytes and error of optimal plans, from the smallest to the best: the lower convex hull of all allowed plans.
    /// [`solve`](Self::solve) at one of those sizes gives the plan.
    ///
    /// # Errors
    /// [`Error::Item`] if the constraints contradict each other.
    pub fn frontier(&self) -> Result<Vec<(u64, f64)>, Error> {
        let points = points(&bundles(self, 0.0)?);
        // Summed from the best plan down, so that small errors are not lost beside large ones.
        let best: Vec<_> = points.iter().map(|front| front.len() - 1).collect();
        let mut at = knapsack::total(&points, &best);
        let mut frontier = vec![(at.bytes, at.error)];
        for step in knapsack::steps(&points).iter().rev() {
            let [from, to] = [step.from, step.to].map(|pick| points[step.item][pick]);
            at = Point { bytes: at.bytes - (to.bytes - from.bytes), error: at.error + (from.error - to.error) };
            frontier.push((at.bytes, at.error));
        }
        frontier.reverse();
        Ok(frontier)
    }

    fn solution(&self, bundles: &[Bundle], bundle_picks: &[usize], bound: f64) -> Solution {
        let mut picks = vec![0; self.items().len()];
        for (bundle, &pick) in bundles.iter().zip(bundle_picks) {
            for (&item, &pick) in bundle.members.iter().zip(&bundle.combinations[pick].picks) {
                picks[item] = pick;
            }
        }
        let chosen = self.items().iter().zip(&picks).map(|(item, &pick)| item.choices[pick]);
        Solution {
            bytes: chosen.clone().map(|choice| choice.bytes).sum(),
            error: chosen.clone().map(|choice| choice.error).sum(),
            traffic: chosen.map(|choice| choice.traffic).sum(),
            bound,
            picks,
        }
    }
}

fn points(bundles: &[Bundle]) -> Vec<Vec<Point>> {
    bundles.iter().map(|bundle| bundle.combinations.iter().map(|combination| combination.point).collect()).collect()
}
