//! ApiServerSource: the event that tells of a change to a resource.

use cloudevents::{EventBuilder, EventBuilderV10};
use jiff::Timestamp;
use leat_event::{Event, InvalidEvent};
use serde_json::{Value, json};
use uuid::Uuid;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Add,
    Update,
    Delete,
}

#[derive(Debug)]
pub struct ResourceChange<'a> {
    pub id: Uuid,
    pub action: Action,
    pub api_version: &'a str,
    pub kind: &'a str,
    pub plural: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    /// The whole resource, if that is to be sent and not just a reference.
    pub resource: Option<Value>,
}

pub fn event_type(action: Action, whole: bool) -> String {
    let action = match action {
        Action::Add => "add",
        Action::Update => "update",
        Action::Delete => "delete",
    };
    format!("dev.knative.apiserver.{}.{action}", if whole { "resource" } else { "ref" })
}

impl ResourceChange<'_> {
    /// `source` is the address of the API.
    pub fn into_event(self, source: &str) -> Result<Event, InvalidEvent> {
        let Self { id, action, api_version, kind, plural, namespace, name, resource } = self;
        let builder = EventBuilderV10::new()
            .id(id)
            .source(source)
            .ty(event_type(action, resource.is_some()))
            .subject(format!("/apis/{api_version}/namespaces/{namespace}/{plural}/{name}"))
            .time(Timestamp::now().to_string())
            .extension("kind", kind)
            .extension("apiversion", api_version)
            .extension("name", name)
            .extension("namespace", namespace);
        let reference = || {
            json!({
                "apiVersion": api_version,
                "kind": kind,
                "name": name,
                "namespace": namespace,
            })
        };
        Event::build(
            builder,
            "application/json",
            resource.unwrap_or_else(reference).to_string().into(),
        )
    }
}
