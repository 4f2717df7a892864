//! Logs go to standard error, from a thread of their own, so a slow reader stalls no delivery.

use std::io::{self, IsTerminal};

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

/// How many log lines are buffered. Further lines are dropped while standard error is stalled.
const BUFFERED_LINES: usize = 8192;
/// Leat reports what these clients meet, with the resource that it concerns. Their own lines could hold
/// credentials and events.
const QUIET: &str = "async_nats=off,lapin=off,amq_protocol=off,kube_client=off";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub fn parse_level(text: &str) -> Result<String, String> {
    // A lone word would otherwise be taken for the name of a module, and silence everything.
    if !text.contains('=') {
        text.parse::<tracing::level_filters::LevelFilter>()
            .map_err(|_| "expected error, warn, info, debug or trace")?;
    }
    EnvFilter::try_new(text).map(|_| text.to_owned()).map_err(|error| error.to_string())
}

/// Starts logging. Dropping the returned guard flushes the buffered lines.
pub fn start(format: Format, level: &str) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(io::stderr());
    let builder = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("{QUIET},{level}")))
        .with_writer(writer)
        .with_target(false);
    match format {
        Format::Text => builder
            .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
            .init(),
        Format::Json => builder.json().flatten_event(true).init(),
    }
    std::panic::set_hook(Box::new(|panic| match panic.location() {
        // rdkafka panics on a record header whose name is not UTF-8. The caller expects that panic,
        // so it is not logged.
        Some(location)
            if location.file().contains("rdkafka") && location.file().ends_with("message.rs") => {}
        _ => tracing::error!(%panic, "this is a bug in Leat; please report it"),
    }));
    guard
}
