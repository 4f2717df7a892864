use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn a_backup_under_load_has_every_event_that_was_accepted_before_it() {
    let (sink, _answer) = switchable(400);
    let paused = with(&trigger("waiting", &sink.at("/ok/waiting"), ""), &[("paused", "true")]);
    let kept = format!(
        "channel: {{apiVersion: messaging.knative.dev/v1, kind: Channel, name: onward}}, subscriber: {{uri: '{}'}}",
        sink.at("/ok/hop")
    );
    let manifests = [
        broker(""),
        resource("messaging.knative.dev", "Channel", "onward", ""),
        with(&resource("messaging.knative.dev", "Subscription", "s", &kept), &[("paused", "true")]),
        routing("hop", ("default", "t"), &to("Channel", "onward")),
        routing("refusing", ("default", "bad"), &format!("{{uri: '{}'}}", sink.at("/"))),
    ];
    let mut server = Server::start(&manifests.concat()).await;
    server.post([9000], "bad").await;
    server.dead_lettered(1).await;
    server.apply(&paused).await.ok();
    server.ready("trigger/waiting").await;
    server.post_batch(10_000..11_000, "t").await;
    server.post_during(async { drop(server.leat("backup copy.tar.gz").await.ok()) }).await;
    assert_eq!(server.path("copy.tar.gz").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!server.path("leat-data/backup.partial").exists());
    assert_has(
        &server.leat("backup x --kubeconfig leat-data/kubeconfig-read-only").await.refused(),
        &["read"],
    );

    assert_has(&server.leat("restore copy.tar.gz").await.refused(), &["a Leat is using it"]);
    server.stop(Signal::KILL).await;
    assert_has(&server.leat("restore copy.tar.gz").await.refused(), &["not empty"]);
    std::fs::remove_dir_all(server.path("leat-data")).unwrap();
    let whole = std::fs::read(server.path("copy.tar.gz")).unwrap();
    let (mut flipped, length) = (whole.clone(), whole.len());
    flipped[length - 6] ^= 1;
    for damaged in
        [&whole[..length / 2], &whole[..length - 1], &flipped, b"text", &gzip(&[0; 1024])]
    {
        std::fs::write(server.path("damaged"), damaged).unwrap();
        assert_has(&server.leat("restore damaged").await.refused(), &["no backup of Leat"]);
        assert_eq!(server.path("leat-data").read_dir().unwrap().count(), 0);
    }
    let said = server.leat("restore copy.tar.gz").await.ok();
    assert!(said.contains("1 dead letter(s)") && !said.contains("problem"), "{said}");

    server.start_again().await;
    server.leat("resume waiting").await.ok();
    server.leat("resume subscription/s").await.ok();
    server.drained().await;
    let waiting = sink.numbers("/ok/waiting");
    assert_eq!((waiting.range(10_000..).count(), &sink.numbers("/ok/hop")), (1000, &waiting));
    assert_eq!((server.dead_ids("").await, sink.received("/").len()), (vec![9000], 1));
    assert_eq!(server.metric("losses", &[]).await, 0.0);
}
