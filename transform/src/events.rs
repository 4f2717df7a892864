//! What an expression sees of an event, and the events that its result stands for.

use jsonata_core::value::JValue;
use leat_event::http::BARE;
use leat_event::{Draft, Event, InvalidEvent, json};

use crate::Expression;

/// What to do with an object that has no `specversion`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plain {
    /// It becomes the data of an event with the input's attributes, so that a sink gets it as the body.
    IsData,
    /// It is an error, since as a reply it would match the same Trigger again.
    IsRefused,
}

impl Expression {
    /// Returns the events that the expression makes of one. An undefined result or an empty array makes
    /// none. This blocks.
    pub fn transform(&self, event: &Event, plain: Plain) -> Result<Vec<Event>, String> {
        let input = match event.data().filter(|_| event.text("type").as_deref() == Some(BARE)) {
            Some(body) => body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).to_vec(),
            None => json::encode(event),
        };
        let input = String::from_utf8(input).map_err(|_| "the input is not UTF-8")?;
        let (result, document) = self.evaluate(input)?;
        let is_event = |value: &JValue| value.get("specversion").is_some();
        let events = match &result {
            JValue::Undefined => Ok(Vec::new()),
            JValue::Array(items) if items.iter().all(is_event) => {
                json::decode_batch(document.write(&result)?.as_bytes())
            }
            _ if is_event(&result) => {
                json::decode(document.write(&result)?.as_bytes()).map(|only| vec![only])
            }
            JValue::Array(_) | JValue::Object(_) if plain == Plain::IsData => {
                with_data(event, &result, document.write(&result)?).map(|only| vec![only])
            }
            JValue::Array(_) | JValue::Object(_) => {
                return Err("the result is no event, since it has no \"specversion\"".into());
            }
            other => {
                let shown = document.write(other)?;
                return Err(format!(
                    "the result is {shown:.60}, and not an event; to drop one, leave the result undefined"
                ));
            }
        };
        let events = events.map_err(|error| format!("the result is not a valid event: {error}"))?;
        Ok(events.into_iter().map(|made| made.caused_by(event)).collect())
    }
}

fn with_data(event: &Event, data: &JValue, text: String) -> Result<Event, InvalidEvent> {
    let mut draft = Draft::default();
    draft.data(text);
    let media_type = data.get("contenttype").and_then(JValue::as_str).unwrap_or("application/json");
    let mut kept =
        event.attributes().filter(|(name, _)| !matches!(*name, "datacontenttype" | "dataschema"));
    kept.try_for_each(|(name, value)| draft.value(name, value))?;
    draft.text("datacontenttype", media_type)?;
    draft.finish()
}
