use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::leat::GROUP;
use super::sources::SourceSpec;
use crate::schema::Content;
use crate::settings::secret_name;
use crate::{Column, Context, FieldPath, Kind, Object, Report, Role};

pub static WEBHOOK_SOURCE: Kind = Kind {
    group: GROUP,
    name: "WebhookSource",
    plural: "webhooksources",
    roles: &[Role::HoldsEvents, Role::Source, Role::Webhook],
    columns: &[
        Column::new("URL", |o| o.status.text("address.url").into()).at(".status.address.url"),
        Column::SINK,
        Column::AGE,
        Column::READY,
        Column::REASON,
    ],
    content: Content::spec::<WebhookSpec>(),
    admit,
    ..Kind::USUAL
};

/// Has an address, and makes an event of each POST to it, with the body as the data.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WebhookSpec {
    /// The events' source; this resource's path unless given.
    #[serde(rename = "source")]
    pub event_source: String,
    /// Where the signature's scheme has it unless given, or else a new UUID.
    pub id: Option<PickSpec>,
    /// Where the signature's scheme has it unless given, or else dev.leat.webhook.
    #[serde(rename = "type")]
    pub kind: Option<PickSpec>,
    pub subject: Option<PickSpec>,
    /// For leat.dev/order: key, and for Kafka.
    pub partition_key: Option<PickSpec>,
    /// More attributes, by their names. One that a request lacks is left out.
    pub extensions: BTreeMap<String, PickSpec>,
    /// Without one, any request is taken.
    pub signature: Option<SignatureSpec>,
    #[serde(flatten)]
    pub source: SourceSpec,
}

/// Where an attribute comes from: the first of header, pointer and value that has it.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PickSpec {
    /// The name of a request header.
    pub header: Option<String>,
    /// A JSON pointer into the body, such as /data/id.
    pub pointer: Option<String>,
    /// A fixed text.
    pub value: Option<String>,
    /// Goes before what the header or the body gives.
    pub prefix: String,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SignatureSpec {
    /// github, gitlab, shopify, slack, stripe, standard for Standard Webhooks and Svix, or hmac.
    pub scheme: Option<Scheme>,
    /// The name of a Secret. Each of its entries is a key that is accepted.
    pub secret: String,
    /// For hmac: the header that has the HMAC of the body.
    pub header: Option<String>,
    /// For hmac: sha1, sha256 (the default) or sha512.
    pub digest: Option<Digest>,
    /// For hmac: hex (the default) or base64.
    pub encoding: Option<Encoding>,
    /// For hmac: the text before the HMAC in the header, such as sha256=.
    pub prefix: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Digest {
    Sha1,
    Sha256,
    Sha512,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Hex,
    Base64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    GitHub,
    GitLab,
    Shopify,
    Slack,
    Stripe,
    Standard,
    Svix,
    Hmac,
}

fn admit(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let (spec, path): (WebhookSpec, _) = (object.spec_if_valid(), FieldPath::spec());
    spec.source.check(report);
    if let Err(error) = leat_event::Draft::default().text("source", &spec.event_source)
        && !spec.event_source.is_empty()
    {
        report.error(path.field("source"), error.cause);
    }
    for (field, pick) in [
        ("id", &spec.id),
        ("type", &spec.kind),
        ("subject", &spec.subject),
        ("partitionKey", &spec.partition_key),
    ] {
        pick.iter().for_each(|pick| pick.check(&path.field(field), report));
    }
    for (name, pick) in &spec.extensions {
        let path = path.field("extensions").field(name);
        if let Err(error) = leat_event::check_extension_name(name) {
            report.error(path.clone(), error.cause);
        }
        pick.check(&path, report);
    }
    if spec.id.is_some_and(|id| id.value.is_some()) {
        report.error(
            path.field("id").field("value"),
            "would give every event the same id; remove it",
        );
    }
    let Some(signature) = spec.signature else { return };
    if signature.scheme.is_none() {
        report
            .incomplete(path.field("signature"), "needs a scheme, such as github, stripe or hmac");
    }
    let SignatureSpec { scheme, header, digest, encoding, prefix, .. } = &signature;
    if *scheme == Some(Scheme::Hmac) && header.is_none() {
        report.incomplete(path.field("signature"), "needs the header that has the HMAC");
    }
    check_header(header, &path.field("signature"), report);
    let given = [
        ("header", header.is_some()),
        ("digest", digest.is_some()),
        ("encoding", encoding.is_some()),
        ("prefix", prefix.is_some()),
    ];
    for (field, _) in
        given.into_iter().filter(|(_, is_given)| *is_given && *scheme != Some(Scheme::Hmac))
    {
        report.error(
            path.field("signature").field(field),
            "applies only to the scheme hmac; remove it",
        );
    }
    if let Err(why) = secret_name(&signature.secret) {
        report.error(path.field("signature").field("secret"), why);
    }
}

impl PickSpec {
    fn check(&self, path: &FieldPath, report: &mut Report) {
        check_header(&self.header, path, report);
        if self.pointer.as_ref().is_some_and(|pointer| !pointer.starts_with('/')) {
            report.error(path.field("pointer"), "expected a JSON pointer, such as /data/id");
        }
        if [&self.header, &self.pointer, &self.value]
            .iter()
            .all(|field| field.as_deref().unwrap_or_default().is_empty())
        {
            report.incomplete(path.clone(), "needs a header, a pointer or a value");
        }
    }
}

fn check_header(header: &Option<String>, path: &FieldPath, report: &mut Report) {
    let is_token = |name: &String| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if header.as_ref().is_some_and(|name| !is_token(name)) {
        report.error(path.field("header"), "expected the name of a header, such as X-Request-Id");
    }
}
