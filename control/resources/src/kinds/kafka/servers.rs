use crate::kinds::addresses::split_addresses;
use crate::{InvalidValue, Report};

pub(super) fn check_servers(servers: &[String], report: &mut Report) {
    if !servers.is_empty()
        && let Err(why) = parse_servers(&servers.join(","))
    {
        report.error("spec.bootstrapServers".into(), why);
    }
}

/// Normalises bootstrap servers to a comma-separated list of `HOST:PORT`. A scheme is ignored, as
/// in Kafka's own clients.
pub fn parse_servers(text: &str) -> Result<String, InvalidValue> {
    let items = split_addresses(text);
    let items: Vec<_> =
        items.map(|item| item.split_once("://").map_or(item, |(_, rest)| rest)).collect();
    let is_address = |item: &&str| {
        item.rsplit_once(':').is_some_and(|(host, port)| {
            url::Host::parse(host).is_ok() && port.parse::<u16>().is_ok_and(|port| port > 0)
        })
    };
    if items.is_empty() || !items.iter().all(is_address) {
        // The error does not quote the text, since a URL in it may hold a password.
        return Err(InvalidValue("expected HOST:PORT, or several with commas between them".into()));
    }
    Ok(items.join(","))
}
