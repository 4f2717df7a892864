//! `leat init`.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::anyhow;

const QUICKSTART: &str = include_str!("../examples/quickstart/quickstart.yaml");

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The file to make
    #[arg(default_value = "leat.yaml")]
    path: PathBuf,
}

pub fn run(Options { path }: Options) -> anyhow::Result<()> {
    let written =
        File::create_new(&path).and_then(|mut file| file.write_all(QUICKSTART.as_bytes()));
    written
        .map_err(|cause| anyhow!("cannot make {}: {cause}; name another file", path.display()))?;
    Ok(writeln!(io::stdout(), "Wrote {0}. Run it with `leat serve -f {0}`.", path.display())?)
}
