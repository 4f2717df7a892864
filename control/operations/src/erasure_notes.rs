//! A note of each erasure, in `erasures.jsonl` in the data folder. It has when and how many, but not the filter, which
//! would name whom it was for. This is a stored format.

use std::io::ErrorKind;
use std::path::PathBuf;

use jiff::Timestamp;
use leat_platform::files::replace_private;
use leat_platform::unblock;
use serde_json::{Value, json};

use crate::open_channels::Scope;
use crate::operations::Operations;
use crate::outcome::Outcome;
use crate::reporter::Reporter;
use crate::views::merged;

pub(crate) const FILE: &str = "erasures.jsonl";
const MOST_NOTES: usize = 100_000;

impl Operations {
    pub(crate) async fn erasures(
        &self,
        Scope { namespace }: Scope,
        reporter: &Reporter,
    ) -> Outcome {
        for line in self.read_notes().await?.lines().rev() {
            let note: Value = serde_json::from_str(line)?;
            if namespace.as_ref().is_none_or(|wanted| note["namespace"] == **wanted) {
                reporter.item(note).await;
            }
        }
        Ok(json!({}))
    }

    pub(crate) async fn note_erasure(&self, namespace: Option<&str>, counts: Value) -> Outcome<()> {
        let note =
            merged(json!({"at": Timestamp::now(), "namespace": namespace}), counts).to_string();
        tracing::info!(note, "erased events");
        let (earlier, path) = (self.read_notes().await?, self.notes_file());
        let kept = earlier.lines().skip(earlier.lines().count().saturating_sub(MOST_NOTES - 1));
        let text = String::from_iter(kept.chain([&*note]).flat_map(|line| [line, "\n"]));
        let written = unblock(move || replace_private(&path, text.as_bytes())).await?;
        Ok(written.map_err(|cause| format!("cannot write {FILE}: {cause}; check the disk"))?)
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
