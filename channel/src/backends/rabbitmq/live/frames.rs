//! The frames of the stream protocol that `rabbitmq-stream-protocol` lacks, or whose fields it hides.
//! RabbitMQ's `PROTOCOL.adoc` describes them.

use std::collections::HashMap;

use bytes::{Buf, BufMut, Bytes};
use jiff::Timestamp;
use rabbitmq_stream_protocol::Request;
use rabbitmq_stream_protocol::codec::Encoder;

use crate::Offset;
use crate::backends::streams::{Message, Outgoing};

pub(super) const PUBLISH: u16 = 0x02;
pub(super) const CONFIRM: u16 = 0x03;
pub(super) const PUBLISH_ERROR: u16 = 0x04;
pub(super) const DELIVER: u16 = 0x08;
pub(super) const CREDIT_ERROR: u16 = 0x8009;
pub(super) const METADATA_UPDATE: u16 = 0x10;
pub(super) const TUNE: u16 = 0x14;
pub(super) const CLOSE: u16 = 0x16;
const STREAM_STATS: u16 = 0x1c;
/// The key of a response has this bit.
pub(super) const RESPONSE: u16 = 0x8000;

pub(super) const OK: u16 = 0x01;
pub(super) const NO_STREAM: u16 = 0x02;
pub(super) const STREAM_EXISTS: u16 = 0x05;

/// An AMQP 1.0 message that is only a data section starts with this, and then has the data's length.
const DATA_SECTION: [u8; 4] = [0x00, 0x53, 0x75, 0xb0];
/// What a Publish frame takes beside its messages, and each message beside its payload.
pub(super) const PUBLISH_OVERHEAD: usize = 13;
pub(super) const MESSAGE_OVERHEAD: usize = 20;

pub(super) fn encode(request: impl Into<Request>) -> Vec<u8> {
    let mut frame = Vec::new();
    // Writing to memory cannot fail.
    let _ = request.into().encode(&mut frame);
    frame
}

pub(super) fn stats_request(correlation: u32, stream: &str) -> Vec<u8> {
    let mut frame = start(STREAM_STATS, 6 + stream.len());
    frame.put_u32(correlation);
    frame.put_u16(stream.len() as u16);
    frame.put_slice(stream.as_bytes());
    frame
}

/// Reads the statistics that follow a response's code.
pub(super) fn stats(mut body: Bytes) -> Option<HashMap<String, i64>> {
    let count = body.try_get_u32().ok()?;
    (0..count).map(|_| Some((string(&mut body)?, body.try_get_i64().ok()?))).collect()
}

/// The messages get the publishing ids from `first_id` on. Each is encoded once, straight into the frame.
pub(super) fn publish(publisher: u8, first_id: u64, messages: &[Outgoing]) -> Vec<u8> {
    let size: usize = messages.iter().map(|message| MESSAGE_OVERHEAD + message.payload.len()).sum();
    let mut frame = start(PUBLISH, 5 + size);
    frame.put_u8(publisher);
    frame.put_u32(messages.len() as u32);
    for (id, Outgoing { payload, .. }) in (first_id..).zip(messages) {
        frame.put_u64(id);
        frame.put_u32(payload.len() as u32 + 8);
        frame.put_slice(&DATA_SECTION);
        frame.put_u32(payload.len() as u32);
        frame.put_slice(payload);
    }
    frame
}

/// Reads the chunk in a Deliver frame. It is `None` if the chunk is damaged.
pub(super) fn chunk(mut chunk: Bytes) -> Option<Vec<Message>> {
    let mut header = split(&mut chunk, 48)?;
    header.advance(2);
    let (entries, _records, millis) = (header.get_u16(), header.get_u32(), header.get_i64());
    let (_epoch, mut offset, checksum) =
        (header.get_u64(), Offset::new(header.get_u64()), header.get_u32());
    let mut data = split(&mut chunk, header.get_u32() as usize)
        .filter(|data| crc32fast::hash(data) == checksum)?;
    let (time, mut messages) =
        (Timestamp::from_millisecond(millis).ok()?, Vec::with_capacity(entries.into()));
    for _ in 0..entries {
        // Another program may have written a batch of its own, which is compressed. It counts as
        // its records, and none of them is an event.
        let is_batch = data.first()? & 0x80 != 0;
        let count = if is_batch { split(&mut data, 7)?.slice(1..).get_u16() } else { 1 };
        let length = data.try_get_u32().ok()? as usize;
        let payload = body_of(split(&mut data, length)?);
        for _ in 0..count {
            messages.push(Message { offset, time, headers: None, payload: payload.clone() });
            offset = offset.checked_add(1)?;
        }
    }
    Some(messages)
}

/// Returns a message's data if that is all that it has, and otherwise the whole message.
fn body_of(message: Bytes) -> Bytes {
    match message.strip_prefix(&DATA_SECTION) {
        Some([_, _, _, _, ..]) => message.slice(8..),
        _ => message,
    }
}

pub(super) fn string(from: &mut Bytes) -> Option<String> {
    let length = from.try_get_u16().ok()?;
    Some(String::from_utf8_lossy(&split(from, length.into())?).into_owned())
}

/// What a response's code means.
pub(super) fn describe(code: u16) -> String {
    match code {
        NO_STREAM => "the stream does not exist",
        0x06 => "the stream is not available, since it has no leader or no copy on this node",
        0x07 => "it does not offer that way to sign in",
        0x08 | 0x09 => "the user or the password is wrong",
        0x0b => "that user may only sign in from the server's own machine",
        0x0c => "the virtual host does not exist, or the user may not use it",
        0x0e => "a frame is larger than its frame_max",
        0x0f => "it had an internal error; see its log",
        0x10 => "the user lacks the permission",
        0x11 => "it has a disk alarm, or the settings conflict, as when a queue has the same name; see the server's log",
        0x12 => "the publisher has ended",
        _ => return format!("it answers with the code {code}"),
    }
    .into()
}

fn split(from: &mut Bytes, length: usize) -> Option<Bytes> {
    (from.len() >= length).then(|| from.split_to(length))
}

fn start(key: u16, body_len: usize) -> Vec<u8> {
    let mut frame = Vec::with_capacity(8 + body_len);
    frame.put_u32(4 + body_len as u32);
    frame.put_u16(key);
    frame.put_u16(1);
    frame
}
