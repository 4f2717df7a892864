//! Reads `-f` again on SIGHUP, or when the files change.

use std::time::Duration;

use leat_apiserver::manifests::{Diagnostics, Fingerprint, Inputs, SyncError};
use leat_apiserver::store::Store;
use leat_plan::Addresses;
use leat_platform::unblock;
use leat_resources::Severity;
use tokio::signal::unix::Signal;

/// Polling, unlike notifications, also sees a link that is swapped and works on any file system.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Reloader {
    pub files: Watched,
    pub addresses: Addresses,
    pub store: Store,
}

/// The manifests, and what has them read again.
pub struct Watched {
    pub inputs: Inputs,
    pub hangup: Signal,
    /// The fingerprint of the files when they were last read; `None` without `--watch`.
    pub fingerprint: Option<Fingerprint>,
}

impl Reloader {
    pub async fn run(&mut self) {
        loop {
            let is_asked_for = tokio::select! {
                _ = self.files.hangup.recv() => true,
                () = changed(&self.files.inputs, &mut self.files.fingerprint) => false,
            };
            if self.files.inputs.is_empty() {
                tracing::warn!(
                    "there is nothing to reload, since the server was started without -f"
                );
                continue;
            }
            match self.reload(is_asked_for).await {
                Ok(()) => tracing::info!("reloaded the manifests"),
                Err(error) => {
                    if let SyncError::Invalid(diagnostics) = &error {
                        log(diagnostics);
                    }
                    tracing::error!(%error, "kept the last good manifests");
                }
            }
        }
    }

    async fn reload(&self, is_asked_for: bool) -> Result<(), SyncError> {
        let (inputs, addresses) = (self.files.inputs.clone(), self.addresses.clone());
        let load = move || {
            let mut manifests = inputs.load();
            manifests.check(&addresses);
            manifests
        };
        let manifests = unblock(load).await.map_err(|stopped| SyncError::Store(stopped.into()))?;
        // A file that is being generated is empty for a while.
        if manifests.documents.is_empty() && !manifests.diagnostics.has_errors() && !is_asked_for {
            return Err(SyncError::Empty);
        }
        let warnings = manifests.diagnostics.clone();
        manifests.sync(&self.store).await.inspect(|()| log(&warnings))
    }
}

/// Returns once the files have changed and then stood still, so that none is read half written.
async fn changed(inputs: &Inputs, watched: &mut Option<Fingerprint>) {
    let Some(loaded) = watched else { return std::future::pending().await };
    let mut before = None;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let inputs = inputs.clone();
        let Ok(now) = unblock(move || inputs.fingerprint()).await else { continue };
        if now != *loaded && before.as_ref() == Some(&now) {
            *loaded = now;
            return;
        }
        before = Some(now);
    }
}

pub fn log(diagnostics: &Diagnostics) {
    for diagnostic in diagnostics.sorted() {
        match diagnostic.severity {
            Severity::Warning => tracing::warn!("{diagnostic}"),
            Severity::Error => tracing::error!("{diagnostic}"),
        }
    }
}
