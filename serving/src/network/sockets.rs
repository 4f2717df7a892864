//! What `/proc` says of listening sockets and of who holds them. Everything here blocks.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

const LISTENING: &str = "0A";
/// The buffer is small because the kernel generates only as much of a table as is read, and
/// listening sockets come first in it.
const READ_BYTES: usize = 256;

/// The inodes of the sockets that take a connection to this port of 127.0.0.1.
pub(super) fn listeners(port: u16) -> io::Result<Vec<u64>> {
    match listeners_in("/proc/net/tcp", port)? {
        // A machine without IPv6 lacks that table.
        none if none.is_empty() => Ok(listeners_in("/proc/net/tcp6", port).unwrap_or_default()),
        found => Ok(found),
    }
}

fn listeners_in(table: &str, port: u16) -> io::Result<Vec<u64>> {
    let mut found = Vec::new();
    for line in BufReader::with_capacity(READ_BYTES, File::open(table)?).lines().skip(1) {
        let line = line?;
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, local, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { break };
        let is_reached = |(ip, bound_port): (IpAddr, u16)| {
            bound_port == port && (ip.is_unspecified() || ip == Ipv4Addr::LOCALHOST)
        };
        if address(local).is_some_and(is_reached) {
            found.extend(inode.parse::<u64>());
        }
    }
    found.sort_unstable();
    Ok(found)
}

/// Parses an address from the table, where it is written as hexadecimal words in the machine's byte
/// order.
fn address(text: &str) -> Option<(IpAddr, u16)> {
    let (ip, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..ip.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(ip.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// The inode of the socket that a descriptor under `/proc` stands for.
pub(super) fn socket_at(descriptor: &Path) -> Option<u64> {
    let link = fs::read_link(descriptor).ok()?;
    link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

/// A program's processes: those in its process group, and its descendants.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Family {
    pub group: u32,
    pub program: u32,
}

pub(super) enum Holding {
    /// A process holds the socket, through the descriptor at this path.
    Yes(PathBuf),
    /// One of the processes hides its descriptors, as one does that has gained privileges.
    Unknown,
    No,
}

impl Family {
    pub(super) fn holds(self, socket: u64) -> Holding {
        let mut answer = Holding::No;
        // The other processes are looked for only if the program itself does not hold it.
        let others = std::iter::once_with(|| self.members()).flatten();
        for pid in std::iter::once(self.program).chain(others) {
            match fs::read_dir(format!("/proc/{pid}/fd")) {
                Ok(all) => {
                    let mut all = all.flatten().map(|entry| entry.path());
                    if let Some(found) =
                        all.find(|descriptor| socket_at(descriptor) == Some(socket))
                    {
                        return Holding::Yes(found);
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    answer =
                        if parent_and_group(pid).is_some() { Holding::Unknown } else { answer };
                }
                Err(_) => {}
            }
        }
        answer
    }

    fn members(self) -> Vec<u32> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let all: HashMap<u32, _> =
            pids.filter_map(|pid| Some((pid, parent_and_group(pid)?))).collect();
        let is_member = |pid: &u32| {
            let line = std::iter::successors(Some(*pid), |pid| Some(all.get(pid)?.0));
            line.take(all.len()).any(|pid| {
                let group = all.get(&pid).map(|(_, group)| *group);
                pid == self.program || group == Some(self.group) || group == Some(self.program)
            })
        };
        all.keys().copied().filter(is_member).collect()
    }
}

/// Returns a process's parent and process group, or `None` if the process has ended.
fn parent_and_group(pid: u32) -> Option<(u32, u32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|state| *state != "Z")?;
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}
