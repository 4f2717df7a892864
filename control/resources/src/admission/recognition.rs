//! Finds a document's kind. A typo or an unsupported Knative feature must be an error, and never be
//! skipped like a document that has nothing to do with Leat.

use serde_json::Value;

use crate::kind::split_api_version;
use crate::report::nearest;
use crate::{Kind, Problem, Role, Severity, did_you_mean, kinds};

#[derive(Debug)]
pub enum Recognition {
    Known(&'static Kind),
    /// The document is not to be applied. A warning skips only this document; an error stops all of
    /// them.
    Other(Problem),
}

pub fn recognise(document: &Value) -> Recognition {
    let other = |severity, path: &str, message| {
        Recognition::Other(Problem { severity, path: path.into(), message })
    };
    let text = |field: &str| document.get(field).and_then(Value::as_str).unwrap_or_default();
    let (api_version, name) = (text("apiVersion"), text("kind"));
    let (group, version) = split_api_version(api_version);
    let domain = group.rmatch_indices('.').nth(1).map_or(group, |(dot, _)| &group[dot + 1..]);
    let is_ours = domain == "leat.dev"
        || (domain.len() < 20 && strsim::damerau_levenshtein(domain, "knative.dev") <= 2);
    if name.is_empty() && is_ours {
        return other(Severity::Error, "kind", format!("is required for {api_version:?}"));
    }
    if name.is_empty() {
        return other(Severity::Warning, "", "skipped a document that has no kind".into());
    }
    if let Some(kind) =
        Kind::find(api_version, name).filter(|kind| kind.versions.contains(&version))
    {
        return match controller_of(document) {
            _ if kind == &kinds::JOB && document["metadata"]["name"].is_null() => {
                other(Severity::Warning, "", "skipped this Job, which has no name".into())
            }
            _ if kind.is_transient => other(
                Severity::Warning,
                "kind",
                format!("skipped this {name}: only the server makes those"),
            ),
            Some(owner) => other(
                Severity::Warning,
                "",
                format!("skipped this {name}: its {owner} makes what it needs"),
            ),
            None => Recognition::Known(kind),
        };
    }
    let could_be_meant = |kind: &&Kind| {
        kind.name == name && (group.is_empty() || is_ours || nearest(group, [kind.group]).is_some())
    };

    if let Some(kind) = kinds::ALL
        .iter()
        .copied()
        .filter(could_be_meant)
        .min_by_key(|kind| kind.group.is_empty() != group.is_empty())
    {
        let message =
            format!("expected {:?} for a {name}, found {api_version:?}", kind.api_version());
        let is_foreign = kind.has(Role::Inert) || kind == &kinds::JOB;
        return other(
            if is_foreign { Severity::Warning } else { Severity::Error },
            "apiVersion",
            message,
        );
    }
    let siblings = kinds::ALL.iter().filter(|kind| kind.group == group).map(|kind| kind.name);
    let is_typo =
        |known: &str| strsim::damerau_levenshtein(&known.to_lowercase(), &name.to_lowercase()) <= 2;
    if name.len() < 100 && siblings.clone().any(is_typo) {
        other(
            Severity::Error,
            "kind",
            format!("unknown kind {name:?}; {}", did_you_mean(name, siblings)),
        )
    } else if is_ours {
        let message = format!(
            "Leat does not support {name:?} of {api_version:?}; remove it to run without it"
        );
        other(Severity::Error, "kind", message)
    } else {
        other(Severity::Warning, "kind", format!("skipped {name:?}, which means nothing to Leat"))
    }
}

/// Returns the kind of the Knative or Leat resource that controls this document, if any. An export
/// also holds what Knative's controllers made, such as a Subscription for each Trigger.
fn controller_of(document: &Value) -> Option<&str> {
    document.pointer("/metadata/ownerReferences")?.as_array()?.iter().find_map(|owner| {
        let kind = Kind::find(owner["apiVersion"].as_str()?, owner["kind"].as_str()?)?;
        (owner["controller"] == true && !kind.group.is_empty()).then_some(kind.name)
    })
}
