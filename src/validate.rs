use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use leat_apiserver::manifests::{Diagnostics, Inputs};
use leat_event::Printable;
use leat_resources::Severity;

use crate::serve::{AddressOptions, DEFAULT_DATA_DIR};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A file, a folder (read recursively), or - for standard input; may be repeated
    #[arg(short = 'f', long, required = true, value_name = "PATH")]
    filename: Vec<PathBuf>,
    /// Fail on a warning too
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    addresses: AddressOptions,
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let mut manifests = Inputs::new(&options.filename, Path::new(DEFAULT_DATA_DIR)).load();
    let resources = manifests.check(&options.addresses.at(options.addresses.listen)).len();
    report(&manifests.diagnostics)?;
    let warnings = manifests.diagnostics.count(Severity::Warning);
    ensure!(
        !options.strict || warnings == 0,
        "the manifests have {warnings} warning(s), which --strict refuses"
    );
    let idle = match &manifests.idle[..] {
        [] => String::new(),
        idle => format!("; these will not run: {}", Printable(&idle.join(", "))),
    };
    Ok(writeln!(
        io::stdout(),
        "{resources} resource(s) are valid, with {warnings} warning(s){idle}"
    )?)
}

/// Prints every problem, and fails if one is an error.
pub fn report(diagnostics: &Diagnostics) -> anyhow::Result<()> {
    let _ = write!(io::stderr(), "{diagnostics}");
    ensure!(
        !diagnostics.has_errors(),
        "the manifests have {} error(s)",
        diagnostics.count(Severity::Error)
    );
    Ok(())
}
