//! `leat traffic` and `leat rollback`: the daily changes to a Service's `spec.traffic`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use leat_resources::kinds::serving::{
    CODE_CURRENT, REJECTED_REVISIONS, RouteSpec, TrafficTarget, labels,
};
use leat_resources::kinds::{KNATIVE_SERVICE, REVISION};
use leat_resources::{ConditionState, Key, Object, Truth};
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::get::align;
use super::{Client, ConnectOptions};

const LATEST: &str = "@latest";
const TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The Service
    name: String,
    /// A Revision, a tag or @latest, with its share; they make 100. With none, the split is shown
    #[arg(value_name = "TARGET=PERCENT", value_parser = share)]
    shares: Vec<(String, u32)>,
    /// Give a Revision or @latest a host of its own; may be repeated
    #[arg(long, value_name = "TARGET=TAG", value_parser = pair)]
    tag: Vec<(String, String)>,
    /// Remove a tag; may be repeated
    #[arg(long, value_name = "TAG")]
    untag: Vec<String>,
    #[command(flatten)]
    connect: ConnectOptions,
}

#[derive(Debug, clap::Args)]
pub struct RollbackOptions {
    /// The Service
    name: String,
    /// Where all traffic goes [default: the last good Revision before the newest that has any]
    #[arg(long, value_name = "REVISION")]
    to: Option<String>,
    /// Go back even to a Revision whose files have changed since it was made
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    connect: ConnectOptions,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let halves = text.split_once('=').filter(|(left, right)| !left.is_empty() && !right.is_empty());
    halves
        .map(|(left, right)| (left.to_owned(), right.to_owned()))
        .ok_or("expected two parts with = between them")
}

fn share(text: &str) -> Result<(String, u32), &'static str> {
    let (target, percent) = pair(text)?;
    let percent = percent.trim_end_matches('%').parse().ok().filter(|percent| *percent <= 100);
    Ok((target, percent.ok_or("expected a whole percentage, as in @latest=10")?))
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.connect.connect().await?;
    let service = fetch(&client, &options.name).await?;
    if options.shares.is_empty() && options.tag.is_empty() && options.untag.is_empty() {
        return show(&service);
    }
    let mut targets = targets_of(&service)?;
    for tag in &options.untag {
        let tagged = targets.iter_mut().find(|target| target.tag == *tag);
        tagged.with_context(|| format!("{} has no tag {tag:?}", service.key()))?.tag.clear();
    }
    for (name, tag) in &options.tag {
        targets.iter_mut().filter(|target| target.tag == *tag).for_each(|moved| moved.tag.clear());
        let wanted = target(name);
        match targets
            .iter_mut()
            .find(|entry| entry.revision_name == wanted.revision_name && entry.tag.is_empty())
        {
            Some(entry) => entry.tag.clone_from(tag),
            None => targets.push(TrafficTarget { tag: tag.clone(), ..wanted }),
        }
    }
    if !options.shares.is_empty() {
        divide(&mut targets, &options.shares);
    }
    apply(&client, &service, targets).await
}

pub async fn roll_back(options: RollbackOptions) -> anyhow::Result<()> {
    let client = options.connect.connect().await?;
    let service = fetch(&client, &options.name).await?;
    let to = match options.to {
        Some(to) => to,
        None => previous(&client, &service).await?,
    };
    let request =
        client.resource(Method::GET, &Key::new(&REVISION, &service.metadata.namespace, &to));
    if let Ok(revision) = client.json(request).await
        && let revision = serde_json::from_value::<Object>(revision)?
        && let Some(code) = revision.status.condition_state(CODE_CURRENT)
    {
        ensure!(
            code.is_true() || options.force,
            "{to} has drifted: {}; add --force to go back to it anyway",
            code.message
        );
    }
    let mut targets = targets_of(&service)?;
    divide(&mut targets, &[(to, 100)]);
    apply(&client, &service, targets).await?;
    eprintln!(
        "This holds until `leat traffic {} {LATEST}=100`, or until the Service's manifest changes.",
        options.name
    );
    Ok(())
}

fn targets_of(service: &Object) -> anyhow::Result<Vec<TrafficTarget>> {
    let spec: RouteSpec = serde_json::from_value(service.get("spec").cloned().unwrap_or_default())?;
    Ok(spec.traffic)
}

fn target(name: &str) -> TrafficTarget {
    let revision_name = if name == LATEST { String::new() } else { name.to_owned() };
    TrafficTarget { revision_name, latest_revision: name == LATEST, ..TrafficTarget::default() }
}

/// Gives the targets these shares of the traffic. Tagged targets that get no share are kept, at
/// zero percent.
fn divide(targets: &mut Vec<TrafficTarget>, shares: &[(String, u32)]) {
    targets.iter_mut().for_each(|entry| entry.percent = 0);
    for (name, percent) in shares {
        let wanted = TrafficTarget { percent: *percent, ..target(name) };
        let by_tag = targets.iter().position(|entry| entry.tag == *name);
        match by_tag
            .or(targets.iter().position(|entry| entry.revision_name == wanted.revision_name))
        {
            Some(index) => targets[index].percent += percent,
            None => targets.push(wanted),
        }
    }
}

async fn previous(client: &Client, service: &Object) -> anyhow::Result<String> {
    let selector = format!("{}={}", labels::SERVICE, service.metadata.name);
    let request =
        client.collection(&REVISION, Some(&client.namespace)).query(&[("labelSelector", selector)]);
    let mut revisions: Vec<Object> =
        serde_json::from_value(client.json(request).await?["items"].take())?;
    revisions.sort_by_key(|revision| revision.label(labels::GENERATION).parse::<u64>().ok());
    let field = if service.status.fields.contains_key("assignedTraffic") {
        "assignedTraffic"
    } else {
        "traffic"
    };
    let serving: Vec<TrafficTarget> = service.status.field(field);
    let serves = |revision: &Object| {
        serving
            .iter()
            .any(|entry| entry.percent > 0 && entry.revision_name == revision.metadata.name)
    };
    let newest = revisions.iter().rposition(serves).unwrap_or(revisions.len());
    // If the server has already rolled back by itself, the Revision that serves now is the one to
    // keep.
    let is_back = service
        .status
        .condition_state("RoutesReady")
        .is_some_and(|routes| routes.reason == "RolledBack");
    let older = &revisions[..revisions.len().min(newest + usize::from(is_back))];
    let rejected: Vec<String> = service.status.field(REJECTED_REVISIONS);
    let is_good = |revision: &&Object| {
        revision.status.ready().is_some_and(ConditionState::is_true)
            && !rejected.contains(&revision.metadata.name)
    };
    // During a canary release, the rollback prefers the older Revision that has the rest of the
    // traffic.
    let found = older.iter().filter(is_good).max_by_key(|revision| serves(revision));
    Ok(found
        .with_context(|| format!("{} has no earlier Revision that is ready and was not rolled back; name one with --to", service.key()))?
        .metadata
        .name
        .clone())
}

async fn fetch(client: &Client, name: &str) -> anyhow::Result<Object> {
    let key = super::key_of(name, &KNATIVE_SERVICE, client)?;
    ensure!(key.kind == &KNATIVE_SERVICE, "only a Knative Service's traffic can be changed here");
    Ok(serde_json::from_value(client.json(client.resource(Method::GET, &key)).await?)?)
}

/// Stores the new targets. Returns once the traffic has moved, or once a gradual rollout has begun.
async fn apply(
    client: &Client,
    service: &Object,
    mut targets: Vec<TrafficTarget>,
) -> anyhow::Result<()> {
    targets.retain(|target| target.percent > 0 || !target.tag.is_empty());
    // The status changes all the time, so only the spec has to be as it was read.
    let patch = json!([
        {"op": "test", "path": "/spec/traffic", "value": service.get("spec.traffic")},
        {"op": "replace", "path": "/spec/traffic", "value": targets},
    ]);
    let key: Key = service.key();
    let request =
        client.resource(Method::PATCH, &key).header(CONTENT_TYPE, "application/json-patch+json");
    client.send(request.body(patch.to_string())).await?;
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let service = fetch(client, &key.name).await?;
        let is_current = service.status.observed_generation == service.metadata.generation;
        match service.status.condition_state("RoutesReady").filter(|_| is_current) {
            Some(routes) if routes.is_true() || routes.reason == "RolloutInProgress" => {
                return show(&service);
            }
            Some(routes) if routes.status == Truth::False => {
                bail!(
                    "the change is stored, and the traffic moves once this is mended: {}",
                    routes.message
                )
            }
            _ => ensure!(
                Instant::now() < deadline,
                "the traffic has not moved yet; see `leat describe ksvc/{}`",
                key.name
            ),
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn show(service: &Object) -> anyhow::Result<()> {
    let row = |target: TrafficTarget| {
        let latest = if target.latest_revision { " (@latest)" } else { "" };
        format!(
            "{}{latest}\t{}%\t{}\t{}\n",
            target.revision_name, target.percent, target.tag, target.url
        )
    };
    let rows: String =
        service.status.field::<Vec<TrafficTarget>>("traffic").into_iter().map(row).collect();
    Ok(io::stdout()
        .write_all(align(&format!("REVISION\tTRAFFIC\tTAG\tURL\n{rows}"))?.as_bytes())?)
}
