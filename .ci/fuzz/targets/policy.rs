//! Policies, and the problems that they state.
#![no_main]

use quantloom::alloc::{Budget, Choice, Item, Policy, Problem, Solver};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(policy) = Policy::parse("fuzzed", &String::from_utf8_lossy(bytes)) else { return };
    let item = |index: usize| {
        let (role, choice) =
            (["expert_up", "expert_down"][index % 2], |bits| Choice::new(bits, 64, bits as u64, 1.0 / bits as f64));
        Item {
            name: format!("layers.{}.{role}", index / 2),
            role: role.into(),
            layer: Some(index / 2),
            choices: [2, 3, 8].map(choice).into(),
        }
    };
    let mut problem = Problem::new((0..6).map(item).collect()).unwrap();
    _ = policy.constrain(&mut problem).and_then(|_| problem.solve(Budget::bytes(30), Solver::Exact));
});
