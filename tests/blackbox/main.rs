//! Drives the real binary over loopback sockets.

#![allow(clippy::unwrap_used)]

mod api;
mod cli;
mod controls;
mod delivery;
mod durability;
mod flows;
mod harness;
mod ingress;
#[cfg(feature = "kafka")]
mod kafka;
mod kubectl;
mod live_changes;
mod operations;
mod serving;
mod sources;
