//! The name server of one instance. It answers for cluster names, and passes other questions on to this
//! machine's name servers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use indexmap::IndexSet;
use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::directory::{DOMAIN, Directory, search_list};
use crate::network::{CLUSTER_NETWORK, NAME_SERVER};

pub(super) const MAX_PACKET_BYTES: usize = 4096;
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(2);
const TIME_TO_LIVE_SECONDS: u32 = 30;

/// This machine's settings. This blocks.
fn host_settings() -> resolv_conf::Config {
    resolv_conf::Config::parse_with_errors(&std::fs::read("/etc/resolv.conf").unwrap_or_default()).0
}

/// Returns the `/etc/resolv.conf` of a container. This blocks.
pub(crate) fn resolv_conf(namespace: &str) -> String {
    let host = host_settings();
    let search =
        search_list(namespace).into_iter().chain(host.get_last_search_or_domain().cloned());
    format!(
        "nameserver {NAME_SERVER}\nsearch {}\noptions ndots:5\n",
        Vec::from_iter(search).join(" ")
    )
}

/// This machine's name servers. This blocks.
pub(super) fn upstreams() -> Vec<SocketAddr> {
    host_settings()
        .nameservers
        .into_iter()
        .map(|server| (IpAddr::from(server), 53).into())
        .collect()
}

/// The names that the instance has been told of. Each keeps its address, which follows from its position.
#[derive(Default)]
pub(super) struct Addresses(Mutex<IndexSet<String>>);

impl Addresses {
    fn assign(&self, name: &str) -> Option<Ipv4Addr> {
        let mut names = self.0.lock();
        let position = names.get_index_of(name).unwrap_or(names.len());
        let [high, low] = u16::try_from(position + 1).ok()?.to_be_bytes();
        names.insert(name.to_owned());
        Some(Ipv4Addr::new(CLUSTER_NETWORK[0], CLUSTER_NETWORK[1], high, low))
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<String> {
        let [.., high, low] = address.octets();
        self.0
            .lock()
            .get_index(usize::from(u16::from_be_bytes([high, low])).checked_sub(1)?)
            .cloned()
    }

    /// Returns the answer to a question about a cluster name, and `None` for any other.
    pub fn answer(&self, query: &[u8], directory: &dyn Directory) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?;
        let name = question.qname.to_string().to_ascii_lowercase();
        name.strip_suffix(DOMAIN).filter(|rest| rest.ends_with('.'))?;
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(
            PacketFlag::AUTHORITATIVE_ANSWER
                | PacketFlag::RECURSION_DESIRED
                | PacketFlag::RECURSION_AVAILABLE,
        );
        reply.questions.push(question.clone());
        match directory.find(&name, None).and_then(|_| self.assign(&name)) {
            None => *reply.rcode_mut() = RCODE::NameError,
            Some(address) if question.qtype == QTYPE::TYPE(TYPE::A) => {
                let (name, data) = (question.qname.clone(), RData::A(address.into()));
                reply.answers.push(ResourceRecord::new(
                    name,
                    CLASS::IN,
                    TIME_TO_LIVE_SECONDS,
                    data,
                ));
            }
            Some(_) => {}
        }
        reply.build_bytes_vec().ok()
    }
}

/// Returns the first answer that one of the servers gives.
pub(super) async fn pass_on(query: &[u8], upstreams: &[SocketAddr]) -> Option<Vec<u8>> {
    for upstream in upstreams {
        let ask = async {
            let any: IpAddr = if upstream.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let (socket, mut answer) =
                (UdpSocket::bind((any, 0)).await?, Vec::with_capacity(MAX_PACKET_BYTES));
            socket.connect(upstream).await?;
            socket.send(query).await?;
            socket.recv_buf(&mut answer).await.map(|_| answer)
        };
        if let Ok(Ok(answer)) = timeout(UPSTREAM_TIMEOUT, ask).await {
            return Some(answer);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_question_goes_to_the_next_server_if_one_is_away() {
        let bind = async || UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let (silent, server) = (bind().await, bind().await);
        let upstreams = [silent.local_addr().unwrap(), server.local_addr().unwrap()];
        tokio::spawn(async move {
            let (_, asker) = server.recv_from(&mut [0; 9]).await.unwrap();
            server.send_to(b"answer", asker).await.unwrap();
        });
        assert_eq!(pass_on(b"question", &upstreams).await.unwrap(), b"answer");
    }
}
