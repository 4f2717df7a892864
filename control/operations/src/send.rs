//! Puts a test event into a channel, for the console.

use leat_broker::Arrival;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::operations::Operations;
use crate::outcome::Outcome;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    namespace: Option<String>,
    channel: String,
    event: Box<RawValue>,
}

impl Operations {
    /// The channel's guard is not asked, since whoever may do this may also redrive any event to its subscribers.
    pub(crate) async fn send(
        &self,
        Request { namespace, channel: name, event }: Request,
    ) -> Outcome {
        let channel = self.find_channel(namespace.as_deref().unwrap_or("default"), &name)?.channel;
        if let limit = self.runtime.settings.storage.max_event_bytes
            && event.get().len() > limit
        {
            return Err(format!(
                "the event passes the limit of {limit} bytes; see --max-body-size"
            )
            .into());
        }
        if !channel.admits_producers() {
            return Err(format!("{name} is being removed, or takes no events from outside").into());
        }
        let event = leat_event::json::decode(event.get().as_bytes())?;
        let id = event.id().into_owned();
        Ok(json!({"id": id, "repeat": channel.append_new(vec![event], Arrival::Posted).await? > 0}))
    }
}
