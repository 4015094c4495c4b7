//! The command and the pipeline, end to end, on `fixtures/` and on tiny models made here.

mod budgets;
mod calibration;
mod cards;
mod companions;
mod configs;
mod embedding;
mod harness;
mod hub;
mod imatrix;
mod kolibri;
mod levers;
mod limits;
mod mangled;
mod mtp;
mod oracles;
mod output;
mod receipts;
mod released;
mod reports;
mod resume;
mod saved;
mod scoring;
mod shape;
mod sources;
mod texts;
mod transforms;
