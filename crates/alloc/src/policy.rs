use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use globset::{GlobBuilder, GlobMatcher};
use serde::Deserialize;

use crate::{Error, Item, Pinned, Problem};

const VERSION: u32 = 1;
const MAX_BYTES: usize = 1 << 20;

/// Constraints stated in TOML by role, name pattern and layer range.
///
/// An item is selected if it meets each of `roles`, `names` and `layers` that is given, so with none, all are. Roles
/// are compared with [`Item::role`], and names are shell patterns (`*`, `?`, `[0-3]`, `{a,b}`) on [`Item::name`].
///
/// ```
/// let policy = quantloom_alloc::Policy::parse("mine", r#"
///     version = 1
///
///     [[rule]]                    # a later pin replaces an earlier one; the highest floor holds
///     roles = ["expert_down"]
///     layers = [-2, -1]           # first and last, counted from the end if negative
///     min_bits = 4
///
///     [[rule]]
///     names = ["*.layers.0.*"]
///     bits = 8                    # 16 leaves a tensor in float
///     group = 64
///
///     [[order]]                   # within each layer
///     higher = { roles = ["expert_down"] }
///     lower = { roles = ["expert_gate", "expert_up"] }
///
///     [[tie]]                     # within each layer
///     roles = ["expert_gate", "expert_up"]
/// "#)?;
/// assert!(policy.roles().any(|role| role == "expert_up"));
/// # Ok::<(), quantloom_alloc::Error>(())
/// ```
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    #[serde(skip)]
    name: String,
    version: u32,
    #[serde(default)]
    rule: Vec<Rule>,
    #[serde(default)]
    order: Vec<Order>,
    #[serde(default)]
    tie: Vec<Selector>,
}

/// The first layer and the last. Read as a tuple, a longer list would lose its other entries unseen.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Vec<i64>")]
struct Layers {
    first: i64,
    last: i64,
}

impl TryFrom<Vec<i64>> for Layers {
    type Error = &'static str;

    fn try_from(list: Vec<i64>) -> Result<Self, Self::Error> {
        let [first, last] = list.try_into().map_err(|_| "layers must be two numbers: the first and the last")?;
        Ok(Self { first, last })
    }
}

/// Each field that is given must match.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Selector {
    roles: Option<Vec<String>>,
    names: Option<Vec<String>>,
    layers: Option<Layers>,
}

/// serde cannot both flatten a [`Selector`] and refuse misspelt fields.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    roles: Option<Vec<String>>,
    names: Option<Vec<String>>,
    layers: Option<Layers>,
    bits: Option<usize>,
    group: Option<usize>,
    min_bits: Option<usize>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Order {
    higher: Selector,
    lower: Selector,
}

impl Policy {
    /// Parses a policy. `name` stands for it in messages.
    ///
    /// # Errors
    /// [`Error::Policy`] for malformed TOML, an unknown field or version, a rule that asks for nothing, or more
    /// than 1 MiB of text.
    pub fn parse(name: &str, text: &str) -> Result<Self, Error> {
        let invalid = |cause: String| Error::Policy(format!("policy {name}: {cause}"));
        if text.len() > MAX_BYTES {
            return Err(invalid("it passes the limit of 1 MiB".into()));
        }
        let policy: Self = toml::from_str(text).map_err(|error| invalid(error.to_string()))?;
        if policy.version != VERSION {
            return Err(invalid(format!(
                "it has version {}, and this release reads version {VERSION}",
                policy.version
            )));
        }
        match policy.rule.iter().position(|rule| rule.bits.or(rule.group).or(rule.min_bits).is_none()) {
            Some(index) => Err(invalid(format!("rule {} sets none of bits, group and min_bits", index + 1))),
            None => Ok(Self { name: name.to_owned(), ..policy }),
        }
    }

    /// The name given to [`parse`](Self::parse).
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Every role that the policy names, so that a caller can refuse those that it does not know.
    pub fn roles(&self) -> impl Iterator<Item = &str> {
        let selectors = self.order.iter().flat_map(|order| [&order.higher, &order.lower]).chain(&self.tie);
        let lists = self.rule.iter().map(|rule| &rule.roles).chain(selectors.map(|selector| &selector.roles));
        lists.flatten().flatten().map(String::as_str)
    }

    /// The bits and group of each pin, so that a caller can refuse those that it does not know.
    pub fn pins(&self) -> impl Iterator<Item = (Option<usize>, Option<usize>)> {
        self.rule.iter().map(|rule| (rule.bits, rule.group))
    }

    /// Adds the policy's constraints to `problem`, and returns the names of those that found nothing to apply to. That
    /// is no error, since one policy can serve models with and without some role.
    ///
    /// # Errors
    /// [`Error::Policy`] if a name pattern is malformed or matches no item, or a layer range holds no layer.
    pub fn constrain(&self, problem: &mut Problem) -> Result<Vec<String>, Error> {
        self.apply(problem, false)
    }

    /// [`constrain`](Self::constrain), but leaving alone what is already pinned: for defaults that yield to a user.
    ///
    /// # Errors
    /// As `constrain`.
    pub fn constrain_unpinned(&self, problem: &mut Problem) -> Result<Vec<String>, Error> {
        self.apply(problem, true)
    }

    fn apply(&self, problem: &mut Problem, yielding: bool) -> Result<Vec<String>, Error> {
        let free = Pinned { bits: false, group: false };
        let spared =
            (0..problem.items().len()).map(|item| if yielding { problem.pinned(item) } else { free }).collect();
        let mut constrainer = Constrainer { problem, spared };
        let mut idle = Vec::new();
        for (number, rule) in (1..).zip(&self.rule) {
            let reason = format!("policy {}, rule {number}", self.name);
            if !constrainer.rule(rule, &reason)? {
                idle.push(reason);
            }
        }
        for (number, order) in (1..).zip(&self.order) {
            let reason = format!("policy {}, order {number}", self.name);
            if !constrainer.order(order, &reason)? {
                idle.push(reason);
            }
        }
        for (number, selector) in (1..).zip(&self.tie) {
            let reason = format!("policy {}, tie {number}", self.name);
            if !constrainer.tie(selector, &reason)? {
                idle.push(reason);
            }
        }
        Ok(idle)
    }
}

/// Adds constraints to a problem. Each kind's method says whether it found anything to apply to.
struct Constrainer<'a> {
    problem: &'a mut Problem,
    /// For each item, the earlier pins that the policy yields to.
    spared: Vec<Pinned>,
}

impl Constrainer<'_> {
    fn select(&self, selector: &Selector, reason: &str) -> Result<Vec<usize>, Error> {
        let mut items =
            selector.select(self.problem.items()).map_err(|cause| Error::Policy(format!("{reason}: {cause}")))?;
        items.retain(|&item| !self.spared[item].bits);
        Ok(items)
    }

    fn by_layer(&self, items: Vec<usize>) -> BTreeMap<Option<usize>, Vec<usize>> {
        let mut layers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for item in items {
            layers.entry(self.problem.items()[item].layer).or_default().push(item);
        }
        layers
    }

    fn rule(&mut self, rule: &Rule, reason: &str) -> Result<bool, Error> {
        let selector = Selector { roles: rule.roles.clone(), names: rule.names.clone(), layers: rule.layers };
        let items = self.select(&selector, reason)?;
        for &item in &items {
            if let Some(bits) = rule.min_bits {
                self.problem.floor(item, bits, reason);
            }
            if let Some(bits) = rule.bits {
                self.problem.pin_bits(item, bits, reason);
            }
            if let Some(group) = rule.group {
                self.problem.pin_group(item, group, reason);
            }
        }
        Ok(!items.is_empty())
    }

    fn order(&mut self, order: &Order, reason: &str) -> Result<bool, Error> {
        let links_before = self.problem.links.len();
        let lower = self.by_layer(self.select(&order.lower, reason)?);
        for high in self.select(&order.higher, reason)? {
            let layer = self.problem.items()[high].layer;
            for &low in lower.get(&layer).into_iter().flatten() {
                self.problem.order(high, low, reason);
            }
        }
        Ok(self.problem.links.len() > links_before)
    }

    fn tie(&mut self, selector: &Selector, reason: &str) -> Result<bool, Error> {
        let links_before = self.problem.links.len();
        let mut tied = self.select(selector, reason)?;
        tied.retain(|&item| !self.spared[item].group);
        for items in self.by_layer(tied).values() {
            for &[first, second] in items.array_windows() {
                self.problem.tie(first, second, reason);
            }
        }
        Ok(self.problem.links.len() > links_before)
    }
}

impl Selector {
    fn select(&self, items: &[Item]) -> Result<Vec<usize>, String> {
        let matchers = self.names.iter().flatten().map(|pattern| matcher(pattern, items));
        let matchers = matchers.collect::<Result<Vec<_>, _>>()?;
        let layers = self.layers.map(|layers| layers.among(items)).transpose()?;
        let is_selected = |item: &Item| {
            let is_its_role = |role: &String| role.trim().eq_ignore_ascii_case(&item.role);
            let is_its_name = |matcher: &GlobMatcher| matcher.is_match(&item.name);
            let has_its_layer =
                |range: &RangeInclusive<i64>| item.layer.is_some_and(|layer| range.contains(&(layer as i64)));
            self.roles.as_ref().is_none_or(|roles| roles.iter().any(is_its_role))
                && (self.names.is_none() || matchers.iter().any(is_its_name))
                && layers.as_ref().is_none_or(has_its_layer)
        };
        Ok((0..items.len()).filter(|&index| is_selected(&items[index])).collect())
    }
}

/// Compiles a pattern, which must match one of the `items`.
fn matcher(pattern: &str, items: &[Item]) -> Result<GlobMatcher, String> {
    let glob = GlobBuilder::new(pattern.trim().trim_end_matches(".weight")).case_insensitive(true).build();
    let matcher = glob.map_err(|error| error.to_string())?.compile_matcher();
    if !items.iter().any(|item| matcher.is_match(&item.name)) {
        return Err(format!("the pattern {pattern:?} matches no tensor"));
    }
    Ok(matcher)
}

impl Layers {
    /// The range counted from the start, and cut to the layers that the `items` have.
    fn among(self, items: &[Item]) -> Result<RangeInclusive<i64>, String> {
        let count = items.iter().filter_map(|item| item.layer).max().map_or(0, |last| last as i64 + 1);
        let [first, last] = [self.first, self.last].map(|layer| if layer < 0 { layer + count } else { layer });
        let range = first.max(0)..=last.min(count - 1);
        if range.is_empty() {
            return Err(format!("the layer range holds none of the {count} layers"));
        }
        Ok(range)
    }
}
