//! Starts one instance of a program, as a process or in a container.

mod container;
mod engine;
mod environment;
mod group;
mod interface;
mod launch;
mod listener;
mod ports;
mod process;
mod relay;
mod scratch;
mod sockets;

pub(crate) use self::container::Containers;
pub(crate) use self::engine::Engine;
pub(crate) use self::group::{Group, exit_code};
pub(crate) use self::interface::Runner;
pub(crate) use self::launch::Launch;
pub(crate) use self::listener::{Holder, Listener};
pub(crate) use self::ports::Ports;
pub(crate) use self::process::Processes;
pub(crate) use self::relay::Relay;
pub use self::relay::relay;
pub(crate) use self::scratch::Scratch;
