//! What to run, with every reference resolved.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

/// What one instance consists of. It does not implement `Debug`, since it holds values from Secrets.
#[derive(Clone, Default, PartialEq)]
pub struct Program {
    /// The containers, in the order in which they start. Either all have an image, or none has.
    pub containers: Vec<Container>,
    /// The namespace in which short cluster names are looked up.
    pub namespace: String,
    /// Whether the program has done its work once its [`Role::App`] containers have ended well.
    pub completes: bool,
    /// Whether the old instances have to stop before those of a changed program start.
    pub stops_first: bool,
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
    pub relay: Option<RelayedPort>,
    /// Further entries for `/etc/hosts`, each a name and an address.
    pub host_aliases: Vec<(String, String)>,
    pub source: Option<Source>,
    /// The time from taking an instance out of service until it gets SIGKILL.
    pub grace: Duration,
}

#[derive(Clone, Default, PartialEq)]
pub struct Container {
    pub name: String,
    pub role: Role,
    /// Whether this is the container that has the main port, and so gets `PORT`.
    pub serves: bool,
    /// Without an image, the command runs as a local process.
    pub image: Option<Image>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub working_dir: Option<String>,
    /// The environment variables. A later entry replaces an earlier one of the same name.
    pub env: Vec<(String, Variable)>,
    pub ports: Vec<u16>,
    pub mounts: Vec<Mount>,
    pub startup: Option<Probe>,
    pub readiness: Option<Probe>,
    pub liveness: Option<Probe>,
    pub post_start: Option<Check>,
    pub pre_stop: Option<Check>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// It has to end well before the next container starts.
    Init,
    /// It starts among the init containers, and stops after all others.
    Sidecar,
    #[default]
    App,
}

/// The folder of a local program's code, which is copied once and then run from the copy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Source {
    pub folder: PathBuf,
    /// The name of the copy.
    pub id: String,
    /// Whether the copy has been in use. If it is gone, the folder may no longer have the same code.
    pub is_copied: bool,
}

#[derive(Clone, PartialEq)]
pub enum Variable {
    /// A value in which `$(NAME)` stands for an earlier variable.
    Template(String),
    Verbatim(String),
    InstanceName,
    InstanceUid,
    /// The folder of that volume, for a local process.
    VolumeFolder(String),
}

#[derive(Clone, Default, PartialEq)]
pub struct Image {
    pub reference: String,
    pub pull: Pull,
    /// The image that `reference` resolved to in an earlier run.
    pub pinned: Option<Pinned>,
    /// The credentials for pulling it, in the form of Docker's `config.json`.
    pub credentials: Option<String>,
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
    pub content: Content,
}

#[derive(Clone, PartialEq)]
pub enum Content {
    Bytes(Vec<u8>),
    Of(Variable),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Confinement {
    pub cores: Option<f64>,
    /// The cores that it asks for, which set its weight when the machine is busy.
    pub requested_cores: Option<f64>,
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

/// What a probe checks, or a hook does. A `port` of `None` stands for the program's main port.
#[derive(Debug, Clone, PartialEq)]
pub enum Check {
    Tcp { port: Option<u16> },
    Http { port: Option<u16>, path: String, headers: Vec<(String, String)> },
    Grpc { port: Option<u16>, service: String },
    Exec(Vec<String>),
    Sleep(Duration),
}

impl Program {
    pub fn has_images(&self) -> bool {
        self.containers.iter().any(|container| container.image.is_some())
    }

    /// Whether a port speaks HTTP/2 without TLS. `None` stands for the main port.
    pub(crate) fn speaks_h2c(&self, port: Option<u16>) -> bool {
        port.or(self.port).is_some_and(|port| self.h2c_ports.contains(&port))
    }

    /// Whether two instances can run at once, and so one can take over from another. Local processes
    /// cannot if they may listen on fixed ports.
    pub(crate) fn can_overlap(&self) -> bool {
        !self.stops_first
            && (self.has_images() || (self.port.is_some() && self.more_ports.is_empty()))
    }
}
