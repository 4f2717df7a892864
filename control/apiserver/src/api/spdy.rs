//! As much of SPDY/3 as a server needs for `kubectl port-forward`. Go's client has no flow control.

use std::collections::HashMap;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use flate2::{Decompress, FlushDecompress};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The protocol's dictionary for headers is these words, each after its length, and then the text below.
const DICTIONARY_WORDS: &str = "\
    options|head|post|put|delete|trace|accept|accept-charset|accept-encoding|accept-language|acc\
    ept-ranges|age|allow|authorization|cache-control|connection|content-base|content-encoding|co\
    ntent-language|content-length|content-location|content-md5|content-range|content-type|date|e\
    tag|expect|expires|from|host|if-match|if-modified-since|if-none-match|if-range|if-unmodified\
    -since|last-modified|location|max-forwards|pragma|proxy-authenticate|proxy-authorization|ran\
    ge|referer|retry-after|server|te|trailer|transfer-encoding|upgrade|user-agent|vary|via|warni\
    ng|www-authenticate|method|get|status|200 OK|version|HTTP/1.1|url|public|set-cookie|keep-ali\
    ve|origin";
const DICTIONARY_TEXT: &str = "\
    10010120120220520630030230330430530630740240540640740840941041141241341441541641750250450520\
    3 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 Unautho\
    rized403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented503 Service Unava\
    ilableJan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat\
    , Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,application/xml,application/xhtml+\
    xml,text/plain,text/javascript,publicprivatemax-age=gzip,deflate,sdchcharset=utf-8charset=is\
    o-8859-1,utf-,*,enq=0.";

const MAX_FRAME_BYTES: usize = 1024 * 1024;
const MAX_HEADER_BYTES: usize = 16 * 1024;
/// A control frame starts with this version, and has its type in the next two bytes.
const CONTROL: u32 = 0x8003 << 16;
const OPEN: u32 = CONTROL | 1;
const REPLY: u32 = CONTROL | 2;
const RESET: u32 = CONTROL | 3;
const PING: u32 = CONTROL | 6;

pub(super) enum Frame {
    Open {
        stream: u32,
        headers: HashMap<String, String>,
    },
    Data {
        stream: u32,
        bytes: Vec<u8>,
        is_last: bool,
    },
    Reset {
        stream: u32,
    },
    /// The frame is to be sent back as it is.
    Ping(Vec<u8>),
    Other,
}

/// All the headers that go one way on a connection are one compressed stream.
pub(super) struct Codec {
    inflater: Decompress,
    deflater: ZlibEncoder<Vec<u8>>,
}

impl Codec {
    pub fn new() -> Self {
        Self {
            inflater: Decompress::new(false),
            deflater: ZlibEncoder::new(Vec::new(), Compression::none()),
        }
    }

    pub async fn read(&mut self, from: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
        let (first, second) = (from.read_u32().await?, from.read_u32().await?);
        let length = Some(second as usize & 0xff_ffff).filter(|length| *length <= MAX_FRAME_BYTES);
        let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
        from.read_exact(&mut body).await?;
        let stream = body.first_chunk().copied().map(u32::from_be_bytes).unwrap_or_default();
        Ok(match first {
            OPEN => Frame::Open {
                stream,
                headers: body
                    .get(10..)
                    .and_then(|block| self.headers(block))
                    .ok_or(io::ErrorKind::InvalidData)?,
            },
            RESET => Frame::Reset { stream },
            PING => Frame::Ping(frame(PING, false, &body)),
            CONTROL.. => Frame::Other,
            stream => Frame::Data { stream, bytes: body, is_last: second >> 24 & 1 == 1 },
        })
    }

    /// Returns the frame that accepts a stream.
    pub fn reply(&mut self, stream: u32) -> io::Result<Vec<u8>> {
        self.deflater.write_all(&0_u32.to_be_bytes())?;
        self.deflater.flush()?;
        Ok(frame(
            REPLY,
            false,
            &[&stream.to_be_bytes(), &std::mem::take(self.deflater.get_mut())[..]].concat(),
        ))
    }

    fn headers(&mut self, mut block: &[u8]) -> Option<HashMap<String, String>> {
        if self.inflater.total_in() == 0 {
            // Inflating the dictionary first, as a stored block, has the same effect as setting it.
            let words = DICTIONARY_WORDS
                .split('|')
                .flat_map(|word| (word.len() as u32).to_be_bytes().into_iter().chain(word.bytes()));
            let dictionary = Vec::from_iter(words.chain(DICTIONARY_TEXT.bytes()));
            let length = dictionary.len() as u16;
            self.inflate(
                &[&[0][..], &length.to_le_bytes(), &(!length).to_le_bytes(), &dictionary].concat(),
            )?;
            // These bytes are zlib's header, and the dictionary's checksum.
            block = block.get(6..)?;
        }
        let plain = self.inflate(block)?;
        let mut rest = plain.get(4..)?;
        let mut next = || {
            let length = u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?);
            Some(String::from_utf8_lossy(rest.split_off(..length as usize)?).into_owned())
        };
        Some(std::iter::from_fn(|| next().zip(next())).collect())
    }

    fn inflate(&mut self, block: &[u8]) -> Option<Vec<u8>> {
        let mut plain = Vec::with_capacity(MAX_HEADER_BYTES);
        self.inflater.decompress_vec(block, &mut plain, FlushDecompress::Sync).ok()?;
        Some(plain)
    }
}

/// `first` is the number of a stream, for its data, or else the start of a control frame.
pub(super) fn frame(first: u32, is_last: bool, body: &[u8]) -> Vec<u8> {
    [&first.to_be_bytes(), &(u32::from(is_last) << 24 | body.len() as u32).to_be_bytes(), body]
        .concat()
}
