use std::sync::Arc;

use super::{Ports, Scratch};
use crate::program::Program;

/// One run of one instance.
pub(crate) struct Launch {
    pub program: Arc<Program>,
    pub instance: Arc<str>,
    /// How often the instance has been restarted.
    pub run: u32,
    pub ports: Ports,
    pub scratch: Arc<Scratch>,
}
