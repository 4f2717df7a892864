//! The packet rules of an instance's network, as messages for Linux's nftables. The numbers are those of
//! `linux/netfilter/nf_tables.h`.
//!
//! Connections to cluster addresses are redirected to one listener. Listening on those addresses instead
//! would clash with a program that listens on the same port on all addresses.

use std::io;
use std::net::Ipv4Addr;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, netlink};

/// The first two bytes of each address that stands for a cluster name.
pub(crate) const CLUSTER_NETWORK: [u8; 2] = [127, 96];
pub(crate) const NAME_SERVER: Ipv4Addr =
    Ipv4Addr::new(CLUSTER_NETWORK[0], CLUSTER_NETWORK[1], 0, 0);

const TABLE: &[u8] = b"leat\0";
const NFTABLES: u16 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NEW_TABLE: u16 = NFTABLES << 8;
const NEW_CHAIN: u16 = NFTABLES << 8 | 3;
const NEW_RULE: u16 = NFTABLES << 8 | 6;
const HOOK_INPUT: i32 = 1;
const HOOK_OUTPUT: i32 = 3;
const META_INPUT_INTERFACE: i32 = 4;
const META_FAMILY: i32 = 15;
const META_PROTOCOL: i32 = 16;
const EQUAL: i32 = 0;
const UNEQUAL: i32 = 1;
const IPV4: u8 = 2;
const TCP: u8 = 6;
const LOOPBACK_INTERFACE: u32 = 1;
/// Each rule works with this one register.
const REGISTER: i32 = 1;

/// Redirects connections to cluster addresses to `port`, and lets none come in from outside.
pub(super) fn install(port: u16) -> io::Result<()> {
    let meta = |key| expression("meta", &[number(1, REGISTER), number(2, key)]);
    let compare = |how, value: &[u8]| {
        expression("cmp", &[number(1, REGISTER), number(2, how), nested(3, &[attribute(1, value)])])
    };
    let redirect = [
        meta(META_FAMILY),
        compare(EQUAL, &[IPV4]),
        meta(META_PROTOCOL),
        compare(EQUAL, &[TCP]),
        // These are the first two bytes of the destination, in the network header.
        expression("payload", &[number(1, REGISTER), number(2, 1), number(3, 16), number(4, 2)]),
        compare(EQUAL, &CLUSTER_NETWORK),
        expression(
            "immediate",
            &[number(1, REGISTER), nested(2, &[attribute(1, &port.to_be_bytes())])],
        ),
        expression("redir", &[number(1, REGISTER)]),
    ];
    let refuse = [
        meta(META_INPUT_INTERFACE),
        compare(UNEQUAL, &LOOPBACK_INTERFACE.to_ne_bytes()),
        // The packet goes in the direction in which its connection was opened.
        expression("ct", &[number(1, REGISTER), number(2, 1)]),
        compare(EQUAL, &[0]),
        // The verdict is to drop it.
        expression("immediate", &[number(1, 0), nested(2, &[nested(2, &[number(1, 0)])])]),
    ];
    let mut changes = vec![message(NEW_TABLE, &[attribute(1, TABLE)])];
    for (kind, hook, rule) in
        [("nat\0", HOOK_OUTPUT, &redirect[..]), ("filter\0", HOOK_INPUT, &refuse)]
    {
        let (table, kind) = (attribute(1, TABLE), kind.as_bytes());
        let hook = nested(4, &[number(1, hook), number(2, 0)]);
        changes.push(message(
            NEW_CHAIN,
            &[table.clone(), attribute(3, kind), hook, attribute(7, kind)],
        ));
        changes.push(message(NEW_RULE, &[table, attribute(2, kind), nested(4, rule)]));
    }
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::NETFILTER))?;
    let batch = [message(BATCH_BEGIN, &[]), changes.concat(), message(BATCH_END, &[])];
    net::send(&socket, &batch.concat(), SendFlags::empty())?;
    // The kernel has handled the batch by now, and has answered only if something failed.
    let mut answer = [0; 20];
    match net::recv(&socket, &mut answer, RecvFlags::DONTWAIT) {
        Err(rustix::io::Errno::AGAIN) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => {
            let [.., a, b, c, d] = answer;
            Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d])))
        }
    }
}

fn message(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    const REQUEST_CREATE_APPEND: u16 = 0x1 | 0x400 | 0x800;
    const BOTH_IP_VERSIONS: u8 = 1;
    let body = [&[BOTH_IP_VERSIONS, 0][..], &NFTABLES.to_be_bytes(), &attributes.concat()].concat();
    let length = (16 + body.len() as u32).to_ne_bytes();
    [&length[..], &kind.to_ne_bytes(), &REQUEST_CREATE_APPEND.to_ne_bytes(), &[0; 8], &body]
        .concat()
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[attribute(1, format!("{name}\0").as_bytes()), nested(2, attributes)])
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | 0x8000, &attributes.concat())
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
