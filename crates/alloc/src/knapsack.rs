//! The multiple-choice knapsack: the greedy along convex hulls, and an exact search around it.

/// The search keeps this many partial plans, and stops after trying this many. Past either, the bound says so.
const MAX_STATES: usize = 8192;
const MAX_WORK: usize = 4_000_000;
const TOLERANCE: f64 = 1e-9;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Point {
    pub bytes: u64,
    pub error: f64,
}

/// Keeps the entries that no other beats in both size and error, by rising size.
pub(crate) fn pareto<T>(entries: &mut Vec<T>, point: impl Fn(&T) -> Point) {
    entries.sort_by(|a, b| point(a).bytes.cmp(&point(b).bytes).then(point(a).error.total_cmp(&point(b).error)));
    let mut least = f64::INFINITY;
    entries.retain(|entry| {
        let better = point(entry).error < least;
        least = least.min(point(entry).error);
        better
    });
}

/// Error removed per byte added.
fn slope(from: Point, to: Point) -> f64 {
    (from.error - to.error) / (to.bytes as f64 - from.bytes as f64)
}

pub(crate) fn total(items: &[Vec<Point>], picks: &[usize]) -> Point {
    let add = |sum: Point, point: Point| Point { bytes: sum.bytes + point.bytes, error: sum.error + point.error };
    items.iter().zip(picks).map(|(points, &pick)| points[pick]).fold(Point::default(), add)
}

/// A move along one item's lower convex hull.
pub(crate) struct Step {
    pub item: usize,
    pub from: usize,
    pub to: usize,
    slope: f64,
}

/// Every item's hull steps, most rewarding first. Each item's points must be a Pareto front.
pub(crate) fn steps(items: &[Vec<Point>]) -> Vec<Step> {
    let mut steps = Vec::new();
    for (item, points) in items.iter().enumerate() {
        let mut hull = vec![0];
        for next in 1..points.len() {
            while let [.., a, b] = hull[..]
                && slope(points[a], points[b]) < slope(points[b], points[next])
            {
                hull.pop();
            }
            hull.push(next);
        }
        steps.extend(hull.windows(2).map(|w| Step {
            item,
            from: w[0],
            to: w[1],
            slope: slope(points[w[0]], points[w[1]]),
        }));
    }
    steps.sort_by(|a, b| b.slope.total_cmp(&a.slope));
    steps
}

/// The picks, and an error that no plan can go below. The smallest plan must fit.
pub(crate) fn solve(items: &[Vec<Point>], budget: u64, exact: bool) -> (Vec<usize>, f64) {
    let mut picks = vec![0; items.len()];
    let mut spare = budget - total(items, &picks).bytes;
    let mut relaxed = None;
    for Step { item, from, to, slope } in steps(items) {
        let bytes = items[item][to].bytes - items[item][from].bytes;
        if picks[item] == from && bytes <= spare {
            (picks[item], spare) = (to, spare - bytes);
        } else if relaxed.is_none() {
            relaxed = Some((picks.clone(), slope, total(items, &picks).error - slope * spare as f64));
        }
    }
    // Choices off the hulls use up what the hulls left.
    for (points, pick) in items.iter().zip(&mut picks) {
        let room = points[*pick].bytes + spare;
        *pick = points.partition_point(|point| point.bytes <= room) - 1;
        spare = room - points[*pick].bytes;
    }
    match relaxed {
        None => (picks.clone(), total(items, &picks).error),
        Some((_, _, bound)) if !exact => (picks, bound),
        Some((base, price, bound)) => search(items, budget, base, price, bound, picks),
    }
}

#[derive(Clone, Copy)]
struct State {
    point: Point,
    /// An index into the list of changes, or `NONE`.
    history: u32,
    pick: usize,
    bound: f64,
}

const NONE: u32 = u32::MAX;

/// Dynamic programming outward from `base`, the relaxed optimum without its fractional item. `price` is that item's
/// slope. Items whose own slopes are nearest to it come first, so the bound on the rest soon rules everything out.
fn search(
    items: &[Vec<Point>],
    budget: u64,
    mut base: Vec<usize>,
    price: f64,
    relaxed_bound: f64,
    greedy: Vec<usize>,
) -> (Vec<usize>, f64) {
    let mut order: Vec<(usize, f64, f64)> = (0..items.len())
        .map(|item| {
            let (points, at) = (&items[item], base[item]);
            let up = points[at + 1..].iter().map(|&to| slope(points[at], to)).fold(0.0, f64::max);
            let down = points[..at].iter().map(|&from| slope(from, points[at])).fold(f64::INFINITY, f64::min);
            (item, up, down)
        })
        .collect();
    let distance = |&(_, up, down): &(usize, f64, f64)| (price - up).min(down - price);
    order.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
    // The best slopes among the items after each one.
    let mut later = (0.0f64, f64::INFINITY);
    for (_, up, down) in order.iter_mut().rev() {
        (later, (*up, *down)) = ((later.0.max(*up), later.1.min(*down)), later);
    }

    let mut states = vec![State { point: total(items, &base), history: NONE, pick: 0, bound: relaxed_bound }];
    let mut changes: Vec<(u32, usize, usize)> = Vec::new();
    let (mut best, mut best_history) = (total(items, &greedy).error, None);
    let (mut abandoned, mut work) = (f64::INFINITY, 0);
    for (item, up, down) in order {
        let (at, cutoff) = (items[item][base[item]], best - TOLERANCE * best.abs());
        let mut next = Vec::new();
        for (pick, to) in items[item].iter().enumerate() {
            if relaxed_bound + (to.error - at.error) + price * (to.bytes as f64 - at.bytes as f64) >= cutoff {
                continue;
            }
            work += states.len();
            for state in &states {
                let point = Point {
                    bytes: state.point.bytes + to.bytes - at.bytes,
                    error: state.point.error + (to.error - at.error),
                };
                let spare = budget as f64 - point.bytes as f64;
                let bound = point.error - spare * if spare >= 0.0 { up } else { down };
                if bound < cutoff {
                    next.push(State { point, history: state.history, pick, bound });
                }
            }
        }
        pareto(&mut next, |state| state.point);
        if next.len() > MAX_STATES {
            let mut bounds: Vec<f64> = next.iter().map(|state| state.bound).collect();
            let limit = *bounds.select_nth_unstable_by(MAX_STATES, f64::total_cmp).1;
            next.retain(|state| state.bound < limit);
            abandoned = abandoned.min(limit);
        }
        for state in &mut next {
            if state.pick != base[item] {
                changes.push((state.history, item, state.pick));
                state.history = changes.len() as u32 - 1;
            }
            if state.point.bytes <= budget && state.point.error < best {
                (best, best_history) = (state.point.error, Some(state.history));
            }
        }
        states = next;
        if states.is_empty() || work > MAX_WORK {
            break;
        }
    }
    let bound = states.iter().map(|state| state.bound).fold(abandoned.min(best), f64::min).max(relaxed_bound);
    let Some(mut history) = best_history else { return (greedy, bound) };
    while history != NONE {
        let (earlier, item, pick) = changes[history as usize];
        (base[item], history) = (pick, earlier);
    }
    (base, bound)
}
