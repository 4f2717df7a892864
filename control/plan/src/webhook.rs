use leat_resources::kinds::webhook::{self, PickSpec, SignatureSpec, WebhookSpec};
use leat_resources::{Admitted, Lookup};
use leat_sources::signature::{Scheme, Verifier};
use leat_sources::webhook::{AttributeSource, EVENT_TYPE, Verification, Webhook};

use crate::PlanError;
use crate::entries::read_secret;

/// Plans a WebhookSource. If its Secret cannot be used, the webhook is not ready, and the error says
/// why.
pub fn webhook_of(object: &Admitted, lookup: &dyn Lookup) -> (Webhook, Result<(), PlanError>) {
    let (spec, metadata): (WebhookSpec, _) = (object.spec(), &object.metadata);
    let verifier =
        spec.signature.as_ref().map(|signature| verifier(object, signature, lookup)).transpose();
    let header = |name: &str| {
        Some(AttributeSource { header: Some(name.into()), ..AttributeSource::default() })
    };
    let pointer = |path: &str| {
        Some(AttributeSource { pointer: Some(path.into()), ..AttributeSource::default() })
    };
    let (id, kind) = match spec.signature.as_ref().map(scheme_of) {
        None => (None, None),
        Some(Scheme::GitHub) => (header("X-GitHub-Delivery"), header("X-GitHub-Event")),
        Some(Scheme::Stripe) => (pointer("/id"), pointer("/type")),
        // Standard Webhooks only recommends a `type` field, so there is a default.
        Some(Scheme::Standard) => (
            header("webhook-id"),
            pointer("/type").map(|pick| AttributeSource { value: Some(EVENT_TYPE.into()), ..pick }),
        ),
    };
    let given = |spec: Option<PickSpec>| {
        spec.map(|PickSpec { header, pointer, value, prefix }| AttributeSource {
            header,
            pointer,
            value,
            prefix,
        })
    };
    let attributes = [
        ("id", given(spec.id).or(id)),
        ("type", given(spec.kind).or(kind)),
        ("subject", given(spec.subject)),
        ("partitionkey", given(spec.partition_key)),
    ];
    let usual = || {
        format!(
            "/apis/leat.dev/v1/namespaces/{}/webhooksources/{}",
            metadata.namespace, metadata.name
        )
    };
    let (verification, secret) = match verifier {
        Ok(verifier) => (verifier.map_or(Verification::Unsigned, Verification::Signed), Ok(())),
        Err(why) => (Verification::NotReady, Err(why)),
    };
    let webhook = Webhook {
        source: Some(spec.event_source).filter(|source| !source.is_empty()).unwrap_or_else(usual),
        attributes: attributes.into_iter().filter_map(|(name, pick)| Some((name, pick?))).collect(),
        extensions: spec.source.ce_overrides.extensions,
        verification,
    };
    (webhook, secret)
}

fn verifier(
    object: &Admitted,
    signature: &SignatureSpec,
    lookup: &dyn Lookup,
) -> Result<Verifier, PlanError> {
    let scheme = scheme_of(signature);
    let expected =
        if scheme == Scheme::Standard { "is not whsec_ and then base64" } else { "is empty" };
    let keys = read_secret(object, &signature.secret, lookup, |_, value| {
        scheme.key(value).ok_or(expected)
    })?;
    Ok(Verifier { scheme, keys })
}

fn scheme_of(signature: &SignatureSpec) -> Scheme {
    match signature.scheme {
        Some(webhook::Scheme::GitHub) => Scheme::GitHub,
        Some(webhook::Scheme::Stripe) => Scheme::Stripe,
        Some(webhook::Scheme::Standard) | None => Scheme::Standard,
    }
}
