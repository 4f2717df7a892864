//! The loopback ports at which an instance is reached.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

use parking_lot::Mutex;

use crate::program::Program;

/// Below those that Linux gives to outgoing connections, one of which could otherwise take a port
/// between its being chosen and the program's listening on it.
const CHOSEN_FROM: Range<u16> = 20_000..32_768;
const TRIES: usize = 200;

static TAKEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

pub(crate) struct Ports {
    /// Where it takes requests, and where that is on this machine.
    main: Option<(u16, u16)>,
    /// The same for its other ports.
    others: Vec<(u16, u16)>,
    taken: Vec<u16>,
}

impl Ports {
    pub fn choose(program: &Program) -> io::Result<Self> {
        let mut ports = Self { main: None, others: Vec::new(), taken: Vec::new() };
        let is_apart = program.image.is_some();
        if let Some(own) = program.port {
            let free = ports.take()?;
            ports.main = Some((if is_apart { own } else { free }, free));
        }
        for own in program.other_ports() {
            let outside = if is_apart { ports.take()? } else { own };
            ports.others.push((own, outside));
        }
        Ok(ports)
    }

    pub fn inside(&self) -> Option<u16> {
        self.main.map(|(inside, _)| inside)
    }

    /// Of one of the program's ports; `None` stands for the one where it takes requests.
    pub fn address(&self, port: Option<u16>) -> Option<SocketAddr> {
        let other = |port| self.others.iter().copied().find(|(own, _)| *own == port);
        port.map_or(self.main, other).map(|(_, outside)| (Ipv4Addr::LOCALHOST, outside).into())
    }

    pub fn all(&self) -> impl Iterator<Item = &(u16, u16)> {
        self.main.iter().chain(&self.others)
    }

    fn take(&mut self) -> io::Result<u16> {
        let is_free = |port: &u16| {
            let mut taken = TAKEN.lock();
            !taken.contains(port)
                && TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()
                && taken.insert(*port)
        };
        let port = std::iter::repeat_with(|| fastrand::u16(CHOSEN_FROM)).take(TRIES).find(is_free);
        self.taken.extend(port);
        port.ok_or_else(|| io::Error::other(format!("no port is free in {CHOSEN_FROM:?}")))
    }
}

impl Drop for Ports {
    fn drop(&mut self) {
        let mut taken = TAKEN.lock();
        taken.retain(|port| !self.taken.contains(port));
    }
}
