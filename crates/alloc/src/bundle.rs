//! Items that orderings or ties connect become one bundle, whose choices are their allowed combinations.

use std::collections::BTreeMap;

use crate::Error;
use crate::knapsack::{Point, pareto};
use crate::problem::{Link, Problem};

const MAX_COMBINATIONS: usize = 200_000;

pub(crate) struct Bundle {
    pub members: Vec<usize>,
    /// A Pareto front, each point with one pick per member.
    pub combinations: Vec<(Point, Vec<usize>)>,
}

/// `traffic_price` is the error charged for each byte of traffic.
pub(crate) fn bundles(problem: &Problem, traffic_price: f64) -> Result<Vec<Bundle>, Error> {
    let mut links_of = vec![Vec::new(); problem.items().len()];
    for link in &problem.links {
        link.items.iter().for_each(|&item| links_of[item].push(link));
    }
    let mut place = vec![None; links_of.len()];
    let mut bundles = Vec::new();
    for first in 0..links_of.len() {
        if place[first].is_some() {
            continue;
        }
        let (mut members, mut visited) = (vec![first], 0);
        place[first] = Some(0);
        while let Some(&member) = members.get(visited) {
            for other in links_of[member].iter().flat_map(|link| link.items) {
                place[other].get_or_insert_with(|| {
                    members.push(other);
                    members.len() - 1
                });
            }
            visited += 1;
        }
        let place = |item: usize| place[item].expect("every member has a place");
        bundles.push(Bundle { combinations: combine(problem, &members, &links_of, place, traffic_price)?, members });
    }
    Ok(bundles)
}

/// Adds one member at a time. Partial combinations compete when they look alike to the members still to come.
fn combine(
    problem: &Problem,
    members: &[usize],
    links_of: &[Vec<&Link>],
    place: impl Fn(usize) -> usize,
    traffic_price: f64,
) -> Result<Vec<(Point, Vec<usize>)>, Error> {
    let mut combinations = vec![(Point::default(), Vec::new())];
    for (index, &member) in members.iter().enumerate() {
        let settled = |link: &Link| link.items.iter().all(|&item| place(item) <= index);
        let open = members[..=index].iter().flat_map(|&item| links_of[item].iter().map(move |link| (item, *link)));
        let open: Vec<_> = open.filter(|(_, link)| !settled(link)).collect();
        let mut alike: BTreeMap<Vec<_>, Vec<_>> = BTreeMap::new();
        for (point, picks) in &combinations {
            for pick in problem.allowed(member) {
                let picks = [picks.as_slice(), &[pick]].concat();
                let chosen = |item: usize| &problem.items()[item].choices[picks[place(item)]];
                if links_of[member].iter().all(|link| !settled(link) || link.holds(link.items.map(chosen))) {
                    let choice = chosen(member);
                    let error = point.error + choice.error + traffic_price * choice.traffic as f64;
                    let look = open.iter().map(|&(item, link)| link.sees(chosen(item))).collect();
                    alike.entry(look).or_default().push((Point { bytes: point.bytes + choice.bytes, error }, picks));
                }
            }
        }
        alike.values_mut().for_each(|rivals| pareto(rivals, |combination| combination.0));
        combinations = alike.into_values().flatten().collect();
        if combinations.is_empty() {
            return Err(problem.conflict(member));
        }
        if combinations.len() > MAX_COMBINATIONS {
            let cause = format!("its orderings and ties allow more than the limit of {MAX_COMBINATIONS} combinations");
            return Err(Error::Item { item: problem.items()[member].name.clone(), cause });
        }
    }
    Ok(combinations)
}
