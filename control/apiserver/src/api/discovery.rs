//! How clients learn which kinds there are.

use axum::http::Uri;
use leat_resources::Kind;
use leat_resources::fields::Selector;
use leat_resources::kinds::absent::{ABSENT, ACCESS_REVIEW};
use leat_resources::kinds::{self, DEPLOYMENT};
use serde_json::{Value, json};

use super::request::{Options, served_kinds};

/// The Kubernetes release whose API this follows.
const MINOR_VERSION: &str = "34";

pub(super) fn document(segments: &[&str], uri: &Uri) -> Option<Value> {
    Some(match segments {
        ["version"] => json!({
            "major": "1",
            "minor": MINOR_VERSION,
            "gitVersion": format!("v1.{MINOR_VERSION}.0+leat.{}", env!("CARGO_PKG_VERSION")),
            "platform": format!("{}/{}", std::env::consts::OS, std::env::consts::ARCH),
            "gitCommit": "",
            "gitTreeState": "clean",
            "buildDate": "",
            "goVersion": "",
            "compiler": "rustc",
        }),
        ["api"] => {
            json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []})
        }
        ["apis"] => {
            let mut names: Vec<_> = served_kinds().map(|kind| kind.group).collect();
            names.sort_unstable();
            names.dedup();
            json!({
                "kind": "APIGroupList",
                "apiVersion": "v1",
                "groups": names.into_iter().filter_map(group).collect::<Value>(),
            })
        }
        ["apis", name] => group(name)?,
        ["api", version] => resources("", version)?,
        ["apis", group, version] => resources(group, version)?,
        ["apis", "apiextensions.k8s.io", "v1", "customresourcedefinitions"] => {
            definitions(&Options::of(uri).ok()?.label_selector.parse().ok()?)
        }
        ["apis", "apiextensions.k8s.io", "v1", "customresourcedefinitions", name] => {
            let all = definitions(&Selector::default());
            all["items"]
                .as_array()?
                .iter()
                .find(|definition| definition["metadata"]["name"] == *name)?
                .clone()
        }
        _ => return None,
    })
}

/// Every group and version that is served, each group's preferred version first.
pub(super) fn group_versions() -> Vec<(&'static str, &'static str)> {
    let mut all = Vec::new();
    for kind in served_kinds() {
        for pair in kind.versions.iter().map(|version| (kind.group, *version)) {
            if !all.contains(&pair) {
                all.push(pair);
            }
        }
    }
    all
}

pub(super) fn kinds_in(group: &str, version: &str) -> Vec<&'static Kind> {
    served_kinds().filter(|kind| kind.group == group && kind.versions.contains(&version)).collect()
}

fn group(name: &str) -> Option<Value> {
    let versions =
        group_versions().into_iter().filter(|(group, _)| *group == name && !name.is_empty());
    let versions: Vec<_> = versions
        .map(|(_, v)| json!({"groupVersion": format!("{name}/{v}"), "version": v}))
        .collect();
    let preferred = versions.first()?;
    Some(json!({
        "kind": "APIGroup",
        "apiVersion": "v1",
        "name": name,
        "versions": versions,
        "preferredVersion": preferred,
    }))
}

fn resources(group: &str, version: &str) -> Option<Value> {
    let kinds = kinds_in(group, version);
    let describe = |kind: &&Kind| {
        let verbs = ["get", "list", "watch", "delete", "create", "update", "patch"];
        let verbs = match kind {
            _ if *kind == &ACCESS_REVIEW => &verbs[4..5],
            _ if ABSENT.contains(kind) => &verbs[..3],
            _ if kind.is_transient => &verbs[..4],
            _ => &verbs[..],
        };
        let categories = if ABSENT.contains(kind) { Vec::new() } else { kind.categories() };
        json!({
            "name": kind.plural,
            "singularName": kind.singular(),
            "kind": kind.name,
            "namespaced": kind.namespaced,
            "verbs": verbs,
            "shortNames": kind.short_names,
            "categories": categories,
        })
    };
    let scale = kinds.contains(&&DEPLOYMENT).then(|| {
        json!({
                    "name": "deployments/scale",
                    "singularName": "",
                    "group": "autoscaling",
                    "version": "v1",
                    "kind": "Scale",
                    "namespaced": true,
                    "verbs": ["get", "update", "patch"],
        })
    });
    Some(json!({
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": kinds.first()?.api_version_at(version),
        "resources": kinds.iter().map(describe).chain(scale).collect::<Value>(),
    }))
}

/// Lists CustomResourceDefinitions, because kn finds the kinds of source and channel by their
/// labels.
fn definitions(selector: &Selector) -> Value {
    let api_version = "apiextensions.k8s.io/v1";
    let define = |kind: &&Kind| {
        let roles = [
            ("duck.knative.dev/source", kind.categories().contains(&"sources")),
            ("messaging.knative.dev/subscribable", kind.is_backing_channel()),
        ];
        let labels = roles
            .into_iter()
            .filter(|(_, has)| *has)
            .map(|(label, _)| (label.to_owned(), "true".to_owned()))
            .collect();
        let version = |name: &&str| {
            json!({
                "name": name,
                "served": true,
                "storage": *name == kind.versions[0],
            })
        };
        let names = json!({"kind": kind.name, "plural": kind.plural, "singular": kind.singular()});
        let versions: Value = kind.versions.iter().map(version).collect();
        (kind.group.ends_with(".dev") && selector.matches(&labels)).then(|| {
            json!({
                "apiVersion": api_version,
                "kind": "CustomResourceDefinition",
                "metadata": {"name": kind.qualify(kind.plural), "labels": labels},
                "spec": {"group": kind.group, "scope": "Namespaced", "names": names, "versions": versions},
            })
        })
    };
    let items: Value = kinds::ALL.iter().filter_map(define).collect();
    json!({
        "apiVersion": api_version,
        "kind": "CustomResourceDefinitionList",
        "metadata": {},
        "items": items,
    })
}
