use anyhow::ensure;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::text::{header, plain, print_table, time};
use super::{Answer, Common, Terms, Within};
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    terms: Terms,
    #[command(flatten)]
    within: Within,
    /// Look only at what arrived from then on: an age such as 10m, or a time
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    since: Option<Timestamp>,
    /// Look only at what arrived before then
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    until: Option<Timestamp>,
    /// The most to list, up to 10000
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: u64,

    #[command(flatten)]
    common: Common,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.common.connect.connect().await?;
    let mut request = options.within.request(&client)?;
    (request["select"], request["limit"]) = (options.terms.to_json(), options.limit.into());
    (request["since"], request["until"]) = (json!(options.since), json!(options.until));
    request["withEvents"] = options.common.wants_json().into();
    let mut answer = Answer::to(&client, "search", request).await?;
    if options.common.wants_json() {
        answer.print_json().await?;
    } else if let found @ [_, ..] = &answer.all().await?[..] {
        let rows =
            found.iter().map(|arrival| cells(arrival, options.within.everywhere.all_namespaces));
        print_table(
            [header("ARRIVED,CHANNEL,ID,TYPE,SUBJECT,DEAD LETTER OF,DATA")].into_iter().chain(rows),
        )?;
    }
    let result = &answer.result;
    if result["more"] == true {
        eprintln!("There are older ones; narrow the search, or raise --limit.");
    }
    if let Some(count @ 1..) = result["unjudged"].as_u64() {
        eprintln!(
            "warning: the data filter took too long for {count} event(s), which are left out"
        );
    }
    ensure!(
        result["found"] != 0,
        "nothing matches among the {} retained event(s) and the dead letters that were searched",
        result["searched"]
    );
    Ok(())
}

fn cells(arrival: &Value, is_qualified: bool) -> Vec<String> {
    let preview = &arrival["preview"];
    let data = match plain(&preview["text"]) {
        _ if preview["text"].is_null() => format!("({} bytes)", preview["bytes"]),
        text if text.chars().count() > 60 => format!("{text:.59}…"),
        text => text,
    };
    let namespace = is_qualified.then(|| plain(&arrival["namespace"]) + "/");
    let dead_for = arrival["deadLetterOf"].as_array().into_iter().flatten().map(plain);
    vec![
        time(&arrival["arrivedAt"]),
        namespace.unwrap_or_default() + &plain(&arrival["channel"]),
        plain(&arrival["id"]),
        plain(&arrival["type"]),
        plain(&preview["attributes"]["subject"]),
        Vec::from_iter(dead_for).join(","),
        data,
    ]
}
