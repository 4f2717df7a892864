use std::collections::HashMap;
use std::time::Duration;

use leat_resources::kinds::{BROKER, TRIGGER};
use leat_resources::{Admitted, Backend, Context, Defaults, Key, Recognition, recognise};

use super::*;

const WORLD: &str = "
{apiVersion: eventing.knative.dev/v1, kind: Broker, metadata: {name: b},
 spec: {delivery: {retry: 7, timeout: PT3S, deadLetterSink: {uri: 'http://dead/'}}}}
---
{apiVersion: messaging.knative.dev/v1, kind: InMemoryChannel, metadata: {name: c}}
---
{apiVersion: flows.knative.dev/v1, kind: Sequence, metadata: {name: s}, spec: {steps: [{uri: 'http://x'}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: outside},
 spec: {type: ExternalName, externalName: example.test, ports: [{port: 81}, {port: 443}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: two}, spec: {ports: [{port: 80}, {port: 81}, {port: 82}]}}
";

fn admitted(yaml: &str) -> (Key, Admitted) {
    let document = serde_saphyr::from_str(yaml).unwrap();
    let Recognition::Known(kind) = recognise(&document) else { panic!("unknown: {yaml}") };
    let defaults = &Defaults::default();
    let context = Context { defaults, find: &|_| None, previous: None, strict: true };
    let (object, report) = Admitted::new(kind, document, &context);
    let object = object.unwrap_or_else(|| panic!("{report:?}"));
    (object.key(), object)
}

fn plan(trigger_spec: &str) -> SubscriptionPlan {
    let trigger = format!(
        "{{apiVersion: eventing.knative.dev/v1, kind: Trigger, metadata: {{name: t}}, spec: {{broker: b, {trigger_spec}}}}}"
    );
    let addresses = Addresses {
        oidc_issuers: Vec::new(),
        cluster: None,
        plain_listen: None,
        listen: "0.0.0.0:8080".parse().unwrap(),
        servers: Default::default(),
        external_url: Some("https://events.test/in/".parse().unwrap()),
        overrides: [
            "mapped=http://any:1/base/",
            "mapped.shop=http://shop:2",
            "two=http://a",
            "two:81=http://b",
        ]
        .map(|o| o.parse().unwrap())
        .into(),
    };
    let world: HashMap<_, _> =
        format!("{WORLD}---\n{trigger}").split("---").map(admitted).collect();
    let trigger = &world[&Key::new(&TRIGGER, "default", "t")];
    SubscriptionPlan::of(trigger, Resolver { lookup: &world, addresses: &addresses })
}

#[test]
fn destinations_resolve() {
    let service = |name: &str| format!("ref: {{apiVersion: v1, kind: Service, name: {name}}}");
    let broker = "ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: b}";
    for (destination, expected) in [
        (service("plain"), "http://plain.default.svc.cluster.local/"),
        (service("plain") + ", uri: /x?y=1", "http://plain.default.svc.cluster.local/x?y=1"),
        (service("outside") + ", uri: hook", "http://example.test:81/hook"),
        ("uri: 'http://outside.default.svc:80/x'".into(), "http://example.test/x"),
        ("uri: 'http://outside.default.svc:82'".into(), "http://example.test:82/"),
        ("uri: 'https://outside.default.svc'".into(), "https://example.test/"),
        (service("two"), "http://a/"),
        ("uri: 'http://two.default.svc:80'".into(), "http://a/"),
        ("uri: 'http://two.default.svc:81/x'".into(), "http://b/x"),
        (
            "uri: 'http://two.default.svc:82'".into(),
            "--resolve gives an address only to port 80 of Service default/two; add --resolve two.default:82=URL",
        ),
        (service("mapped") + ", uri: hook", "http://any:1/base/hook"),
        (service("mapped, namespace: shop"), "http://shop:2/"),
        (
            "ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: mapped}".into(),
            "http://any:1/base/",
        ),
        ("uri: 'http://mapped.other.svc/x'".into(), "http://any:1/base/x"),
        ("uri: 'http://user:secret@host/x'".into(), "http://host/x"),
        (broker.into(), "internal https://events.test/in/default/b"),
        (
            "uri: 'http://localhost:8080/default/b/'".into(),
            "internal https://events.test/in/default/b",
        ),
        (
            "uri: 'http://broker-ingress.knative-eventing.svc.cluster.local/default/b'".into(),
            "internal https://events.test/in/default/b",
        ),
        (
            "uri: 'http://c-kn-channel.default.svc.cluster.local'".into(),
            "internal https://events.test/in/inmemorychannels/default/c",
        ),
        (
            "ref: {apiVersion: flows.knative.dev/v1, kind: Sequence, name: s}".into(),
            "internal https://events.test/in/sledchannels/default/s-kn-sequence-0",
        ),
        (
            "uri: 'http://127.0.0.1:8080/default/none'".into(),
            "Broker default/none does not exist; events wait until it does",
        ),
        (
            "ref: {apiVersion: eventing.knative.dev/v1, kind: Trigger, name: t}".into(),
            "Trigger default/t has no address to send to",
        ),
    ] {
        let found = match plan(&format!("subscriber: {{{destination}}}")).subscriber {
            Ok(address @ Address::Internal { .. }) => format!("internal {}", address.shown()),
            Ok(address) => address.shown(),
            Err(why) => why.to_string(),
        };
        assert_eq!(found, expected, "{destination}");
    }
}

#[test]
fn a_trigger_replaces_its_brokers_delivery_but_keeps_the_dead_letter_sink() {
    for (delivery, retry, timeout, sink) in [
        ("{}", 7, 3, "http://dead/"),
        ("{backoffDelay: PT1S}", 7, 600, "http://dead/"),
        ("{deadLetterSink: {uri: 'http://own/'}}", 0, 600, "http://own/"),
        ("{retry: 2, deadLetterSink: {uri: 'http://own/'}}", 2, 600, "http://own/"),
    ] {
        let plan = plan(&format!("subscriber: {{uri: 'http://x'}}, delivery: {delivery}"));
        assert_eq!((plan.policy.retry, plan.policy.timeout), (retry, Duration::from_secs(timeout)));
        assert_eq!(plan.dead_letter_sink.unwrap().unwrap().shown(), sink);
        assert!(
            matches!(plan.reply, Some(Ok(Address::Internal { endpoint, .. })) if endpoint.kind == &BROKER)
        );
    }
}

#[test]
fn every_backend_has_a_plan() {
    let planned: Vec<_> = backends::ALL.iter().map(|plan| plan.backend()).collect();
    assert_eq!(planned, Vec::from_iter(Backend::all()));
}
