//! What to run, with every reference resolved.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Pinned;

/// It has no `Debug`, since it holds what Secrets say.
#[derive(Clone, Default, PartialEq)]
pub struct Program {
    /// Without one, the command runs as a process of this machine.
    pub image: Option<Image>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub working_dir: Option<String>,
    /// A later entry replaces an earlier one of its name.
    pub env: Vec<(String, Variable)>,
    /// Where it takes requests, as a container. A process is told a free port instead.
    pub port: Option<u16>,
    /// Whether it listens wherever `PORT` says.
    pub follows_port: bool,
    /// Where else it takes requests. A process listens on these very ports.
    pub more_ports: BTreeSet<u16>,
    /// Those of its ports that speak HTTP/2.
    pub h2c_ports: Vec<u16>,
    pub startup: Option<Probe>,
    /// Without one, it is ready once its port accepts connections.
    pub readiness: Option<Probe>,
    pub liveness: Option<Probe>,
    /// From when it is taken out of service until SIGKILL.
    pub grace: Duration,
}

#[derive(Clone, PartialEq)]
pub enum Variable {
    /// `$(NAME)` in it stands for an earlier variable.
    Template(String),
    Verbatim(String),
    InstanceName,
}

#[derive(Clone, Default, PartialEq)]
pub struct Image {
    pub reference: String,
    pub pull: Pull,
    /// What the reference was found to be in an earlier run.
    pub pinned: Option<Pinned>,
    pub relay: Option<RelayedPort>,
    pub mounts: Vec<Mount>,
    pub confinement: Confinement,
}

/// A port on a container's loopback that leads to one on this machine's.
#[derive(Clone, PartialEq)]
pub struct RelayedPort {
    pub port: u16,
    /// As `host:port`.
    pub to: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Pull {
    Always,
    #[default]
    IfNotPresent,
    Never,
}

#[derive(Clone, PartialEq)]
pub struct Mount {
    /// Mounts of one volume share a folder.
    pub volume: String,
    /// Empty for the whole of it.
    pub sub_path: String,
    pub path: String,
    pub read_only: bool,
    /// `None` for a folder that starts empty and that anyone may write.
    pub files: Option<Vec<File>>,
}

#[derive(Clone, PartialEq)]
pub struct File {
    pub path: String,
    pub mode: u32,
    pub content: Vec<u8>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Confinement {
    pub cores: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub refuses_root: bool,
    pub read_only_root: bool,
    pub no_new_privileges: bool,
    pub added_capabilities: Vec<String>,
    pub dropped_capabilities: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Probe {
    pub check: Check,
    pub initial_delay: Duration,
    pub period: Duration,
    pub timeout: Duration,
    pub successes: u32,
    pub failures: u32,
}

/// A `port` of `None` is the one where the program takes requests.
#[derive(Debug, Clone, PartialEq)]
pub enum Check {
    Tcp { port: Option<u16> },
    Http { port: Option<u16>, path: String, headers: Vec<(String, String)> },
    Exec(Vec<String>),
}

impl Program {
    /// Those that requests or probes use, apart from `port`.
    pub fn other_ports(&self) -> BTreeSet<u16> {
        let probes = [&self.startup, &self.readiness, &self.liveness].into_iter().flatten();
        let probed = probes.filter_map(|probe| match probe.check {
            Check::Tcp { port } | Check::Http { port, .. } => port,
            Check::Exec(_) => None,
        });
        probed.chain(self.more_ports.iter().copied()).collect()
    }

    /// `None` stands for `port`.
    pub(crate) fn speaks_h2c(&self, port: Option<u16>) -> bool {
        port.or(self.port).is_some_and(|port| self.h2c_ports.contains(&port))
    }

    /// Whether two instances can run at once, and so one can take over from another.
    pub(crate) fn can_overlap(&self) -> bool {
        self.port.is_some() && (self.image.is_some() || self.more_ports.is_empty())
    }
}
