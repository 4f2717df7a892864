//! Lists of servers, as people type them.

/// Splits a list whose addresses are separated by commas, spaces or line ends.
pub(super) fn split_addresses(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ' ', '\t', '\r', '\n']).filter(|item| !item.is_empty())
}
