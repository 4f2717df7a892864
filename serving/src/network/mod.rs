//! How Leat reaches an instance's ports.
//!
//! Local processes listen on this machine's loopback. Containers have a network of their own, which a relay
//! holds. The relay carries no traffic: it opens sockets there, and hands them to the server over a Unix
//! socket. That works under every engine, rootless too, and needs no published port.

mod dialer;
mod firewall;
mod listener;
mod pod;
mod relay;
mod sockets;

pub(crate) use self::dialer::Dialer;
pub(crate) use self::firewall::{CLUSTER_NETWORK, NAME_SERVER};
pub(crate) use self::listener::Listener;
pub(crate) use self::pod::{Door, PodNetwork, PodSockets};
pub(crate) use self::relay::RELAY_FOLDER;
pub use self::relay::{empty_relay_folder, relay};
pub(crate) use self::sockets::Family;
