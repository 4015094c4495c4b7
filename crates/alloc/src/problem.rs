use serde::Serialize;

use crate::Error;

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

#[derive(Clone, Debug)]
struct Limit {
    value: usize,
    reason: String,
}

impl Limit {
    fn new(value: usize, reason: &str) -> Self {
        Self { value, reason: reason.to_owned() }
    }
}

/// What is asked of one item.
#[derive(Clone, Debug, Default)]
struct Limits {
    floor: Option<Limit>,
    bits: Option<Limit>,
    group: Option<Limit>,
}

impl Limits {
    fn stated(&self) -> Vec<String> {
        let floor = self.floor.as_ref().map(|Limit { value, reason }| format!("at least {value} bits ({reason})"));
        let bits = self.bits.as_ref().map(|Limit { value, reason }| format!("exactly {value} bits ({reason})"));
        let group = self.group.as_ref().map(|Limit { value, reason }| format!("group {value} ({reason})"));
        [floor, bits, group].into_iter().flatten().collect()
    }
}

/// Among the `choices` with these `bits`, the largest group up to `wanted`, or else the smallest.
fn nearest_group(choices: &[Choice], bits: usize, wanted: usize) -> Option<usize> {
    let groups = || choices.iter().filter(|choice| choice.bits == bits).map(|choice| choice.group);
    groups().filter(|&group| group <= wanted).max().or_else(|| groups().min())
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

    /// Gives `item` at least `bits` bits, unless it has only one choice. The highest floor holds.
    pub fn floor(&mut self, item: usize, bits: usize, reason: &str) {
        if self.limits[item].floor.as_ref().is_none_or(|floor| bits > floor.value) {
            self.limits[item].floor = Some(Limit::new(bits, reason));
        }
    }

    /// Gives `item` exactly `bits` bits, unless it has only one choice. The last pin holds.
    pub fn pin_bits(&mut self, item: usize, bits: usize, reason: &str) {
        self.limits[item].bits = Some(Limit::new(bits, reason));
    }

    /// Gives `item` this group, or else its largest smaller one, or else its smallest. The last pin holds.
    pub fn pin_group(&mut self, item: usize, group: usize, reason: &str) {
        self.limits[item].group = Some(Limit::new(group, reason));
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
        let choices = &self.items[item].choices;
        if choices.len() == 1 {
            return None;
        }
        let Limits { floor, bits, group } = &self.limits[item];
        let floor = floor.as_ref().filter(|floor| choice.bits < floor.value);
        let bits = bits.as_ref().filter(|bits| choice.bits != bits.value);
        let group =
            group.as_ref().filter(|group| nearest_group(choices, choice.bits, group.value) != Some(choice.group));
        floor.or(bits).or(group).map(|limit| limit.reason.as_str())
    }

    pub(crate) fn allowed(&self, item: usize) -> impl Iterator<Item = usize> {
        let choices = self.items[item].choices.iter().enumerate();
        choices.filter(move |(_, choice)| self.objection(item, choice).is_none()).map(|(pick, _)| pick)
    }

    pub(crate) fn conflict(&self, item: usize) -> Error {
        let mut demands = self.limits[item].stated();
        for link in self.links.iter().filter(|link| link.items.contains(&item)) {
            let [first, second] = link.items.map(|item| &self.items[item].name);
            let relation = if link.tie { "tied to" } else { "at least" };
            let mut demand = format!("{first} {relation} {second} ({})", link.reason);
            let other = if link.items[0] == item { link.items[1] } else { link.items[0] };
            for limit in self.limits[other].stated() {
                demand += &format!(", {} having {limit}", self.items[other].name);
            }
            demands.push(demand);
        }
        let cause = format!("no choice meets all of: {}", demands.join("; "));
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
            for item in link.items {
                reasons[item].get_or_insert(&link.reason);
            }
        }
        reasons
    }
}
