use schemars::JsonSchema;
use serde::Deserialize;

use super::ServerConfig;
use super::stream::{check_name, check_stream, check_subject};
use crate::fields::Delivery;
use crate::kinds::leat::GROUP;
use crate::kinds::sources::SourceSpec;
use crate::schema::Content;
use crate::{Column, Context, FieldPath, Kind, Object, Report, Role};

pub static NATS_SOURCE: Kind = Kind {
    group: GROUP,
    name: "NatsSource",
    plural: "natssources",
    roles: &[Role::HoldsEvents, Role::Source, Role::Consumer],
    columns: &[
        Column::new("Stream", |o| o.text("spec.stream").into()).at(".spec.stream"),
        Column::new("Subject", |o| o.text("spec.subject").into()).at(".spec.subject"),
        Column::READY,
        Column::REASON,
        Column::AGE,
    ],
    // Another value would leave the unread messages behind.
    immutable: &["spec.stream", "spec.subject", "spec.consumer"],
    content: Content::spec::<NatsSourceSpec>(),
    admit: admit_source,
    ..Kind::USUAL
};

/// Sends each message of a NATS stream or subject as an event.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NatsSourceSpec {
    /// The stream that has the subject, unless given.
    pub stream: Option<String>,
    /// It may have wildcards. All of the stream's subjects, unless given.
    pub subject: Option<String>,
    /// An existing durable consumer to go on with; one of the source's own unless given.
    pub consumer: Option<String>,
    /// Where the source's own consumer starts: All (the default) or New.
    pub deliver_policy: DeliverPolicy,
    pub delivery: Option<Delivery>,
    #[serde(flatten)]
    pub server: ServerConfig,
    #[serde(flatten)]
    pub source: SourceSpec,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum DeliverPolicy {
    #[default]
    All,
    New,
}

fn admit_source(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let (spec, path): (NatsSourceSpec, _) = (object.spec_if_valid(), FieldPath::spec());
    spec.source.check(report);
    spec.server.check(&path, report);
    Delivery::check(spec.delivery.as_ref(), &path, report);
    if spec.stream.is_none() && spec.subject.is_none() {
        report.incomplete(path.field("stream"), "is required, unless a subject is given");
    }
    spec.stream.iter().for_each(|name| check_stream(name, path.field("stream"), report));
    spec.consumer.iter().for_each(|name| check_name(name, path.field("consumer"), report));
    spec.subject.iter().for_each(|subject| check_subject(subject, path.field("subject"), report));
    if spec.consumer.is_some() && spec.stream.is_none() {
        report.incomplete(path.field("stream"), "is required beside a consumer");
    } else if spec.consumer.is_some() && spec.subject.is_some() {
        report.error(
            path.field("subject"),
            "cannot narrow an existing consumer; remove one of the two",
        );
    }
}
