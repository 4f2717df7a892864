//! The encoding that channels store: `flags: u8, ttl: u8, length of fields: u32 LE`, then
//! `hops: u16 LE` and `lineage: u128 LE` if their flags say so, the packed fields, and the data.

use bytes::Bytes;

use crate::{Event, Lineage};

const HEADER_LEN: usize = 6;
const HAS_DATA: u8 = 1;
const IMPLIED_JSON: u8 = 2;
const HAS_HOPS: u8 = 4;
const HAS_LINEAGE: u8 = 8;

impl Event {
    pub fn stored_len(&self) -> usize {
        let hops = if self.hops > 0 { size_of::<u16>() } else { 0 };
        let lineage = self.lineage.map_or(0, |_| size_of::<u128>());
        HEADER_LEN + hops + lineage + self.fields.len() + self.data.as_ref().map_or(0, Bytes::len)
    }

    pub fn write_stored(&self, out: &mut Vec<u8>) {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        out.push(
            flag(self.data.is_some(), HAS_DATA)
                | flag(self.implied_json, IMPLIED_JSON)
                | flag(self.hops > 0, HAS_HOPS)
                | flag(self.lineage.is_some(), HAS_LINEAGE),
        );
        out.push(self.ttl);
        out.extend_from_slice(&(self.fields.len() as u32).to_le_bytes());
        if self.hops > 0 {
            out.extend_from_slice(&self.hops.to_le_bytes());
        }
        if let Some(lineage) = self.lineage {
            out.extend_from_slice(&lineage.to_number().to_le_bytes());
        }
        out.extend_from_slice(&self.fields);
        out.extend_from_slice(self.data.as_deref().unwrap_or_default());
    }

    /// Reads what [`write_stored`](Self::write_stored) wrote. The caller's checksum vouches for
    /// the content; only the layout is checked here.
    pub fn from_stored(stored: &[u8]) -> Option<Self> {
        let (&[flags, ttl, ref fields_len @ ..], rest) =
            stored.split_first_chunk::<HEADER_LEN>()?;
        let (hops, rest) =
            if flags & HAS_HOPS == 0 { (&[0; 2], rest) } else { rest.split_first_chunk()? };
        let hops = u16::from_le_bytes(*hops);
        let (lineage, rest) =
            if flags & HAS_LINEAGE == 0 { (&[0; 16], rest) } else { rest.split_first_chunk()? };
        let lineage = Lineage::from_number(u128::from_le_bytes(*lineage));
        let fields_len = u32::from_le_bytes(*fields_len) as usize;
        if fields_len > rest.len() {
            return None;
        }
        // The bytes are copied, so that an event that is kept does not pin the page it was read
        // from.
        let mut rest = Bytes::copy_from_slice(rest);
        let fields = rest.split_to(fields_len);
        let data = (flags & HAS_DATA != 0).then_some(rest);
        Some(Self { fields, data, implied_json: flags & IMPLIED_JSON != 0, ttl, hops, lineage })
    }
}
