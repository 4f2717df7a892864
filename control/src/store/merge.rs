use serde_json::Value;

/// Applies `wanted` to `live`, after taking out what `earlier` said and `wanted` no longer does.
/// What others have added stays. Lists are replaced whole.
pub(super) fn three_way(live: &mut Value, earlier: &Value, wanted: &Value) {
    withdraw(live, earlier, wanted);
    overlay(live, wanted);
}

fn withdraw(live: &mut Value, earlier: &Value, wanted: &Value) {
    let (Some(live), Some(earlier)) = (live.as_object_mut(), earlier.as_object()) else { return };
    live.retain(|name, value| {
        let Some(said) = earlier.get(name) else { return true };
        withdraw(value, said, &wanted[name]);
        wanted.get(name).is_some() || value.as_object().is_some_and(|rest| !rest.is_empty())
    });
}

/// Unlike in a merge patch, a null is kept, so that admission judges it as it was written.
fn overlay(live: &mut Value, wanted: &Value) {
    match (live, wanted) {
        (Value::Object(live), Value::Object(wanted)) => {
            for (name, value) in wanted {
                overlay(live.entry(name).or_insert(Value::Null), value);
            }
        }
        (live, _) => live.clone_from(wanted),
    }
}
