//! An event in a stream. This is a stored format:
//!
//! ```text
//! "\0Le1", CRC-32 of the rest: u32 LE, time in microseconds: i64 LE, the stored event
//! ```
//!
//! The time is Leat's and not the server's, since it is compared with other times of Leat's.

use jiff::Timestamp;
use leat_event::{Draft, Event, InvalidEvent};

use super::Message;
use crate::backends::foreign;
use crate::{Record, UNDECODABLE_MESSAGE};

const MAGIC: &[u8; 4] = b"\0Le1";

pub(super) fn encode(event: &Event, time: Timestamp) -> Vec<u8> {
    let mut payload = Vec::with_capacity(16 + event.stored_len());
    payload.extend(MAGIC);
    payload.extend([0; 4]);
    payload.extend(time.as_microsecond().to_le_bytes());
    event.write_stored(&mut payload);
    let checksum = crc32fast::hash(&payload[8..]);
    payload[4..8].copy_from_slice(&checksum.to_le_bytes());
    payload
}

/// A message that another program wrote is read as a CloudEvent, or else marked as defective. The
/// result is never `None`, since Leat itself sets the required attributes of the wrapper.
pub(super) fn decode(message: &Message, stream: &str) -> Option<Record> {
    let offset = message.offset;
    if let Some((stored_at, event)) = decode_own(&message.payload) {
        return Some(Record { offset, stored_at, event, defect: None });
    }
    let headers = message.headers.as_deref().cloned().unwrap_or_default();
    let (event, defect) = match foreign::decode(&headers, &message.payload) {
        Ok(event) => (event, None),
        Err(error) => {
            let defect = format!("the message is not a CloudEvent: {error}");
            (wrap(message, stream).ok()?, Some(defect.into()))
        }
    };
    Some(Record { offset, stored_at: message.time, event, defect })
}

/// Whether the payload claims to be an event in Leat's own format.
pub fn is_own(payload: &[u8]) -> bool {
    payload.starts_with(MAGIC)
}

fn decode_own(payload: &[u8]) -> Option<(Timestamp, Event)> {
    let (checksum, rest) = payload.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (time, event) = rest.split_first_chunk()?;
    (crc32fast::hash(rest) == u32::from_le_bytes(*checksum)).then_some(())?;
    Some((Timestamp::from_microsecond(i64::from_le_bytes(*time)).ok()?, Event::from_stored(event)?))
}

fn wrap(message: &Message, stream: &str) -> Result<Event, InvalidEvent> {
    let source = format!("/streams/{}", stream.replace(|c: char| !c.is_ascii_graphic(), "-"));
    let mut draft =
        Draft::new(&format!("offset:{}", message.offset), &source, UNDECODABLE_MESSAGE)?;
    draft.text("datacontenttype", "application/octet-stream")?;
    draft.data(message.payload.to_vec());
    draft.finish()
}
