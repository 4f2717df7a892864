//! Chooses the port on which an instance takes requests.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;

use parking_lot::Mutex;

use crate::program::Program;

/// The range that ports are chosen from. It lies below Linux's ephemeral ports, since an outgoing
/// connection could otherwise take a chosen port before the program listens on it.
const CHOSEN_FROM: Range<u16> = 20_000..32_768;
const TRIES: usize = 200;

static TAKEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

pub(crate) struct MainPort {
    pub number: u16,
    /// Whether the port is one of this machine's, and is kept from other instances.
    is_taken: bool,
}

impl MainPort {
    /// Containers have the port that they declare, and a local process gets a free one. This blocks.
    pub fn choose(program: &Program) -> io::Result<Option<Self>> {
        if program.port.is_none() || program.has_images() {
            return Ok(program.port.map(|number| Self { number, is_taken: false }));
        }
        let is_free = |port: &u16| {
            let mut taken = TAKEN.lock();
            !taken.contains(port)
                && TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()
                && taken.insert(*port)
        };
        match std::iter::repeat_with(|| fastrand::u16(CHOSEN_FROM)).take(TRIES).find(is_free) {
            Some(number) => Ok(Some(Self { number, is_taken: true })),
            None => Err(io::Error::other(format!("no port is free in {CHOSEN_FROM:?}"))),
        }
    }
}

impl Drop for MainPort {
    fn drop(&mut self) {
        if self.is_taken {
            TAKEN.lock().remove(&self.number);
        }
    }
}
