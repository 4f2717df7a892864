use leat_event::Event;
use leat_platform::telemetry::{Span, SpanKind};

/// A span within the event's trace, with OpenTelemetry's attributes for CloudEvents and one more.
pub fn span_for(
    event: &Event,
    name: String,
    kind: SpanKind,
    own: (&'static str, String),
) -> Option<Span> {
    let names = [
        ("cloudevents.event_id", "id"),
        ("cloudevents.event_source", "source"),
        ("cloudevents.event_type", "type"),
    ];
    let attributes =
        names.map(|(key, name)| (key, event.text(name).unwrap_or_default().into_owned()));
    Span::start(name, kind, event.traceparent().as_deref(), attributes.into_iter().chain([own]))
}
