//! Kubernetes' strategic merge patch. It works like a merge patch, except for the directives that start with
//! `$`, and for the lists whose items have a key.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

const ORDER: &str = "$setElementOrder/";
const DELETION: &str = "$deleteFromPrimitiveList/";

/// The error says what is wrong with the patch.
pub(super) fn merge(live: &mut Value, patch: &Value) -> Result<(), String> {
    merge_within("", live, patch)
}

/// Returns the field that names the items of a list that is merged. It is empty for a list of scalars.
fn merge_key(parent: &str, list: &str) -> Option<&'static str> {
    Some(match (parent, list) {
        ("spec", "ports") => "port",
        (_, "ports") => "containerPort",
        ("metadata", "finalizers") => "",
        (_, "ownerReferences") => "uid",
        (_, "volumeMounts") => "mountPath",
        (_, "volumeDevices") => "devicePath",
        (_, "hostAliases") => "ip",
        (_, "topologySpreadConstraints") => "topologyKey",
        (
            "spec",
            "containers"
            | "initContainers"
            | "ephemeralContainers"
            | "volumes"
            | "imagePullSecrets"
            | "schedulingGates"
            | "resourceClaims",
        )
        | ("", "secrets")
        | (_, "env") => "name",
        _ => return None,
    })
}

/// `parent` is the name of the field or the list that has the value.
fn merge_within(parent: &str, live: &mut Value, patch: &Value) -> Result<(), String> {
    let Some(fields) = patch.as_object() else {
        live.clone_from(patch);
        return Ok(());
    };
    let mut merged = match (live.take(), fields.get("$patch").map(Value::as_str)) {
        (Value::Object(held), None) => held,
        (_, None | Some(Some("replace"))) => Map::new(),
        (_, Some(Some("delete"))) => {
            *live = Map::new().into();
            return Ok(());
        }
        _ => return Err("has a $patch that is neither replace nor delete".into()),
    };
    if let Some(kept) = patch["$retainKeys"].as_array() {
        let kept = HashSet::<&str>::from_iter(kept.iter().filter_map(Value::as_str));
        merged.retain(|name, _| kept.contains(&**name));
    }
    for (name, value) in fields {
        let ordered = name.strip_prefix(ORDER).filter(|list| !fields.contains_key(*list));
        let field = ordered.unwrap_or(name);
        match (merge_key(parent, field), value) {
            (Some(key), Value::Array(items)) => {
                let held = merged.entry(field).or_insert(Value::Null);
                let items = if ordered.is_some() { &[][..] } else { items };
                let order = patch[&format!("{ORDER}{field}")].as_array().map(Vec::as_slice);
                *held = merge_list((field, key), held.take(), items, order)?.into();
            }
            _ if name.starts_with('$') => {}
            (_, Value::Null) => drop(merged.remove(name)),
            _ => merge_within(name, merged.entry(name).or_insert(Value::Null), value)?,
        }
    }
    for (list, gone) in fields
        .iter()
        .filter_map(|(name, gone)| Some((name.strip_prefix(DELETION)?, gone.as_array()?)))
    {
        let gone = HashSet::<&Value>::from_iter(gone);
        merged
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|held| held.retain(|item| !gone.contains(item)));
    }
    *live = merged.into();
    Ok(())
}

/// The items that `order` names come in that order, and the others keep their places among them as far as they can.
fn merge_list(
    (list, key): (&str, &str),
    held: Value,
    items: &[Value],
    order: Option<&[Value]>,
) -> Result<Vec<Value>, String> {
    let id = |item: &Value| if key.is_empty() { item.clone() } else { item[key].clone() };
    let wanted = order.unwrap_or(items);
    let (directives, items): (Vec<_>, Vec<_>) =
        items.iter().partition(|item| item.get("$patch").is_some());
    let mut merged = if let Value::Array(held) = held { held } else { Vec::new() };
    let mut deleted = HashSet::new();
    for directive in directives {
        match directive["$patch"].as_str() {
            Some("replace") => merged.clear(),
            Some("delete") if !id(directive).is_null() => drop(deleted.insert(id(directive))),
            _ => {
                return Err(format!(
                    "has an item of {list} that neither replaces the list nor deletes a {key}"
                ));
            }
        }
    }
    let length = merged.len();
    merged.retain(|item| !deleted.contains(&id(item)));
    let positions = |all: &[Value]| {
        HashMap::<Value, usize>::from_iter(
            all.iter().enumerate().rev().map(|(position, item)| (id(item), position)),
        )
    };
    let mut before = positions(&merged);
    let mut present = before.clone();
    for item in items {
        if id(item).is_null() {
            return Err(format!("has an item of {list} without a {key}"));
        }
        let position = *present.entry(id(item)).or_insert(merged.len());
        merged.resize(merged.len().max(position + 1), Value::Null);
        merge_within(list, &mut merged[position], item)?;
    }
    // Under an explicit order, Kubernetes counts the new items that fill the room of deleted ones as old.
    if order.is_some() {
        before = positions(&merged[..length.min(merged.len())]);
    }
    let wanted = positions(wanted);
    let (mut named, others): (Vec<_>, Vec<_>) =
        merged.into_iter().partition(|item| wanted.contains_key(&id(item)));
    named.sort_by_cached_key(|item| wanted[&id(item)]);
    let (mut others, mut all) = (others.into_iter().peekable(), Vec::new());
    for item in named {
        let comes_first = |other: &Value| {
            before
                .get(&id(other))
                .zip(before.get(&id(&item)))
                .is_some_and(|(other, own)| other < own)
        };
        all.extend(std::iter::from_fn(|| others.next_if(comes_first)));
        all.push(item);
    }
    all.extend(others);
    Ok(all)
}
