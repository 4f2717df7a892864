use std::io::{self, Write};
use std::iter::repeat;

use anyhow::ensure;
use serde_json::json;

use super::text::plain;
use super::{Answer, Common};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// First end the report of the losses so far, such as a missing segment
    #[arg(long)]
    acknowledge: bool,
    #[command(flatten)]
    common: Common,
}

/// Runs `leat doctor`. Unlike the other commands, it looks at every namespace unless it is given
/// one.
pub async fn run(Options { acknowledge, common }: Options) -> anyhow::Result<()> {
    let (client, mut out) = (common.connect.connect().await?, io::stdout());
    let scope = json!({"namespace": common.connect.namespace});
    if acknowledge {
        let losses = Answer::to(&client, "acknowledge", &scope).await?.all().await?;
        for loss in losses.iter().filter(|_| !common.wants_json()) {
            let [namespace, resource, cause] =
                ["namespace", "resource", "cause"].map(|name| plain(&loss[name]));
            writeln!(out, "acknowledged: {resource} in {namespace}: {cause}")?;
        }
    }
    let mut answer = Answer::to(&client, "doctor", &scope).await?;
    if common.wants_json() {
        answer.print_json().await?;
    } else {
        let findings = answer.all().await?;
        let warnings = answer.result["warnings"].as_array().into_iter().flatten();
        for (finding, label) in
            findings.iter().zip(repeat("")).chain(warnings.zip(repeat("warning, ")))
        {
            let [plane, namespace, resource, cause, next] =
                ["plane", "namespace", "resource", "cause", "next"]
                    .map(|name| plain(&finding[name]));
            let next = if client.is_for_cluster() { for_cluster(&next) } else { next };
            let in_namespace = if matches!(&*namespace, "default" | "") {
                String::new()
            } else {
                format!(" in {namespace}")
            };
            writeln!(
                out,
                "{label}{plane} plane: {resource}{in_namespace}\n  cause: {cause}\n  next:  {next}\n"
            )?;
        }
        if let result = &answer.result
            && result["findings"] == 0
        {
            let [channels, subscribers, services] =
                ["channels", "subscribers", "services"].map(|name| &result[name]);
            writeln!(
                out,
                "Nothing is wrong with {channels} channel(s), {subscribers} subscriber(s) and {services} Service(s)."
            )?;
        }
    }
    ensure!(answer.result["findings"] == 0, "{} finding(s)", answer.result["findings"]);
    Ok(())
}

/// Adds `--cluster` to each `leat` command that a text quotes.
fn for_cluster(text: &str) -> String {
    let with_flag = |part: &str| {
        if part.starts_with("leat ") { format!("{part} --cluster") } else { part.to_owned() }
    };
    Vec::from_iter(text.split('`').map(with_flag)).join("`")
}
