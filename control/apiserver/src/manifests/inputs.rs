//! Reads the files, folders and standard input that `-f` names. Every call blocks.

use std::collections::HashSet;
use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use leat_resources::Severity;
use leat_serving::source;
use parking_lot::Mutex;
use walkdir::{DirEntry, WalkDir};

use super::{Diagnostic, Document, Manifests};

const MAX_FILE_BYTES: u64 = 16 * 1024 * 1024;
const MAX_FILES: usize = 20_000;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Files, folders and standard input, which can be read again and again.
#[derive(Debug, Clone)]
pub struct Inputs {
    paths: Vec<PathBuf>,
    stdin: Option<Result<String, String>>,
    /// The data folder, which is skipped if it lies inside a folder of manifests.
    data_dir: PathBuf,
    /// The folders of code that the manifests named when they were last loaded.
    sources: Arc<Mutex<Vec<PathBuf>>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fingerprint(Vec<(PathBuf, Option<Stamp>)>);

type Stamp = (u64, SystemTime, Permissions);

/// A file that was found, or the path at which the search failed and the reason.
type Found = Result<PathBuf, (PathBuf, String)>;

impl Inputs {
    /// Reads standard input at once, if `-` is among the paths.
    pub fn new(paths: &[PathBuf], data_dir: &Path) -> Self {
        let (dashes, paths): (Vec<_>, _) =
            paths.iter().cloned().partition(|path| path == Path::new("-"));
        let stdin = (!dashes.is_empty()).then(|| read(Ok(io::stdin())));
        Self { paths, stdin, data_dir: data_dir.to_owned(), sources: Arc::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.stdin.is_none()
    }

    pub fn load(&self) -> Manifests {
        let found = self.files();
        let paths =
            HashSet::from_iter(found.iter().flatten().filter_map(|path| path.canonicalize().ok()));
        let files = found.into_iter().map(|found| match found {
            Ok(path) => (path.display().to_string(), read(File::open(&path)), folder_of(&path)),
            Err((path, why)) => (path.display().to_string(), Err(why), None),
        });
        let mut manifests = Manifests::default();
        for (name, text, folder) in
            files.chain(self.stdin.clone().map(|text| ("<stdin>".into(), text, None)))
        {
            let known = manifests.documents.len();
            match text {
                Ok(text) => manifests.add(&name, &text),
                Err(why) => manifests.diagnostics.push(Diagnostic::error(name.into(), None, why)),
            }
            if let Some(folder) = folder {
                manifests.documents[known..]
                    .iter_mut()
                    .for_each(|document| document.anchor(&folder));
            }
        }
        *self.sources.lock() = manifests.documents.iter().filter_map(Document::source).collect();
        for document in &mut manifests.documents {
            document
                .note_code(&paths)
                .err()
                .into_iter()
                .for_each(|problem| manifests.diagnostics.push(problem));
        }
        if manifests.documents.is_empty() && !manifests.diagnostics.has_errors() && !self.is_empty()
        {
            let file = self
                .paths
                .first()
                .map_or("<stdin>".into(), |path| path.display().to_string().into());
            let message = "there is no resource for Leat in the manifests".to_owned();
            manifests.diagnostics.push(Diagnostic {
                severity: Severity::Warning,
                file,
                line: None,
                message,
            });
        }
        manifests
    }

    /// Returns a value that differs whenever a manifest or a file of code has been added, changed or removed.
    pub fn fingerprint(&self) -> Fingerprint {
        let stamp = |path: &Path| {
            path.metadata().and_then(|m| Ok((m.len(), m.modified()?, m.permissions()))).ok()
        };
        let paths = self.files().into_iter().map(|found| found.unwrap_or_else(|(path, _)| path));
        let sources = self.sources.lock().clone();
        let code = sources.iter().flat_map(|folder| source::files(folder).unwrap_or_default());
        Fingerprint(paths.chain(code).map(|path| (path.clone(), stamp(&path))).collect())
    }

    fn files(&self) -> Vec<Found> {
        let data_dir = self.data_dir.canonicalize().ok();
        let is_wanted = |entry: &DirEntry| {
            let extension = entry.path().extension().unwrap_or_default();
            match entry.depth() {
                0 => true,
                _ if is_hidden(entry.path()) || entry.file_name() == "node_modules" => false,
                _ if entry.file_type().is_dir() => entry.path().canonicalize().ok() != data_dir,
                _ => EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)),
            }
        };
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        for root in &self.paths {
            for entry in WalkDir::new(root)
                .follow_links(true)
                .sort_by_file_name()
                .into_iter()
                .filter_entry(is_wanted)
            {
                match entry {
                    _ if files.len() == MAX_FILES => {
                        return vec![Err((
                            root.clone(),
                            format!("has more than {MAX_FILES} files; name fewer"),
                        ))];
                    }
                    Ok(entry) if entry.file_type().is_dir() => {}
                    Ok(entry) => {
                        let path = entry.into_path();
                        files.extend(
                            seen.insert(path.canonicalize().unwrap_or(path.clone()))
                                .then_some(Ok(path)),
                        );
                    }
                    // Some editors mark an open file with a hidden link that leads nowhere.
                    Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => {}
                    Err(error) => {
                        let cause =
                            error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                        files.push(Err((
                            error.path().unwrap_or(root).to_owned(),
                            format!("cannot be read: {cause}"),
                        )));
                    }
                }
            }
        }
        files
    }
}

/// Returns the canonical path of the file's folder, so that a template's `workingDir` does not
/// depend on the path by which the file was named.
fn folder_of(file: &Path) -> Option<PathBuf> {
    std::path::absolute(file).ok()?.parent()?.canonicalize().ok().filter(|_| file.is_file())
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn read(source: io::Result<impl Read>) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = source.and_then(|source| source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| format!("cannot be read: {cause}"))? as u64 > MAX_FILE_BYTES {
        return Err(format!("passes the limit of {MAX_FILE_BYTES} bytes; split it"));
    }
    String::from_utf8(bytes).map_err(|cause| format!("is not UTF-8 ({cause}); save it as UTF-8"))
}
