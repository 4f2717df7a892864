//! Spans that go out by OTLP over HTTP, when the standard `OTEL_*` variables ask for them.

use std::collections::HashMap;
use std::sync::OnceLock;

use opentelemetry::propagation::TextMapPropagator;
pub use opentelemetry::trace::SpanKind;
use opentelemetry::trace::{Span as _, Status, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// A guard for the exporter. Dropping it sends the last spans, which blocks.
#[derive(Debug)]
pub struct ExporterGuard(SdkTracerProvider);

/// A span that ends when it is dropped.
#[derive(Debug)]
pub struct Span(Box<opentelemetry_sdk::trace::Span>);

/// Starts the exporter, or returns `None` if the environment asks for no traces. This blocks.
pub fn start() -> Result<Option<ExporterGuard>, String> {
    let setting =
        |name: &str| std::env::var(format!("OTEL_{name}")).ok().filter(|text| !text.is_empty());
    let otlp = |name: &str| {
        setting(&format!("EXPORTER_OTLP_TRACES_{name}"))
            .or(setting(&format!("EXPORTER_OTLP_{name}")))
    };
    let is_wanted = match setting("TRACES_EXPORTER") {
        Some(names) => names.split(',').any(|name| name.trim() == "otlp"),
        None => otlp("ENDPOINT").is_some(),
    };
    if !is_wanted || setting("SDK_DISABLED").is_some_and(|text| text.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    if otlp("PROTOCOL").is_some_and(|protocol| protocol == "grpc") {
        return Err(
            "OTLP over gRPC is not supported; use http/protobuf, usually at port 4318".into()
        );
    }
    let exporter =
        SpanExporter::builder().with_http().build().map_err(|error| error.to_string())?;
    let mut resource = Resource::builder();
    if setting("SERVICE_NAME").is_none()
        && setting("RESOURCE_ATTRIBUTES").is_none_or(|all| !all.contains("service.name="))
    {
        resource = resource.with_service_name("leat");
    }
    let provider = SdkTracerProvider::builder()
        .with_resource(resource.build())
        .with_batch_exporter(exporter)
        .build();
    let _ = TRACER.set(provider.tracer("leat"));
    Ok(Some(ExporterGuard(provider)))
}

pub fn is_on() -> bool {
    TRACER.get().is_some()
}

impl Span {
    /// Continues the trace of `parent`, a W3C `traceparent`, or begins one. `None` while tracing is off.
    pub fn start(
        name: String,
        kind: SpanKind,
        parent: Option<&str>,
        attributes: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Option<Self> {
        let tracer = TRACER.get()?;
        let headers: HashMap<_, _> =
            parent.map(|text| ("traceparent".to_owned(), text.to_owned())).into_iter().collect();
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        let attributes = attributes.into_iter().map(|(name, value)| KeyValue::new(name, value));
        let builder = tracer.span_builder(name).with_kind(kind).with_attributes(attributes);
        Some(Self(builder.start_with_context(tracer, &parent).into()))
    }

    /// The W3C `traceparent` that makes other spans children of this one.
    pub fn traceparent(&self) -> String {
        let context = self.0.span_context();
        format!(
            "00-{}-{}-{:02x}",
            context.trace_id(),
            context.span_id(),
            u8::from(context.is_sampled())
        )
    }

    pub fn fail(&mut self, why: &str) {
        self.0.set_status(Status::error(why.to_owned()));
    }
}

impl Drop for ExporterGuard {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}
