//! The solvers against trying every plan, and policies against what they say.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use quantloom_alloc::{Budget, Choice, Error, Item, Policy, Problem, Solver};

fn item(name: &str, role: &str, layer: usize, choices: Vec<Choice>) -> Item {
    Item { name: name.into(), role: role.into(), layer: Some(layer), choices }
}

/// The bytes, error and traffic of every plan that breaks no constraint.
fn every_plan(problem: &Problem) -> Vec<(u64, f64, u64)> {
    let items = problem.items();
    let plans = items.iter().fold(vec![vec![]], |plans: Vec<Vec<usize>>, item| {
        plans.iter().flat_map(|plan| (0..item.choices.len()).map(move |pick| [&plan[..], &[pick]].concat())).collect()
    });
    let totals = |picks: Vec<usize>| {
        let chosen = items.iter().zip(picks).map(|(item, pick)| item.choices[pick]);
        chosen.fold((0, 0.0, 0), |sum, choice| (sum.0 + choice.bytes, sum.1 + choice.error, sum.2 + choice.traffic))
    };
    plans.into_iter().filter(|picks| problem.violations(picks).iter().all(Option::is_none)).map(totals).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_exact_solver_finds_the_best_of_all_plans(
        table in prop::collection::vec(prop::array::uniform4((1..40u64, 0.0..10.0f64)), 1..7),
        links in prop::collection::vec((0..6usize, 0..6usize, 0..3u8), 0..5),
        budget in 0..160u64,
    ) {
        let choices = |row: &[(u64, f64); 4]| {
            (0..4).map(|i| Choice { traffic: row[3 - i].0, ..Choice::new(2 + i / 2, 32 << (i % 2), row[i].0, row[i].1) }).collect()
        };
        let mut problem = Problem::new(table.iter().map(|row| item("", "", 0, choices(row))).collect()).unwrap();
        for (a, b, kind) in links.into_iter().map(|(a, b, kind)| (a % table.len(), b % table.len(), kind)) {
            match kind {
                0 => problem.order(a, b, ""),
                1 => problem.tie(a, b, ""),
                _ => problem.floor(a, 3, ""),
            }
        }
        let plans = every_plan(&problem);
        let best = |bytes: u64, cap: u64| plans.iter().filter(|p| p.0 <= bytes && p.2 <= cap).map(|p| p.1).reduce(f64::min);
        match (problem.solve(Budget::bytes(budget), Solver::Exact), best(budget, u64::MAX)) {
            (Err(Error::BudgetTooSmall { smallest, .. }), None) => prop_assert_eq!(Some(smallest), plans.iter().map(|p| p.0).min()),
            (Ok(exact), Some(least)) => {
                prop_assert!((exact.error - least).abs() < 1e-6 && exact.bytes <= budget && exact.gap() < 1e-6);
                prop_assert!(problem.violations(&exact.picks).iter().all(Option::is_none));
                let greedy = problem.solve(Budget::bytes(budget), Solver::Greedy).unwrap();
                prop_assert!(greedy.bytes <= budget && greedy.bound <= least + 1e-9 && greedy.error >= least - 1e-9);
                let cap = exact.traffic - 1;
                match problem.solve(Budget { bytes: budget, traffic: Some(cap) }, Solver::Exact) {
                    Ok(capped) => prop_assert!(capped.traffic <= cap && capped.bound <= best(budget, cap).unwrap() + 1e-4),
                    Err(_) => prop_assert_eq!(best(budget, cap), None),
                }
            }
            (found, expected) => prop_assert!(false, "{found:?} against {expected:?}"),
        }
        for (bytes, error) in problem.frontier().unwrap() {
            prop_assert!((error - best(bytes, u64::MAX).unwrap()).abs() < 1e-9);
        }
    }
}

/// Three layers of gate, up and down, at 2, 3, 4 and 8 bits.
fn layers() -> Problem {
    let choices = |weight: f64| {
        [2, 3, 4, 8].map(|bits| Choice::new(bits, 64, bits as u64, weight / 4f64.powi(bits as i32))).into()
    };
    let roles = [("gate", 1.0), ("up", 30.0), ("down", 0.01)];
    let items = (0..3).flat_map(|layer| {
        roles.map(|(role, weight)| item(&format!("layers.{layer}.{role}"), role, layer, choices(weight)))
    });
    Problem::new(items.collect()).unwrap()
}

fn bits_under(policy: &str, budget: u64) -> Result<Vec<usize>, Error> {
    let mut problem = layers();
    Policy::parse("test", &format!("version = 1\n{policy}"))?.constrain(&mut problem)?;
    let picks = problem.solve(Budget::bytes(budget), Solver::Exact)?.picks;
    Ok(problem.items().iter().zip(picks).map(|(item, pick)| item.choices[pick].bits).collect())
}

#[test]
fn a_policy_selects_by_role_name_and_layer() {
    let policy =
        "[[rule]]\nroles = ['Down']\nlayers = [-2, -1]\nmin_bits = 3\n[[rule]]\nnames = ['*.0.GATE']\nbits = 8";
    assert_eq!(bits_under(policy, 26).unwrap(), [8, 2, 2, 2, 2, 3, 2, 2, 3]);
    assert_eq!(bits_under("", 24).unwrap(), [2, 4, 2, 2, 4, 2, 2, 4, 2]);
    let linked =
        "[[order]]\nhigher = { roles = ['down'] }\nlower = { roles = ['up'] }\n[[tie]]\nroles = ['gate', 'up']";
    assert_eq!(bits_under(linked, 27).unwrap(), [3; 9]);
}

#[test]
fn faults_in_a_policy_are_named() {
    let cases = [
        ("[[rule]]\nrole = ['up']\nbits = 4", "unknown field `role`"),
        ("[[rule]]\nroles = ['up']", "rule 1 sets none"),
        ("[[rule]]\nnames = ['*.dwon']\nbits = 4", "matches no tensor"),
        ("[[rule]]\nlayers = [0, 1, 2]\nbits = 4", "the first and the last"),
        ("[[rule]]\nlayers = [5, 9]\nbits = 4", "none of the 3 layers"),
        (
            "[[rule]]\nbits = 2\n[[rule]]\nroles = ['up']\nmin_bits = 4",
            "layers.0.up: no choice meets all of: at least 4 bits",
        ),
    ];
    for (policy, message) in cases {
        let error = bits_under(policy, 99).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    assert!(Policy::parse("new", "version = 2").unwrap_err().to_string().contains("version 2"));
}
