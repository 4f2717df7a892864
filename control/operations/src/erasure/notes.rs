//! A note of each erasure, in `erasures.jsonl` in the data folder. It has when and how many, but not the filter, which
//! would name whom it was for. The latest notes are also in the metadata of the shared channels, where the other replicas
//! find them, and where they outlast a pod's folder. This is a stored format.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use leat_channel::{Health, Log};
use leat_platform::files::replace_private;
use leat_platform::unblock;
use leat_resources::Role;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::open_channels::Scope;
use crate::operations::Operations;
use crate::outcome::Outcome;
use crate::reporter::Reporter;
use crate::views::merged;

pub(crate) const FILE: &str = "erasures.jsonl";
const KEY: &str = "erasures";
const MOST_NOTES: usize = 100_000;
const MOST_SHARED_NOTES: usize = 200;

impl Operations {
    pub(crate) async fn erasures(
        &self,
        Scope { namespace }: Scope,
        reporter: &Reporter,
    ) -> Outcome {
        let mut lines = BTreeSet::from_iter(self.read_notes().await?.lines().map(str::to_owned));
        for log in self.shared_logs(namespace.as_deref()) {
            lines.extend(log.metadata(KEY).await?.unwrap_or_default().lines().map(str::to_owned));
        }
        let mut notes = lines
            .iter()
            .map(|line| serde_json::from_str(line))
            .collect::<Result<Vec<Value>, _>>()?;
        notes.sort_by_cached_key(|note| Reverse(Timestamp::deserialize(&note["at"]).ok()));
        for note in notes {
            if namespace.as_ref().is_none_or(|wanted| note["namespace"] == **wanted) {
                reporter.item(note).await;
            } else if note["namespace"].is_null() {
                // Its counts are those of other namespaces too.
                reporter
                    .item(
                        json!({"at": note["at"], "namespace": null, "complete": note["complete"]}),
                    )
                    .await;
            }
        }
        Ok(json!({}))
    }

    pub(crate) async fn note_erasure(&self, namespace: Option<&str>, counts: Value) -> Outcome<()> {
        let note =
            merged(json!({"at": Timestamp::now(), "namespace": namespace}), counts).to_string();
        tracing::info!(note, "erased events");
        for log in self.shared_logs(namespace) {
            if let Ok(earlier) = log.metadata(KEY).await {
                let text = appended(&earlier.unwrap_or_default(), &note, MOST_SHARED_NOTES);
                // The file below has the note in any case.
                let _ = log.save_metadata(KEY, Some(text)).await;
            }
        }
        let (text, path) =
            (appended(&self.read_notes().await?, &note, MOST_NOTES), self.notes_file());
        let written = unblock(move || replace_private(&path, text.as_bytes())).await?;
        Ok(written.map_err(|cause| format!("cannot write {FILE}: {cause}; check the disk"))?)
    }

    fn shared_logs(&self, namespace: Option<&str>) -> Vec<Arc<dyn Log>> {
        let channels = self
            .open_channels(namespace)
            .into_iter()
            .filter(|open| !open.key.kind.has(Role::Source));
        let logs = channels.map(|open| open.channel.log().clone());
        logs.filter(|log| log.is_shared() && log.health() == Health::Good).collect()
    }

    async fn read_notes(&self) -> Outcome<String> {
        match tokio::fs::read_to_string(self.notes_file()).await {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(String::new()),
            read => {
                Ok(read.map_err(|cause| format!("cannot read {FILE}: {cause}; check the disk"))?)
            }
        }
    }

    fn notes_file(&self) -> PathBuf {
        self.runtime.settings.storage.data_dir.join(FILE)
    }
}

fn appended(earlier: &str, note: &str, most: usize) -> String {
    let kept = earlier.lines().skip(earlier.lines().count().saturating_sub(most - 1));
    String::from_iter(kept.chain([note]).flat_map(|line| [line, "\n"]))
}
