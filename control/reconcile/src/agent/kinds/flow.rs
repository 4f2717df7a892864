//! Decides which parts a flow should have. The controller then writes them.
//!
//! Which part has which name depends on the flow's past edits. On a shared channel a replica may
//! not have seen those, so the parts are also recorded in the flow's first channel.

use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::Channel;
use leat_channel::LogError;
use leat_plan::{FlowParts, entry_of, next_number, parts_of, without_passwords};
use leat_resources::kinds::SUBSCRIPTION;
use leat_resources::{Admitted, Key, Kind, Object};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::agent::Runtime;
use crate::context::Context;
use crate::reconciler::Agent;
use crate::reports::FlowReport;

const METADATA_KEY: &str = "flow";

/// One part, as it is recorded in the flow's first channel. This is a stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Recorded {
    api_version: String,
    kind: String,
    name: String,
    annotations: Map<String, Value>,
    spec: Value,
    is_draining: bool,
}

pub(crate) struct Flow(pub Arc<Runtime>);

#[async_trait]
impl Agent for Flow {
    type Report = FlowReport;

    async fn apply(&self, flow: &Admitted, context: &Context) -> FlowReport {
        let present = present_parts(flow, context);
        let mut parts = parts_of(flow, &present);
        let is_shared = |entry: &Key| entry.kind.backend.is_some_and(|backend| backend.is_shared);
        // In a cluster the replicas have the same parts anyway.
        let obstacle = match entry_of(flow)
            .filter(is_shared)
            .filter(|_| !flow.is_draining() && context.host.is_none())
        {
            Some(entry) => self.agree_on_parts(flow, &present, &entry, &mut parts).await.err(),
            None => None,
        };
        FlowReport { parts, obstacle }
    }
}

impl Flow {
    /// If the flow's parts have changed, plans them again from the record in its first channel.
    /// Then updates that record.
    async fn agree_on_parts(
        &self,
        flow: &Admitted,
        present: &[Arc<Object>],
        entry: &Key,
        parts: &mut FlowParts,
    ) -> Result<(), LogError> {
        let is_edited = !is_in_use(&parts.live, present);
        let Some(channel) = self.0.channel(entry) else {
            return if is_edited {
                Err(LogError::new(format!("{entry} is not open yet")))
            } else {
                Ok(())
            };
        };
        let stored = match channel.log().metadata(METADATA_KEY).await {
            Ok(stored) => stored,
            Err(error) if is_edited => return Err(error),
            Err(_) => return Ok(()),
        };
        let recorded =
            stored.as_deref().map(|json| read_record(json, flow, present)).unwrap_or_default();
        if is_edited && !recorded.is_empty() && next_number(&recorded) >= next_number(present) {
            *parts = parts_of(flow, &recorded);
        }
        // A replica that still has the old manifests must not overwrite the record made from the
        // new ones.
        if is_edited || recorded.is_empty() || is_in_use(&parts.live, &recorded) {
            let record = write_record(parts);
            if stored.as_ref() != Some(&record) {
                save_record(flow, &channel, record).await;
            }
        }
        Ok(())
    }
}

fn present_parts(flow: &Object, context: &Context) -> Vec<Arc<Object>> {
    let (owner, entry) = (flow.as_owner(), entry_of(flow));
    let is_part = |child: &&Admitted| {
        (child.kind == &SUBSCRIPTION
            || entry.as_ref().is_some_and(|entry| entry.kind == child.kind))
            && child.metadata.owner_references.contains(&owner)
    };
    context.cache.children(flow).iter().filter(is_part).map(|part| part.object().clone()).collect()
}

/// Whether `wanted` are exactly those of `parts` that are not draining.
fn is_in_use(wanted: &[Object], parts: &[Arc<Object>]) -> bool {
    let in_use: Vec<_> =
        parts.iter().filter(|part| !part.is_draining()).map(|part| part.key()).collect();
    in_use.len() == wanted.len() && wanted.iter().all(|part| in_use.contains(&part.key()))
}

fn write_record(parts: &FlowParts) -> String {
    let record = |part: &Object, is_draining: bool| Recorded {
        api_version: part.kind.api_version(),
        kind: part.kind.name.to_owned(),
        name: part.metadata.name.clone(),
        annotations: part
            .metadata
            .annotations
            .clone()
            .into_iter()
            .map(|(k, v)| (k, v.into()))
            .collect(),
        spec: without_passwords(part.get("spec").unwrap_or(&Value::Null)),
        is_draining,
    };
    let live = parts.live.iter().map(|part| record(part, false));
    json!(Vec::from_iter(live.chain(parts.draining.iter().map(|part| record(part, true)))))
        .to_string()
}

/// Parses the recorded parts. The record has no passwords, so a spec is taken from the store if the
/// store has it too.
fn read_record(json: &str, flow: &Object, present: &[Arc<Object>]) -> Vec<Arc<Object>> {
    let part = |recorded: Recorded| {
        let kind = Kind::find(&recorded.api_version, &recorded.kind)?;
        let mut part = Object::new(&Key::new(kind, &flow.metadata.namespace, &recorded.name));
        let annotations = recorded.annotations.into_iter();
        part.metadata.annotations =
            annotations.filter_map(|(name, value)| Some((name, value.as_str()?.into()))).collect();
        part.metadata.owner_references.push(flow.as_owner());
        part.metadata.deletion_timestamp = recorded.is_draining.then(jiff::Timestamp::now);
        let stored_spec = present
            .iter()
            .find(|stored| stored.key() == part.key())
            .and_then(|stored| stored.get("spec"));
        let stored_spec = stored_spec
            .filter(|stored_spec| leads_alike(&without_passwords(stored_spec), &recorded.spec));
        part.content.insert("spec".into(), stored_spec.cloned().unwrap_or(recorded.spec));
        Some(Arc::new(part))
    };
    let all: Vec<Recorded> = serde_json::from_str(json).unwrap_or_default();
    all.into_iter().filter_map(part).collect()
}

/// Whether two specs have the same subscriber and reply. Other fields are not compared, since the
/// store fills in defaults there.
fn leads_alike(first: &Value, second: &Value) -> bool {
    ["/subscriber/uri", "/subscriber/ref/name", "/reply/uri", "/reply/ref/name"]
        .iter()
        .all(|field| first.pointer(field) == second.pointer(field))
}

/// A failure is only logged: Leat may not be allowed to create the topic for the record, and the
/// flow must still run.
async fn save_record(flow: &Object, channel: &Channel, record: String) {
    if let Err(error) = channel.log().save_metadata(METADATA_KEY, Some(record)).await {
        tracing::warn!(
            resource = %flow.key(),
            %error,
            "cannot record its parts, so only this data folder knows which backlog is whose"
        );
    }
}
