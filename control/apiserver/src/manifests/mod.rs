//! Finds, parses and checks manifests, and applies them to the store.

mod diagnostics;
mod drift;
mod inputs;
mod sync;
mod yaml;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use leat_resources::Defaults;
use leat_resources::settings::SOURCE;
use leat_resources::{
    Admitted, Backend, Context, FieldPath, Key, Kind, Problem, Recognition, Role, Severity, kinds,
    recognise,
};
use leat_serving::source;
use serde_json::{Value, json};

pub use self::diagnostics::{Diagnostic, Diagnostics};
pub use self::drift::Difference;
pub use self::inputs::{Fingerprint, Inputs};
pub use self::sync::SyncError;
use self::yaml::Located;
pub use self::yaml::parse_one;
use leat_plan::{Addresses, Resolver, dangling_references};

const CODE_DIGEST: &str = "code.leat.dev/digest";

/// The documents of a set of files, and what is wrong with them.
#[derive(Debug, Default)]
pub struct Manifests {
    pub documents: Vec<Document>,
    pub diagnostics: Diagnostics,
    /// The documents that are skipped as foreign, and the Deployments and Jobs that cannot run.
    pub idle: Vec<String>,
}

/// One resource, as it was written.
#[derive(Debug)]
pub struct Document {
    pub key: Key,
    pub value: Value,
    file: Arc<str>,
    lines: HashMap<String, u64>,
}

impl Document {
    fn new(kind: &'static Kind, file: &Arc<str>, Located { mut value, lines }: Located) -> Self {
        leat_resources::adopt_export(kind, &mut value);
        // In an exported manifest, the uid and resourceVersion belong to another server.
        if let Some(metadata) = value.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.retain(|field, _| field != "uid" && field != "resourceVersion");
        }
        let text = |field: &str| match &value["metadata"][field] {
            Value::String(text) => text.clone(),
            scalar @ (Value::Number(_) | Value::Bool(_)) => scalar.to_string(),
            _ => String::new(),
        };
        let namespace = Some(text("namespace")).filter(|namespace| !namespace.is_empty());
        let key = Key::new(kind, namespace.as_deref().unwrap_or("default"), &text("name"));
        Self { key, value, file: file.clone(), lines }
    }

    /// Resolves the `workingDir` of each local process, and the folder of the code, against `folder`.
    fn anchor(&mut self, folder: &Path) {
        let anchor = |given: &mut Value| {
            if let Some(inner) = given.as_str().filter(|inner| !inner.is_empty()) {
                *given =
                    folder.join(inner).components().collect::<PathBuf>().to_string_lossy().into();
            }
        };
        let pod = match self.key.kind {
            kind if kind == &kinds::REVISION => "/spec",
            kind if kind == &kinds::JOB_SINK => "/spec/job/spec/template/spec",
            _ => "/spec/template/spec",
        };
        for list in ["containers", "initContainers"] {
            let containers = self
                .value
                .pointer_mut(&format!("{pod}/{list}"))
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten();
            let local = containers
                .filter(|container| container["image"].is_null() || container["image"] == "");
            local.filter_map(|container| container.get_mut("workingDir")).for_each(anchor);
        }
        let annotations = self.value.pointer_mut("/metadata/annotations");
        annotations.and_then(|all| all.get_mut(SOURCE.name)).map(anchor);
    }

    /// The folder that `leat.dev/source` names.
    fn source(&self) -> Option<PathBuf> {
        self.value["metadata"]["annotations"][SOURCE.name]
            .as_str()
            .filter(|folder| !folder.is_empty())
            .map(PathBuf::from)
    }

    /// Writes a digest of the code into the template, so that an edit of the code makes a new Revision. The files
    /// that are `manifests` do not count. This blocks.
    fn note_code(&mut self, manifests: &HashSet<PathBuf>) -> Result<(), Diagnostic> {
        let Some(folder) = self.source().filter(|_| self.value["spec"]["template"].is_object())
        else {
            return Ok(());
        };
        let digest = folder.canonicalize().and_then(|folder| {
            let mut files = source::files(&folder)?;
            files.retain(|file| !manifests.contains(file));
            source::digest(&folder, &files)
        });
        let digest = digest.map_err(|cause| {
            self.diagnose(&Problem {
                severity: Severity::Error,
                path: FieldPath::annotation(SOURCE.name),
                message: format!("cannot read {}: {cause}", folder.display()),
            })
        })?;
        json_patch::merge(
            &mut self.value["spec"]["template"],
            &json!({"metadata": {"annotations": {CODE_DIGEST: digest}}}),
        );
        Ok(())
    }

    /// Puts the resource in `namespace`, unless it names a namespace or its kind is not namespaced.
    pub fn default_namespace(&mut self, namespace: &str) {
        if let Some(metadata) = self.value.get_mut("metadata").and_then(Value::as_object_mut)
            && metadata.get("namespace").is_none_or(|given| given.is_null() || given == "")
            && self.key.kind.namespaced
        {
            metadata.insert("namespace".into(), namespace.into());
            self.key.namespace = namespace.to_owned();
        }
    }

    /// Locates a problem at the line of its field, or of the nearest enclosing field that the
    /// document has.
    pub fn diagnose(&self, problem: &Problem) -> Diagnostic {
        let line = yaml::line_of(&self.lines, &problem.path);
        let message = format!("{}: {problem}", self.key);
        Diagnostic { severity: problem.severity, file: self.file.clone(), line, message }
    }
}

impl Manifests {
    /// Adds the documents of one file's text.
    pub fn add(&mut self, file: &str, text: &str) {
        let file: Arc<str> = file.into();
        let documents = match yaml::parse(text) {
            Ok(documents) => documents,
            Err((line, message)) => {
                return self.diagnostics.push(Diagnostic::error(file, line, message));
            }
        };
        for located in documents {
            match recognise(&located.value) {
                Recognition::Known(kind) => {
                    self.documents.push(Document::new(kind, &file, located))
                }
                Recognition::Other(problem) => {
                    let [api_version, kind, name] =
                        ["/apiVersion", "/kind", "/metadata/name"].map(|path| {
                            located.value.pointer(path).and_then(Value::as_str).unwrap_or_default()
                        });
                    if !kind.is_empty() && Kind::find(api_version, kind).is_none() {
                        self.idle.push(format!("{kind} {name}"));
                    }
                    self.diagnostics.push(Diagnostic {
                        severity: problem.severity,
                        file: file.clone(),
                        line: yaml::line_of(&located.lines, &problem.path),
                        message: problem.to_string(),
                    });
                }
            }
        }
    }

    /// Admits every document as a new resource, and puts them in the order for applying. Returns the
    /// valid ones.
    pub fn admit(&mut self) -> HashMap<Key, Admitted> {
        self.documents
            .sort_by_key(|document| kinds::ALL.iter().position(|kind| *kind == document.key.kind));
        let mut objects: HashMap<Key, Admitted> = HashMap::new();
        let mut first: HashMap<&Key, &Document> = HashMap::new();
        let mut defaults = Defaults::default();
        for document in &self.documents {
            let find = |key: &Key| objects.get(key).map(|object| &**object);
            let context =
                Context { defaults: &defaults, find: &find, previous: None, strict: true };
            let (object, mut report) =
                Admitted::new(document.key.kind, document.value.clone(), &context);
            match first.entry(&document.key) {
                Entry::Occupied(first)
                    if !document.key.name.is_empty() && !document.key.kind.has(Role::Inert) =>
                {
                    let (file, line) = (
                        &first.get().file,
                        yaml::line_of(&first.get().lines, &FieldPath::default()),
                    );
                    let message = format!(
                        "is also declared at {file}:{}; rename or remove one",
                        line.unwrap_or(1)
                    );
                    report.error("metadata.name".into(), message);
                }
                entry => drop(entry.or_insert(document)),
            }
            report
                .problems
                .iter()
                .for_each(|problem| self.diagnostics.push(document.diagnose(problem)));
            objects.extend(object.map(|object| (document.key.clone(), object)));
            if document.key.kind == &kinds::CONFIG_MAP {
                defaults =
                    Defaults::new(Backend::usual(), |key| objects.get(key).map(|object| &**object));
            }
        }
        objects
    }

    /// Runs every check that needs no server.
    pub fn check(&mut self, addresses: &Addresses) -> HashMap<Key, Admitted> {
        let objects = self.admit();
        // If there are errors, a missing resource is most likely one of the invalid ones, so
        // references are not checked.
        if self.diagnostics.has_errors() {
            return objects;
        }
        for document in &self.documents {
            let resolver = Resolver { lookup: &objects, addresses };
            for (path, message) in dangling_references(&objects[&document.key], resolver) {
                if [&kinds::DEPLOYMENT, &kinds::JOB].contains(&document.key.kind) {
                    self.idle.push(format!("{} {}", document.key.kind.name, document.key.name));
                }
                self.diagnostics.push(document.diagnose(&Problem {
                    severity: Severity::Warning,
                    path,
                    message,
                }));
            }
        }
        objects
    }
}

#[cfg(test)]
mod tests;
