//! The exact search: dynamic programming outward from the relaxed optimum.

use crate::knapsack::{Picked, Point, Relaxation, pareto, slope, total};

/// The search keeps this many partial plans, and stops after trying this many. Past either, the bound says so.
const MAX_STATES: usize = 8192;
const MAX_WORK: usize = 4_000_000;
const TOLERANCE: f64 = 1e-9;

/// An index into the list of changes, or `UNCHANGED`.
type History = u32;
const UNCHANGED: History = History::MAX;

/// A pick that differs from the relaxation's.
struct Change {
    earlier: History,
    item: usize,
    pick: usize,
}

/// A plan in which the items so far have been decided, and the others are as in the relaxation.
#[derive(Clone, Copy)]
struct State {
    point: Point,
    history: History,
    /// That of the latest item.
    pick: usize,
    /// An error that no plan made from this one can go below.
    bound: f64,
}

/// The most error that an added byte removes, and the least that a removed byte adds.
#[derive(Clone, Copy)]
struct Slopes {
    up: f64,
    down: f64,
}

impl Slopes {
    const NONE: Self = Self { up: 0.0, down: f64::INFINITY };

    fn around(points: &[Point], pick: usize) -> Self {
        let at = points[pick];
        let up = points[pick + 1..].iter().map(|&to| slope(at, to)).fold(Self::NONE.up, f64::max);
        let down = points[..pick].iter().map(|&from| slope(from, at)).fold(Self::NONE.down, f64::min);
        Self { up, down }
    }

    fn distance_from(self, price: f64) -> f64 {
        (price - self.up).min(self.down - price)
    }
}

/// The items in the order of the search, each with the best slopes among those after it. Items whose own slopes are
/// nearest to the price come first, so the bound on the rest soon rules everything out.
fn search_order(items: &[Vec<Point>], Relaxation { base, price, .. }: &Relaxation) -> Vec<(usize, Slopes)> {
    let mut order: Vec<_> = (0..items.len()).map(|item| (item, Slopes::around(&items[item], base[item]))).collect();
    order.sort_by(|(_, a), (_, b)| a.distance_from(*price).total_cmp(&b.distance_from(*price)));
    let mut later = Slopes::NONE;
    for (_, slopes) in order.iter_mut().rev() {
        let own = std::mem::replace(slopes, later);
        later = Slopes { up: later.up.max(own.up), down: later.down.min(own.down) };
    }
    order
}

/// Improves on the `greedy` picks.
pub(crate) fn search(items: &[Vec<Point>], budget: u64, relaxation: &Relaxation, greedy: Vec<usize>) -> Picked {
    let start = State { point: total(items, &relaxation.base), history: UNCHANGED, pick: 0, bound: relaxation.error };
    let mut search = Search {
        budget,
        relaxation,
        states: vec![start],
        changes: Vec::new(),
        best_error: total(items, &greedy).error,
        best_history: None,
        abandoned_bound: f64::INFINITY,
        work: 0,
    };
    for (item, later) in search_order(items, relaxation) {
        search.branch(&items[item], relaxation.base[item], later);
        search.prune();
        search.record(item);
        if search.states.is_empty() || search.work > MAX_WORK {
            break;
        }
    }
    Picked { picks: search.best_picks().unwrap_or(greedy), bound: search.bound() }
}

struct Search<'a> {
    budget: u64,
    relaxation: &'a Relaxation,
    states: Vec<State>,
    changes: Vec<Change>,
    best_error: f64,
    /// `None` while the greedy's plan is the best.
    best_history: Option<History>,
    /// The least bound among the states that were dropped for lack of room.
    abandoned_bound: f64,
    work: usize,
}

impl Search<'_> {
    /// Tries each of an item's `points` in each state, and keeps what could still beat the best plan.
    fn branch(&mut self, points: &[Point], base_pick: usize, later: Slopes) {
        let from = points[base_pick];
        let cutoff = self.best_error - TOLERANCE * self.best_error.abs();
        let mut next = Vec::new();
        for (pick, to) in points.iter().enumerate() {
            let added_error = to.error - from.error;
            let added_bytes = to.bytes as f64 - from.bytes as f64;
            if self.relaxation.error + added_error + self.relaxation.price * added_bytes >= cutoff {
                continue;
            }
            self.work += self.states.len();
            for state in &self.states {
                let point =
                    Point { bytes: state.point.bytes + to.bytes - from.bytes, error: state.point.error + added_error };
                let spare = self.budget as f64 - point.bytes as f64;
                let bound = point.error - spare * if spare >= 0.0 { later.up } else { later.down };
                if bound < cutoff {
                    next.push(State { point, history: state.history, pick, bound });
                }
            }
        }
        self.states = next;
    }

    fn prune(&mut self) {
        pareto(&mut self.states, |state| state.point);
        if self.states.len() > MAX_STATES {
            let mut bounds: Vec<f64> = self.states.iter().map(|state| state.bound).collect();
            let (_, &mut limit, _) = bounds.select_nth_unstable_by(MAX_STATES, f64::total_cmp);
            self.states.retain(|state| state.bound < limit);
            self.abandoned_bound = self.abandoned_bound.min(limit);
        }
    }

    /// Writes down each state's pick for `item`, and any state that is the best plan so far.
    fn record(&mut self, item: usize) {
        for state in &mut self.states {
            if state.pick != self.relaxation.base[item] {
                self.changes.push(Change { earlier: state.history, item, pick: state.pick });
                state.history = self.changes.len() as History - 1;
            }
            if state.point.bytes <= self.budget && state.point.error < self.best_error {
                self.best_error = state.point.error;
                self.best_history = Some(state.history);
            }
        }
    }

    fn best_picks(&self) -> Option<Vec<usize>> {
        let mut history = self.best_history?;
        let mut picks = self.relaxation.base.clone();
        while history != UNCHANGED {
            let change = &self.changes[history as usize];
            picks[change.item] = change.pick;
            history = change.earlier;
        }
        Some(picks)
    }

    fn bound(&self) -> f64 {
        let unexplored = self.states.iter().map(|state| state.bound).fold(self.abandoned_bound, f64::min);
        unexplored.min(self.best_error).max(self.relaxation.error)
    }
}
