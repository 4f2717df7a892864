//! Finds the parts that a flow has, and makes those that it should have.
//!
//! Which part has which name depends on the flow's past edits. On a shared channel a replica may
//! not have seen those, so the parts are also recorded in the flow's first channel.

use std::sync::Arc;

use leat_broker::Channel;
use leat_resources::fields::Backend;
use leat_resources::kinds::SUBSCRIPTION;
use leat_resources::kinds::messaging::backend_of;
use leat_resources::{Key, Kind, Object};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{ReconcileContext, Runtime};
use crate::plan::{FlowParts, Lookup, entry_of, next_number, parts_of, without_passwords};

const METADATA_KEY: &str = "flow";

/// One part in that record. This is a stored format.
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

impl Runtime {
    /// Returns the parts in use, and whether the store has them.
    pub(super) async fn make_flow_parts(
        &self,
        flow: &Arc<Object>,
        pass: &ReconcileContext,
    ) -> (Vec<Key>, Result<(), String>) {
        let present = present_parts(flow, pass);
        let mut parts = parts_of(flow, &present);
        let shared = entry_of(flow).filter(|entry| backend_of(entry.kind) == Some(Backend::Kafka));
        if let Some(entry) = shared.filter(|_| !flow.is_retiring()) {
            match self.agree_on_parts(flow, &present, &entry, &mut parts).await {
                Ok(()) => {}
                Err(why) => {
                    // The first channel has to be there before its record can be read.
                    let first = parts.live.first().filter(|_| pass.get(&entry).is_none());
                    if let Some(first) = first {
                        let _ = pass.cluster.create(flow.clone(), first.clone()).await;
                    }
                    let cause = pass.readiness(&entry, "NotCreated");
                    let why = if cause.is_true() { why } else { cause.message };
                    return (parts.live.iter().map(Object::key).collect(), Err(why));
                }
            }
        }
        let keys = parts.live.iter().map(Object::key).collect();
        // The others need not follow a part once it has gone.
        parts.draining.iter().for_each(|part| drop(pass.get(&part.key())));
        let made = pass.cluster.set_parts(flow.clone(), parts.live, parts.draining).await;
        (keys, made.map_err(|error| error.to_string()))
    }

    /// Plans anew from the record if the flow has other parts than before, and brings that up to date.
    async fn agree_on_parts(
        &self,
        flow: &Object,
        present: &[Arc<Object>],
        entry: &Key,
        parts: &mut FlowParts,
    ) -> Result<(), String> {
        let is_edited = !is_in_use(&parts.live, present);
        let Some(channel) = self.channel(entry) else {
            return if is_edited { Err(format!("{entry} is not open yet")) } else { Ok(()) };
        };
        let stored = match channel.log().metadata(METADATA_KEY).await {
            Ok(stored) => stored,
            Err(error) if is_edited => return Err(error.to_string()),
            Err(_) => return Ok(()),
        };
        let recorded =
            stored.as_deref().map(|json| read_record(json, flow, present)).unwrap_or_default();
        if is_edited && !recorded.is_empty() && next_number(&recorded) >= next_number(present) {
            *parts = parts_of(flow, &recorded);
        }
        // A replica that still has the old manifests leaves the record of the new ones alone.
        if is_edited || recorded.is_empty() || is_in_use(&parts.live, &recorded) {
            let record = write_record(parts);
            if stored.as_ref() != Some(&record) {
                save_record(flow, &channel, record).await;
            }
        }
        Ok(())
    }
}

fn present_parts(flow: &Object, pass: &ReconcileContext) -> Vec<Arc<Object>> {
    let kinds = entry_of(flow).map(|entry| entry.kind).into_iter().chain([&SUBSCRIPTION]);
    // Past the pass, which would otherwise follow every channel and Subscription of the namespace.
    let all = kinds.flat_map(|kind| pass.cluster.list(kind, Some(&flow.metadata.namespace)));
    let owner = flow.as_owner();
    all.filter(|part| part.is_owned_by(flow) && part.metadata.owner_references.contains(&owner))
        .collect()
}

/// Whether `wanted` are just those of `parts` that do not drain.
fn is_in_use(wanted: &[Object], parts: &[Arc<Object>]) -> bool {
    let in_use: Vec<_> = parts.iter().filter(|it| !it.is_retiring()).map(|it| it.key()).collect();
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

/// The record has no passwords, so a spec that the store has too is taken from there.
fn read_record(json: &str, flow: &Object, present: &[Arc<Object>]) -> Vec<Arc<Object>> {
    let part = |recorded: Recorded| {
        let kind = Kind::find(&recorded.api_version, &recorded.kind)?;
        let mut part = Object::new(&Key::new(kind, &flow.metadata.namespace, &recorded.name));
        let annotations = recorded.annotations.into_iter();
        part.metadata.annotations =
            annotations.filter_map(|(name, value)| Some((name, value.as_str()?.into()))).collect();
        part.metadata.owner_references.push(flow.as_owner());
        part.metadata.deletion_timestamp = recorded.is_draining.then(jiff::Timestamp::now);
        let own =
            present.iter().find(|own| own.key() == part.key()).and_then(|own| own.get("spec"));
        let own = own.filter(|own| leads_alike(&without_passwords(own), &recorded.spec));
        part.content.insert("spec".into(), own.cloned().unwrap_or(recorded.spec));
        Some(Arc::new(part))
    };
    let all: Vec<Recorded> = serde_json::from_str(json).unwrap_or_default();
    all.into_iter().filter_map(part).collect()
}

/// Only what tells the parts apart is compared, since the store fills in defaults elsewhere.
fn leads_alike(first: &Value, second: &Value) -> bool {
    ["/subscriber/uri", "/subscriber/ref/name", "/reply/uri", "/reply/ref/name"]
        .iter()
        .all(|field| first.pointer(field) == second.pointer(field))
}

/// Leat may lack the right to create the topic for it, and the flow must still run.
async fn save_record(flow: &Object, channel: &Channel, record: String) {
    if let Err(error) = channel.log().save_metadata(METADATA_KEY, Some(record)).await {
        tracing::warn!(
            resource = %flow.key(),
            %error,
            "cannot record its parts, so only this data folder knows which backlog is whose"
        );
    }
}
