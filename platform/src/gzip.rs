//! The one content coding that Leat decodes, in requests and in replies.

use std::io::{self, Read};

use axum::http::HeaderMap;
use axum::http::header::CONTENT_ENCODING;
use flate2::read::MultiGzDecoder;
use tokio::sync::Semaphore;

use crate::unblock;

/// Deflate makes at most this many bytes of one.
pub const MOST_EXPANSION: usize = 1032;

/// Inflations are limited, because a small compressed body can take as much memory as the largest.
static INFLATING: Semaphore = Semaphore::const_new(4);

#[derive(Debug, thiserror::Error)]
#[error("Content-Encoding {0:?} is not supported; use gzip, or none")]
pub struct UnsupportedCoding(String);

pub fn is_used(headers: &HeaderMap) -> Result<bool, UnsupportedCoding> {
    let lists = headers.get_all(CONTENT_ENCODING).iter();
    let codings = lists.flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
    let codings: Vec<_> = codings
        .map(|coding| String::from_utf8_lossy(coding.trim_ascii()).to_ascii_lowercase())
        .filter(|coding| !coding.is_empty() && coding != "identity")
        .collect();
    match &codings[..] {
        [] => Ok(false),
        [only] if only == "gzip" || only == "x-gzip" => Ok(true),
        _ => Err(UnsupportedCoding(format!("{:.80}", codings.join(", ")))),
    }
}

/// Decompresses a body. One that is longer than `limit` is cut one byte beyond it.
pub async fn inflate(
    compressed: impl AsRef<[u8]> + Send + 'static,
    limit: usize,
) -> io::Result<Vec<u8>> {
    let permit = INFLATING.acquire().await;
    let inflate = move || {
        let (_permit, mut body) = (permit, Vec::new());
        MultiGzDecoder::new(compressed.as_ref()).take(limit as u64 + 1).read_to_end(&mut body)?;
        body.shrink_to_fit();
        Ok(body)
    };
    unblock(inflate).await.map_err(io::Error::other)?
}
