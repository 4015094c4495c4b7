//! The multiple-choice knapsack: its relaxation and the greedy, both along convex hulls.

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
pub(crate) fn slope(from: Point, to: Point) -> f64 {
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
        for &[from, to] in lower_hull(points).array_windows() {
            steps.push(Step { item, from, to, slope: slope(points[from], points[to]) });
        }
    }
    steps.sort_by(|a, b| b.slope.total_cmp(&a.slope));
    steps
}

fn lower_hull(points: &[Point]) -> Vec<usize> {
    let mut hull = vec![0];
    for next in 1..points.len() {
        while let [.., a, b] = hull[..]
            && slope(points[a], points[b]) < slope(points[b], points[next])
        {
            hull.pop();
        }
        hull.push(next);
    }
    hull
}

/// One pick per item.
pub(crate) struct Picked {
    pub picks: Vec<usize>,
    /// An error that no plan can go below.
    pub bound: f64,
}

/// The optimum if one item could be taken in part.
pub(crate) struct Relaxation {
    /// Its picks, without that part.
    pub base: Vec<usize>,
    /// That item's slope.
    pub price: f64,
    pub error: f64,
}

/// The greedy's plan, and the relaxation unless every step fits. The smallest plan must fit.
pub(crate) fn greedy(items: &[Vec<Point>], budget: u64) -> (Picked, Option<Relaxation>) {
    let mut picks = vec![0; items.len()];
    let mut spare = budget - total(items, &picks).bytes;
    let mut relaxation = None;
    for Step { item, from, to, slope } in steps(items) {
        let bytes = items[item][to].bytes - items[item][from].bytes;
        if picks[item] == from && bytes <= spare {
            picks[item] = to;
            spare -= bytes;
        } else if relaxation.is_none() {
            let error = total(items, &picks).error - slope * spare as f64;
            relaxation = Some(Relaxation { base: picks.clone(), price: slope, error });
        }
    }
    // Choices off the hulls use up what the hulls left.
    for (points, pick) in items.iter().zip(&mut picks) {
        let room = points[*pick].bytes + spare;
        *pick = points.partition_point(|point| point.bytes <= room) - 1;
        spare = room - points[*pick].bytes;
    }
    let bound = relaxation.as_ref().map_or_else(|| total(items, &picks).error, |relaxation| relaxation.error);
    (Picked { picks, bound }, relaxation)
}
