//! Which format each tensor gets. A [`Recipe`] says what to make, and [`plan`] turns it into a [`Plan`] by way of a
//! [`CostTable`].

mod constraints;
mod costs;
mod evidence;
mod file;
mod job;
mod layout;
mod planner;
mod policy;
mod pricing;
mod recipe;
mod report;
mod tuning;

pub use costs::{Cost, CostTable, Unit};
pub(crate) use evidence::{Calibrating, Evidence};
pub use file::Plan;
pub(crate) use job::plan_with;
pub use job::{Planned, plan};
pub(crate) use layout::{layout, specs, stored_type};
pub use policy::{load_policy, policy_names};
pub use recipe::{Method, Metric, Recipe, Target};
pub(crate) use report::describe;
pub use report::{FrontierPoint, Overruled, PlanReport, PlannedTensor};
pub use tuning::Tuning;
