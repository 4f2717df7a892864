//! Checks the channels of a data folder without changing it.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use leat_event::Event;
use leat_platform::files::{Disk, Files};
use leat_platform::{Database, Folder, Transaction};

use super::dead_letters::{loss_of, missing_letters};
use super::frame::HEADER_LEN;
use super::inventory::Inventory;
use super::journal::Journal;
use super::layout::{DAMAGED, DEAD_LETTERS, EVENTS, FORMAT_VERSION, JOURNAL, STATE, base_of};
use super::losses::Losses;
use super::segment_reader::SegmentReader;
use super::state_writer::is_damaged;
use super::stored_states::StoredStates;
use super::survey::{Survey, loss_before};
use super::{format_1, keys};
use crate::{ChannelName, DeadLetter, LogError, Loss, Offset};

const READ_AHEAD: u64 = 1024 * 1024;

#[derive(Debug, Default)]
pub struct Inspection {
    pub events: u64,
    /// The letters in the files. Some may have left the queue without being erased yet.
    pub dead_letters: u64,
    pub subscribers: usize,
    pub problems: Vec<String>,
}

/// Checks the channels with those folders in the data folder `root`. This blocks.
pub fn verify(
    root: &Path,
    channels: &[(ChannelName, PathBuf)],
) -> Result<Vec<Result<Inspection, LogError>>, LogError> {
    let (journal, state) = (root.join(JOURNAL), root.join(STATE));
    if Folder::is_marked(&journal) {
        let salt = Folder::open(&journal, FORMAT_VERSION)?.salt();
        let unapplied = Journal::has_unapplied(Arc::new(Disk), root, salt);
        if unapplied.map_err(|cause| LogError::io("read", &journal, &cause))? {
            return Err(LogError::new(
                "the journal has writes that the channels lack, as after a power cut; start Leat once to complete them",
            ));
        }
    }
    let check_all = |database: &mut Database| {
        let check = |txn: &mut Transaction<'_>| {
            channels.iter().map(|(name, path)| check(txn, name, path)).collect()
        };
        database.transact(check)
    };
    let look = |copy: &mut Database| match is_damaged(copy)? {
        // A start sets such a state aside, so the channels are checked against an empty one.
        true => Database::peek(Path::new(""), check_all),
        false => check_all(copy),
    };
    Database::peek(&state, look).map_err(|cause| LogError::io("read", &state, &cause))
}

fn check(
    txn: &mut Transaction<'_>,
    name: &ChannelName,
    path: &Path,
) -> Result<Inspection, LogError> {
    if !Folder::is_marked(path) {
        return Err(LogError::new(format!(
            "{} has lost its format.json; restore that",
            path.display()
        )));
    }
    let (folder, mut found) = (Folder::open(path, FORMAT_VERSION)?, Inspection::default());
    let failed = |cause| LogError::io("read", path, &cause);
    let (events, end) = found
        .segments(&folder, EVENTS, |payload| Event::from_stored(payload).is_some())
        .map_err(failed)?;
    let earlier_problems = found.problems.len();
    let (letters, letters_end) = found
        .segments(&folder, DEAD_LETTERS, |payload| DeadLetter::from_stored(payload).is_some())
        .map_err(failed)?;
    let are_letters_reported = found.problems.len() > earlier_problems;
    (found.events, found.dead_letters) = (events, letters);
    let (prefix, old) = (keys::of_channel(name), path.join(STATE));
    let mut look = || {
        if old.exists() {
            Database::peek(&old, |old| format_1::import(old, txn, &prefix))?;
        }
        let states = StoredStates::load(txn, &prefix, events > 0)?;
        io::Result::Ok((states, missing_letters(txn, &prefix, letters, letters_end)?))
    };
    match look() {
        Err(cause) => found.problems.push(format!("its progress cannot be read: {cause}; delete {STATE}/ to have every kept event routed again")),
        Ok((states, _)) if states.are_lost() => {
            found.problems.push("its progress is lost, so every kept event will be routed again".into());
        }
        Ok((states, missing_letters)) => {
            if missing_letters > 0 && !are_letters_reported {
                found.problems.push(loss_of(missing_letters).cause);
            }
            found.subscribers = states.states().count();
            found.problems.extend(loss_before(states.retained().first_unseen, end).map(|loss| loss.cause));
        }
    }
    for Loss { cause, .. } in Losses::load(path).all() {
        found.problems.retain(|problem| *problem != cause);
        found.problems.push(format!("{cause}; `leat doctor --acknowledge` ends this report"));
    }
    if let Ok(copies) = path.join(DAMAGED).read_dir()
        && let count @ 1.. = copies.count()
    {
        found.problems.push(format!("{DAMAGED}/ holds {count} piece(s) that were set aside; delete it once they are dealt with"));
    }
    Ok(found)
}

impl Inspection {
    /// Returns how many records are sound, and the first offset that was never given out.
    fn segments(
        &mut self,
        folder: &Folder,
        name: &str,
        is_sound: fn(&[u8]) -> bool,
    ) -> io::Result<(u64, Offset)> {
        let reader =
            SegmentReader::new(Arc::new(Disk), folder.path().join(name), folder.salt(), None);
        let listed = if reader.folder.exists() { Disk.list(&reader.folder)? } else { Vec::new() };
        let files: BTreeMap<_, _> =
            listed.iter().filter_map(|file| Some((base_of(&file.name)?, file))).collect();
        let Survey { mut losses, end, .. } =
            Survey::of(&reader, &listed, &Inventory::read(&reader)?)?;
        let mut count = 0;
        for (&base, file) in &files {
            let next = files.keys().copied().find(|next| *next > base);
            let (mut sound_bytes, mut sound_until) = (0, 0);
            reader.walk(
                base..next.unwrap_or(Offset::MAX),
                0..file.len,
                Offset::ZERO,
                READ_AHEAD,
                |frame, frame_end| {
                    if is_sound(frame.payload) {
                        sound_bytes += (HEADER_LEN + frame.payload.len()) as u64;
                        (count, sound_until) = (count + 1, frame_end);
                    }
                    ControlFlow::Continue(())
                },
            )?;
            if let bytes @ 1.. = file.len - sound_bytes {
                let is_tail = sound_until == sound_bytes && next.is_none();
                let meaning =
                    match losses.extract_if(.., |(segment_base, _)| *segment_base == base).next() {
                        Some((_, loss)) => format!("; {}", loss.cause),
                        None if is_tail => {
                            "; at the very end, that may be only a write that a crash cut short"
                                .into()
                        }
                        None => String::new(),
                    };
                self.problems.push(format!(
                    "{bytes} byte(s) of {name}/{} are no sound record{meaning}",
                    file.name
                ));
            }
        }
        self.problems.extend(losses.into_iter().map(|(_, loss)| loss.cause));
        Ok((count, end))
    }
}
