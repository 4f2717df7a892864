//! Notices when the files that a Revision's local processes run are no longer those that it began with.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use leat_platform::unblock;
use leat_resources::kinds::serving::{CODE_CURRENT, RevisionSpec};
use leat_resources::settings::SOURCE;
use leat_resources::{Admitted, ConditionState, Object, Status};
use leat_serving::source;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::context::Context;

/// This key in a Revision's `status.annotations` has the digest of each file, as a JSON object.
const DIGESTS: &str = "leat.dev/code-digests";
/// Such files, and larger ones, are what a program writes and not what it runs.
const DATA_EXTENSIONS: [&str; 9] =
    ["csv", "db", "jsonl", "log", "ndjson", "pid", "sqlite", "sqlite3", "txt"];
const MAX_BYTES: u64 = 512 * 1024 * 1024;
const INTERVAL: Duration = Duration::from_secs(2);

type Digests = BTreeMap<PathBuf, String>;

/// What is known of each Revision's files, by its uid.
#[derive(Default)]
pub(super) struct CodeWatch(Mutex<HashMap<String, Arc<Watch>>>);

struct Watch {
    first: Digests,
    /// The files that differed when this was made.
    changed: Vec<PathBuf>,
    /// This is set once a file has been written since.
    is_stale: Arc<AtomicBool>,
    _polling: AbortOnDropHandle<()>,
}

impl CodeWatch {
    pub async fn report(&self, status: &mut Status, revision: &Admitted, context: &Context) {
        let known = self.0.lock().get(&revision.metadata.uid).cloned();
        let watch = match known {
            Some(watch) if !watch.is_stale.load(Ordering::Relaxed) => watch,
            stale => {
                let stored = || serde_json::from_str(revision.status.annotation(DIGESTS)?).ok();
                let first = stale.map(|watch| watch.first.clone()).or_else(stored);
                let Some(watch) = Watch::start(first, named_files(revision)).await else { return };
                self.0
                    .lock()
                    .entry(revision.metadata.uid.clone())
                    .insert_entry(Arc::new(watch))
                    .get()
                    .clone()
            }
        };
        let is_stale = watch.is_stale.clone();
        context.recheck_when(move || is_stale.load(Ordering::Relaxed));
        status.annotate(DIGESTS, serde_json::to_string(&watch.first).unwrap_or_default());
        let drifted = watch.changed.first().map(|file| {
            let message = format!(
                "{} has changed since this Revision was made, so its next instance runs other code; \
                 with {SOURCE}, each Revision keeps its own",
                file.display()
            );
            ConditionState::failed("Drifted", message)
        });
        status.inform(CODE_CURRENT, drifted.unwrap_or(ConditionState::TRUE));
    }

    pub fn forget(&self, revision: &Object) {
        self.0.lock().remove(&revision.metadata.uid);
    }
}

impl Watch {
    /// Returns `None` if there is no file to watch.
    async fn start(first: Option<Digests>, named: Vec<PathBuf>) -> Option<Self> {
        let files = first.as_ref().map_or(named, |first| first.keys().cloned().collect());
        let read = move || {
            let digest = |file: &PathBuf| {
                Some((file.clone(), source::digest(file, std::slice::from_ref(file)).ok()?))
            };
            let stamps = stamps(&files);
            let digests = Digests::from_iter(stamps.keys().filter_map(digest));
            (stamps, digests)
        };
        let (seen, now) = unblock(read).await.ok()?;
        let first = Some(first.unwrap_or(now.clone())).filter(|first| !first.is_empty())?;
        let changed =
            first.keys().filter(|file| first.get(*file) != now.get(*file)).cloned().collect();
        let (is_stale, files) =
            (Arc::new(AtomicBool::new(false)), Arc::<[PathBuf]>::from_iter(first.keys().cloned()));
        let flag = is_stale.clone();
        let polling = tokio::spawn(async move {
            while !flag.load(Ordering::Relaxed) {
                tokio::time::sleep(INTERVAL).await;
                let files = files.clone();
                flag.store(
                    unblock(move || stamps(&files)).await.is_ok_and(|now| now != seen),
                    Ordering::Relaxed,
                );
            }
        });
        Some(Self { first, changed, is_stale, _polling: AbortOnDropHandle::new(polling) })
    }
}

/// The size and the time of each file that exists. This blocks.
fn stamps(files: &[PathBuf]) -> BTreeMap<PathBuf, (u64, SystemTime)> {
    let stamp = |file: &PathBuf| {
        let metadata = file
            .metadata()
            .ok()
            .filter(|metadata| metadata.is_file() && metadata.len() <= MAX_BYTES)?;
        Some((file.clone(), (metadata.len(), metadata.modified().ok()?)))
    };
    files.iter().filter_map(stamp).collect()
}

/// The paths that the words of the local commands would be, if they named files. A program that is found on
/// the `PATH` is not among them.
fn named_files(revision: &Admitted) -> Vec<PathBuf> {
    let pod = revision.spec::<RevisionSpec>().pod;
    let local = pod
        .containers
        .iter()
        .chain(&pod.init_containers)
        .filter(|container| container.image.is_empty() && revision.setting(&SOURCE).is_none());
    let files = local.flat_map(|container| {
        let words = container
            .command
            .iter()
            .enumerate()
            .filter(|(index, word)| *index > 0 || word.contains('/'));
        let words = words.map(|(_, word)| word).chain(&container.args);
        words.filter_map(|word| {
            std::path::absolute(Path::new(&container.working_dir).join(word)).ok()
        })
    });
    files
        .filter(|file| {
            !DATA_EXTENSIONS.iter().any(|extension| file.extension() == Some(extension.as_ref()))
        })
        .collect()
}
