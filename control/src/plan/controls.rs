//! Turns the annotations that control delivery and access into the data plane's policies.

use std::sync::Arc;

use leat_broker::ingress::Guard;
use leat_dispatcher::{Controls, Credentials};
use leat_resources::fields::settings::{
    HEADERS_SECRET, HOLD_WHEN_DOWN, PAUSED, SIGNING_SECRET, TOKEN_SECRET,
};
use leat_resources::kinds::SECRET;
use leat_resources::{Key, Object};

use super::Lookup;

/// Returns the subscriber's delivery controls, without the credentials.
pub(crate) fn controls(subscriber: &Object) -> Controls {
    Controls {
        is_paused: subscriber.is_set(PAUSED),
        interval: subscriber.attempt_interval().unwrap_or_default(),
        holds_when_down: subscriber.is_set(HOLD_WHEN_DOWN),
        ..Controls::default()
    }
}

pub(super) fn credentials(
    subscriber: &Object,
    lookup: &dyn Lookup,
) -> Result<Option<Arc<Credentials>>, String> {
    let mut credentials = Credentials::default();
    if let Some(name) = subscriber.annotation(HEADERS_SECRET) {
        read_secret(subscriber, name, lookup, |entry, value| credentials.add_header(entry, value))?;
    }
    if let Some(name) = subscriber.annotation(SIGNING_SECRET) {
        read_secret(subscriber, name, lookup, |_, value| credentials.add_key(value))?;
    }
    Ok((!credentials.headers().is_empty() || credentials.signs()).then(|| Arc::new(credentials)))
}

/// The tokens that a channel demands, if it demands any.
pub(crate) fn tokens(channel: &Object, lookup: &dyn Lookup) -> Option<Result<Vec<String>, String>> {
    let read = |_: &str, value: &str| {
        let token = Some(value.trim())
            .filter(|token| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()));
        token.map(str::to_owned).ok_or("is not one word of ASCII".into())
    };
    Some(read_secret(channel, channel.annotation(TOKEN_SECRET)?, lookup, read))
}

pub(crate) fn guard(channel: &Object, lookup: &dyn Lookup) -> Option<Arc<Guard>> {
    let tokens = tokens(channel, lookup)?.unwrap_or_default();
    Some(Arc::new(Guard { namespace: channel.metadata.namespace.clone(), tokens }))
}

/// Calls `read` on each entry of a Secret in the namespace of the resource `user`. A Secret without
/// entries is an error.
pub(crate) fn read_secret<T>(
    user: &Object,
    name: &str,
    lookup: &dyn Lookup,
    mut read: impl FnMut(&str, &str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let key = Key::new(&SECRET, &user.metadata.namespace, name);
    let secret = lookup.get(&key).ok_or_else(|| format!("{key} does not exist; create it"))?;
    let read = |(entry, value): (&str, String)| {
        read(entry, &value).map_err(|why| format!("the entry {entry:?} of {key} {why}"))
    };
    let all: Vec<T> = secret.entries().map(read).collect::<Result<_, _>>()?;
    if all.is_empty() { Err(format!("{key} has no entry; add one")) } else { Ok(all) }
}
