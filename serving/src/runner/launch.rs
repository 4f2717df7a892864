use std::path::PathBuf;
use std::sync::Arc;

use super::{MainPort, Scratch};
use crate::program::Program;

/// One run of one instance.
pub(crate) struct Launch {
    pub program: Arc<Program>,
    pub instance: Arc<str>,
    /// How often the instance has been restarted.
    pub run: u32,
    pub port: Option<MainPort>,
    pub scratch: Arc<Scratch>,
}

impl Launch {
    /// Returns the number on which the program listens. `None` stands for the main port.
    pub fn port_number(&self, port: Option<u16>) -> Option<u16> {
        port.or(self.port.as_ref().map(|main| main.number))
    }

    pub fn relay_folder(&self) -> PathBuf {
        self.scratch.0.join("relay")
    }
}
