//! Matches mended events to dead letters, by their source and id. A producer may have used those for several
//! events, and one of these must not take the place of another.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use leat_broker::inspect::DeadLetterScan;
use leat_broker::repair::source_and_id;
use leat_channel::Log;
use leat_event::Event;

use crate::Outcome;

type Mended = HashMap<(String, String), Event>;

pub(crate) fn parse(events: &[String]) -> Outcome<Mended> {
    let mut mended = Mended::new();
    for json in events {
        let event = leat_event::json::decode(json.as_bytes())?;
        if mended
            .insert(source_and_id(&event), event.clone())
            .is_some_and(|twin| content(&twin) != content(&event))
        {
            return Err(ambiguous(&event).into());
        }
    }
    Ok(mended)
}

/// Fails if a mended event would stand for dead letters that differ.
pub(crate) async fn check(mended: &Mended, scans: Vec<(DeadLetterScan, &dyn Log)>) -> Outcome<()> {
    let (hasher, mut seen) = (RandomState::new(), HashMap::new());
    for (mut letters, log) in scans.into_iter().filter(|_| !mended.is_empty()) {
        while let Some(page) = letters.next(log).await? {
            for (_, letter) in page {
                let Some((key, _)) = mended.get_key_value(&source_and_id(&letter.event)) else {
                    continue;
                };
                let digest = hasher.hash_one(content(&letter.event));
                if *seen.entry(key).or_insert(digest) != digest {
                    return Err(ambiguous(&letter.event).into());
                }
            }
        }
    }
    Ok(())
}

/// What is the same in the repeats of one event.
fn content(event: &Event) -> (Vec<(&str, String)>, Option<&[u8]>) {
    let attributes = event.attributes().filter(|(name, _)| !name.starts_with("knative"));
    let attributes = attributes.map(|(name, value)| (name, value.into_text().into_owned()));
    (attributes.collect(), event.data().map(|data| &data[..]))
}

fn ambiguous(event: &Event) -> String {
    format!(
        "different events have the id {:?} and one source; export and redrive each with --letter",
        event.id()
    )
}
