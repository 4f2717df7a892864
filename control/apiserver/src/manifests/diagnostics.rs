use std::fmt;
use std::sync::Arc;

use leat_event::Printable;
use leat_resources::Severity;

/// A problem with its file and line, shown as a compiler would show it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostic {
    pub severity: Severity,
    pub file: Arc<str>,
    pub line: Option<u64>,
    pub message: String,
}

impl Diagnostic {
    pub(super) fn error(file: Arc<str>, line: Option<u64>, message: String) -> Self {
        Self { severity: Severity::Error, file, line, message }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let severity = if self.severity == Severity::Error { "error" } else { "warning" };
        write!(f, "{}{line}: {severity}: {}", Printable(&self.file), Printable(&self.message))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Diagnostics(Vec<Diagnostic>);

impl Diagnostics {
    pub fn push(&mut self, diagnostic: Diagnostic) {
        self.0.push(diagnostic);
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.0.iter().filter(|diagnostic| diagnostic.severity == severity).count()
    }

    pub fn has_errors(&self) -> bool {
        self.count(Severity::Error) > 0
    }

    /// Returns the diagnostics sorted by file and line.
    pub fn sorted(&self) -> Vec<&Diagnostic> {
        let mut sorted: Vec<_> = self.0.iter().collect();
        sorted.sort_by_key(|diagnostic| (&diagnostic.file, diagnostic.line));
        sorted
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sorted().into_iter().try_for_each(|diagnostic| writeln!(f, "{diagnostic}"))
    }
}
