use serde::Serialize;

use crate::Error;
use crate::bundle::{Bundle, bundles};
use crate::knapsack::{self, Point};

/// The [`Choice::bits`] of a tensor left in float. Its group is 0.
pub const FLOAT_BITS: usize = 16;

/// One way to store an item.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Choice {
    /// What floors and orderings compare.
    pub bits: usize,
    /// With `bits`, what pins and ties compare.
    pub group: usize,
    /// The size.
    pub bytes: u64,
    /// The cost to minimise, in any unit that adds up over items.
    pub error: f64,
    /// The second budget's measure, such as the bytes that decoding one token reads.
    pub traffic: u64,
}

impl Choice {
    /// A choice without traffic.
    pub fn new(bits: usize, group: usize, bytes: u64, error: f64) -> Self {
        Self { bits, group, bytes, error, traffic: 0 }
    }
}

/// Something that takes exactly one of its choices.
#[derive(Clone, Debug, Serialize)]
pub struct Item {
    /// For messages, and for a policy's name patterns.
    pub name: String,
    /// For a policy's roles.
    pub role: String,
    /// For a policy's layer ranges. A policy's orderings and ties hold within a layer.
    pub layer: Option<usize>,
    /// The choices, in any order.
    pub choices: Vec<Choice>,
}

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

/// The result of [`Problem::pinned`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pinned {
    /// Whether the bits are.
    pub bits: bool,
    /// Whether the group is.
    pub group: bool,
}

/// A tie between two items, or an ordering with the higher first.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    pub items: [usize; 2],
    tie: bool,
    reason: String,
}

impl Link {
    pub fn sees(&self, choice: &Choice) -> (usize, usize) {
        (choice.bits, if self.tie { choice.group } else { 0 })
    }

    pub fn holds(&self, [first, second]: [&Choice; 2]) -> bool {
        if self.tie { self.sees(first) == self.sees(second) } else { first.bits >= second.bits }
    }
}

/// What may be asked of one item, each with its reason.
#[derive(Clone, Debug, Default)]
struct Limits {
    floor: Option<(usize, String)>,
    bits: Option<(usize, String)>,
    group: Option<(usize, String)>,
}

impl Limits {
    fn stated(&self) -> impl Iterator<Item = String> {
        let limits = [("at least", &self.floor, " bits"), ("exactly", &self.bits, " bits"), ("group", &self.group, "")];
        limits.into_iter().filter_map(|(what, limit, unit)| {
            limit.as_ref().map(|(value, reason)| format!("{what} {value}{unit} ({reason})"))
        })
    }
}

/// Items and the constraints on them. Items are named by their index, and a wrong index panics.
///
/// Constraints pass over an item with a single choice, since it has no say.
#[derive(Clone, Debug)]
pub struct Problem {
    items: Vec<Item>,
    limits: Vec<Limits>,
    pub(crate) links: Vec<Link>,
}

impl Problem {
    /// A problem without constraints.
    ///
    /// # Errors
    /// [`Error::Item`] if an item has no choice, or an error that is not finite.
    pub fn new(items: Vec<Item>) -> Result<Self, Error> {
        let unusable =
            |item: &&Item| item.choices.is_empty() || item.choices.iter().any(|choice| !choice.error.is_finite());
        if let Some(item) = items.iter().find(unusable) {
            return Err(Error::Item { item: item.name.clone(), cause: "it needs choices with finite errors".into() });
        }
        Ok(Self { limits: vec![Limits::default(); items.len()], items, links: Vec::new() })
    }

    /// The items.
    pub fn items(&self) -> &[Item] {
        &self.items
    }

    /// The index of the first item of this name.
    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.items.iter().position(|item| item.name == name)
    }

    /// Each item with the choice that a solution of this problem gives it.
    pub fn chosen<'a>(&'a self, solution: &'a Solution) -> impl Iterator<Item = (&'a Item, &'a Choice)> {
        self.items.iter().zip(&solution.picks).map(|(item, &pick)| (item, &item.choices[pick]))
    }

    /// Gives `item` at least `bits` bits, unless it has only one choice. The highest floor holds.
    pub fn floor(&mut self, item: usize, bits: usize, reason: &str) {
        if self.limits[item].floor.as_ref().is_none_or(|(floor, _)| bits > *floor) {
            self.limits[item].floor = Some((bits, reason.to_owned()));
        }
    }

    /// Gives `item` exactly `bits` bits, unless it has only one choice. The last pin holds.
    pub fn pin_bits(&mut self, item: usize, bits: usize, reason: &str) {
        self.limits[item].bits = Some((bits, reason.to_owned()));
    }

    /// Gives `item` this group, or else its largest smaller one, or else its smallest. The last pin holds.
    pub fn pin_group(&mut self, item: usize, group: usize, reason: &str) {
        self.limits[item].group = Some((group, reason.to_owned()));
    }

    /// What is pinned for the item.
    pub fn pinned(&self, item: usize) -> Pinned {
        Pinned { bits: self.limits[item].bits.is_some(), group: self.limits[item].group.is_some() }
    }

    /// Gives `higher` at least the bits of `lower`.
    pub fn order(&mut self, higher: usize, lower: usize, reason: &str) {
        self.link([higher, lower], false, reason);
    }

    /// Gives two items the same bits and group.
    pub fn tie(&mut self, first: usize, second: usize, reason: &str) {
        self.link([first, second], true, reason);
    }

    fn link(&mut self, items: [usize; 2], tie: bool, reason: &str) {
        if items[0] != items[1] && items.iter().all(|&item| self.items[item].choices.len() > 1) {
            self.links.push(Link { items, tie, reason: reason.to_owned() });
        }
    }

    /// The reason of a floor or pin that rules this choice out.
    fn objection(&self, item: usize, choice: &Choice) -> Option<&str> {
        let (limits, choices) = (&self.limits[item], &self.items[item].choices);
        let same_bits = choices.iter().filter(|other| other.bits == choice.bits).map(|other| other.group);
        let nearest = |group| same_bits.clone().filter(|&other| other <= group).max().or(same_bits.clone().min());
        let broken = [
            limits.floor.as_ref().filter(|(floor, _)| choice.bits < *floor),
            limits.bits.as_ref().filter(|(bits, _)| choice.bits != *bits),
            limits.group.as_ref().filter(|(group, _)| nearest(*group) != Some(choice.group)),
        ];
        broken.into_iter().flatten().next().filter(|_| choices.len() > 1).map(|(_, reason)| reason.as_str())
    }

    pub(crate) fn allowed(&self, item: usize) -> impl Iterator<Item = usize> {
        let choices = self.items[item].choices.iter().enumerate();
        choices.filter(move |(_, choice)| self.objection(item, choice).is_none()).map(|(pick, _)| pick)
    }

    pub(crate) fn conflict(&self, item: usize) -> Error {
        let links = self.links.iter().filter(|link| link.items.contains(&item)).map(|link| {
            let [first, second] = link.items.map(|item| &self.items[item].name);
            let other = link.items[usize::from(link.items[0] == item)];
            let theirs =
                self.limits[other].stated().map(|limit| format!(", {} having {limit}", self.items[other].name));
            let relation = if link.tie { "tied to" } else { "at least" };
            format!("{first} {relation} {second} ({}){}", link.reason, theirs.collect::<String>())
        });
        let limits = self.limits[item].stated();
        let cause = format!("no choice meets all of: {}", limits.chain(links).collect::<Vec<_>>().join("; "));
        Error::Item { item: self.items[item].name.clone(), cause }
    }

    /// For each item, the reason of a constraint on it that `picks` would break.
    ///
    /// # Panics
    /// Unless `picks` holds one of each item's choices.
    pub fn violations(&self, picks: &[usize]) -> Vec<Option<&str>> {
        let chosen = |item: usize| &self.items[item].choices[picks[item]];
        let mut reasons: Vec<_> = (0..self.items.len()).map(|item| self.objection(item, chosen(item))).collect();
        for link in self.links.iter().filter(|link| !link.holds(link.items.map(chosen))) {
            link.items.iter().for_each(|&item| _ = reasons[item].get_or_insert(&link.reason));
        }
        reasons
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
        let (mut cheap, mut dear) = (scale * 1e-12, scale * 1e9);
        let mut fitting = self.solve_priced(budget.bytes, solver, dear)?;
        if fitting.traffic > cap {
            return Err(Error::TrafficTooSmall { cap, smallest: fitting.traffic });
        }
        let mut bound = free.bound;
        for _ in 0..20 {
            let price = cheap.sqrt() * dear.sqrt();
            let solution = self.solve_priced(budget.bytes, solver, price)?;
            bound = bound.max(solution.bound - price * cap as f64);
            *(if solution.traffic > cap { &mut cheap } else { &mut dear }) = price;
            if solution.traffic <= cap && solution.error < fitting.error {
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
        let (picks, bound) = knapsack::solve(&points, budget, solver == Solver::Exact);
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
        let mut at = knapsack::total(&points, &points.iter().map(|front| front.len() - 1).collect::<Vec<_>>());
        let mut frontier = vec![(at.bytes, at.error)];
        for step in knapsack::steps(&points).iter().rev() {
            let (from, to) = (points[step.item][step.from], points[step.item][step.to]);
            at = Point { bytes: at.bytes - (to.bytes - from.bytes), error: at.error + (from.error - to.error) };
            frontier.push((at.bytes, at.error));
        }
        frontier.reverse();
        Ok(frontier)
    }

    fn solution(&self, bundles: &[Bundle], bundle_picks: &[usize], bound: f64) -> Solution {
        let mut picks = vec![0; self.items.len()];
        for (bundle, &pick) in bundles.iter().zip(bundle_picks) {
            bundle.members.iter().zip(&bundle.combinations[pick].1).for_each(|(&item, &pick)| picks[item] = pick);
        }
        let chosen = self.items.iter().zip(&picks).map(|(item, &pick)| item.choices[pick]);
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
    bundles.iter().map(|bundle| bundle.combinations.iter().map(|combination| combination.0).collect()).collect()
}
