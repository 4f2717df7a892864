//! The losses that nobody has acknowledged yet, as a JSON array in `losses.json`.
//!
//! A log mends itself when it opens, so without this file a loss would be forgotten at the next start.

use std::io;
use std::path::{Path, PathBuf};

use leat_platform::files::replace_private;
use parking_lot::Mutex;

use crate::{LogError, Loss};

const LOSSES: &str = "losses.json";
/// The most losses that are listed. Any further ones are merged into the last.
const MAX_LOSSES: usize = 100;

#[derive(Debug)]
pub(super) struct Losses {
    folder: PathBuf,
    all: Mutex<Vec<Loss>>,
    /// Whether the file lags behind `all`. This lock must be held to change either.
    is_unsaved: Mutex<bool>,
}

impl Losses {
    /// This blocks.
    pub fn load(folder: &Path) -> Self {
        let read = || Ok(serde_json::from_slice(&std::fs::read(folder.join(LOSSES))?)?);
        let all = read().unwrap_or_else(|cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => Vec::new(),
            _ => vec![Loss::new(format!("{LOSSES} cannot be read: {cause}"), 0)],
        });
        Self { folder: folder.into(), all: all.into(), is_unsaved: false.into() }
    }

    pub fn all(&self) -> Vec<Loss> {
        self.all.lock().clone()
    }

    pub fn log(&self, Loss { cause, records, .. }: &Loss) {
        tracing::error!(
            folder = %self.folder.display(),
            cause,
            records,
            "stored data is missing; restore a backup, or run `leat doctor --acknowledge`"
        );
    }

    /// Records a loss. A full disk must not keep a log from opening, so a failed write is left for
    /// [`save`](Self::save) to retry. This blocks.
    pub fn note(&self, loss: Loss) {
        let (mut is_unsaved, mut all) = (self.is_unsaved.lock(), self.all.lock());
        // The same loss is found again if a crash kept the last start from repairing it.
        if all.iter().any(|known| known.cause == loss.cause) {
            return;
        }
        self.log(&loss);
        match all.get_mut(MAX_LOSSES - 1) {
            Some(last) => {
                last.cause = "more is missing than can be listed; see the log".into();
                last.records = last.records.saturating_add(loss.records);
            }
            None => all.push(loss),
        }
        drop(all);
        *is_unsaved = self.write(&self.all()).is_err();
    }

    /// This blocks.
    pub fn save(&self) -> io::Result<()> {
        let mut is_unsaved = self.is_unsaved.lock();
        if *is_unsaved {
            self.write(&self.all())?;
            *is_unsaved = false;
        }
        Ok(())
    }

    /// Durably forgets the losses, and returns them. This blocks.
    pub fn acknowledge(&self) -> Result<Vec<Loss>, LogError> {
        let mut is_unsaved = self.is_unsaved.lock();
        if !self.all.lock().is_empty() {
            self.write(&[]).map_err(|cause| LogError::io("write to", &self.folder, &cause))?;
            *is_unsaved = false;
        }
        Ok(std::mem::take(&mut self.all.lock()))
    }

    /// Replaces the file. This blocks.
    pub fn write(&self, all: &[Loss]) -> io::Result<()> {
        replace_private(&self.folder.join(LOSSES), &serde_json::to_vec(all)?)
    }
}
