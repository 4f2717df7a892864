use crate::{FieldPath, Report};

fn is_dns_label(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    !text.is_empty() && text.chars().all(allowed) && !text.starts_with('-') && !text.ends_with('-')
}

pub fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}

fn is_label_word(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    let allowed = text.chars().all(|c| edge(c) || "-_.".contains(c));
    text.len() <= 63 && allowed && text.starts_with(edge) && text.ends_with(edge)
}

fn check(valid: bool, text: &str, rule: &str, path: FieldPath, report: &mut Report) {
    if text.is_empty() {
        report.error(path, "is required");
    } else if !valid {
        let found: String = text.chars().take(80).collect();
        report.error(
            path,
            format!("expected {rule}, with a letter or digit at each end, found {found:?}"),
        );
    }
}

pub(crate) fn check_name(name: &str, path: FieldPath, report: &mut Report) {
    check(is_subdomain(name), name, "up to 253 of a-z, 0-9, '-' and '.'", path, report);
}

pub(crate) fn check_namespace(name: &str, path: FieldPath, report: &mut Report) {
    check(
        name.len() <= 63 && is_dns_label(name),
        name,
        "up to 63 of a-z, 0-9 and '-'",
        path,
        report,
    );
}

/// Checks a name that becomes part of a host name.
pub(crate) fn check_host_label(name: &str, path: FieldPath, report: &mut Report) {
    let valid = name.len() <= 63
        && is_dns_label(name)
        && name.starts_with(|c: char| c.is_ascii_alphabetic());
    check(valid, name, "up to 63 of a-z, 0-9 and '-', from a letter on", path, report);
}

const LABEL_WORD: &str = "up to 63 letters, digits, '-', '_' and '.'";

pub(crate) fn check_qualified_name(name: &str, path: FieldPath, report: &mut Report) {
    let (prefix, word) = name.split_once('/').unwrap_or(("a", name));
    let rule = format!("a key of an optional domain and '/', then {LABEL_WORD}");
    check(is_subdomain(prefix) && is_label_word(word), name, &rule, path, report);
}

pub(crate) fn check_label_value(value: &str, path: FieldPath, report: &mut Report) {
    if !value.is_empty() {
        check(is_label_word(value), value, LABEL_WORD, path, report);
    }
}
