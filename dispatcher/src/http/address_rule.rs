//! Which addresses a delivery to an outside endpoint may connect to. Its URL is chosen by someone
//! else, who must not reach Leat, the machine or its network through it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::LazyLock;

use ipnet::IpNet;

/// The blocks that IANA's registries of special-purpose addresses do not list as globally reachable,
/// with multicast, the tunnels that embed an IPv4 address, and Azure's host agent.
static SPECIAL: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let blocks = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 \
                  172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 \
                  198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
                  ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";
    blocks.split_whitespace().filter_map(|block| block.parse().ok()).collect()
});

#[derive(Debug, Clone, Default)]
pub struct AddressRule {
    /// The exceptions among the addresses that are not public.
    pub allowed: Vec<IpNet>,
    /// Leat's own listeners, for which there is no exception.
    pub own: Vec<SocketAddr>,
}

impl AddressRule {
    /// The error says why the address may not be used.
    pub(super) fn check(&self, address: SocketAddr) -> Result<(), String> {
        // Only one of the machine's own addresses can be bound. Binding sends nothing.
        self.judge(address, |ip| UdpSocket::bind((ip, 0)).is_ok())
    }

    fn judge(&self, address: SocketAddr, is_local: impl Fn(IpAddr) -> bool) -> Result<(), String> {
        let ip = destination_of(address.ip());
        let is_own = |own: &SocketAddr| {
            own.port() == address.port()
                && (own.ip() == ip
                    || ip.is_unspecified()
                    || (own.ip().is_unspecified() && is_local(ip)))
        };
        let is_in = |blocks: &[IpNet]| blocks.iter().any(|block| block.contains(&ip));
        if self.own.iter().any(is_own) {
            Err(format!(
                "{address} is Leat itself, which an outside endpoint cannot be; correct the address"
            ))
        } else if is_in(&SPECIAL) && !is_in(&self.allowed) {
            Err(format!(
                "{ip} is not a public address; correct it, or make an exception with --external-allow"
            ))
        } else {
            Ok(())
        }
    }
}

/// Returns the IPv4 address for which a mapped or a NAT64 address stands, and any other as it is.
fn destination_of(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V6(ip) if matches!(ip.segments(), [0x64, 0xff9b, 0, 0, 0, 0, _, _]) => {
            Ipv4Addr::from_bits(ip.to_bits() as u32).into()
        }
        ip => ip.to_canonical(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn permitted<'a>(rule: &AddressRule, all: &'a str) -> Vec<&'a str> {
        let is_local = |ip: IpAddr| ip.is_loopback() || ip.to_string() == "9.9.9.1";
        let judge = |text: &&str| {
            let address =
                text.parse().unwrap_or_else(|_| SocketAddr::new(text.parse().unwrap(), 443));
            rule.judge(address, is_local).is_ok()
        };
        all.split_whitespace().filter(judge).collect()
    }

    #[test]
    fn only_public_addresses_pass_in_whatever_form() {
        let public = "1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 \
                      223.255.255.255 2606:4700::1 2001:4860::1 ::ffff:1.1.1.1 64:ff9b::101:101";
        let special = "0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.1 \
                       168.63.129.16 169.254.169.254 172.16.0.1 172.31.255.255 192.0.0.192 192.0.2.1 \
                       192.88.99.1 192.168.1.1 198.19.0.1 198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 \
                       255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 ::ffff:0:10.0.0.1 \
                       64:ff9b::a9fe:a9fe 64:ff9b:1::1 100::1 2001::1 2001:db8::1 2002:7f00:1:: 3fff::1 \
                       5f00::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        assert_eq!(
            permitted(&AddressRule::default(), public),
            Vec::from_iter(public.split_whitespace())
        );
        assert_eq!(permitted(&AddressRule::default(), special), [""; 0]);
    }

    #[test]
    fn an_exception_never_covers_leat_itself() {
        let rule = AddressRule {
            allowed: ["127.0.0.0/8", "0.0.0.0/8", "10.1.0.0/16"]
                .map(|block| block.parse().unwrap())
                .into(),
            own: ["0.0.0.0:8080", "127.0.0.1:8443"].map(|own| own.parse().unwrap()).into(),
        };
        let all = "10.1.2.3 10.2.0.1 127.0.0.1:9000 127.0.0.2:8080 9.9.9.1:8080 9.9.9.2:8080 \
                   127.0.0.1:8443 [::ffff:127.0.0.1]:8443 0.0.0.0:8443 127.0.0.2:8443";
        assert_eq!(
            permitted(&rule, all),
            ["10.1.2.3", "127.0.0.1:9000", "9.9.9.2:8080", "127.0.0.2:8443"]
        );
    }
}
