//! `leat crds`: prints the definitions of the kinds, for a cluster.

use std::io::{self, Write};

use leat_resources::Served;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Leave out the kinds that Knative defines
    #[arg(long)]
    own: bool,
}

pub fn run(Options { own }: Options) -> anyhow::Result<()> {
    for kind in Served::Eventing.kinds().filter(|kind| kind.is_own() || !own) {
        write!(
            io::stdout(),
            "---\n{}",
            serde_saphyr::to_string(&leat_kubernetes::definition(kind))?
        )?;
    }
    Ok(())
}
