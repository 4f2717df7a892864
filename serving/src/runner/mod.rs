//! Starts the parts of an instance, as processes or as containers.

mod container;
mod engine;
mod environment;
mod group;
mod interface;
mod launch;
mod ports;
mod process;
mod relay_program;
mod scratch;

pub(crate) use self::container::Containers;
pub(crate) use self::engine::Engine;
pub(crate) use self::group::{Group, exit_code};
pub(crate) use self::interface::Runner;
pub(crate) use self::launch::Launch;
pub(crate) use self::ports::MainPort;
pub(crate) use self::process::Processes;
pub(crate) use self::scratch::{Scratch, discard};
