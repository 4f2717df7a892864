//! Plans the resources that are on RabbitMQ.

use leat_channel::backends::rabbitmq::{self, Connection, Node, Spec};
use leat_channel::backends::streams::Layout;
use leat_channel::backends::{Mapping, Secret};
use leat_channel::{ChannelSpec, FeedSpec, LeaseSpec};
use leat_resources::kinds::eventing::{BrokerSpec, CLASS};
use leat_resources::kinds::rabbitmq::{
    BROKER_CLASS, BrokerConfigSpec, ClusterReference, RABBITMQ, RabbitmqSourceSpec, parse_urls,
};
use leat_resources::kinds::{BROKER, RABBITMQ_BROKER_CONFIG};
use leat_resources::settings::{STREAM_REPLICAS, STREAM_RETENTION};
use leat_resources::{Admitted, Backend, ConditionState, Status, knative_config};
use percent_encoding::utf8_percent_encode;
use url::Url;

use super::BackendPlan;
use super::secrets::{entry, required, secret, tls, unescaped};
use super::streams::{BROKER_PARTITIONS, FRAGMENT, layout, lease_name, outbox_layout};
use crate::{ChosenName, PlanError, Resolver};

const EVENT_TYPE: &str = "dev.knative.rabbitmq.event";
/// The Secret in Knative's namespace that says where RabbitMQ is, for a resource that names none.
const DEFAULT_SECRET: &str = "rabbitmq-connection";
/// RabbitMQ's usual ports for streams lie this far below those for AMQP.
const STREAM_PORT_DISTANCE: u16 = 120;

pub(super) struct Rabbitmq;

impl BackendPlan for Rabbitmq {
    fn backend(&self) -> &'static Backend {
        &RABBITMQ
    }

    fn channel(&self, owner: &Admitted, resolver: Resolver<'_>) -> Result<ChannelSpec, PlanError> {
        Ok(ChannelSpec::Rabbitmq(spec_of(owner, resolver)?.into()))
    }

    fn outbox(
        &self,
        name: &str,
        source: &Admitted,
        resolver: Resolver<'_>,
    ) -> Result<ChannelSpec, PlanError> {
        Ok(plain(default_connection(resolver)?, outbox_layout(name, source)))
    }

    fn lease(
        &self,
        name: &str,
        channel: Option<&Admitted>,
        resolver: Resolver<'_>,
    ) -> Option<Result<LeaseSpec, PlanError>> {
        let place = match channel {
            Some(channel) => spec_of(channel, resolver)
                .map(|spec| (lease_name(name, Some(&spec.layout)), spec.connection)),
            None => {
                default_connection(resolver).map(|connection| (lease_name(name, None), connection))
            }
        };
        Some(place.map(|(name, connection)| LeaseSpec {
            channel: plain(connection, Layout::of_lease(&name)),
            name,
        }))
    }

    fn chosen_names(&self, object: &Admitted) -> Vec<ChosenName> {
        let needs_grant = object.get("spec.rabbitmqClusterReference.connectionSecret").is_none();
        let fields = [
            ("queue", "spec.rabbitmqResourcesConfig.queueName"),
            ("exchange", "spec.rabbitmqResourcesConfig.exchangeName"),
            ("virtual host", "spec.rabbitmqResourcesConfig.vhost"),
            ("virtual host", "spec.vhost"),
        ];
        let chosen = fields.map(|(what, field)| ChosenName {
            what,
            name: object.text(field).into(),
            needs_grant,
        });
        chosen.into_iter().filter(|chosen| !["", "/"].contains(&&*chosen.name)).collect()
    }

    fn default_secrets(&self) -> &'static [&'static str] {
        &[DEFAULT_SECRET]
    }

    fn failure_reason(&self) -> &'static str {
        "RabbitmqUnavailable"
    }

    fn report_channel(
        &self,
        status: &mut Status,
        _: &Admitted,
        open: &ConditionState,
        _: Resolver<'_>,
    ) {
        for condition in ["StreamReady", "IngressReady"] {
            status.mark(condition, open.clone());
        }
    }
}

fn plain(connection: Connection, layout: Layout) -> ChannelSpec {
    ChannelSpec::Rabbitmq(
        Spec { connection, layout, max_age: None, max_bytes: None, replicas: None }.into(),
    )
}

fn spec_of(owner: &Admitted, resolver: Resolver<'_>) -> Result<Spec, PlanError> {
    let is_broker = owner.kind == &BROKER;
    // Knative's class delivers all of a Trigger's events in order, which takes one partition.
    let is_spread = is_broker && owner.annotation(CLASS) != Some(BROKER_CLASS);
    let layout = layout(owner, if is_spread { BROKER_PARTITIONS } else { 1 });
    Ok(Spec {
        connection: if is_broker {
            broker_connection(owner, resolver)?
        } else {
            default_connection(resolver)?
        },
        max_age: owner.setting(&STREAM_RETENTION),
        max_bytes: None,
        replicas: owner.setting(&STREAM_REPLICAS).map(|count| count as u32),
        layout,
    })
}

fn broker_connection(broker: &Admitted, resolver: Resolver<'_>) -> Result<Connection, PlanError> {
    let own = &broker.metadata.namespace;
    let Some(config) = broker.spec::<BrokerSpec>().config else {
        return default_connection(resolver);
    };
    match config.key(own) {
        Some(key) if key.kind == &RABBITMQ_BROKER_CONFIG => {
            let spec: BrokerConfigSpec =
                resolver.lookup.get(&key).ok_or_else(|| PlanError::Missing(key.clone()))?.spec();
            let cluster = spec.rabbitmq_cluster_reference;
            Ok(in_virtual_host(
                referred(cluster.as_ref(), &key.namespace, own, resolver)?,
                &spec.vhost,
            ))
        }
        None if config.kind == CLUSTER_KIND => {
            let cluster = ClusterReference {
                name: config.name,
                namespace: config.namespace,
                connection_secret: None,
            };
            referred(Some(&cluster), own, own, resolver)
        }
        _ => default_connection(resolver),
    }
}

/// The kind of RabbitMQ's own operator, which a Broker's `spec.config` may name.
pub(crate) const CLUSTER_KIND: &str = "RabbitmqCluster";

/// Plans what a RabbitmqSource reads.
pub(crate) fn feed(source: &Admitted, resolver: Resolver<'_>) -> Result<FeedSpec, PlanError> {
    let (spec, metadata): (RabbitmqSourceSpec, _) = (source.spec(), &source.metadata);
    let (namespace, name, resources) =
        (&metadata.namespace, &metadata.name, spec.rabbitmq_resources_config);
    if resources.queue_name.starts_with("leat.") {
        return Err(
            "the queues whose names start with \"leat.\" are Leat's own streams; name another"
                .into(),
        );
    }
    let connection =
        referred(spec.rabbitmq_cluster_reference.as_ref(), namespace, namespace, resolver)?;
    let queue = utf8_percent_encode(&resources.queue_name, FRAGMENT);
    Ok(FeedSpec::Rabbitmq(rabbitmq::FeedSpec {
        connection: in_virtual_host(connection, &resources.vhost),
        mapping: Mapping {
            kind: EVENT_TYPE,
            source: format!("/apis/v1/namespaces/{namespace}/rabbitmqsources/{name}#{queue}"),
            extensions: spec.source.ce_overrides.extensions,
        },
        exchange: (!resources.predeclared).then_some(resources.exchange_name),
        queue: resources.queue_name,
    }))
}

fn in_virtual_host(connection: Connection, name: &str) -> Connection {
    if name.is_empty() {
        connection
    } else {
        Connection { virtual_host: name.to_owned(), ..connection }
    }
}

/// Follows a reference that stands in the namespace `from`, for a resource in the namespace `user`.
fn referred(
    cluster: Option<&ClusterReference>,
    from: &str,
    user: &str,
    resolver: Resolver<'_>,
) -> Result<Connection, PlanError> {
    let Some(cluster) = cluster else { return default_connection(resolver) };
    // Leat runs no RabbitmqCluster, so the flag stands in for any. That does not depend on whether the
    // operator's Secret exists just now, or events would be left behind on one server or the other.
    if let (None, Some(urls)) =
        (&cluster.connection_secret, resolver.addresses.servers.get(RABBITMQ.name))
    {
        return Ok(at(&parse_urls(urls)?));
    }
    let namespace = if cluster.namespace.is_empty() { from } else { &cluster.namespace };
    let name = cluster
        .connection_secret
        .as_ref()
        .map_or(format!("{}-default-user", cluster.name), |named| named.name.clone());
    // In a cluster, only a reference that stands in Knative's namespace can name a Secret there.
    let is_offered = namespace == knative_config::key("").namespace
        && (resolver.addresses.cluster.is_none() || from == namespace);
    match namespace == user || is_offered {
        true => from_secret(&secret(namespace, &name, resolver.lookup)?, resolver),
        false => Err(format!("the Secret {namespace}/{name} is in another namespace; copy it to {user}, and name that").into()),
    }
}

/// Returns the RabbitMQ in the default Secret, or else the one that `--rabbitmq-url` names.
fn default_connection(resolver: Resolver<'_>) -> Result<Connection, PlanError> {
    let namespace = knative_config::key("").namespace;
    match (secret(&namespace, DEFAULT_SECRET, resolver.lookup), resolver.addresses.servers.get(RABBITMQ.name)) {
        (Ok(secret), _) => from_secret(&secret, resolver),
        (_, Some(urls)) => Ok(at(&parse_urls(urls)?)),
        _ => Err(format!("no RabbitMQ is named; pass --rabbitmq-url, or create the Secret {namespace}/{DEFAULT_SECRET}").into()),
    }
}

/// The first URL gives the user and the virtual host. As in RabbitMQ's own clients, the user is guest
/// unless given.
fn at(urls: &[Url]) -> Connection {
    let node = |url: &Url| {
        let amqp_port = url.port().unwrap_or(if url.scheme() == "amqps" { 5671 } else { 5672 });
        let given = url.query_pairs().find_map(|(_, port)| port.parse().ok());
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        Node {
            host,
            amqp_port,
            stream_port: given.unwrap_or(amqp_port.saturating_sub(STREAM_PORT_DISTANCE)),
        }
    };
    let path =
        urls.first().map(|url| url.path().trim_start_matches('/')).filter(|path| !path.is_empty());
    let named = urls.iter().find(|url| !url.username().is_empty());
    let (user, password) = named
        .map_or(("guest", "guest"), |url| (url.username(), url.password().unwrap_or_default()));
    Connection {
        nodes: urls.iter().map(node).collect(),
        virtual_host: path.map_or("/".into(), unescaped),
        login: Some((unescaped(user), Secret(unescaped(password)))),
        tls: urls.iter().any(|url| url.scheme() == "amqps").then(Default::default),
    }
}

/// Reads a Secret in Knative's layout, or in that of RabbitMQ's operator. There `uri` is the address
/// of the management API, of which only the host and whether it has TLS count.
fn from_secret(found: &Admitted, resolver: Resolver<'_>) -> Result<Connection, PlanError> {
    let invalid =
        |why: &dyn std::fmt::Display| PlanError::Invalid(format!("{}: {why}", found.key()));
    let port = |names: &[&str]| {
        let parsed = entry(found, names).map(|text| text.trim().parse::<u16>());
        parsed
            .transpose()
            .map_err(|_| invalid(&format_args!("{} must be a port's number", names[0])))
    };
    let address = entry(found, &["uri", "host"]).map_or_else(|| required(found, "uri"), Ok)?;
    let urls = match address.trim() {
        urls if urls.starts_with("amqp://") || urls.starts_with("amqps://") => urls.to_owned(),
        other => {
            let url = if other.contains("://") {
                Url::parse(other)
            } else {
                Url::parse(&format!("http://{other}"))
            };
            let url = url.map_err(|_| invalid(&"uri must be a host or a URL"))?;
            let port = port(&["port"])?;
            let has_tls = url.scheme() == "https" || port == Some(5671);
            let port = port.map(|port| format!(":{port}")).unwrap_or_default();
            format!(
                "{}://{}{port}",
                if has_tls { "amqps" } else { "amqp" },
                url.host_str().unwrap_or_default()
            )
        }
    };
    let urls = parse_urls(&urls).map_err(|why| invalid(&why))?;
    let mut connection = at(&urls);
    if let Some(port) = port(&["streamPort", "stream-port"])? {
        connection.nodes.iter_mut().for_each(|node| node.stream_port = port);
    }
    let authority = match entry(found, &["caSecretName"]) {
        Some(name) => Some(required(
            &secret(&found.metadata.namespace, name.trim(), resolver.lookup)?,
            "ca.crt",
        )?),
        None => entry(found, &["ca.crt"]),
    };
    let identity = ["tls.crt", "tls.key"].map(|name| entry(found, &[name]));
    if let Some(user) = entry(found, &["username"]) {
        connection.login = Some((user, Secret(required(found, "password")?)));
    } else if identity[0].is_some() && urls.iter().all(|url| url.username().is_empty()) {
        connection.login = None;
    }
    match connection.tls {
        Some(_) => connection.tls = Some(tls(authority, identity).map_err(|why| invalid(&why))?),
        None if identity[0].is_some() => {
            return Err(invalid(&"a certificate needs TLS; start uri with amqps:// or https://"));
        }
        None => {}
    }
    Ok(connection)
}
