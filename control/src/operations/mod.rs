//! The operations that a running server offers besides its resources: finding out where events are,
//! and repairing deliveries.

mod controls;
mod dead_letters;
mod doctor;
mod explain;
mod graph;
mod losses;
mod metrics;
mod open_channels;
mod prometheus;
mod repairs;
mod reporter;
mod running;
mod status;
mod tail;
mod trace;
mod views;

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

pub use self::explain::explain;
pub use self::open_channels::short_name;
pub(crate) use self::reporter::Reporter;
use crate::manifests::Inputs;
use crate::reconcile::Runtime;
use crate::store::Store;

/// An operation's result, or an error that says what went wrong and what to do next.
pub(crate) type Outcome<T = Value> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub struct Operations {
    pub(crate) store: Store,
    pub(crate) runtime: Arc<Runtime>,
    /// The manifests that the server was given with `-f`.
    inputs: Inputs,
    pub(crate) stop: CancellationToken,
    repairs: running::Running,
    /// This is held while a deleted channel's folder is open, since a folder can be open only once.
    deleted_channel_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Operations {
    /// The operations that change nothing, which the read-only token may run.
    pub(crate) const READING: [&str; 7] =
        ["status", "graph", "trace", "explain", "tail", "doctor", "dead-letters"];

    /// Also resumes, in the background, the redrives and purges that a stop or a crash interrupted.
    pub fn start(
        store: Store,
        runtime: Arc<Runtime>,
        inputs: Inputs,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let (repairs, deleted_channel_lock) = Default::default();
        let operations =
            Arc::new(Self { store, runtime, inputs, stop, repairs, deleted_channel_lock });
        tokio::spawn(operations.clone().resume_redrives());
        tokio::spawn(operations.clone().check_deleted_channels());
        operations
    }

    pub(crate) async fn run(&self, name: &str, request: &[u8], reporter: &Reporter) -> Outcome {
        let read = async {
            match name {
                "status" => self.status(parse(request)?, reporter).await,
                "graph" => self.graph(parse(request)?).await,
                "trace" => self.trace(parse(request)?, reporter).await,
                "explain" => self.explain(parse(request)?, reporter).await,
                "tail" => self.tail(parse(request)?, reporter).await,
                "doctor" => self.doctor(parse(request)?, reporter).await,
                "dead-letters" => self.list_dead_letters(parse(request)?, reporter).await,
                _ => Err(format!("there is no operation {name:?}").into()),
            }
        };
        // A read-only operation can be cancelled at any point. One that changes something decides
        // for itself where it is safe to stop.
        match name {
            "purge" => self.purge(parse(request)?, reporter).await,
            "acknowledge" => self.acknowledge(parse(request)?, reporter).await,
            "redrive" => self.redrive(parse(request)?, reporter).await,
            "replay" => self.replay(parse(request)?, reporter).await,
            _ => reporter
                .cancellation
                .run_until_cancelled(read)
                .await
                .ok_or("the server is stopping, or has new tokens")?,
        }
    }
}

fn parse<T: DeserializeOwned>(request: &[u8]) -> Outcome<T> {
    let json = if request.is_empty() { b"{}" } else { request };
    Ok(serde_json::from_slice(json)
        .map_err(|error| format!("the request is not valid: {error}"))?)
}
