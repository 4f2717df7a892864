use std::io::{self, Write};

use async_trait::async_trait;
use leat_dispatcher::{Outcome, Request, Retryability, Target};
use leat_event::Event;
use leat_platform::unblock;
use tokio::sync::Mutex;

/// Callers queue here, so a stalled terminal holds one blocking thread at most.
static STDOUT_LOCK: Mutex<()> = Mutex::const_new(());

/// Prints events to standard output.
#[derive(Debug, Clone)]
pub enum Printer {
    /// Prints text for people to read, with this heading above each event.
    Text(String),
    JsonLines,
}

impl Printer {
    pub async fn print(&self, events: &[Event]) -> io::Result<()> {
        let mut text = Vec::new();
        for event in events {
            match self {
                Self::Text(heading) => write!(text, "{heading}\n{event}")?,
                // In JSON a line break can only be white space between tokens.
                Self::JsonLines => text.extend(
                    leat_event::json::encode(event).into_iter().filter(|b| !b"\r\n".contains(b)),
                ),
            }
            text.push(b'\n');
        }
        let _guard = STDOUT_LOCK.lock().await;
        unblock(move || io::stdout().write_all(&text)).await.map_err(io::Error::other)?
    }
}

#[async_trait]
impl Target for Printer {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        let print = async {
            match self.print(std::slice::from_ref(request.event)).await {
                Ok(()) => Outcome::Accepted(Vec::new()),
                Err(error) => Outcome::failed(
                    "",
                    format!("cannot write to standard output: {error}"),
                    Retryability::Retry(None),
                ),
            }
        };
        request.in_time(self, print).await
    }

    fn is_channel(&self) -> bool {
        true
    }

    fn address(&self) -> &str {
        ""
    }
}
