use leat_platform::signatures::Digest;
use leat_resources::kinds::webhook::{self, PickSpec, SignatureSpec, WebhookSpec};
use leat_resources::{Admitted, Lookup};
use leat_sources::signature::{Encoding, Scheme, Verifier};
use leat_sources::webhook::{AttributeSource, Verification, Webhook};

use crate::PlanError;
use crate::entries::read_secret;

/// Plans a WebhookSource. If its Secret cannot be used, the webhook is not ready, and the error says
/// why.
pub fn webhook_of(object: &Admitted, lookup: &dyn Lookup) -> (Webhook, Result<(), PlanError>) {
    let (spec, metadata): (WebhookSpec, _) = (object.spec(), &object.metadata);
    let verifier =
        spec.signature.as_ref().map(|signature| verifier(object, signature, lookup)).transpose();
    let (id, kind) = usual_identity(spec.signature.as_ref().and_then(|signature| signature.scheme));
    let given = |PickSpec { header, pointer, value, prefix }, is_required: bool| AttributeSource {
        headers: Vec::from_iter(header),
        pointers: Vec::from_iter(pointer),
        value,
        prefix,
        is_required,
    };
    let extensions = spec.extensions.into_iter().map(|(name, pick)| (name, given(pick, false)));
    let attributes = [
        ("id", spec.id.map(|pick| given(pick, true)).or(id)),
        ("type", spec.kind.map(|pick| given(pick, true)).or(kind)),
        ("subject", spec.subject.map(|pick| given(pick, false))),
        ("partitionkey", spec.partition_key.map(|pick| given(pick, false))),
    ];
    let attributes = attributes.into_iter().filter_map(|(name, pick)| Some((name.into(), pick?)));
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
        attributes: attributes.chain(extensions).collect(),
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
    use webhook::Scheme as Named;
    let hmac = |header: &str, digest, encoding, prefix: &str| Scheme::Hmac {
        header: header.to_ascii_lowercase(),
        digest,
        encoding,
        prefix: prefix.into(),
    };
    match signature.scheme {
        Some(Named::GitHub) => {
            hmac("X-Hub-Signature-256", Digest::Sha256, Encoding::Hex, "sha256=")
        }
        Some(Named::Shopify) => hmac("X-Shopify-Hmac-Sha256", Digest::Sha256, Encoding::Base64, ""),
        Some(Named::Hmac) => hmac(
            signature.header.as_deref().unwrap_or_default(),
            match signature.digest {
                Some(webhook::Digest::Sha1) => Digest::Sha1,
                Some(webhook::Digest::Sha256) | None => Digest::Sha256,
                Some(webhook::Digest::Sha512) => Digest::Sha512,
            },
            match signature.encoding {
                Some(webhook::Encoding::Hex) | None => Encoding::Hex,
                Some(webhook::Encoding::Base64) => Encoding::Base64,
            },
            signature.prefix.as_deref().unwrap_or_default(),
        ),
        Some(Named::GitLab) => Scheme::GitLab,
        Some(Named::Slack) => Scheme::Slack,
        Some(Named::Stripe) => Scheme::Stripe,
        Some(Named::Standard | Named::Svix) | None => Scheme::Standard,
    }
}

/// Where a scheme's senders put an event's id and its type.
fn usual_identity(
    scheme: Option<webhook::Scheme>,
) -> (Option<AttributeSource>, Option<AttributeSource>) {
    use webhook::Scheme as Named;
    let owned = |names: &[&str]| names.iter().map(ToString::to_string).collect();
    let headers = |names: &[&str], is_required| {
        Some(AttributeSource { headers: owned(names), is_required, ..AttributeSource::default() })
    };
    let pointers = |paths: &[&str], is_required| {
        Some(AttributeSource { pointers: owned(paths), is_required, ..AttributeSource::default() })
    };
    match scheme {
        None | Some(Named::Hmac) => (None, None),
        Some(Named::GitHub) => {
            (headers(&["X-GitHub-Delivery"], true), headers(&["X-GitHub-Event"], true))
        }
        // Older versions send no id. Their X-Gitlab-Event-UUID is shared by several events.
        Some(Named::GitLab) => {
            (headers(&["Idempotency-Key"], false), headers(&["X-Gitlab-Event"], true))
        }
        Some(Named::Shopify) => {
            (headers(&["X-Shopify-Webhook-Id"], false), headers(&["X-Shopify-Topic"], true))
        }
        // Commands and interactions have no event id.
        Some(Named::Slack) => (
            pointers(&["/event_id", "/trigger_id"], false),
            pointers(&["/event/type", "/type", "/command"], false),
        ),
        Some(Named::Stripe) => (pointers(&["/id"], true), pointers(&["/type"], true)),
        // Standard Webhooks only recommends a `type` field.
        Some(Named::Standard | Named::Svix) => {
            (headers(&["svix-id", "webhook-id"], true), pointers(&["/type"], false))
        }
    }
}
