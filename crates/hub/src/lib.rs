#![doc = include_str!("../README.md")]

mod api;
mod cache;
mod client;
mod environment;
mod error;
mod event;
mod ggufs;
mod http;
mod listing;
mod proxy;
mod refusal;
mod repository;
mod retry;
mod selection;
mod settings;
mod shards;
mod transfer;
mod url;

pub use client::Client;
pub use error::{Error, ErrorKind};
pub use event::{Event, Listener};
pub use listing::{Listing, RemoteFile, git_hash};
pub use repository::Repository;
pub use settings::Settings;
