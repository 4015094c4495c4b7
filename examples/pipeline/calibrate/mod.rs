//! What a model does on a text. Two sweeps over a [`Corpus`] give a [`Calibration`], from which any number of plans
//! and builds can be made. [`Statistics`] are the part of it that an imatrix holds.

mod backward;
mod calibration;
mod corpus;
mod findings;
mod forward;
mod identity;
mod jobs;
mod memory;
mod saved;
mod statistics;
mod sweeps;
mod watcher;

pub use calibration::Calibration;
pub use corpus::Corpus;
pub use findings::BlockNorms;
pub use identity::CalibrationText;
pub use jobs::{Calibrated, calibrate, calibrate_fully};
pub(crate) use memory::{BAND_WEIGHTS, Depth, needed_bytes};
pub(crate) use saved::is_saved_calibration;
pub use statistics::Statistics;
pub(crate) use sweeps::Purpose;
