//! Reads and changes entries. A key is given in parts, which are joined.

use std::io;
use std::ops::{Bound, ControlFlow};

use redb::{ReadableTable, TableDefinition};

pub(super) const TABLE: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new("entries");

type Table<'a> = redb::Table<'a, &'static [u8], &'static [u8]>;

/// Reads see the transaction's own changes.
#[derive(Debug)]
pub struct Transaction<'a> {
    table: Table<'a>,
    is_changed: bool,
    /// Why a change has failed, after which the transaction must not be committed.
    failure: Option<String>,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(table: Table<'a>) -> Self {
        Self { table, is_changed: false, failure: None }
    }

    pub(super) fn has_changes(&self) -> io::Result<bool> {
        self.failure.clone().map_or(Ok(self.is_changed), |why| Err(io::Error::other(why)))
    }

    pub fn get(&self, key: &[&[u8]]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.table.get(&*key.concat()).map_err(to_io)?.map(|value| value.value().to_vec()))
    }

    /// Returns the earlier value.
    pub fn insert(&mut self, key: &[&[u8]], value: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let earlier = self.table.insert(&*key.concat(), value);
        let earlier = earlier.map(|earlier| earlier.map(|value| value.value().to_vec()));
        self.is_changed |= !matches!(&earlier, Ok(Some(earlier)) if earlier == value);
        self.note(earlier)
    }

    /// Returns the earlier value.
    pub fn remove(&mut self, key: &[&[u8]]) -> io::Result<Option<Vec<u8>>> {
        let earlier = self.table.remove(&*key.concat());
        let earlier = earlier.map(|earlier| earlier.map(|value| value.value().to_vec()));
        self.is_changed |= !matches!(earlier, Ok(None));
        self.note(earlier)
    }

    pub fn remove_all(&mut self, prefix: &[&[u8]]) -> io::Result<()> {
        let (prefix, mut is_changed) = (prefix.concat(), false);
        let end = end_of(&prefix);
        let range = (Bound::Included(&*prefix), end.as_ref().map(Vec::as_slice));
        let removed = self.table.retain_in(range, |_, _| {
            is_changed = true;
            false
        });
        self.is_changed |= is_changed;
        self.note(removed)
    }

    /// Visits the entries under `prefix` in key order, with the prefix taken off their keys.
    pub fn scan(
        &self,
        prefix: &[&[u8]],
        mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.scan_from(prefix, &[], |key, value| visit(key, value).map(ControlFlow::Continue))
    }

    /// Works like [`scan`](Self::scan), but starts at the key `from` and can be ended early.
    pub fn scan_from(
        &self,
        prefix: &[&[u8]],
        from: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<()> {
        let prefix = prefix.concat();
        let (start, end) = ([&prefix, from].concat(), end_of(&prefix));
        let range = (Bound::Included(&*start), end.as_ref().map(Vec::as_slice));
        for entry in self.table.range(range).map_err(to_io)? {
            let (key, value) = entry.map_err(to_io)?;
            if visit(&key.value()[prefix.len()..], value.value())?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// The lowest and the highest key under `prefix`, with the prefix taken off.
    pub fn bounds(&self, prefix: &[&[u8]]) -> io::Result<Option<[Vec<u8>; 2]>> {
        let prefix = prefix.concat();
        let end = end_of(&prefix);
        let range = (Bound::Included(&*prefix), end.as_ref().map(Vec::as_slice));
        let entries = self.table.range(range).map_err(to_io)?;
        let mut keys =
            entries.map(|entry| Ok(entry.map_err(to_io)?.0.value()[prefix.len()..].to_vec()));
        let Some(first): Option<Vec<u8>> = keys.next().transpose()? else { return Ok(None) };
        let last: io::Result<_> = keys.next_back().unwrap_or_else(|| Ok(first.clone()));
        Ok(Some([first, last?]))
    }

    fn note<T>(&mut self, result: redb::Result<T>) -> io::Result<T> {
        result.map_err(to_io).inspect_err(|error| self.failure = Some(error.to_string()))
    }
}

/// The bound above all keys that start with `prefix`.
fn end_of(prefix: &[u8]) -> Bound<Vec<u8>> {
    let Some(last) = prefix.iter().rposition(|byte| *byte < u8::MAX) else {
        return Bound::Unbounded;
    };
    Bound::Excluded([&prefix[..last], &[prefix[last] + 1]].concat())
}

pub(super) fn to_io(error: impl Into<redb::Error>) -> io::Error {
    match error.into() {
        redb::Error::Io(error) => error,
        error @ redb::Error::Corrupted(_) => {
            io::Error::new(io::ErrorKind::InvalidData, error.to_string())
        }
        error => io::Error::other(error.to_string()),
    }
}
