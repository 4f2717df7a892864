use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use leat_broker::access::Issuers;
use leat_channel::{Limits, StorageSettings};
use leat_dispatcher::AddressRule;
use leat_plan::{Addresses, Override};
use leat_plan::{Grant, InCluster};
use leat_platform::Folder;
use leat_platform::tls::IdentityFiles;
use leat_reconcile::Settings;
use leat_resources::Served;
use leat_resources::fields::is_subdomain;
use leat_resources::kinds::kafka::KAFKA;
use leat_resources::kinds::kafka::parse_servers;
use leat_resources::kinds::{nats, rabbitmq};
use leat_resources::{Backend, InvalidValue};
use url::Url;
use uuid::Uuid;

use crate::{logging, units};

pub const DEFAULT_DATA_DIR: &str = "./leat-data";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Manifests: a file, a folder (read recursively), or - for standard input; may be repeated.
    /// They are read again on SIGHUP
    #[arg(short = 'f', long, env = "LEAT_FILENAME", value_name = "PATH")]
    pub filename: Vec<PathBuf>,
    /// Read the manifests again whenever they change
    #[arg(long, env = "LEAT_WATCH", value_parser = clap::builder::BoolishValueParser::new())]
    pub watch: bool,
    /// Where events, resources and the kubeconfig are kept
    #[arg(long, env = "LEAT_DATA_DIR", value_name = "PATH", default_value = DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,
    #[command(flatten)]
    pub addresses: AddressOptions,

    #[command(flatten)]
    pub cluster: ClusterOptions,
    /// Serve --listen over TLS with this certificate chain, in PEM. It is read again when it changes
    #[arg(long, env = "LEAT_TLS_CERT", value_name = "PATH", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its key, in PEM
    #[arg(long, env = "LEAT_TLS_KEY", value_name = "PATH", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Where /healthz, /readyz, /metrics and the console are served
    #[arg(
        long,
        env = "LEAT_ADMIN_LISTEN",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:8081"
    )]
    pub admin_listen: SocketAddr,
    /// Where the Kubernetes-style API is served, over TLS
    #[arg(long, env = "LEAT_API_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:8443")]
    pub api_listen: SocketAddr,
    /// After a stop signal, fail /readyz and go on serving for this long, so that a load balancer can turn away
    #[arg(long, env = "LEAT_SHUTDOWN_DELAY", value_name = "DURATION", default_value = "0s", value_parser = units::duration)]
    pub shutdown_delay: Duration,

    /// Replicas that have this name and one Kafka, NATS or RabbitMQ share their sources [default:
    /// those whose sink is one shared channel do]
    #[arg(long, env = "LEAT_INSTALLATION", value_name = "NAME", value_parser = installation)]
    installation: Option<String>,
    /// Let outside endpoints have addresses in this block, although it is not public; may be repeated, or
    /// separated by commas
    #[arg(long, env = "LEAT_EXTERNAL_ALLOW", value_name = "CIDR", value_delimiter = ',', value_parser = address_block)]
    external_allow: Vec<IpNet>,
    /// The channel of new Brokers and Channels that name none: sled, memory, kafka, nats or rabbitmq
    #[arg(long, env = "LEAT_DEFAULT_CHANNEL", value_name = "CHANNEL", default_value = "sled", value_parser = Backend::named)]
    pub default_channel: &'static Backend,
    /// The most data in an event, and the largest batch or reply
    #[arg(
        long,
        env = "LEAT_MAX_BODY_SIZE",
        value_name = "SIZE",
        default_value = "4MiB",
        value_parser = units::body_size
    )]
    pub max_body_size: usize,
    /// How long delivered events are kept, room permitting
    #[arg(
        long,
        env = "LEAT_RETENTION",
        value_name = "DURATION",
        default_value = "24h",
        value_parser = units::duration
    )]
    retention: Duration,
    /// The disk space for each sled channel's events and retries; producers are refused at 80%
    #[arg(
        long,
        env = "LEAT_DISK_QUOTA",
        value_name = "SIZE",
        default_value = "10GiB",
        value_parser = units::size
    )]
    disk_quota: u64,
    /// The disk space for all sled channels together; producers are refused at 80% [default: no limit]
    #[arg(long, env = "LEAT_TOTAL_DISK_QUOTA", value_name = "SIZE", value_parser = units::size)]
    total_disk_quota: Option<u64>,
    /// The disk space for each sled channel's dead letters
    #[arg(
        long,
        env = "LEAT_DEAD_LETTER_QUOTA",
        value_name = "SIZE",
        default_value = "1GiB",
        value_parser = units::size
    )]
    dead_letter_quota: u64,
    /// The memory for each in-memory channel's events, and as much again for its dead letters
    #[arg(
        long,
        env = "LEAT_MEMORY_QUOTA",
        value_name = "SIZE",
        default_value = "64MiB",
        value_parser = units::size
    )]
    memory_quota: u64,
    /// The memory for bodies, deliveries, parsed data and caches together. When it is short, producers
    /// wait or get 503
    #[arg(
        long,
        env = "LEAT_MEMORY_BUDGET",
        value_name = "SIZE",
        default_value = "512MiB",
        value_parser = units::memory_budget
    )]
    pub memory_budget: usize,
    /// The most processes and containers that run at once, of all Services together
    #[arg(
        long,
        env = "LEAT_MAX_INSTANCES",
        value_name = "N",
        default_value_t = 64,
        value_parser = clap::value_parser!(u16).range(1..)
    )]
    max_instances: u16,
    /// What runs images: docker, podman, or a path [default: the first of the two that works]
    #[arg(long, env = "LEAT_CONTAINER_ENGINE", value_name = "PROGRAM")]
    container_engine: Option<PathBuf>,
    /// The form of the log, which goes to standard error
    #[arg(
        long,
        env = "LEAT_LOG_FORMAT",
        value_name = "FORMAT",
        value_enum,
        default_value = "text"
    )]
    pub log_format: logging::Format,
    /// The least that is logged: error, warn, info, debug or trace
    #[arg(
        long,
        env = "LEAT_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info",
        value_parser = logging::parse_level
    )]
    pub log_level: String,
}

#[derive(Debug, clap::Args)]
pub struct ClusterOptions {
    /// Serve a Kubernetes cluster's resources: brokers for the Brokers of the class Leat, or eventing for all of
    /// Knative Eventing. The cluster is found as kubectl finds it
    #[arg(long, env = "LEAT_KUBERNETES", value_name = "WHAT", conflicts_with_all = ["filename", "watch"])]
    pub kubernetes: Option<Served>,

    /// Serve only this namespace of the cluster; may be repeated, or separated by commas
    #[arg(long, env = "LEAT_NAMESPACE", value_name = "NAME", value_delimiter = ',', value_parser = namespace, requires = "kubernetes")]
    pub namespace: Vec<String>,

    /// Let a namespace's resources name this topic, group, stream, subject or queue on Leat's own server. Either part
    /// may end in *; may be repeated, or separated by spaces
    #[arg(
        long,
        env = "LEAT_GRANT",
        value_name = "NAMESPACE=NAME",
        value_delimiter = ' ',
        requires = "kubernetes"
    )]
    grant: Vec<Grant>,

    /// Offer the operations to the cluster's API server at --api-listen, with this certificate chain in PEM
    #[arg(long, env = "LEAT_API_TLS_CERT", value_name = "PATH", requires_all = ["api_tls_key", "kubernetes"])]
    api_tls_cert: Option<PathBuf>,

    /// Its key, in PEM
    #[arg(long, env = "LEAT_API_TLS_KEY", value_name = "PATH", requires = "api_tls_cert")]
    api_tls_key: Option<PathBuf>,
}

impl ClusterOptions {
    pub fn api_identity(&self) -> Option<IdentityFiles> {
        Some(IdentityFiles {
            certificate: self.api_tls_cert.clone()?,
            key: self.api_tls_key.clone()?,
        })
    }
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    (is_subdomain(name) && !name.contains('.'))
        .then(|| name.to_owned())
        .ok_or("expected the name of a namespace")
}

/// What decides where references lead.
#[derive(Debug, clap::Args)]
pub struct AddressOptions {
    /// Where events are posted and Services are reached
    #[arg(long, env = "LEAT_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,
    /// What producers know --listen as, for the addresses in each status
    #[arg(long, env = "LEAT_EXTERNAL_URL", value_name = "URL", value_parser = base_url)]
    external_url: Option<Url>,
    /// Give a Service an address, so that Leat does not run it; may be repeated, or separated by spaces
    #[arg(
        long,
        env = "LEAT_RESOLVE",
        value_name = "NAME[.NAMESPACE][:PORT]=URL",
        value_delimiter = ' '
    )]
    resolve: Vec<Override>,
    /// The Kafka for resources that name none
    #[arg(
        long,
        env = "LEAT_KAFKA_BOOTSTRAP",
        value_name = "HOST:PORT,...",
        value_parser = parse_servers
    )]
    kafka_bootstrap: Option<String>,
    /// The NATS for resources that name none
    #[arg(long, env = "LEAT_NATS_URL", hide_env_values = true, value_name = "URL,...", value_parser = Urls(nats::parse_urls))]
    nats_url: Option<String>,
    /// The RabbitMQ for resources that name none. Its port for streams is 120 below the URL's, unless
    /// the URL ends in ?stream_port=PORT
    #[arg(long, env = "LEAT_RABBITMQ_URL", hide_env_values = true, value_name = "URL,...", value_parser = Urls(rabbitmq::parse_urls))]
    rabbitmq_url: Option<String>,
    /// Let the JWTs of this OpenID Connect issuer name senders, for EventPolicies; may be repeated, or
    /// separated by spaces
    #[arg(long, env = "LEAT_OIDC_ISSUER", value_name = "URL", value_delimiter = ' ', value_parser = issuer)]
    oidc_issuer: Vec<String>,
}

fn base_url(text: &str) -> Result<Url, &'static str> {
    let is_base = |url: &Url| {
        matches!(url.scheme(), "http" | "https") && url.query().or(url.fragment()).is_none()
    };
    text.parse().ok().filter(is_base).ok_or("expected a URL such as https://events.example.com")
}

fn issuer(text: &str) -> Result<String, &'static str> {
    let is_secure = base_url(text).is_ok_and(|url| Issuers::is_secure(&url));
    is_secure.then(|| text.to_owned()).ok_or("expected an https URL, or an http one on loopback")
}

fn address_block(text: &str) -> Result<IpNet, &'static str> {
    let single = || text.trim().parse::<IpAddr>().map(IpNet::from);
    text.trim()
        .parse()
        .or_else(|_| single())
        .map_err(|_| "expected an address, or a block such as 10.1.0.0/16")
}

fn installation(text: &str) -> Result<String, &'static str> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    (is_plain && (1..=63).contains(&text.len()))
        .then(|| text.to_owned())
        .ok_or("expected 1 to 63 letters, digits, `-`, `_` or `.`, such as production")
}

impl AddressOptions {
    /// Returns the server's addresses. `listen` is the address that was bound, which differs from
    /// the flag if the port was 0.
    pub fn at(&self, listen: SocketAddr) -> Addresses {
        Addresses {
            listen,
            plain_listen: None,
            cluster: None,
            external_url: self.external_url.clone(),
            overrides: self.resolve.clone(),
            oidc_issuers: self.oidc_issuer.clone(),
            servers: [
                (&KAFKA, &self.kafka_bootstrap),
                (&nats::NATS, &self.nats_url),
                (&rabbitmq::RABBITMQ, &self.rabbitmq_url),
            ]
            .into_iter()
            .filter_map(|(backend, servers)| Some((backend.name, servers.clone()?)))
            .collect(),
        }
    }
}

impl Options {
    pub fn identity(&self) -> Option<IdentityFiles> {
        Some(IdentityFiles { certificate: self.tls_cert.clone()?, key: self.tls_key.clone()? })
    }

    pub fn in_cluster(&self) -> Option<InCluster> {
        let (served, grants) = (self.cluster.kubernetes?, self.cluster.grant.clone());
        Some(InCluster { served, grants, is_replicated: self.default_channel.is_shared })
    }

    pub fn serving(&self, folder: &Folder) -> io::Result<leat_serving::Settings> {
        let path = folder.path().canonicalize()?;
        // The path is part of the id because a copy of the folder has the same salt, and must not
        // take the original's containers for its own.
        let identity = format!("{}{}", folder.salt(), path.display());
        Ok(leat_serving::Settings {
            server_id: format!(
                "{:.8}",
                Uuid::new_v5(&Uuid::NAMESPACE_URL, identity.as_bytes()).to_string()
            ),
            folder: path.join("instances"),
            snapshots: path.join("snapshots"),
            engine: self.container_engine.clone(),
            // In a cluster, Kubernetes runs the pods.
            max_instances: if self.cluster.kubernetes.is_some() {
                0
            } else {
                self.max_instances.into()
            },
            max_reply_bytes: self.max_body_size,
        })
    }

    /// `own` has the addresses of all listeners.
    pub fn settings(
        &self,
        addresses: Addresses,
        api: SocketAddr,
        own: Vec<SocketAddr>,
    ) -> Settings {
        let limits = |quota, dead_letter_quota| Limits {
            quota,
            dead_letter_quota,
            retention: self.retention,
        };
        Settings {
            addresses,
            api_url: format!("https://{api}"),
            installation: self.installation.clone(),
            certificates: None,
            external_addresses: AddressRule { allowed: self.external_allow.clone(), own },
            default_backend: self.default_channel,
            storage: StorageSettings {
                data_dir: self.data_dir.clone(),
                disk_limits: limits(self.disk_quota, self.dead_letter_quota),
                total_disk_quota: self.total_disk_quota,
                memory_limits: limits(self.memory_quota, self.memory_quota),
                max_event_bytes: self.max_body_size,
            },
        }
    }
}

/// Checks a flag's URLs. clap's own parsers quote a value that they refuse, and these may hold passwords.
#[derive(Clone)]
struct Urls(fn(&str) -> Result<Vec<Url>, InvalidValue>);

impl clap::builder::TypedValueParser for Urls {
    type Value = String;

    fn parse_ref(
        &self,
        command: &clap::Command,
        flag: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<String, clap::Error> {
        let (text, flag) =
            (value.to_string_lossy(), flag.and_then(clap::Arg::get_long).unwrap_or_default());
        match self.0(&text) {
            Ok(_) => Ok(text.into_owned()),
            Err(why) => Err(command
                .clone()
                .error(clap::error::ErrorKind::ValueValidation, format!("--{flag}: {why}"))),
        }
    }
}
