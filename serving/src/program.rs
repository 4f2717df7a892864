//! What to run, with every reference resolved.

use std::collections::BTreeSet;
use std::time::Duration;

/// A program to run. It does not implement `Debug`, since it holds values from Secrets.
#[derive(Clone, Default, PartialEq)]
pub struct Program {
    /// The container image. Without one, the command runs as a local process.
    pub image: Option<Image>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub working_dir: Option<String>,
    /// The environment variables. A later entry replaces an earlier one of the same name.
    pub env: Vec<(String, Variable)>,
    /// The main port, on which a container takes requests. A local process is given a free port
    /// instead.
    pub port: Option<u16>,
    /// Whether the program listens on the port that `PORT` gives.
    pub follows_port: bool,
    /// The other ports on which the program takes requests. A local process listens on exactly
    /// these numbers.
    pub more_ports: BTreeSet<u16>,
    /// The ports that speak HTTP/2 without TLS.
    pub h2c_ports: Vec<u16>,
    pub startup: Option<Probe>,
    /// The readiness probe. Without one, an instance is ready once its port accepts connections.
    pub readiness: Option<Probe>,
    pub liveness: Option<Probe>,
    /// The time from taking an instance out of service until it gets SIGKILL.
    pub grace: Duration,
}

#[derive(Clone, PartialEq)]
pub enum Variable {
    /// A value in which `$(NAME)` stands for an earlier variable.
    Template(String),
    Verbatim(String),
    InstanceName,
}

#[derive(Clone, Default, PartialEq)]
pub struct Image {
    pub reference: String,
    pub pull: Pull,
    /// The image that `reference` resolved to in an earlier run.
    pub pinned: Option<Pinned>,
    pub relay: Option<RelayedPort>,
    pub mounts: Vec<Mount>,
    pub confinement: Confinement,
}

/// The identity of an image, which stays the same if its tag is moved later.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pinned {
    /// `name@sha256:…`, or the id of an image that is in no registry.
    pub digest: String,
    pub id: String,
}

/// A port on a container's loopback that leads to one on this machine's.
#[derive(Clone, PartialEq)]
pub struct RelayedPort {
    pub port: u16,
    /// The destination, as `host:port`.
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
    /// The volume's name. Mounts of the same volume share a folder.
    pub volume: String,
    /// The path within the volume, which is empty to mount the whole volume.
    pub sub_path: String,
    pub path: String,
    pub read_only: bool,
    /// The volume's files, or `None` for a folder that starts empty and that anyone may write to.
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

/// What a probe checks. A `port` of `None` stands for the program's main port.
#[derive(Debug, Clone, PartialEq)]
pub enum Check {
    Tcp { port: Option<u16> },
    Http { port: Option<u16>, path: String, headers: Vec<(String, String)> },
    Exec(Vec<String>),
}

impl Program {
    /// Returns the ports that requests or probes use, apart from the main port.
    pub fn other_ports(&self) -> BTreeSet<u16> {
        let probes = [&self.startup, &self.readiness, &self.liveness].into_iter().flatten();
        let probed = probes.filter_map(|probe| match probe.check {
            Check::Tcp { port } | Check::Http { port, .. } => port,
            Check::Exec(_) => None,
        });
        probed.chain(self.more_ports.iter().copied()).collect()
    }

    /// Whether a port speaks HTTP/2 without TLS. `None` stands for the main port.
    pub(crate) fn speaks_h2c(&self, port: Option<u16>) -> bool {
        port.or(self.port).is_some_and(|port| self.h2c_ports.contains(&port))
    }

    /// Whether two instances can run at once, and so one can take over from another.
    pub(crate) fn can_overlap(&self) -> bool {
        self.port.is_some() && (self.image.is_some() || self.more_ports.is_empty())
    }
}
