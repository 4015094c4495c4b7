//! The client against a hub on the loopback interface.

mod caches;
mod harness;
mod mock;
mod models;
mod networks;
mod settings;
