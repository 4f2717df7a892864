//! Compares the Service proxy with nginx, and measures the time that scaling from zero adds.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::load::{Load, ROUNDS, median};
use crate::rig::{LEAT, Process, RIG_CORE, Rig, SUBJECT_CORE, free_port, nginx_config, pinned};

const COLD_STARTS: usize = 21;
const ASLEEP: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: config-autoscaler, namespace: knative-serving}, \
                      data: {allow-zero-initial-scale: 'true', initial-scale: '0', max-scale: '1'}}\n";

fn service(name: &str, command: Value) -> String {
    let spec = json!({"template": {"spec": {"containers": [{"command": command}]}}});
    format!(
        "---\n{{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {{name: {name}}}, spec: {spec}}}\n"
    )
}

pub async fn run(rig: &Rig) -> Result<()> {
    let (folder, config) =
        (Rig::folder()?, nginx_config("'$PORT'", "", "location / { return 202; }"));
    let script = format!(
        "echo '{config}' > app.conf; exec taskset -c {RIG_CORE} nginx -e stderr -p . -c app.conf"
    );
    let sleepers = (0..COLD_STARTS)
        .map(|number| service(&format!("s{number}"), json!([LEAT.as_str(), "listen"])));
    let manifests = [ASLEEP.to_owned(), service("app", json!(["sh", "-c", script]))]
        .into_iter()
        .chain(sleepers);
    let (leat, proxy) =
        (rig.leat(&folder, &manifests.collect::<String>(), &[]).await?.0, rig.proxy().await?);

    let mut costs = [const { Vec::new() }; 2];
    for _ in 0..ROUNDS {
        for (subject, costs) in [&proxy, &leat].into_iter().zip(&mut costs) {
            let before = subject.cpu()?;
            let requests =
                Load { host: Some("app.default.localhost"), ..Load::USUAL }.run(rig, subject)?;
            costs.push((subject.cpu()? - before).as_secs_f64() * 1e6 / requests as f64);
        }
    }
    let [nginx, proxied] = costs.map(median);
    println!("| CPU per request: Service proxy | {proxied:.1} µs, {:.2}× nginx |", proxied / nginx);

    let mut times = [const { Vec::new() }; 2];
    for number in 0..COLD_STARTS {
        times[0].push(direct_start(rig).await?);
        let (request, started) = (
            rig.http.get(leat.url()).header("host", format!("s{number}.default.localhost")),
            Instant::now(),
        );
        request.send().await?.error_for_status()?;
        times[1].push(started.elapsed().as_secs_f64() * 1e3);
        // This pause lets Leat finish recording the start, so that the next start is not slowed.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let [alone, woken] = times.map(median);
    println!(
        "| Added to a program's own {alone:.1} ms by a start from zero | {:.1} ms |",
        woken - alone
    );
    Ok(())
}

/// Milliseconds from launching the program until it has answered.
async fn direct_start(rig: &Rig) -> Result<f64> {
    let (port, mut command) = (free_port()?, pinned(SUBJECT_CORE, LEAT.as_str()));
    command.args(["listen", "--port", &port.to_string()]).stderr(std::process::Stdio::null());
    let started = Instant::now();
    let program = Process::spawn(&mut command, port)?;
    while rig.http.get(program.url()).send().await.is_err() {
        ensure!(started.elapsed().as_secs() < 30, "the program does not start");
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(started.elapsed().as_secs_f64() * 1e3)
}
