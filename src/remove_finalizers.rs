//! `leat remove-finalizers`: what has to be done in a cluster once Leat is gone from it.

use std::io::{self, Write};

use anyhow::{Context, anyhow};
use leat_kubernetes::{Api, remove_all_finalizers};
use leat_resources::Served;

use crate::serve::namespace;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// What Leat served: brokers or eventing
    #[arg(long, value_name = "WHAT", default_value = "eventing")]
    kubernetes: Served,

    /// Only in this namespace; may be repeated, or separated by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = namespace)]
    namespace: Vec<String>,
}

pub async fn run(Options { kubernetes, namespace }: Options) -> anyhow::Result<()> {
    let api = Api::infer().await.map_err(|why| anyhow!(why))?;
    let count = remove_all_finalizers(&api, kubernetes, &namespace)
        .await
        .with_context(|| format!("cannot remove the finalizers at {}", api.url))?;
    Ok(writeln!(io::stdout(), "removed Leat's finalizer from {count} resource(s)")?)
}
