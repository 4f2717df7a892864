use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use crate::fields::names::{check_name, check_namespace};
use crate::kinds::addresses::split_addresses;
use crate::{FieldPath, InvalidValue, Report};

/// Says where RabbitMQ is; the server's RabbitMQ unless given.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterReference {
    /// A RabbitmqCluster, of which Leat reads the Secret NAME-default-user.
    pub name: String,
    /// That of the referring resource unless given.
    pub namespace: String,
    /// A Secret with uri, username and password.
    pub connection_secret: Option<SecretName>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SecretName {
    pub name: String,
}

impl ClusterReference {
    pub(super) fn check(&self, report: &mut Report) {
        let path = FieldPath::from("spec.rabbitmqClusterReference");
        match (&self.connection_secret, self.name.is_empty()) {
            (Some(_), false) => {
                report.error(path.clone(), "has both name and connectionSecret; remove one")
            }
            (Some(secret), true) => {
                check_name(&secret.name, path.field("connectionSecret").field("name"), report)
            }
            (None, _) => check_name(&self.name, path.field("name"), report),
        }
        if !self.namespace.is_empty() {
            check_namespace(&self.namespace, path.field("namespace"), report);
        }
    }
}

/// Reads the URLs of RabbitMQ nodes. The only parameter that one may have is `stream_port`.
pub fn parse_urls(text: &str) -> Result<Vec<Url>, InvalidValue> {
    let items = split_addresses(text);
    let is_valid = |url: &Url| {
        let is_port = |text: &str| text.parse::<u16>().is_ok_and(|port| port > 0);
        matches!(url.scheme(), "amqp" | "amqps")
            && url.has_host()
            && url.query_pairs().all(|(name, value)| name == "stream_port" && is_port(&value))
    };
    // The error does not quote the text, since it may hold a password.
    let expected = || {
        InvalidValue(
            "expected amqp://USER:PASSWORD@HOST[:PORT][/VHOST][?stream_port=PORT] or amqps://..., or several with commas between them".into(),
        )
    };
    let all: Option<Vec<_>> = items.map(|item| Url::parse(item).ok().filter(is_valid)).collect();
    all.filter(|all| !all.is_empty()).ok_or_else(expected)
}
