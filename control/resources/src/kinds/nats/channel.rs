use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::config::{
    BROKER_DEFAULTS, BROKER_SERVER, CHANNEL_SERVER, SETTINGS, check_annotation, check_key,
};
use super::stream::{StreamSettings, check_stream};
use crate::kinds::messaging::{BackingSpec, admit_channel};
use crate::kinds::streams;
use crate::schema::Content;
use crate::{Backend, Column, Kind, Role};

pub static NATS: Backend = Backend {
    name: "nats",
    is_shared: true,
    broker_classes: &["NatsJetStreamBroker"],
    config_maps: &[BROKER_DEFAULTS, BROKER_SERVER, CHANNEL_SERVER],
    check_config_key: check_key,
    settings: SETTINGS,
    check: |object, previous, report| {
        streams::check(&NATS, object, previous, report);
        check_annotation(object, report);
    },
    ..Backend::LOCAL
};

pub static NATS_CHANNEL: Kind = Kind {
    group: "messaging.knative.dev",
    versions: &["v1alpha1"],
    name: "NatsJetStreamChannel",
    plural: "natsjetstreamchannels",
    roles: &[Role::Addressable, Role::Endpoint, Role::Ingress, Role::HoldsEvents, Role::Channel],
    backend: Some(&NATS),
    short_names: &["natsjsmc"],
    columns: &[Column::READY, Column::REASON, Column::URL, Column::AGE],
    immutable: &["spec.stream.overrideName", "spec.stream.config.storage"],
    content: Content::spec::<NatsChannelSpec>(),
    admit: |object, context, report| {
        let spec: NatsChannelSpec = object.spec_if_valid();
        spec.stream.config.check(&"spec.stream.config".into(), report);
        if !spec.stream.override_name.is_empty() {
            check_stream(&spec.stream.override_name, "spec.stream.overrideName".into(), report);
        }
        if spec.consumer_config_template.is_some() {
            let message =
                "is ignored; a Subscription's delivery and annotations say how it is served";
            report.warn("spec.consumerConfigTemplate".into(), message);
        }
        admit_channel(object, context, report);
    },
    ..Kind::USUAL
};

/// A channel that keeps its events in NATS JetStream.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NatsChannelSpec {
    pub stream: Stream,
    /// Ignored: Leat keeps its subscribers' progress itself.
    consumer_config_template: Option<Map<String, Value>>,
    /// Ignored: there is no dispatcher to deploy.
    deployment_spec_template: Option<Map<String, Value>>,
    #[serde(flatten)]
    pub common: BackingSpec,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Stream {
    /// The name of the stream of events.
    pub override_name: String,
    pub config: StreamSettings,
}
