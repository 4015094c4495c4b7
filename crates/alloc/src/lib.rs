//! Picks one choice per item, seeking the least total error within a byte budget.
//!
//! A [`Problem`] holds the items and any floors, pins, orderings and ties, added one by one or from a [`Policy`].
//!
//! ```
//! use quantloom_alloc::{Budget, Choice, Item, Problem, Solver};
//! let item = |name: &str, weight: f64| {
//!     let choice = |bits| Choice::new(bits, 64, 10 * bits as u64, weight / 4f64.powi(bits as i32));
//!     Item { name: name.into(), role: "mlp".into(), layer: None, choices: vec![choice(2), choice(4)] }
//! };
//! let mut problem = Problem::new(vec![item("up", 9.0), item("down", 1.0)])?;
//! assert_eq!(problem.solve(Budget::bytes(60), Solver::Exact)?.picks, [1, 0]);
//! problem.order(1, 0, "down is at least up");
//! assert_eq!(problem.solve(Budget::bytes(60), Solver::Exact)?.picks, [0, 1]);
//! assert!(problem.solve(Budget::bytes(39), Solver::Exact).is_err());
//! # Ok::<(), quantloom_alloc::Error>(())
//! ```
mod bundle;
mod knapsack;
mod policy;
mod problem;

pub use policy::Policy;
pub use problem::{Budget, Choice, FLOAT_BITS, Item, Problem, Solution, Solver};

/// Why a problem could not be stated or solved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Even the smallest allowed choices do not fit.
    #[error("a budget of {budget} bytes is too small: the smallest plan takes {smallest} bytes")]
    BudgetTooSmall {
        /// The budget.
        budget: u64,
        /// The least that would do.
        smallest: u64,
    },
    /// No plan within the budget has so little traffic.
    #[error("a cap of {cap} bytes read per token is too small: the least is {smallest} bytes")]
    TrafficTooSmall {
        /// The cap.
        cap: u64,
        /// The least that would do.
        smallest: u64,
    },
    /// An item's choices are unusable, or the constraints leave it none.
    #[error("{item}: {cause}")]
    Item {
        /// The item's name.
        item: String,
        /// What is wrong.
        cause: String,
    },
    /// A policy is malformed.
    #[error("{0}")]
    Policy(String),
}
