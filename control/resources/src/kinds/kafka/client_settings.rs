//! librdkafka's own settings, which users may pass on.

use std::collections::BTreeMap;

use crate::InvalidValue;

/// The settings that start with one of these are Leat's own. Some have a place in a Secret, some
/// load code, and delivery depends on the rest.
const RESERVED: [&str; 20] = [
    "acks",
    "allow.auto.create.topics",
    "auto.",
    "bootstrap.servers",
    "delivery.report.only.error",
    "enable.auto.",
    "enable.partition.eof",
    "group.",
    "isolation.level",
    "metadata.broker.list",
    "partition.assignment.strategy",
    "plugin.",
    "request.required.acks",
    "sasl.",
    "security.protocol",
    "ssl.engine.",
    "ssl.key.pem",
    "ssl.providers",
    "test.",
    "transactional.id",
];

pub fn check_client_setting(name: &str) -> Result<(), InvalidValue> {
    // librdkafka also takes a topic's settings with this prefix.
    let plain = name.trim_start_matches("topic.");
    if RESERVED.iter().any(|start| plain.starts_with(start)) {
        return Err(InvalidValue(format!("librdkafka's {name} cannot be changed; remove it")));
    }
    Ok(())
}

/// Reads `NAME=VALUE` pairs, with line ends or semicolons between them.
pub(super) fn parse_client_settings(text: &str) -> Result<BTreeMap<String, String>, InvalidValue> {
    let parse = |pair: &str| {
        let expected =
            || InvalidValue::expected("NAME=VALUE, such as session.timeout.ms=30000", pair);
        let (name, value) = pair.split_once('=').ok_or_else(expected)?;
        check_client_setting(name.trim())?;
        Ok((name.trim().to_owned(), value.trim().to_owned()))
    };
    text.split(['\n', ';']).filter(|pair| !pair.trim().is_empty()).map(parse).collect()
}
