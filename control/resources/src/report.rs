//! Everything that is wrong with a document, each with the path of its field.

use std::fmt;

/// The most problems of each severity that a report keeps, since a longer list helps nobody.
const MAX_PROBLEMS: usize = 200;

/// The path of a field, such as `spec.filters[0].exact.type`. It is empty for the document itself.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct FieldPath(String);

impl FieldPath {
    pub fn spec() -> Self {
        Self::from("spec")
    }

    pub fn annotation(name: &str) -> Self {
        Self::from("metadata.annotations").field(name)
    }

    #[must_use]
    pub fn field(&self, name: &str) -> Self {
        let is_plain =
            !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        Self(match (is_plain, self.0.is_empty()) {
            (true, true) => name.to_owned(),
            (true, false) => format!("{}.{name}", self.0),
            (false, _) => format!("{}[{}]", self.0, name.escape_debug()),
        })
    }

    #[must_use]
    pub fn index(&self, index: usize) -> Self {
        Self(format!("{}[{index}]", self.0))
    }

    /// Returns this path and then each of its parents, ending with the empty path.
    pub fn ancestors(&self) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(self.0.as_str()), |path| {
            (!path.is_empty()).then(|| &path[..path.rfind(['.', '[']).unwrap_or(0)])
        })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for FieldPath {
    fn from(path: &str) -> Self {
        Self(path.to_owned())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    Warning,
    Error,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    pub severity: Severity,
    pub path: FieldPath,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.as_str() {
            "" => f.write_str(&self.message),
            path => write!(f, "{path}: {}", self.message),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Report {
    pub problems: Vec<Problem>,
    /// Fields that were removed for being invalid. Their absence is not reported as a second
    /// problem.
    explained: Vec<FieldPath>,
}

impl Report {
    pub fn error(&mut self, path: FieldPath, message: impl Into<String>) {
        self.add(Severity::Error, path, message.into());
    }

    pub fn warn(&mut self, path: FieldPath, message: impl Into<String>) {
        self.add(Severity::Warning, path, message.into());
    }

    pub fn has_errors(&self) -> bool {
        self.of(Severity::Error).next().is_some()
    }

    pub fn of(&self, severity: Severity) -> impl Iterator<Item = &Problem> {
        self.problems.iter().filter(move |problem| problem.severity == severity)
    }

    pub(crate) fn require(&mut self, path: FieldPath, value: &str) {
        if value.is_empty() {
            self.error(path, "is required");
        }
    }

    /// Reports an error unless one within `path` already accounts for what is missing there.
    pub(crate) fn incomplete(&mut self, path: FieldPath, message: impl Into<String>) {
        if !self.explained.iter().any(|known| known.ancestors().any(|above| above == path.as_str()))
        {
            self.error(path, message);
        }
    }

    /// Adds the problems of a document that is embedded in the field at `path`.
    pub(crate) fn nest(&mut self, path: &FieldPath, inner: Report) {
        for problem in inner.problems {
            self.add(problem.severity, path.clone(), problem.to_string());
        }
    }

    /// Silences later problems at and below `path`.
    pub(crate) fn explain(&mut self, path: FieldPath) {
        if self.explained.len() < MAX_PROBLEMS {
            self.explained.push(path);
        }
    }

    fn add(&mut self, severity: Severity, path: FieldPath, message: String) {
        let is_unexplained =
            !self.explained.iter().any(|known| path.ancestors().any(|p| p == known.as_str()));
        if is_unexplained && self.of(severity).count() < MAX_PROBLEMS {
            self.problems.push(Problem { severity, path, message });
        }
    }
}

/// Returns the candidate that `written` is most likely a typo of, if any is close enough.
pub(crate) fn nearest<'a>(
    written: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let written: String = written.chars().take(100).collect::<String>().to_lowercase();
    let distance =
        |candidate: &str| strsim::damerau_levenshtein(&written, &candidate.to_lowercase());
    let best = candidates.into_iter().min_by_key(|candidate| distance(candidate))?;
    (distance(best) <= written.len().max(best.len()).div_ceil(3)).then_some(best)
}

/// The end of a message about a wrong name: the nearest right one, or else all of them.
pub fn did_you_mean<'a>(written: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let candidates: Vec<_> = candidates.into_iter().collect();
    match nearest(written, candidates.iter().copied()) {
        Some(name) => format!("did you mean {name:?}?"),
        None if candidates.is_empty() => "remove it".into(),
        None => format!("expected one of: {}", candidates.join(", ")),
    }
}
