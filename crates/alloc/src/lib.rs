#![doc = include_str!("../README.md")]

mod bundle;
mod knapsack;
mod policy;
mod problem;
mod search;
mod solve;

pub use policy::Policy;
pub use problem::{Choice, FLOAT_BITS, Item, Pinned, Problem};
pub use solve::{Budget, Solution, Solver};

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
