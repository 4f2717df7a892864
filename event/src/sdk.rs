//! Converts from the event of cloudevents-sdk, with which the sources build their own events.
//!
//! The relay path does not use the SDK's type. That type parses the time and JSON data, so an event
//! would not leave Leat exactly as it came.

use cloudevents::event::{AttributeValue, EventBuilderError};
use cloudevents::{AttributesWriter, Data, EventBuilder, EventBuilderV10};
use jiff::Timestamp;

use crate::{Draft, Event, InvalidEvent, Value};

impl Event {
    /// Finishes an event that a source has built. Unlike in the SDK's builder, the content type and
    /// the data can each be empty, and are then left out.
    pub fn build(
        builder: EventBuilderV10,
        content_type: &str,
        data: Vec<u8>,
    ) -> Result<Self, InvalidEvent> {
        let mut event = builder.build()?;
        event.set_datacontenttype(Some(content_type));
        if !data.is_empty() {
            event.set_data_unchecked(data);
        }
        event.try_into()
    }
}

impl TryFrom<cloudevents::Event> for Event {
    type Error = InvalidEvent;

    /// The event passes the same checks as one that a producer sends.
    fn try_from(mut event: cloudevents::Event) -> Result<Self, InvalidEvent> {
        let mut draft = Draft::default();
        // The SDK keeps extensions in a hash map, so they are sorted to get the same order each
        // time.
        let mut extensions: Vec<_> = event.iter_extensions().collect();
        extensions.sort_by_key(|(name, _)| *name);
        let extensions = extensions.into_iter().map(|(name, value)| (name, value.into()));
        for (name, value) in event.iter_attributes().chain(extensions) {
            match value {
                AttributeValue::Boolean(flag) => draft.value(name, Value::Boolean(*flag)),
                AttributeValue::Integer(number) if let Ok(number) = i32::try_from(*number) => {
                    draft.value(name, Value::Integer(number))
                }
                // The SDK would print `+00:00` where Knative's sources print `Z`.
                AttributeValue::Time(time)
                    if let Ok(time) = Timestamp::new(
                        time.timestamp(),
                        time.timestamp_subsec_nanos().cast_signed(),
                    ) =>
                {
                    draft.text(name, &time.to_string())
                }
                other => draft.text(name, &other.to_string()),
            }?;
        }
        match event.take_data().2 {
            Some(Data::Binary(bytes)) => draft.data(bytes),
            Some(Data::String(text)) => draft.data(text),
            Some(Data::Json(json)) => draft.data(json.to_string()),
            None => {}
        }
        draft.finish()
    }
}

impl From<EventBuilderError> for InvalidEvent {
    fn from(error: EventBuilderError) -> Self {
        Self::new(error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn builder() -> EventBuilderV10 {
        EventBuilderV10::new().id("1").source("/s").ty("t")
    }

    #[test]
    fn attributes_keep_their_types_and_data_its_bytes() {
        let builder = builder().time("2030-01-31T13:00:00.25+01:00");
        let builder = builder.extension("b", true).extension("a", 7).extension("c", 1 << 40);
        let event = Event::build(builder, "application/json", b"{ }".into()).unwrap();
        assert_eq!(event.text("time").unwrap(), "2030-01-31T12:00:00.25Z");
        assert_eq!(event.get("a"), Some(Value::Integer(7)));
        assert_eq!(event.get("b"), Some(Value::Boolean(true)));
        assert_eq!(event.text("c").unwrap(), "1099511627776");
        assert_eq!(event.data().unwrap(), "{ }");
    }

    #[test]
    fn what_is_empty_is_left_out_and_what_is_invalid_is_refused() {
        let plain = Draft::new("1", "/s", "t").unwrap().finish().unwrap();
        let built = Event::build(builder(), "", Vec::new()).unwrap();
        assert_eq!((built.attributes().count(), built.data()), (plain.attributes().count(), None));
        assert!(Event::build(builder().extension("Not a name", "x"), "", Vec::new()).is_err());
    }
}
