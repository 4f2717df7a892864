//! Writes the children of a resource, and reads their readiness.

use leat_cluster::{Cache, Write, WriteError, Writer};
use leat_plan::children_of;
use leat_resources::kinds::SUBSCRIPTION;
use leat_resources::{Admitted, ConditionState, Key, Lookup, Object};
use serde_json::{Value, json};

use crate::context::Context;

/// Makes `live` the owner's children. Any other children that it has begin to drain, and those in
/// `draining` get the specs given there.
pub(super) async fn set_children(
    owner: &Admitted,
    (live, draining): (Vec<Object>, Vec<Object>),
    cache: &Cache,
    writer: &dyn Writer,
) -> Result<(), WriteError> {
    if owner.is_draining() {
        // Leat's own store marks the children along with their owner. In a cluster the user marks only the owner.
        let live = cache
            .children(owner)
            .into_iter()
            .filter(|child| child.kind.is_eventing() && !child.is_draining());
        let drain = |child: Admitted| Write::DrainChild {
            owner: owner.object().clone(),
            child: child.key(),
        };
        return writer.write(live.map(drain).collect()).await;
    }
    let (reference, by) = (owner.as_owner(), || owner.object().clone());
    let mut dropped: Vec<_> = (cache.children(owner).iter())
        .filter(|child| child.metadata.owner_references.contains(&reference))
        .map(|child| child.key())
        .filter(|key| live.iter().all(|child| child.key() != *key))
        .collect();
    let mut writes: Vec<_> =
        live.into_iter().map(|child| Write::ApplyChild { owner: by(), child }).collect();
    for child in draining {
        match cache.get(&child.key()) {
            Some(present) if present.is_owned_by(owner) => {
                let spec = child.get("spec").cloned().unwrap_or_default();
                writes.push(Write::Spec { object: present.object().clone(), spec });
            }
            // A child without a uid was never in this store, so it is created. One with a uid has
            // just drained and been removed, and must not come back.
            None if child.metadata.uid.is_empty() => {
                dropped.push(child.key());
                writes.push(Write::CreateChild { owner: by(), child });
            }
            _ => {}
        }
    }
    writes.extend(dropped.into_iter().map(|child| Write::DrainChild { owner: by(), child }));
    writer.write(writes).await
}

/// Creates or updates the children that follow from the owner's spec, and returns their readiness.
pub(super) async fn make_parts(
    owner: &Admitted,
    context: &Context,
    writer: &dyn Writer,
) -> Vec<Part> {
    let children = children_of(owner);
    let keys: Vec<_> = children.iter().map(Object::key).collect();
    let made = set_children(owner, (children, Vec::new()), &context.cache, writer).await;
    inspect_parts(keys, &made, context)
}

pub(super) fn inspect_parts(
    keys: Vec<Key>,
    made: &Result<(), impl ToString>,
    context: &Context,
) -> Vec<Part> {
    let made = context.condition_or_retry(made, "CannotCreate");
    let part = |key: Key| {
        let ready = context.readiness(&key, "NotCreated");
        Part { ready: if made.is_true() { ready } else { made.clone() }, key }
    };
    keys.into_iter().map(part).collect()
}

/// A child resource and its readiness.
pub(super) struct Part {
    pub key: Key,
    pub ready: ConditionState,
}

impl Part {
    pub fn all_ready<'a>(parts: impl Iterator<Item = &'a Self>, reason: &str) -> ConditionState {
        let worst = parts
            .map(|part| &part.ready)
            .filter(|ready| !ready.is_true())
            .min_by_key(|ready| ready.status);
        worst.map_or(ConditionState::TRUE, |worst| ConditionState {
            reason: reason.to_owned(),
            ..worst.clone()
        })
    }

    pub fn reference(&self) -> Value {
        let Key { kind, namespace, name } = &self.key;
        json!({
            "apiVersion": kind.api_version(),
            "kind": kind.name,
            "namespace": namespace,
            "name": name,
        })
    }

    pub fn status(&self) -> Value {
        let field = if self.key.kind == &SUBSCRIPTION { "subscription" } else { "channel" };
        let mut ready = json!(self.ready);
        ready["type"] = "Ready".into();
        json!({field: self.reference(), "ready": ready})
    }
}
