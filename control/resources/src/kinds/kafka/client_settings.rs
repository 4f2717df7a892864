//! librdkafka's own settings, which users may pass on.

use std::collections::BTreeMap;

use crate::InvalidValue;

/// The settings that start with one of these are Leat's own. Some have a place in a Secret, some
/// load code, and delivery depends on the rest.
const RESERVED: [&str; 25] = [
    "acks",
    "allow.auto.create.topics",
    "auto.",
    "bootstrap.servers",
    "delivery.report.only.error",
    "enable.auto.",
    "enable.idempotence",
    "enable.partition.eof",
    "enable.ssl.certificate.verification",
    "group.",
    "isolation.level",
    "message.max.bytes",
    "metadata.broker.list",
    "partition.assignment.strategy",
    "partitioner",
    "plugin.",
    "request.required.acks",
    "sasl.",
    "security.protocol",
    "ssl.engine.",
    "ssl.key.",
    "ssl.keystore.",
    "ssl.providers",
    "test.",
    "transactional.id",
];

pub fn check_client_setting(name: &str, value: &str) -> Result<(), InvalidValue> {
    // librdkafka also takes a topic's settings with this prefix.
    let plain = name.trim_start_matches("topic.");
    if RESERVED.iter().any(|start| plain.starts_with(start)) {
        return Err(InvalidValue(format!("librdkafka's {name} cannot be changed; remove it")));
    }
    if (name.ends_with(".ms") || name.ends_with(".bytes")) && value.trim().parse::<f64>().is_err() {
        return Err(InvalidValue::expected(&format!("a plain number for {name}"), value));
    }
    Ok(())
}

/// Reads `NAME=VALUE` pairs, with line ends or semicolons between them.
pub(super) fn parse_client_settings(text: &str) -> Result<BTreeMap<String, String>, InvalidValue> {
    let parse = |pair: &str| {
        let expected =
            || InvalidValue::expected("NAME=VALUE, such as session.timeout.ms=30000", pair);
        let (name, value) = pair.split_once('=').ok_or_else(expected)?;
        if value.contains(',') && value.contains('=') {
            return Err(InvalidValue::expected("semicolons between the settings", pair));
        }
        check_client_setting(name.trim(), value)?;
        Ok((name.trim().to_owned(), value.trim().to_owned()))
    };
    text.split(['\n', ';']).filter(|pair| !pair.trim().is_empty()).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_guarantees_rest_on_is_refused() {
        assert_eq!(parse_client_settings("linger.ms = 5;\r\nclient.rack=a\n").unwrap().len(), 2);
        for mistyped in ["linger.ms=5s", "compression.type=zstd,linger.ms=5"] {
            assert!(parse_client_settings(mistyped).is_err(), "{mistyped}");
        }
        for name in ["acks", "topic.acks", "enable.idempotence", "partitioner", "ssl.key.password"]
        {
            assert!(parse_client_settings(&format!("{name}=0")).unwrap_err().0.contains(name));
        }
    }
}
