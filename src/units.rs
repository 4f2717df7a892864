//! Sizes, times and rates on the command line.

pub use leat_platform::time::{duration, moment};

pub fn size(text: &str) -> Result<u64, String> {
    let bytes = parse_size::parse_size(text).ok().filter(|bytes| *bytes > 0);
    bytes.ok_or_else(|| "expected a size such as 512KiB, 4MiB or 10GiB".into())
}

/// Parses the largest body size. It is capped because an event must fit in a record, whose length
/// has 32 bits.
pub fn body_size(text: &str) -> Result<usize, String> {
    match size(text)? {
        bytes @ ..=0x4000_0000 => Ok(bytes as usize),
        _ => Err("may be 1GiB at most".into()),
    }
}

pub fn memory_budget(text: &str) -> Result<usize, String> {
    match size(text)? {
        ..0x100_0000 => Err("must be 16MiB at least".into()),
        bytes => Ok(bytes.try_into().unwrap_or(usize::MAX)),
    }
}

pub fn rate(text: &str) -> Result<String, String> {
    (leat_resources::settings::RATE_LIMIT.parse)(text)
        .map(|_| text.to_owned())
        .map_err(String::from)
}
