use std::fs;

use super::*;

/// The files through which a test steers and watches its Jobs.
struct Jobs(tempfile::TempDir);

impl Jobs {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn sink(&self, spec: &str) -> String {
        let env = ["RUNS", "HOLD_IF", "SICK_IF"]
            .map(|name| format!("{name}={}", self.0.path().join(name).display()));
        let container =
            App { env: &env.each_ref().map(String::as_str), ..App::default() }.container();
        let spec = format!(
            "job: {{spec: {{template: {{spec: {{restartPolicy: Never, containers: [{container}]}}}}, {spec}}}}}"
        );
        resource("sinks.knative.dev", "JobSink", "work", &spec).replacen("/v1,", "/v1alpha1,", 1)
    }

    fn set(&self, name: &str, is_there: bool) {
        let path = self.0.path().join(name);
        if is_there { fs::write(path, "") } else { fs::remove_file(path) }.unwrap();
    }

    fn runs(&self) -> Vec<u32> {
        let mut ids = Vec::from_iter(
            fs::read_to_string(self.0.path().join("RUNS"))
                .unwrap_or_default()
                .lines()
                .map(|id| id.parse().unwrap()),
        );
        ids.sort_unstable();
        ids
    }

    async fn have_begun(&self, count: usize) {
        until("runs", async || (self.runs().len() >= count).then_some(())).await
    }
}

/// Returns the path of the Job's status.
async fn post(server: &Server, id: u32) -> String {
    let response =
        event(&server.http, &server.url_of("jobsinks", "work"), id, "t").send().await.unwrap();
    assert_eq!(response.status(), 202);
    response.headers()["location"].to_str().unwrap().to_owned()
}

async fn status(server: &Server, path: &str) -> u16 {
    server
        .http
        .get(format!("http://{}{path}", server.address("events")))
        .send()
        .await
        .unwrap()
        .status()
        .as_u16()
}

#[tokio::test]
async fn each_event_runs_once_within_the_bound_and_through_a_kill() {
    let jobs = Jobs::new();
    let mut server = Server::start(&with(&jobs.sink(""), &[("max-concurrency", "2")])).await;
    let first = post(&server, 0).await;
    server.drained().await;
    jobs.set("HOLD_IF", true);
    let mut last = String::new();
    for id in [0, 1, 1, 1, 2, 3, 4] {
        last = post(&server, id).await;
    }
    jobs.have_begun(3).await;
    assert_eq!([status(&server, &first).await, status(&server, &last).await], [200, 202]);
    assert_eq!(server.names("jobs").await.len(), 3);
    server.logs("jobsink/work", r#"job for "2""#).await;
    server.crash_and_restart().await;
    post(&server, 0).await;
    jobs.set("HOLD_IF", false);
    server.drained().await;
    // Only the two runs that the kill cut short are repeated.
    assert_eq!(jobs.runs(), [0, 1, 1, 2, 2, 3, 4]);
    assert_eq!(
        [status(&server, &last).await, status(&server, &format!("{last}9")).await],
        [200, 404]
    );
    server.leat("doctor").await.ok();
}

#[tokio::test]
async fn a_job_that_fails_for_good_is_a_dead_letter_which_a_redrive_runs_again() {
    let jobs = Jobs::new();
    jobs.set("SICK_IF", true);
    let server = Server::start(&jobs.sink("backoffLimit: 1")).await;
    let path = post(&server, 1).await;
    assert_has(
        &server.dead_lettered(1).await[0].to_string(),
        &["2 run(s) failed", "exited with code 1"],
    );
    assert_eq!((status(&server, &path).await, jobs.runs()), (400, vec![1, 1]));
    jobs.set("SICK_IF", false);
    server.leat("dlq redrive jobsink/work").await.ok();
    server.drained().await;
    assert_eq!((status(&server, &path).await, jobs.runs().len()), (200, 3));

    jobs.set("HOLD_IF", true);
    server.reload(&jobs.sink("activeDeadlineSeconds: 1, ttlSecondsAfterFinished: 0")).await;
    server.ready("jobsink/work").await;
    let path = post(&server, 2).await;
    assert_has(&server.dead_lettered(1).await[0].to_string(), &["activeDeadlineSeconds"]);
    until("the Job to go", async || (status(&server, &path).await == 404).then_some(())).await;
}

#[tokio::test]
async fn a_sink_that_is_removed_with_its_trigger_runs_its_backlog_first() {
    let jobs = Jobs::new();
    jobs.set("HOLD_IF", true);
    let feed = trigger("t", "http://job-sink.knative-eventing.svc.cluster.local/default/work", "");
    let server = Server::start(&(broker("") + &jobs.sink("") + &feed)).await;
    server.post(0..30, "t").await;
    jobs.have_begun(8).await;
    server.reload(&broker("")).await;
    server.reload(&(broker("") + &jobs.sink("") + &feed)).await;
    server.ready("jobsink/work").await;
    server.reload(&broker("")).await;
    jobs.set("HOLD_IF", false);
    server.gone("jobsink/work").await;
    assert_eq!(jobs.runs(), Vec::from_iter(0..30));
    until("the Jobs to go", async || server.names("jobs").await.is_empty().then_some(())).await;
}

#[tokio::test]
async fn a_job_by_itself_runs_once() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("done");
    let spec = format!(
        "ttlSecondsAfterFinished: 0, template: {{spec: {{containers: [{{command: [{:?}, --write, {file:?}]}}]}}}}",
        app()
    );
    let mut server = Server::start(&resource("batch", "Job", "once", &spec)).await;
    server.condition("job/once", "Complete", "True").await;
    server.crash_and_restart().await;
    server
        .apply(&resource(
            "batch",
            "Job",
            "bad",
            "template: {spec: {containers: [{command: ['false']}]}}, backoffLimit: 0",
        ))
        .await
        .ok();
    server.diagnosed("BackoffLimitExceeded").await;
    assert_eq!(fs::read_to_string(&file).unwrap(), "written\n");
    server
        .reload(&resource(
            "batch",
            "Job",
            "once",
            &spec.replace("command:", "name: edited, command:"),
        ))
        .await;
    until("the edited Job", async || {
        (fs::read_to_string(&file).unwrap().lines().count() == 2).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_job_that_is_deleted_cannot_start_or_has_lost_its_redrive_holds_nothing_up() {
    let jobs = Jobs::new();
    jobs.set("HOLD_IF", true);
    let mut server = Server::start(&jobs.sink("")).await;
    post(&server, 1).await;
    jobs.have_begun(1).await;
    let pod = until("its Pod", async || server.names("pods").await.pop_first()).await;
    server.leat(&format!("delete pod/{pod}")).await.ok();
    jobs.have_begun(2).await;
    server.leat(&format!("delete job/{}", server.names("jobs").await.first().unwrap())).await.ok();
    assert_has(&server.dead_lettered(1).await[0].to_string(), &["deleted before it had ended"]);
    assert_eq!(jobs.runs(), [1, 1]);

    let _redrive = Process::spawn(&mut server.client_command("dlq redrive jobsink/work"));
    jobs.have_begun(3).await;
    server.crash_and_restart().await;
    // The redrive is taken up again, or else its Job goes.
    jobs.set("HOLD_IF", false);
    until("no Job to be running", async || {
        (!server.leat("get jobs").await.ok().contains("Running")).then_some(())
    })
    .await;

    server
        .reload(
            &jobs
                .sink("activeDeadlineSeconds: 1")
                .replace("env: [", "envFrom: [{secretRef: {name: absent}}], env: ["),
        )
        .await;
    server.ready("jobsink/work").await;
    post(&server, 2).await;
    until("the dead letter", async || {
        server.leat("dlq show -o json").await.ok().contains("could not start within").then_some(())
    })
    .await;
}

/// A process for each event is too much for the fault model's loads, so Jobs have generated faults of their own.
#[tokio::test]
async fn under_generated_faults_each_event_completes_or_is_a_dead_letter_and_none_runs_after_that()
{
    let (jobs, mut random) = (Jobs::new(), fastrand::Rng::with_seed(setting("SEED", 1)));
    let manifests = |round: u32| {
        broker("")
            + &jobs.sink(&format!("backoffLimit: 0, activeDeadlineSeconds: {}", 1000 + round))
    };
    let mut server = Server::start(&manifests(0)).await;
    let (mut paths, mut settled) = (Vec::new(), Vec::new());
    let runs_of = |id: u32| jobs.runs().into_iter().filter(|run| *run == id).count();
    for round in 1..=setting("ROUNDS", 20) as u32 {
        for _ in 0..6 {
            paths.push(post(&server, paths.len() as u32).await);
            let earlier = random.usize(..paths.len());
            post(&server, earlier as u32).await;
            if status(&server, &paths[earlier]).await != 202 {
                settled.push((earlier as u32, runs_of(earlier as u32)));
            }
        }
        match random.u8(..5) {
            0 | 1 => server.crash_and_restart().await,
            2 => server.reload(&manifests(round)).await,
            3 => jobs.set("SICK_IF", !jobs.0.path().join("SICK_IF").exists()),
            _ => {
                server.stop(rustix::process::Signal::TERM).await.ok();
                server.start_again().await;
            }
        }
    }
    server.drained().await;
    let letters = server.dead_letters().await;
    for (path, id) in paths.iter().zip(0..) {
        let is_dead = letters.iter().any(|letter| letter["id"].as_str().unwrap().parse() == Ok(id));
        assert_eq!(
            (status(&server, path).await, runs_of(id) > 0),
            (if is_dead { 400 } else { 200 }, true),
            "{id}"
        );
    }
    assert!(
        !settled.is_empty() && settled.iter().all(|(id, runs)| runs_of(*id) == *runs),
        "{settled:?}"
    );
}
