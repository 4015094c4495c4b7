use std::collections::BTreeMap;

use globset::{GlobBuilder, GlobMatcher};
use serde::Deserialize;

use crate::{Error, Item, Problem};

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
struct Layers(i64, i64);

impl TryFrom<Vec<i64>> for Layers {
    type Error = &'static str;

    fn try_from(list: Vec<i64>) -> Result<Self, Self::Error> {
        let [first, last] = list.try_into().map_err(|_| "layers must be two numbers: the first and the last")?;
        Ok(Self(first, last))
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
        let mut idle = Vec::new();
        let pinned: Vec<_> = (0..problem.items().len()).map(|item| problem.pinned(item)).collect();
        let select = |problem: &Problem, selector: &Selector, reason: &str| {
            let mut items =
                selector.select(problem.items()).map_err(|cause| Error::Policy(format!("{reason}: {cause}")))?;
            items.retain(|&item| !(yielding && pinned[item].bits));
            Ok::<_, Error>(items)
        };
        for (number, rule) in (1..).zip(&self.rule) {
            let reason = format!("policy {}, rule {number}", self.name);
            let selector = Selector { roles: rule.roles.clone(), names: rule.names.clone(), layers: rule.layers };
            let items = select(problem, &selector, &reason)?;
            idle.extend(items.is_empty().then(|| reason.clone()));
            for item in items {
                rule.min_bits.inspect(|&bits| problem.floor(item, bits, &reason));
                rule.bits.inspect(|&bits| problem.pin_bits(item, bits, &reason));
                rule.group.inspect(|&group| problem.pin_group(item, group, &reason));
            }
        }
        for (number, Order { higher, lower }) in (1..).zip(&self.order) {
            let reason = format!("policy {}, order {number}", self.name);
            let (lower, links) = (by_layer(problem, select(problem, lower, &reason)?), problem.links.len());
            for high in select(problem, higher, &reason)? {
                for &low in lower.get(&problem.items()[high].layer).into_iter().flatten() {
                    problem.order(high, low, &reason);
                }
            }
            idle.extend((problem.links.len() == links).then_some(reason));
        }
        for (number, selector) in (1..).zip(&self.tie) {
            let reason = format!("policy {}, tie {number}", self.name);
            let (mut tied, links) = (select(problem, selector, &reason)?, problem.links.len());
            tied.retain(|&item| !(yielding && pinned[item].group));
            for pair in by_layer(problem, tied).values().flat_map(|items| items.windows(2)) {
                problem.tie(pair[0], pair[1], &reason);
            }
            idle.extend((problem.links.len() == links).then_some(reason));
        }
        Ok(idle)
    }
}

fn by_layer(problem: &Problem, items: Vec<usize>) -> BTreeMap<Option<usize>, Vec<usize>> {
    let mut layers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    items.into_iter().for_each(|item| layers.entry(problem.items()[item].layer).or_default().push(item));
    layers
}

impl Selector {
    fn select(&self, items: &[Item]) -> Result<Vec<usize>, String> {
        let matcher = |pattern: &String| {
            let glob = GlobBuilder::new(pattern.trim().trim_end_matches(".weight")).case_insensitive(true).build();
            let matcher = glob.map_err(|error| error.to_string())?.compile_matcher();
            let used = items.iter().any(|item| matcher.is_match(&item.name));
            used.then_some(matcher).ok_or_else(|| format!("the pattern {pattern:?} matches no tensor"))
        };
        let matchers: Vec<GlobMatcher> = self.names.iter().flatten().map(matcher).collect::<Result<_, _>>()?;
        let count = items.iter().filter_map(|item| item.layer).max().map_or(0, |last| last as i64 + 1);
        let from_start = |layer: i64| if layer < 0 { layer + count } else { layer };
        let layers = self.layers.map(|Layers(first, last)| from_start(first).max(0)..=from_start(last).min(count - 1));
        if layers.as_ref().is_some_and(|range| range.is_empty()) {
            return Err(format!("the layer range holds none of the {count} layers"));
        }
        let selected = |item: &Item| {
            self.roles
                .as_ref()
                .is_none_or(|roles| roles.iter().any(|role| role.trim().eq_ignore_ascii_case(&item.role)))
                && (self.names.is_none() || matchers.iter().any(|matcher| matcher.is_match(&item.name)))
                && layers.as_ref().is_none_or(|range| item.layer.is_some_and(|layer| range.contains(&(layer as i64))))
        };
        Ok((0..items.len()).filter(|&index| selected(&items[index])).collect())
    }
}
