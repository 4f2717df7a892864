//! The commands that show where events are, and those that repair their delivery.

mod answer;
pub mod console;
pub mod diff;
pub mod dlq;
pub mod doctor;
pub mod erase;
pub mod explain;
pub mod history;
pub mod jobs;
pub mod pause;
pub mod replay;
pub mod search;
pub mod status;
pub mod tail;
mod text;
pub mod trace;

use leat_operations::short_name;
use leat_resources::Kind;
use leat_resources::kinds::BROKER;
use serde_json::{Value, json};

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

/// Where to look for events.
#[derive(Debug, clap::Args)]
struct Within {
    /// Look only in this Broker, or in this KIND/NAME
    #[arg(long = "in", value_name = "CHANNEL")]
    channel: Option<String>,
    #[command(flatten)]
    everywhere: Everywhere,
}

impl Within {
    /// Returns a request with its `namespace` and its `channel`.
    fn request(&self, client: &Client) -> anyhow::Result<Value> {
        Ok(json!({
            "namespace": self.everywhere.namespace(client, self.channel.is_some())?,
            "channel": self.channel.as_ref().map(|word| name_of(word, &BROKER, client)).transpose()?,
        }))
    }
}

/// Selects events by their content. An event has to meet all that is given.
#[derive(Debug, clap::Args)]
struct Terms {
    /// Only the event with this id; may be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Only events whose attributes meet this, such as "subject = '4711'"
    #[arg(long, value_name = "CESQL")]
    filter: Option<String>,
    /// Only events whose JSON data meets this, such as "data.order == 4711"
    #[arg(long, value_name = "CEL")]
    data_filter: Option<String>,
    /// Only events that have this text in an attribute or in their data, in any case
    #[arg(long, allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    text: Option<String>,
}

impl Terms {
    fn to_json(&self) -> Value {
        json!({"ids": self.ids, "cesql": self.filter, "dataFilter": self.data_filter, "text": self.text})
    }
}

/// Converts `NAME`, or any spelling of `KIND/NAME`, to the name that the server uses for the
/// resource.
fn name_of(word: &str, usual: &'static Kind, client: &Client) -> anyhow::Result<String> {
    Ok(short_name(&key_of(word, usual, client)?))
}
