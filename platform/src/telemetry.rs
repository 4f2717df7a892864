//! Spans that go out by OTLP, when the standard `OTEL_*` variables ask for them.

use std::collections::HashMap;
use std::sync::OnceLock;

use opentelemetry::propagation::TextMapPropagator;
pub use opentelemetry::trace::SpanKind;
use opentelemetry::trace::{Span as _, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

/// W3C Trace Context has this flag passed on with its trace id. The crate clears it.
const RANDOM_TRACE_ID: u8 = 2;

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// A guard for the exporter. Dropping it sends the last spans, which blocks.
#[derive(Debug)]
pub struct ExporterGuard(SdkTracerProvider);

/// A span that ends when it is dropped.
#[derive(Debug)]
pub struct Span {
    inner: Box<opentelemetry_sdk::trace::Span>,
    /// The parent's trace flags, if there is a valid parent.
    parent_flags: Option<u8>,
}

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
    let over_http = |protocol| SpanExporter::builder().with_http().with_protocol(protocol).build();
    // The crate's own default is JSON, while the specification's is protobuf.
    let exporter = match otlp("PROTOCOL").unwrap_or_default().trim().to_lowercase().as_str() {
        "" | "http/protobuf" => over_http(Protocol::HttpBinary),
        "http/json" => over_http(Protocol::HttpJson),
        "grpc" if otlp("ENDPOINT").is_some_and(|url| url.starts_with("https:")) => {
            SpanExporter::builder()
                .with_tonic()
                .with_tls_config(ClientTlsConfig::new().with_native_roots())
                .build()
        }
        "grpc" => SpanExporter::builder().with_tonic().build(),
        other => {
            return Err(format!("the protocol is {other:?}; use http/protobuf, http/json or grpc"));
        }
    };
    let exporter = exporter.map_err(|error| error.to_string())?;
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
        let parent = parent.map(str::trim).filter(|text| flags_of(text).is_some());
        let flags = parent.and_then(flags_of);
        let headers: HashMap<_, _> =
            parent.map(|text| ("traceparent".to_owned(), text.to_owned())).into_iter().collect();
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        let attributes = attributes.into_iter().map(|(name, value)| KeyValue::new(name, value));
        let builder = tracer.span_builder(name).with_kind(kind).with_attributes(attributes);
        let parent_flags = flags.filter(|_| parent.span().span_context().is_valid());
        Some(Self { inner: builder.start_with_context(tracer, &parent).into(), parent_flags })
    }

    pub fn begins_trace(&self) -> bool {
        self.parent_flags.is_none()
    }

    /// The W3C `traceparent` that makes other spans children of this one.
    pub fn traceparent(&self) -> String {
        let context = self.inner.span_context();
        format!(
            "00-{}-{}-{:02x}",
            context.trace_id(),
            context.span_id(),
            u8::from(context.is_sampled()) | self.parent_flags.unwrap_or(0) & RANDOM_TRACE_ID
        )
    }

    pub fn fail(&mut self, why: &str) {
        self.inner.set_status(Status::error(why.to_owned()));
    }
}

/// Returns the flags of a `traceparent` whose fields have their proper lengths, which the crate does
/// not check.
fn flags_of(traceparent: &str) -> Option<u8> {
    let fields: Vec<_> = traceparent.split('-').take(4).collect();
    fields.iter().map(|field| field.len()).eq([2, 32, 16, 2]).then_some(())?;
    u8::from_str_radix(fields[3], 16).ok()
}

impl Drop for ExporterGuard {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}
