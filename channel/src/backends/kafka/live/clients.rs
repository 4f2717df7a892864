//! Makes the clients of one log.

use std::sync::Arc;

use rdkafka::config::FromClientConfigAndContext;
use rdkafka::{ClientConfig, ClientContext};

use super::client::{self, Client, ClientErrors, Native};
use super::tokens::Tokens;
use crate::LogError;
use crate::backends::kafka::Cluster;

pub(super) const CLIENT_ID_PREFIX: &str = "leat-";

pub(super) struct Clients {
    pub errors: ClientErrors,
    pub tokens: Option<Arc<Tokens>>,
    config: ClientConfig,
    cluster: Cluster,
}

impl Clients {
    /// This blocks, as does making each client.
    pub fn new(cluster: &Cluster) -> Result<Self, LogError> {
        // Kafka hands out partitions in the order of client ids. With one id for all its groups, a
        // process gets the same partitions in each, and so reads a record once.
        let config =
            client::config(cluster, &format!("{CLIENT_ID_PREFIX}{:016x}", fastrand::u64(..)));
        let (errors, cluster) = (ClientErrors::default(), cluster.clone());
        Ok(Self { errors, tokens: Tokens::new(&cluster)?, config, cluster })
    }

    pub fn create<T>(&self, settings: &[(&str, &str)]) -> Result<Client<T>, LogError>
    where
        T: Native + FromClientConfigAndContext<ClientErrors>,
    {
        self.create_with(settings, self.errors.clone(), |_| ())
    }

    pub fn create_with<C: ClientContext, T: Native + FromClientConfigAndContext<C>>(
        &self,
        settings: &[(&str, &str)],
        context: C,
        configure: impl FnOnce(&mut T),
    ) -> Result<Client<T>, LogError> {
        let mut config = self.config.clone();
        config.extend(settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
        config.extend(self.cluster.settings.clone());
        let client = Client::create(&config, context, configure)?;
        if let Some((tokens, shared)) = self.tokens.as_ref().zip(client.shared()) {
            tokens.supply(shared)?;
        }
        Ok(client)
    }
}
