use leat_event::Event;
use leat_platform::telemetry::{Span, SpanKind};

/// Starts a span within the event's trace, with OpenTelemetry's attributes for CloudEvents and
/// `extra_attribute`.
pub fn span_for(
    event: &Event,
    name: String,
    kind: SpanKind,
    extra_attribute: (&'static str, String),
) -> Option<Span> {
    let names = [
        ("cloudevents.event_id", "id"),
        ("cloudevents.event_source", "source"),
        ("cloudevents.event_type", "type"),
    ];
    let attributes =
        names.map(|(key, name)| (key, event.text(name).unwrap_or_default().into_owned()));
    Span::start(
        name,
        kind,
        event.traceparent().as_deref(),
        attributes.into_iter().chain([extra_attribute]),
    )
}

/// Returns the event with trace headers that make later spans children of this one.
pub fn in_span(event: &Event, span: &Span) -> Event {
    let event = event.clone().with_traceparent(&span.traceparent());
    if span.begins_trace() { event.without_tracestate() } else { event }
}
