//! `messaging.knative.dev`: channels and Subscription.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{KAFKA_CHANNEL, SLED_CHANNEL};
use crate::fields::settings::{
    self, DEDUP_WINDOW, HEADERS_SECRET, HOLD_WHEN_DOWN, KAFKA_GROUP, MAX_CONCURRENCY, ORDER,
    PAUSED, RATE_LIMIT, REPLIES, SIGNING_SECRET, START, TOKEN_SECRET,
};
use crate::fields::{Backend, Delivery, Destination, Reference};
use crate::kind::spec_schema;
use crate::{Column, Context, FieldPath, Kind, Object, Report, kafka_names};

const GROUP: &str = "messaging.knative.dev";

/// The kinds that hold events themselves.
pub static BACKING_KINDS: [(&Kind, Backend); 3] = [
    (&IN_MEMORY_CHANNEL, Backend::Memory),
    (&SLED_CHANNEL, Backend::Sled),
    (&KAFKA_CHANNEL, Backend::Kafka),
];

pub fn backend_of(kind: &Kind) -> Option<Backend> {
    BACKING_KINDS.iter().find(|(backing, _)| *backing == kind).map(|(_, backend)| *backend)
}

pub static CHANNEL: Kind = Kind {
    group: GROUP,
    name: "Channel",
    plural: "channels",
    short_names: &["ch"],
    settings: &[settings::CHANNEL, DEDUP_WINDOW, TOKEN_SECRET],
    content_schema: spec_schema::<ChannelSpec>,
    admit: |object, context, report| {
        ChannelTemplate::admit(object, context, report);
        admit_channel(object, context, report);
    },
    ..Kind::USUAL
};

/// Takes events, stores them, and hands each to every one of its Subscriptions.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ChannelSpec {
    pub channel_template: ChannelTemplate,
    #[serde(flatten)]
    pub common: BackingSpec,
}

/// The kind of channel to make; the server's default unless given.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ChannelTemplate {
    api_version: String,
    kind: String,
    /// The spec of the channel that is made.
    pub spec: Map<String, Value>,
}

impl ChannelTemplate {
    pub fn kind(&self) -> Option<&'static Kind> {
        Kind::find(&self.api_version, &self.kind).filter(|kind| backend_of(kind).is_some())
    }

    pub fn backend(&self) -> Option<Backend> {
        backend_of(self.kind()?)
    }

    pub(crate) fn check(&self, path: &FieldPath, report: &mut Report) {
        let Some(kind) = self.kind() else {
            let known =
                BACKING_KINDS.map(|(kind, _)| format!("{} of {}", kind.name, kind.api_version()));
            let found = format!("{:?} of {:?}", self.kind, self.api_version);
            return report.incomplete(
                path.clone(),
                format!("expected {}, found {found}", known.join(" or ")),
            );
        };
        let context = Context {
            defaults: &Default::default(),
            find: &|_| None,
            previous: None,
            strict: true,
        };
        let document = json!({"metadata": {"name": "template"}, "spec": self.spec});
        report.nest(path, crate::admit(kind, document, &context).1);
    }

    /// Fills in and checks `spec.channelTemplate`. Its kind is fixed when the resource is created.
    pub(crate) fn admit(object: &mut Object, context: &Context<'_>, report: &mut Report) {
        let (defaults, chosen) = (context.defaults, object.chosen_backend());
        let naming = |backend: Backend| {
            let kind =
                BACKING_KINDS.iter().find(|(_, known)| *known == backend).map(|(kind, _)| kind);
            kind.map(|kind| json!({"apiVersion": kind.api_version(), "kind": kind.name}))
        };
        let earlier = context.previous.and_then(|previous| previous.get("spec.channelTemplate"));
        let default = (earlier.cloned())
            .or_else(|| naming(chosen?))
            .or_else(|| defaults.channel_template(&object.metadata.namespace).cloned())
            .or_else(|| naming(defaults.backend));
        object.default_spec("channelTemplate", default);

        let path = FieldPath::from("spec.channelTemplate");
        let read = |json: Option<&Value>| json.and_then(|json| Self::deserialize(json).ok());
        let template = read(object.get(path.as_str())).unwrap_or_default();
        template.check(&path, report);
        if read(earlier).is_some_and(|earlier| earlier.kind() != template.kind()) {
            report.immutable(path);
        } else if let Some(chosen) = chosen.filter(|chosen| Some(*chosen) != template.backend()) {
            let annotation = FieldPath::annotation(settings::CHANNEL);
            match earlier {
                Some(_) => report.immutable(annotation),
                None => report.error(
                    annotation,
                    format!("asks for {chosen}, unlike spec.channelTemplate; remove one"),
                ),
            }
        }
    }
}

pub static IN_MEMORY_CHANNEL: Kind = Kind {
    group: GROUP,
    name: "InMemoryChannel",
    plural: "inmemorychannels",
    short_names: &["imc"],
    settings: &[DEDUP_WINDOW, TOKEN_SECRET],
    content_schema: spec_schema::<BackingSpec>,
    admit: admit_channel,
    ..Kind::USUAL
};

/// A channel of one particular backend. An InMemoryChannel loses its events when Leat stops; a
/// SledChannel keeps them on disk.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BackingSpec {
    pub delivery: Option<Delivery>,
    /// Ignored: Knative writes this list from the Subscriptions.
    subscribers: Vec<Value>,
}

pub(super) fn admit_channel(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let spec: BackingSpec = object.spec();
    Delivery::check(spec.delivery.as_ref(), &FieldPath::spec(), report);
    if !spec.subscribers.is_empty() {
        report.warn("spec.subscribers".into(), "is ignored; only Subscriptions subscribe");
    }
}

pub static SUBSCRIPTION: Kind = Kind {
    group: GROUP,
    name: "Subscription",
    plural: "subscriptions",
    short_names: &["sub"],
    columns: &[Column::AGE, Column::READY, Column::REASON],
    immutable: &["spec.channel.kind", "spec.channel.name"],
    settings: &[
        MAX_CONCURRENCY,
        KAFKA_GROUP,
        START,
        ORDER,
        RATE_LIMIT,
        PAUSED,
        HOLD_WHEN_DOWN,
        HEADERS_SECRET,
        SIGNING_SECRET,
        REPLIES,
    ],
    content_schema: spec_schema::<SubscriptionSpec>,
    admit: admit_subscription,
    ..Kind::USUAL
};

/// Delivers every event of a channel to a subscriber.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SubscriptionSpec {
    /// A channel in the same namespace.
    pub channel: Reference,
    pub subscriber: Destination,
    /// Where the subscriber's replies go. Without one they are discarded.
    pub reply: Option<Destination>,
    pub delivery: Option<Delivery>,
}

fn admit_subscription(object: &mut Object, context: &Context<'_>, report: &mut Report) {
    kafka_names::check_subscriber(object, context, report);
    let (spec, path): (SubscriptionSpec, _) = (object.spec(), FieldPath::from("spec.channel"));
    let namespace = &object.metadata.namespace;
    spec.channel.check(&path, report);
    match spec.channel.key(namespace) {
        Some(key) if key.namespace != *namespace => {
            report.error(path.field("namespace"), "must be the Subscription's own");
        }
        Some(key) if key.kind == &CHANNEL || backend_of(key.kind).is_some() => {}
        _ if spec.channel.kind.is_empty() => {}
        _ => {
            let kinds = BACKING_KINDS.iter().map(|(kind, _)| *kind).chain([&CHANNEL]);
            let kinds: Vec<_> =
                kinds.map(|kind| format!("{} of {}", kind.name, kind.api_version())).collect();
            report.incomplete(path, format!("expected one of: {}", kinds.join(", ")));
        }
    }
    spec.subscriber.check("spec.subscriber".into(), report);
    Destination::check_optional(spec.reply.as_ref(), "spec.reply".into(), report);
    Delivery::check(spec.delivery.as_ref(), &FieldPath::spec(), report);
}
