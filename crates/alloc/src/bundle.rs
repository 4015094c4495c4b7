//! Items that orderings or ties connect become one bundle, whose choices are their allowed combinations.

use std::collections::BTreeMap;

use crate::Error;
use crate::knapsack::{Point, pareto};
use crate::problem::{Link, Problem};

const MAX_COMBINATIONS: usize = 200_000;

pub(crate) struct Bundle {
    pub members: Vec<usize>,
    /// A Pareto front.
    pub combinations: Vec<Combination>,
}

#[derive(Default)]
pub(crate) struct Combination {
    pub point: Point,
    /// One pick per member.
    pub picks: Vec<usize>,
}

/// `traffic_price` is the error charged for each byte of traffic.
pub(crate) fn bundles(problem: &Problem, traffic_price: f64) -> Result<Vec<Bundle>, Error> {
    let mut bundler = Bundler::new(problem, traffic_price);
    let mut bundles = Vec::new();
    for first in 0..problem.items().len() {
        if bundler.places[first].is_none() {
            let members = bundler.gather(first);
            bundles.push(Bundle { combinations: bundler.combine(&members)?, members });
        }
    }
    Ok(bundles)
}

struct Bundler<'a> {
    problem: &'a Problem,
    traffic_price: f64,
    links_of: Vec<Vec<&'a Link>>,
    /// Each item's index among the members of its bundle, once it has one.
    places: Vec<Option<usize>>,
}

impl<'a> Bundler<'a> {
    fn new(problem: &'a Problem, traffic_price: f64) -> Self {
        let mut links_of = vec![Vec::new(); problem.items().len()];
        for link in &problem.links {
            for item in link.items {
                links_of[item].push(link);
            }
        }
        Self { problem, traffic_price, places: vec![None; links_of.len()], links_of }
    }

    /// Everything that links connect to `first`, nearest first.
    fn gather(&mut self, first: usize) -> Vec<usize> {
        let mut members = vec![first];
        self.places[first] = Some(0);
        let mut visited = 0;
        while let Some(&member) = members.get(visited) {
            for other in self.links_of[member].iter().flat_map(|link| link.items) {
                if self.places[other].is_none() {
                    self.places[other] = Some(members.len());
                    members.push(other);
                }
            }
            visited += 1;
        }
        members
    }

    fn place(&self, item: usize) -> usize {
        self.places[item].expect("every member has a place")
    }

    fn combine(&self, members: &[usize]) -> Result<Vec<Combination>, Error> {
        let mut combinations = vec![Combination::default()];
        for (index, &member) in members.iter().enumerate() {
            combinations = self.extend(&combinations, &members[..index], member);
            if combinations.is_empty() {
                return Err(self.problem.conflict(member));
            }
            if combinations.len() > MAX_COMBINATIONS {
                let cause =
                    format!("its orderings and ties allow more than the limit of {MAX_COMBINATIONS} combinations");
                return Err(Error::Item { item: self.problem.items()[member].name.clone(), cause });
            }
        }
        Ok(combinations)
    }

    /// Adds `member` to the combinations of the `earlier` ones. They compete when they look alike to those to come.
    fn extend(&self, combinations: &[Combination], earlier: &[usize], member: usize) -> Vec<Combination> {
        let is_settled = |link: &Link| link.items.iter().all(|&item| self.place(item) <= earlier.len());
        let mut open_ends = Vec::new();
        for &item in earlier.iter().chain([&member]) {
            let open = self.links_of[item].iter().filter(|link| !is_settled(link));
            open_ends.extend(open.map(|link| (item, link)));
        }
        let mut alike: BTreeMap<Vec<_>, Vec<_>> = BTreeMap::new();
        for Combination { point, picks } in combinations {
            for pick in self.problem.allowed(member) {
                let picks = [picks.as_slice(), &[pick]].concat();
                let chosen = |item: usize| &self.problem.items()[item].choices[picks[self.place(item)]];
                if self.links_of[member].iter().any(|link| is_settled(link) && !link.holds(link.items.map(chosen))) {
                    continue;
                }
                let choice = chosen(member);
                let error = point.error + choice.error + self.traffic_price * choice.traffic as f64;
                let point = Point { bytes: point.bytes + choice.bytes, error };
                let look = open_ends.iter().map(|&(item, link)| link.sees(chosen(item))).collect();
                alike.entry(look).or_default().push(Combination { point, picks });
            }
        }
        for rivals in alike.values_mut() {
            pareto(rivals, |combination| combination.point);
        }
        alike.into_values().flatten().collect()
    }
}
