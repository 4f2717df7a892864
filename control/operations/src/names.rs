//! The names by which users know resources and subscribers.

use leat_resources::Key;
use leat_sources::SINK;

/// Returns the name that users know a resource by, such as `trigger/orders`.
pub fn short_name(key: &Key) -> String {
    format!("{}/{}", key.kind.singular(), key.name)
}

/// Returns the name that users know a subscriber by. A source's only subscriber has the source's
/// name.
pub(crate) fn subscriber_name(channel: &Key, id: &str) -> String {
    if id == SINK { short_name(channel) } else { id.to_owned() }
}
