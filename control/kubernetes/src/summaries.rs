//! Reduces a resource that others serve to what Leat needs of it.

use leat_resources::kinds::SERVICE;
use leat_resources::kinds::foreign::{Address, Item, Summary};
use serde::Deserialize;
use serde_json::Value;

use crate::collection::{annotation, items, meta};

/// This annotation on a SinkBinding's subject names the binding.
pub(crate) const BOUND_BY: &str = "cluster.leat.dev/sink-binding";

pub(crate) fn summary_of(document: &Value) -> Summary {
    let status = &document["status"];
    let mut addresses = Vec::from_iter(
        [&status["address"]].into_iter().chain(items(&status["addresses"])).filter_map(|address| {
            Address::deserialize(address).ok().filter(|address| !address.url.is_empty())
        }),
    );
    if document["kind"] == SERVICE.name && document["apiVersion"] == SERVICE.api_version() {
        addresses = vec![service_address(document)];
    }
    let accounts = [&status["auth"]["serviceAccountName"]]
        .into_iter()
        .chain(items(&status["auth"]["serviceAccountNames"]));
    let is_current = status["observedGeneration"] == document["metadata"]["generation"];
    Summary {
        is_ready: is_current
            && items(&status["conditions"])
                .any(|condition| condition["type"] == "Ready" && condition["status"] == "True"),
        accounts: accounts.filter_map(|name| Some(name.as_str()?.to_owned())).collect(),
        addresses,
        ..Summary::default()
    }
}

pub(crate) fn item_of(document: &Value) -> Item {
    Item {
        name: meta(document, "name").into(),
        uid: meta(document, "uid").into(),
        generation: document["metadata"]["generation"].as_u64().unwrap_or(0),
        labels: Deserialize::deserialize(&document["metadata"]["labels"]).unwrap_or_default(),
        binding: annotation(document, BOUND_BY).unwrap_or_default().into(),
    }
}

/// A core Service has no address in its status. The name has no cluster domain, which a pod's resolver adds.
fn service_address(service: &Value) -> Address {
    let ports =
        Vec::from_iter(items(&service["spec"]["ports"]).filter_map(|port| port["port"].as_u64()));
    let port = ports
        .first()
        .filter(|_| !ports.contains(&80))
        .map(|port| format!(":{port}"))
        .unwrap_or_default();
    let scheme = if port == ":443" { "https" } else { "http" };
    Address {
        url: format!(
            "{scheme}://{}.{}.svc{port}",
            meta(service, "name"),
            meta(service, "namespace")
        ),
        ..Address::default()
    }
}
