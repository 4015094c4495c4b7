//! The command and the pipeline, end to end, on `fixtures/` and on tiny models made here.

mod budgets;
mod calibration;
mod companions;
mod harness;
mod imatrix;
mod mtp;
mod oracles;
mod output;
mod scoring;
mod sources;
mod transforms;
