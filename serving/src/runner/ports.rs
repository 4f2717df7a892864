//! The loopback ports at which an instance is reached.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

use parking_lot::Mutex;

use crate::program::Program;

/// The range that ports are chosen from. It lies below Linux's ephemeral ports, since an outgoing
/// connection could otherwise take a chosen port before the program listens on it.
const CHOSEN_FROM: Range<u16> = 20_000..32_768;
const TRIES: usize = 200;

static TAKEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

pub(crate) struct Ports {
    /// The main port, as the program sees it and as it is reached on this machine.
    main: Option<(u16, u16)>,
    /// The program's other ports, as pairs of the same form.
    others: Vec<(u16, u16)>,
    taken: Vec<u16>,
}

impl Ports {
    pub fn choose(program: &Program) -> io::Result<Self> {
        let mut ports = Self { main: None, others: Vec::new(), taken: Vec::new() };
        let has_own_network = program.image.is_some();
        if let Some(declared) = program.port {
            let free = ports.take()?;
            ports.main = Some((if has_own_network { declared } else { free }, free));
        }
        for declared in program.other_ports() {
            let outside = if has_own_network { ports.take()? } else { declared };
            ports.others.push((declared, outside));
        }
        Ok(ports)
    }

    pub fn inside(&self) -> Option<u16> {
        self.main.map(|(inside, _)| inside)
    }

    /// Returns the loopback address of one of the program's ports; `None` stands for the main port.
    pub fn address(&self, port: Option<u16>) -> Option<SocketAddr> {
        let other = |port| self.others.iter().copied().find(|(declared, _)| *declared == port);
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
