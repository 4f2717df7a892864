//! Plans the resources that are on NATS.

use leat_channel::backends::nats::{self, Connection, Login, Spec, StreamConfig};
use leat_channel::backends::streams::Layout;
use leat_channel::backends::{Mapping, Secret};
use leat_channel::{ChannelSpec, FeedSpec, LeaseSpec};
use leat_resources::kinds::NATS_SOURCE;
use leat_resources::kinds::core::decode_base64;
use leat_resources::kinds::nats::BROKER_CONFIG;
use leat_resources::kinds::nats::StreamSettings;
use leat_resources::kinds::nats::{
    BROKER_SERVER, CHANNEL_SERVER, DeliverPolicy, NATS, NatsChannelSpec, NatsSourceSpec,
    SERVER_KEY, ServerConfig, broker_stream, parse_urls,
};
use leat_resources::kinds::{BROKER, NATS_CHANNEL};
use leat_resources::settings::{STREAM_REPLICAS, STREAM_RETENTION};
use leat_resources::{Admitted, Backend, ConditionState, Status, knative_config};
use serde::Deserialize;

use super::BackendPlan;
use super::secrets::{entry, required, secret, tls, unescaped};
use super::streams::{BROKER_PARTITIONS, FRAGMENT, layout, lease_name, outbox_layout};
use crate::ChosenName;
use crate::channels::broker_config;
use crate::{PlanError, Resolver};

const EVENT_TYPE: &str = "dev.leat.nats.message";

pub(super) struct Nats;

impl BackendPlan for Nats {
    fn backend(&self) -> &'static Backend {
        &NATS
    }

    fn channel(&self, owner: &Admitted, resolver: Resolver<'_>) -> Result<ChannelSpec, PlanError> {
        Ok(ChannelSpec::Nats(spec_of(owner, resolver)?.into()))
    }

    fn outbox(
        &self,
        name: &str,
        source: &Admitted,
        resolver: Resolver<'_>,
    ) -> Result<ChannelSpec, PlanError> {
        Ok(plain(
            default_connection(resolver, [BROKER_SERVER, CHANNEL_SERVER])?,
            outbox_layout(name, source),
        ))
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
            None => default_connection(resolver, [BROKER_SERVER, CHANNEL_SERVER])
                .map(|connection| (lease_name(name, None), connection)),
        };
        Some(place.map(|(name, connection)| LeaseSpec {
            channel: plain(connection, Layout::of_lease(&name)),
            name,
        }))
    }

    fn chosen_names(&self, object: &Admitted) -> Vec<ChosenName> {
        if object.kind == &NATS_CHANNEL {
            let stream = object.spec::<NatsChannelSpec>().stream;
            return names_in(&stream.config, &stream.override_name);
        }
        if object.kind != &NATS_SOURCE {
            return object
                .setting(&BROKER_CONFIG)
                .map(|config| names_in(&config.stream, ""))
                .unwrap_or_default();
        }
        let is_on_leats = object.text("spec.url").is_empty();
        let names =
            [("stream", object.text("spec.stream")), ("subject", object.text("spec.subject"))];
        let chosen = |(what, name): (_, &str)| ChosenName {
            what,
            name: name.into(),
            needs_grant: is_on_leats || name.contains("LEAT_"),
        };
        names.into_iter().filter(|(_, name)| !name.is_empty()).map(chosen).collect()
    }

    fn ingress_hosts(&self) -> &'static [(&'static str, &'static str)] {
        &[("nats-broker-ingress", "")]
    }

    fn failure_reason(&self) -> &'static str {
        "NatsUnavailable"
    }

    fn report_channel(
        &self,
        status: &mut Status,
        owner: &Admitted,
        open: &ConditionState,
        _: Resolver<'_>,
    ) {
        let conditions: &[_] = match owner.kind == &BROKER {
            true => &["StreamReady", "IngressReady", "FilterReady"],
            false => &[
                "StreamReady",
                "DispatcherReady",
                "ServiceReady",
                "EndpointsReady",
                "ChannelServiceReady",
            ],
        };
        conditions.iter().for_each(|condition| status.mark(condition, open.clone()));
    }
}

/// The streams and subjects that a channel would take or read from.
fn names_in(settings: &StreamSettings, own_stream: &str) -> Vec<ChosenName> {
    let config = serde_json::json!(settings.to_api());
    let listed = |field: &str| config[field].as_array().into_iter().flatten();
    let streams = listed("sources")
        .filter_map(|source| source["name"].as_str())
        .chain([own_stream])
        .map(|name| ("stream", name));
    let subjects = listed("subjects").filter_map(|subject| Some(("subject", subject.as_str()?)));
    let names = streams.chain(subjects).filter(|(_, name)| !name.is_empty());
    names.map(|(what, name)| ChosenName { what, name: name.into(), needs_grant: true }).collect()
}

fn plain(connection: Connection, layout: Layout) -> ChannelSpec {
    ChannelSpec::Nats(
        Spec { connection, layout, first_stream: None, config: StreamConfig::new() }.into(),
    )
}

fn spec_of(owner: &Admitted, resolver: Resolver<'_>) -> Result<Spec, PlanError> {
    let channel: Option<NatsChannelSpec> = match owner.kind == &BROKER {
        false => Some(owner.spec()),
        true => match broker_config(owner, resolver.lookup)?
            .as_deref()
            .map(knative_config::broker_channel)
        {
            Some(Ok(template)) if template.kind() == Some(&NATS_CHANNEL) => Some(
                NatsChannelSpec::deserialize(&template.spec).map_err(|error| error.to_string())?,
            ),
            _ => None,
        },
    };
    // A Broker's template is in a ConfigMap, which admission does not see.
    if let Some((cluster, NatsChannelSpec { stream, .. })) =
        resolver.addresses.cluster.as_ref().zip(channel.as_ref())
    {
        cluster.check_names(
            &owner.metadata.namespace,
            names_in(&stream.config, &stream.override_name),
        )?;
    }
    let (servers, mut config, first_stream) = match channel {
        Some(NatsChannelSpec { stream, .. }) => (
            [CHANNEL_SERVER, BROKER_SERVER],
            stream.config.to_api(),
            Some(stream.override_name).filter(|name| !name.is_empty()),
        ),
        None => {
            ([BROKER_SERVER, CHANNEL_SERVER], broker_stream(owner, resolver.lookup).to_api(), None)
        }
    };
    config.extend(
        owner.setting(&STREAM_REPLICAS).map(|count| ("num_replicas".to_owned(), count.into())),
    );
    config.extend(
        owner
            .setting(&STREAM_RETENTION)
            .map(|time| ("max_age".to_owned(), (time.as_nanos() as u64).into())),
    );
    let layout = layout(owner, if owner.kind == &BROKER { BROKER_PARTITIONS } else { 1 });
    Ok(Spec { connection: default_connection(resolver, servers)?, layout, first_stream, config })
}

/// Plans what a NatsSource reads. The server's own credentials are never sent to a URL that it names.
pub(crate) fn feed(source: &Admitted, resolver: Resolver<'_>) -> Result<FeedSpec, PlanError> {
    let (spec, metadata): (NatsSourceSpec, _) = (source.spec(), &source.metadata);
    let (namespace, name) = (&metadata.namespace, &metadata.name);
    let connection = match spec.server.url.as_str() {
        "" => signed_in(
            default_connection(resolver, [BROKER_SERVER, CHANNEL_SERVER])?,
            &spec.server,
            namespace,
            resolver,
        )?,
        urls => signed_in(at(urls)?, &spec.server, namespace, resolver)?,
    };
    let read = spec.stream.as_deref().or(spec.subject.as_deref()).unwrap_or_default();
    let read = percent_encoding::utf8_percent_encode(read, FRAGMENT);
    let own = Layout::new(&format!("{namespace}.{name}"), 1).name().replace('.', "_");
    Ok(FeedSpec::Nats(nats::FeedSpec {
        connection,
        mapping: Mapping {
            kind: EVENT_TYPE,
            source: format!("/apis/v1/namespaces/{namespace}/natssources/{name}#{read}"),
            extensions: spec.source.ce_overrides.extensions,
        },
        creates_consumer: spec.consumer.is_none(),
        consumer: spec.consumer.unwrap_or(format!("LEAT_{own}")),
        starts_at_end: spec.deliver_policy == DeliverPolicy::New,
        stream: spec.stream,
        subject: spec.subject,
    }))
}

/// Returns the NATS in the first of these Knative ConfigMaps that exists, or else the one that
/// `--nats-url` names.
fn default_connection(resolver: Resolver<'_>, names: [&str; 2]) -> Result<Connection, PlanError> {
    let mut all =
        names.into_iter().filter_map(|name| resolver.lookup.get(&knative_config::key(name)));
    let found = all.find(|config_map| config_map.entry(SERVER_KEY).is_some());
    let (config, key) =
        (found.as_deref().map(ServerConfig::of).unwrap_or_default(), knative_config::key(names[0]));
    let urls = Some(&config.url)
        .filter(|url| !url.is_empty())
        .or(resolver.addresses.servers.get(NATS.name));
    let urls =
        urls.ok_or_else(|| format!("no NATS is named; pass --nats-url, or give a url in {key}"))?;
    signed_in(at(urls)?, &config, &key.namespace, resolver)
}

/// Takes the credentials out of the URLs. A user without a password is a token.
fn at(urls: &str) -> Result<Connection, PlanError> {
    let urls = parse_urls(urls)?;
    let login = urls.iter().find(|url| !url.username().is_empty()).map(|url| {
        match (unescaped(url.username()), url.password()) {
            (user, Some(password)) => {
                Login::Password { user, password: Secret(unescaped(password)) }
            }
            (token, None) => Login::Token(Secret(token)),
        }
    });
    let tls = urls.iter().any(|url| url.scheme() == "tls").then(Default::default);
    let bare = |url: &url::Url| {
        format!("{}://{}", url.scheme(), &url[url::Position::BeforeHost..url::Position::AfterPort])
    };
    Ok(Connection { urls: urls.iter().map(bare).collect(), login, tls })
}

/// Adds what the settings say of signing in. Their Secrets are in `namespace`.
fn signed_in(
    mut connection: Connection,
    config: &ServerConfig,
    namespace: &str,
    resolver: Resolver<'_>,
) -> Result<Connection, PlanError> {
    let secret = |name: &str| secret(namespace, name, resolver.lookup);
    if let Some(named) = &config.auth.credential_file.secret {
        let file = required(&secret(&named.name)?, named.key.as_deref().unwrap_or("nats.creds"))?;
        // The client finds the seed by the line end that follows it.
        connection.login = Some(Login::Credentials(Secret(file + "\n")));
    } else if let Some(named) = &config.auth.secret {
        let secret = secret(&named.name)?;
        connection.login = Some(
            match [&["user", "username"][..], &["token"], &["nkey"]]
                .map(|names| entry(&secret, names))
            {
                [Some(user), None, None] => {
                    Login::Password { user, password: Secret(required(&secret, "password")?) }
                }
                [None, Some(token), None] => Login::Token(Secret(token)),
                [None, None, Some(seed)] => Login::Nkey(Secret(seed)),
                _ => {
                    return Err(format!(
                        "{} needs exactly one of user, token and nkey",
                        secret.key()
                    )
                    .into());
                }
            },
        );
    }
    let client = config.auth.tls.secret.as_ref().map(|named| secret(&named.name)).transpose()?;
    let mut authorities =
        Vec::from_iter(client.as_ref().and_then(|secret| entry(secret, &["ca.crt"])));
    match &config.tls {
        Some(given) if !given.ca_bundle.is_empty() => {
            let pem = decode_base64(&given.ca_bundle).ok_or("tls.caBundle must be in base64")?;
            authorities.push(String::from_utf8_lossy(&pem).into_owned());
        }
        Some(given) if let Some(named) = &given.secret => {
            authorities.push(required(&secret(&named.name)?, "ca.crt")?)
        }
        _ => {}
    }
    if client.is_some() || !authorities.is_empty() {
        let part = |name| client.as_ref().map(|secret| required(secret, name)).transpose();
        let authority = Some(authorities.join("\n")).filter(|pem| !pem.is_empty());
        connection.tls = Some(tls(authority, [part("tls.crt")?, part("tls.key")?])?);
    }
    Ok(connection)
}
