//! Turns the annotations that control delivery and access into the data plane's policies.

use std::sync::Arc;

use leat_broker::ingress::Guard;
use leat_dispatcher::{Controls, Credentials};
use leat_resources::settings::{
    HEADERS_SECRET, HOLD_WHEN_DOWN, PAUSED, RATE_LIMIT, REPLIES, SIGNING_SECRET, TOKEN_SECRET,
    TRUSTED_NAMESPACES,
};
use leat_resources::{Admitted, Lookup};

use crate::PlanError;
use crate::entries::read_secret;

/// Returns the subscriber's delivery controls, without the credentials.
pub fn controls(subscriber: &Admitted) -> Controls {
    Controls {
        is_paused: subscriber.setting(&PAUSED).unwrap_or(false),
        interval: subscriber.setting(&RATE_LIMIT).unwrap_or_default(),
        holds_when_down: subscriber.setting(&HOLD_WHEN_DOWN).unwrap_or(false),
        ..Controls::default()
    }
}

/// Whether the subscriber's replies are routed onward. A subscriber that gets signed events is a
/// third party's endpoint, so it may publish replies only if its annotation allows that.
pub(super) fn routes_replies(subscriber: &Admitted) -> bool {
    subscriber.setting(&REPLIES).unwrap_or(subscriber.setting(&SIGNING_SECRET).is_none())
}

pub(super) fn credentials(
    subscriber: &Admitted,
    lookup: &dyn Lookup,
) -> Result<Option<Arc<Credentials>>, PlanError> {
    let mut credentials = Credentials::default();
    if let Some(name) = subscriber.setting(&HEADERS_SECRET) {
        read_secret(subscriber, &name, lookup, |entry, value| {
            credentials.add_header(entry, value)
        })?;
    }
    if let Some(name) = subscriber.setting(&SIGNING_SECRET) {
        read_secret(subscriber, &name, lookup, |_, value| credentials.add_key(value))?;
    }
    Ok((!credentials.headers().is_empty() || credentials.signs()).then(|| Arc::new(credentials)))
}

/// The tokens that a channel demands, if it demands any.
pub fn tokens(channel: &Admitted, lookup: &dyn Lookup) -> Option<Result<Vec<String>, PlanError>> {
    let read = |_: &str, value: &str| {
        let token = Some(value.trim())
            .filter(|token| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()));
        token.map(str::to_owned).ok_or("is not one word of ASCII")
    };
    Some(read_secret(channel, &channel.setting(&TOKEN_SECRET)?, lookup, read))
}

pub fn guard(channel: &Admitted, lookup: &dyn Lookup) -> Option<Arc<Guard>> {
    let tokens = tokens(channel, lookup)?.unwrap_or_default();
    let mut namespaces = channel.setting(&TRUSTED_NAMESPACES).unwrap_or_default();
    namespaces.push(channel.metadata.namespace.clone());
    Some(Arc::new(Guard { namespaces, tokens }))
}
