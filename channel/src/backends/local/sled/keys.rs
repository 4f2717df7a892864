//! The keys of the state database, which all channels share. This is a stored format. Numbers are
//! big-endian, and a channel's name ends with a zero byte.
//!
//! ```text
//! c<channel>h                  the channel's head: the offset of subscribers with nothing pending
//! c<channel>s<subscriber>      JSON: its number, its progress, and counts of what lies under its number
//! c<channel>r<subscriber>      its filter history, as given
//! c<channel>m<key>             a text about the channel, as given
//! c<channel>dead/…, gone/…     see `dead_letters.rs`
//! n                            u32: the last number that a subscriber was given
//! x<number>o, d, f, u…         see `retry_index.rs`
//! x<number>t<u64 offset>       JSON: what became of a dead letter
//! ```

use std::io;

use crate::{ChannelName, Offset};

pub(super) const HEAD: &[u8] = b"h";
pub(super) const SUBSCRIBER: &[u8] = b"s";
pub(super) const FILTER_HISTORY: &[u8] = b"r";
pub(super) const METADATA: &[u8] = b"m";
pub(super) const DEAD: &[u8] = b"dead/";
pub(super) const GONE: &[u8] = b"gone/";
pub(super) const LAST_NUMBER: &[u8] = b"n";

pub(super) fn of_channel(name: &ChannelName) -> Vec<u8> {
    format!("c{name}\0").into_bytes()
}

pub(super) fn of_subscriber(number: u32) -> [u8; 5] {
    let [a, b, c, d] = number.to_be_bytes();
    [b'x', a, b, c, d]
}

pub(super) fn of_offset(offset: Offset) -> [u8; 8] {
    offset.get().to_be_bytes()
}

/// Reads the offset with which `bytes` end.
pub(super) fn offset_in(bytes: &[u8]) -> io::Result<Offset> {
    Ok(Offset::new(u64::from_be_bytes(*bytes.last_chunk().ok_or(io::ErrorKind::InvalidData)?)))
}
