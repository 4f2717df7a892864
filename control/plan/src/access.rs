//! What Leat shows a sink to be let in, from the Secrets that a subscriber or a transform names.

use std::collections::HashMap;
use std::sync::Arc;

use leat_dispatcher::{ClientIdentity, ConnectOptions, Credentials, OAuthClient};
use leat_platform::tls::Identity;
use leat_resources::kinds::SECRET;
use leat_resources::settings::{HEADERS_SECRET, OAUTH2_SECRET, SIGNING_SECRET, TLS_SECRET};
use leat_resources::{Admitted, Key, Lookup, did_you_mean};
use url::Url;

use crate::PlanError;
use crate::entries::read_secret;

const OAUTH_ENTRIES: [&str; 5] = ["token_url", "client_id", "client_secret", "scope", "audience"];

#[derive(Debug, Clone, Default)]
pub struct SinkAccess {
    pub credentials: Option<Arc<Credentials>>,
    pub oauth: Option<OAuthClient>,
    /// Its `ca_certs` are those of the Secret. The destination may have more.
    pub connect: ConnectOptions,
}

/// A Secret's entries by their names.
struct Entries(Key, HashMap<String, String>);

impl SinkAccess {
    pub fn of(sender: &Admitted, lookup: &dyn Lookup) -> Result<Self, PlanError> {
        let (mut credentials, mut connect) = (Credentials::default(), ConnectOptions::default());
        if let Some(name) = sender.setting(&HEADERS_SECRET) {
            read_secret(sender, &name, lookup, |entry, value| {
                credentials.add_header(entry, value)
            })?;
        }
        if let Some(name) = sender.setting(&SIGNING_SECRET) {
            read_secret(sender, &name, lookup, |_, value| credentials.add_key(value))?;
        }
        if let Some(name) = sender.setting(&TLS_SECRET) {
            let entries = Entries::read(sender, &name, lookup)?;
            let (chain, key) = (entries.required("tls.crt")?, entries.required("tls.key")?);
            Identity::from_pem(chain.as_bytes(), key.as_bytes()).map_err(|why| {
                format!("tls.crt and tls.key of {} cannot be used: {why}", entries.0)
            })?;
            (connect.identity, connect.ca_certs) =
                (Some(ClientIdentity { chain, key }), entries.optional("ca.crt"));
        }
        let oauth = sender
            .setting(&OAUTH2_SECRET)
            .map(|name| Entries::read(sender, &name, lookup)?.oauth_client())
            .transpose()?;
        let credentials = (!credentials.headers().is_empty() || credentials.signs())
            .then(|| Arc::new(credentials));
        Ok(Self { credentials, oauth, connect })
    }
}

impl Entries {
    fn read(user: &Admitted, name: &str, lookup: &dyn Lookup) -> Result<Self, PlanError> {
        let pair =
            |entry: &str, value: &str| Ok::<_, String>((entry.to_owned(), value.trim().to_owned()));
        let all = read_secret(user, name, lookup, pair)?;
        Ok(Self(Key::new(&SECRET, &user.metadata.namespace, name), all.into_iter().collect()))
    }

    fn optional(&self, name: &str) -> Option<String> {
        self.1.get(name).filter(|value| !value.is_empty()).cloned()
    }

    fn required(&self, name: &str) -> Result<String, PlanError> {
        Ok(self
            .optional(name)
            .ok_or_else(|| format!("{} has no entry {name:?}; add it", self.0))?)
    }

    fn oauth_client(&self) -> Result<OAuthClient, PlanError> {
        // A mistyped scope would be left out in silence, and every event be refused for good.
        if let Some(name) =
            self.1.keys().filter(|name| !OAUTH_ENTRIES.contains(&name.as_str())).min()
        {
            return Err(format!(
                "{} has an unknown entry {name:?}; {}",
                self.0,
                did_you_mean(name, OAUTH_ENTRIES)
            )
            .into());
        }
        let token_url = Url::parse(&self.required("token_url")?)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        Ok(OAuthClient {
            token_url: token_url.ok_or_else(|| {
                format!("the token_url of {} is not an http or https URL", self.0)
            })?,
            id: self.required("client_id")?,
            secret: self.required("client_secret")?,
            scope: self.optional("scope"),
            audience: self.optional("audience"),
        })
    }
}
