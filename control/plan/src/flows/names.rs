//! The names that Knative gives a flow's parts.

pub(crate) fn fan_out_name(parallel: &str) -> String {
    format!("{parallel}-kn-parallel")
}

pub(crate) fn step_name(sequence: &str, number: usize) -> String {
    format!("{}{number}", prefix(sequence))
}

pub(super) fn prefix(sequence: &str) -> String {
    format!("{sequence}-kn-sequence-")
}
