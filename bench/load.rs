//! The manifests and requests that the measured servers are given.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::rig::{Process, Rig, pinned};

pub const ROUNDS: usize = 5;
const BATCH: u64 = 100;
const HEAD: &str = "---\napiVersion: eventing.knative.dev/v1";

/// The filter of the Trigger with that number. Only the first matches the load.
pub type Filter = fn(usize) -> Value;

pub const EXACT: Filter = |number| json!([{"exact": {"type": format!("t{number}.placed")}}]);
pub const PREFIX: Filter = |number| json!([{"prefix": {"type": format!("t{number}.")}}]);
pub const CESQL: Filter = |number| json!([{"cesql": format!("type = 't{number}.placed'")}]);
/// With this filter, every Trigger matches the load.
pub const ALL: Filter = |_| EXACT(0);
pub const TYPE: &str = "t0.placed";

pub fn trigger(number: usize, filter: Filter, uri: &str) -> String {
    let spec = json!({"broker": "default", "filters": filter(number), "subscriber": {"uri": uri}});
    format!("{HEAD}\nkind: Trigger\nmetadata: {{name: t{number}}}\nspec: {spec}\n")
}

pub fn manifests(triggers: usize, filter: Filter, uri: &str) -> String {
    let triggers: String = (0..triggers).map(|number| trigger(number, filter, uri)).collect();
    format!("{HEAD}\nkind: Broker\nmetadata: {{name: default}}\n{triggers}")
}

/// That many Brokers, each with one Trigger. They are named `default0`, `default1` and so on.
pub fn pairs(count: usize, uri: &str) -> String {
    let pair = |number: usize| {
        manifests(1, EXACT, uri)
            .replace("default", &format!("default{number}"))
            .replace("name: t0", &format!("name: pair{number}"))
    };
    (0..count).map(pair).collect()
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// One run of wrk.
#[derive(Clone, Copy)]
pub struct Load {
    pub seconds: u32,
    pub bytes: usize,
    pub is_batched: bool,
    /// How many of the Brokers of [`pairs`] take turns, if any do.
    pub brokers: usize,
    pub host: Option<&'static str>,
    pub cores: &'static str,
}

impl Load {
    pub const USUAL: Self = Self {
        seconds: 3,
        bytes: 1024,
        is_batched: false,
        brokers: 0,
        host: None,
        cores: crate::rig::RIG_CORE,
    };

    /// Returns how many requests were answered, all of them with a 2xx.
    pub fn run(self, rig: &Rig, subject: &Process) -> Result<u64> {
        let report = String::from_utf8(self.command(rig)?.arg(subject.url()).output()?.stdout)?;
        ensure!(!report.contains("Non-2xx"), "requests failed:\n{report}");
        let count = report
            .split_once(" requests in ")
            .and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
        count.context("wrk failed; is it installed?")
    }

    /// The subject's CPU for each event that the sink counted, in microseconds.
    pub async fn cost(self, rig: &Rig, subject: &Process) -> Result<f64> {
        let (cpu, count) = (subject.cpu()?, rig.count().await?);
        self.run(rig, subject)?;
        let delivered = rig.delivered_since(count).await?;
        ensure!(delivered > 0, "nothing was delivered");
        Ok((subject.cpu()? - cpu).as_secs_f64() * 1e6 / delivered as f64)
    }

    fn command(self, rig: &Rig) -> Result<Command> {
        let script = rig.dir.path().join("post.lua");
        let body = if self.is_batched { batch() } else { "x".repeat(self.bytes) };
        let mut lua = format!("wrk.method = 'POST'\nwrk.body = [==[{body}]==]\n");
        if let brokers @ 1.. = self.brokers {
            lua += &format!(
                "local all, last = {{}}, 0\n\
                 function init() for n = 0, {brokers} - 1 do all[n] = wrk.format(nil, wrk.path .. n) end end\n\
                 function request() last = (last + 1) % {brokers}; return all[last] end\n"
            );
        }
        std::fs::write(&script, lua)?;
        let (kind, media_type) =
            (format!("ce-type: {TYPE}"), format!("content-type: {}", leat_event::http::BATCH));
        let binary = [
            "ce-specversion: 1.0",
            "ce-id: 1",
            "ce-source: /bench",
            &kind,
            "content-type: application/octet-stream",
        ];
        let batched = [&*media_type];
        let mut wrk = pinned(self.cores, "wrk");
        wrk.args(["-t1", "-c64", "--timeout=30s", &format!("-d{}s", self.seconds), "-s"])
            .arg(script);
        for header in if self.is_batched { &batched[..] } else { &binary[..] } {
            wrk.args(["-H", header]);
        }
        wrk.args(self.host.iter().flat_map(|host| ["-H".to_owned(), format!("Host: {host}")]));
        Ok(wrk)
    }
}

fn batch() -> String {
    let event = json!({
        "specversion": "1.0",
        "id": "1",
        "source": "/bench",
        "type": TYPE,
        "datacontenttype": "text/plain",
        "data": "x".repeat(1024),
    });
    json!(vec![event; BATCH as usize]).to_string()
}

pub async fn post_backlog(rig: &Rig, leat: &Process, count: u64) -> Result<()> {
    let batch = batch();
    for _ in 0..count / BATCH {
        let request = rig.http.post(leat.url()).header("content-type", leat_event::http::BATCH);
        request.body(batch.clone()).send().await?.error_for_status()?;
    }
    Ok(())
}
