//! A reverse proxy that keeps a transcript of each agent conversation and sends upstream a
//! projection of it that the provider's prefix cache can reuse.
//!
//! The modules are listed from the bottom up: each imports only those above it here.
//! `docs/architecture.md` is the map. A module is public only if the binary, tests or benchmarks use it.

// The pure core.
pub mod json;

pub mod text;

pub mod transcript;

pub mod profile;

pub mod dialect;

pub mod projection;

mod cache;

pub mod accounting;
pub mod ingest;

pub mod planner;

pub mod session;

pub mod explain;

// The edge.
pub mod store;

pub mod config;

pub mod telemetry;

pub mod upstream;

pub mod pipeline;

mod server;

mod replay;

mod probe;

mod service;

mod admin;

mod demo;

pub mod cli;
