use schemars::JsonSchema;
use serde::Deserialize;

use super::eventing::{BROKER, GROUP};
use crate::fields::{Delivery, Destination, IsoDuration, Reference};
use crate::schema::Content;
use crate::{Context, FieldPath, Kind, Object, Report, Role};

pub static REQUEST_REPLY: Kind = Kind {
    group: GROUP,
    versions: &["v1alpha1"],
    name: "RequestReply",
    plural: "requestreplies",
    short_names: &["rr"],
    roles: &[Role::Addressable, Role::Endpoint, Role::Processor, Role::Forwards],
    content: Content::spec::<RequestReplySpec>(),
    admit,
    ..Kind::USUAL
};

/// Puts a caller's event into a Broker, and answers the caller with the reply to it.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RequestReplySpec {
    /// A Broker in the same namespace.
    broker_ref: Reference,
    /// The attribute that is added to the request; correlationid unless given.
    pub correlation_attribute: String,
    /// The attribute to which a responder copies that; replyid unless given.
    pub reply_attribute: String,
    /// How long the caller waits before it gets 504; PT30S unless given.
    pub timeout: Option<IsoDuration>,
    /// Ignored: the reply is read from the Broker, and needs no delivery.
    delivery: Option<Delivery>,
}

impl RequestReplySpec {
    pub fn broker(&self) -> Destination {
        Destination { reference: Some(self.broker_ref.clone()), ..Destination::default() }
    }
}

fn admit(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    for (field, usual) in [
        ("correlationAttribute", "correlationid"),
        ("replyAttribute", "replyid"),
        ("timeout", "PT30S"),
    ] {
        object.default_spec(field, usual);
    }
    let (spec, path): (RequestReplySpec, _) = (object.spec_if_valid(), FieldPath::spec());
    let (reference, namespace) = (&spec.broker_ref, &object.metadata.namespace);
    reference.check(&path.field("brokerRef"), report);
    if reference.key(namespace).is_none_or(|key| key.kind != &BROKER || key.namespace != *namespace)
    {
        report.incomplete(
            path.field("brokerRef"),
            "must name a Broker of eventing.knative.dev/v1 in the same namespace",
        );
    }
    for (field, name) in [
        ("correlationAttribute", &spec.correlation_attribute),
        ("replyAttribute", &spec.reply_attribute),
    ] {
        if let Err(error) = leat_event::check_extension_name(name) {
            report.error(path.field(field), error.cause);
        }
    }
    if spec.correlation_attribute == spec.reply_attribute {
        report.error(
            path.field("replyAttribute"),
            "must differ from correlationAttribute, or a request would answer itself",
        );
    }
    if let Some(timeout) = &spec.timeout {
        timeout.check(path.field("timeout"), report);
        if timeout.get().is_some_and(|time| time.is_zero() || time.as_secs() > 3600) {
            report.error(path.field("timeout"), "must be longer than zero, and at most PT1H");
        }
    }
    if spec.delivery.is_some() {
        report.warn(path.field("delivery"), "is ignored; set it on the responder's Trigger");
    }
}
