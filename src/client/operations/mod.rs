//! The commands that show where events are, and those that repair their delivery.

mod answer;
pub mod console;
pub mod dlq;
pub mod doctor;
pub mod explain;
pub mod pause;
pub mod replay;
pub mod status;
pub mod tail;
mod text;
pub mod trace;

use leat_operations::short_name;
use leat_resources::Kind;

use self::answer::Answer;
use super::{Client, ConnectOptions, key_of};

#[derive(Debug, clap::Args)]
pub struct Common {
    /// The form of the output [default: text]
    #[arg(short, long, value_enum)]
    output: Option<Output>,
    #[command(flatten)]
    connect: ConnectOptions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Output {
    Json,
}

impl Common {
    fn wants_json(&self) -> bool {
        self.output == Some(Output::Json)
    }
}

#[derive(Debug, clap::Args)]
struct Everywhere {
    /// Look in every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
}

impl Everywhere {
    fn namespace<'a>(&self, client: &'a Client, has_name: bool) -> anyhow::Result<Option<&'a str>> {
        anyhow::ensure!(
            !has_name || !self.all_namespaces,
            "a name cannot be combined with -A; use -n"
        );
        Ok((!self.all_namespaces).then_some(&client.namespace))
    }
}

/// Converts `NAME`, or any spelling of `KIND/NAME`, to the name that the server uses for the
/// resource.
fn name_of(word: &str, usual: &'static Kind, client: &Client) -> anyhow::Result<String> {
    Ok(short_name(&key_of(word, usual, client)?))
}
