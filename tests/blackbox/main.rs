//! Drives the real binary over loopback sockets.

#![allow(clippy::unwrap_used)]

mod api;
mod cli;
mod compatibility;
mod controls;
mod delivery;
mod durability;
mod faults;
mod flows;
mod growth;
mod harness;
mod http;
mod ingress;
#[cfg(feature = "kafka")]
mod kafka;
mod kubectl;
mod kubernetes;
mod limits;
mod live_changes;
mod model;
mod operations;
mod packaging;
mod pipelines;
mod security;
mod senders;
mod serving;
mod sinks;
mod sources;
mod streams;
mod waiting;
