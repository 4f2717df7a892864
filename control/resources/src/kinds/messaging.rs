//! `messaging.knative.dev`: channels and Subscription.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::fields::{Delivery, Destination, Reference};
use crate::schema::Content;
use crate::{Backend, Column, Context, FieldPath, Kind, Object, Report, Role, settings};

const GROUP: &str = "messaging.knative.dev";

pub static CHANNEL: Kind = Kind {
    group: GROUP,
    name: "Channel",
    plural: "channels",
    roles: &[Role::Addressable, Role::Ingress, Role::Channel, Role::ChoosesBackend],
    short_names: &["ch"],
    content: Content::spec::<ChannelSpec>(),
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
        Kind::find(&self.api_version, &self.kind).filter(|kind| kind.is_backing_channel())
    }

    pub fn backend(&self) -> Option<&'static Backend> {
        self.kind()?.backend
    }

    pub(crate) fn check(&self, path: &FieldPath, report: &mut Report) {
        let Some(kind) = self.kind() else {
            let known: Vec<_> = Kind::backing_channels().map(describe).collect();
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
        let chosen = object.setting_if_valid(&settings::CHANNEL);
        let earlier = context.previous.and_then(|previous| previous.get("spec.channelTemplate"));
        let default = (earlier.cloned())
            .or_else(|| chosen?.channel_template())
            .or_else(|| context.defaults.channel_template(&object.metadata.namespace).cloned())
            .or_else(|| Backend::usual().channel_template());
        object.default_spec("channelTemplate", default);

        let path = FieldPath::from("spec.channelTemplate");
        let read = |json: Option<&Value>| json.and_then(|json| Self::deserialize(json).ok());
        let template = read(object.get(path.as_str())).unwrap_or_default();
        template.check(&path, report);
        if read(earlier).is_some_and(|earlier| earlier.kind() != template.kind()) {
            report.immutable(path);
        } else if let Some(chosen) = chosen.filter(|chosen| Some(*chosen) != template.backend()) {
            let annotation = FieldPath::annotation(settings::CHANNEL.name);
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

pub static MEMORY: Backend = Backend { name: "memory", is_volatile: true, ..Backend::LOCAL };

pub static IN_MEMORY_CHANNEL: Kind = Kind {
    group: GROUP,
    name: "InMemoryChannel",
    plural: "inmemorychannels",
    roles: &[Role::Addressable, Role::Endpoint, Role::Ingress, Role::HoldsEvents, Role::Channel],
    backend: Some(&MEMORY),
    short_names: &["imc"],
    content: Content::spec::<BackingSpec>(),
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

pub(crate) fn admit_channel(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let spec: BackingSpec = object.spec_if_valid();
    Delivery::check(spec.delivery.as_ref(), &FieldPath::spec(), report);
    if !spec.subscribers.is_empty() {
        report.warn("spec.subscribers".into(), "is ignored; only Subscriptions subscribe");
    }
}

pub static SUBSCRIPTION: Kind = Kind {
    group: GROUP,
    name: "Subscription",
    plural: "subscriptions",
    roles: &[Role::Subscriber],
    short_names: &["sub"],
    columns: &[Column::AGE, Column::READY, Column::REASON],
    immutable: &["spec.channel.kind", "spec.channel.name"],
    content: Content::spec::<SubscriptionSpec>(),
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

fn admit_subscription(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let (spec, path): (SubscriptionSpec, _) =
        (object.spec_if_valid(), FieldPath::from("spec.channel"));
    let namespace = &object.metadata.namespace;
    spec.channel.check(&path, report);
    match spec.channel.key(namespace) {
        Some(key) if key.namespace != *namespace => {
            report.error(path.field("namespace"), "must be the Subscription's own");
        }
        Some(key) if key.kind.has(Role::Channel) => {}
        _ if spec.channel.kind.is_empty() => {}
        _ => {
            let kinds: Vec<_> = Kind::with(Role::Channel).map(describe).collect();
            report.incomplete(path, format!("expected one of: {}", kinds.join(", ")));
        }
    }
    spec.subscriber.check("spec.subscriber".into(), report);
    Destination::check_optional(spec.reply.as_ref(), "spec.reply".into(), report);
    Delivery::check(spec.delivery.as_ref(), &FieldPath::spec(), report);
}

fn describe(kind: &Kind) -> String {
    format!("{} of {}", kind.name, kind.api_version())
}
