mod docs;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::fields::{Schedule, Selector};
use crate::*;

const EVENTING: &str = "apiVersion: eventing.knative.dev/v1";

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

fn admit_with(text: &str, defaults: &Defaults, previous: Option<&Object>) -> (Object, Vec<String>) {
    let document = yaml(text);
    let Recognition::Known(kind) = recognise(&document) else { panic!("unknown: {text}") };
    let (object, report) =
        admit(kind, document, &Context { defaults, find: &|_| None, previous, strict: true });
    (
        object,
        report.problems.iter().map(|problem| format!("{:?} {problem}", problem.severity)).collect(),
    )
}

fn problems(text: &str) -> Vec<String> {
    admit_with(text, &Defaults::default(), None).1
}

fn valid(text: &str) -> Object {
    let (object, problems) = admit_with(text, &Defaults::default(), None);
    assert_eq!(problems, [""; 0]);
    object
}

fn trigger(spec: &str) -> String {
    format!(
        "{EVENTING}\nkind: Trigger\nmetadata: {{name: t}}\nspec: {{broker: b, subscriber: {{uri: 'http://x'}}, {spec}}}"
    )
}

#[track_caller]
fn assert_problems(found: Vec<String>, expected: &[&str]) {
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for (found, expected) in found.iter().zip(expected) {
        assert!(found.contains(expected), "{found:?} lacks {expected:?}");
    }
}

#[test]
fn every_problem_is_listed_once_with_its_path() {
    let text = format!(
        "{EVENTING}
kind: Trigger
metadata: {{name: Orders, annotations: {{leat.dev/max-concurency: '3'}}}}
spec:
  brokr: default
  subscriber: {{url: 'http://x'}}
  delivery: {{retry: -1, backoffPolicy: Linear, backoffDelay: 5s}}
  filters: [7, {{any: [{{cesql: 'a ='}}, {{exakt: {{a: b}}}}]}}]"
    );
    assert_problems(
        problems(&text),
        &[
            r#"Error spec.brokr: unknown field; did you mean "broker"?"#,
            r#"spec.delivery.backoffPolicy: unknown value "Linear"; did you mean "linear"?"#,
            "spec.delivery.retry: expected a whole number from 0 to 2147483647, found -1",
            "spec.filters[0]: expected a mapping, found 7",
            r#"spec.filters[1].any[1].exakt: unknown field; did you mean "exact"?"#,
            r#"spec.subscriber.url: unknown field; did you mean "uri"?"#,
            "metadata.name: expected up to 253 of a-z",
            r#"metadata.annotations[leat.dev/max-concurency]: unknown setting; did you mean "leat.dev/max-concurrency"?"#,
            "spec.filters[1].any[0].cesql: is not valid CESQL: expected a value at character 4",
            "spec.delivery.backoffDelay: expected an ISO 8601 duration",
        ],
    );
}

#[test]
fn a_filter_never_turns_into_match_all() {
    for (filters, problem) in [
        ("filters: [{}]", "needs one of exact"),
        ("filters: [{exact: null}]", "needs one of exact"),
        ("filters: [{exact: {}}]", "needs at least one attribute"),
        ("filters: [{prefix: {type: ''}}]", "must not be empty"),
        ("filters: [{not: {all: []}}]", "spec.filters[0].not.all: needs at least one filter"),
        ("filters: [{not: [{cesql: a}]}]", "expected a mapping, found a list"),
        ("filters: [{any: [{not: {all: [{exact: [a]}]}}]}]", "expected a mapping, found a list"),
        ("filters: [{any: [{any: {cesql: a}}]}]", "expected a list, found a mapping"),
        ("filters: [{cesql: ''}]", "not valid CESQL"),
        ("filters: [{cesql: a, exact: {a: b}}]", "several dialects"),
        ("filter: {attributes: {subject: }}", "expected a string, found no value"),
        ("filter: {attributes: {ce-type: a}}", "without \"ce-\""),
        ("filter: {type: a}", "unknown field"),
    ] {
        assert_problems(problems(&trigger(filters)), &[problem]);
    }
}

#[test]
fn scalars_are_read_as_their_field_needs_them_quoted_or_not() {
    let object =
        valid(&trigger("filter: {attributes: {count: 3, paid: true}}, delivery: {retry: '3'}"));
    assert_eq!(object.get("spec.delivery.retry").unwrap(), 3);
    assert_eq!(
        object.get("spec.filter.attributes").unwrap(),
        &json!({"count": "3", "paid": "true"})
    );
}

#[test]
fn documents_are_recognised_skipped_or_refused() {
    for (text, outcome) in [
        ("a: b", "Warning skipped a document that has no kind"),
        ("{apiVersion: apps/v1, kind: StatefulSet}", "Warning kind: skipped"),
        ("{apiVersion: policy/v1beta1, kind: PodDisruptionBudget}", "Warning apiVersion: expected"),
        (
            "{apiVersion: batch/v1, kind: Job, metadata: {generateName: a}}",
            "Warning skipped this Job",
        ),
        (
            "{apiVersion: operators.coreos.com/v1alpha1, kind: Subscription}",
            "Warning kind: skipped",
        ),
        ("{apiVersion: v1, kind: LimitRange}", "Warning kind: skipped"),
        (
            "{apiVersion: sinks.knative.dev/v1alpha1, kind: IntegrationSink}",
            "Error kind: Leat does not support",
        ),
        ("{apiVersion: eventing.knative.dev/v1, kind: Triger}", "did you mean \"Trigger\""),
        ("{apiVersion: eventing.knative.dev/v1, Kind: Trigger}", "Error kind: is required"),
        ("{apiVersion: v1, kind: Configmap}", "did you mean \"ConfigMap\""),
        ("{apiVersion: eventing.knatve.dev/v1, kind: Broker}", "Error apiVersion: expected"),
        ("{apiVersion: eventing.knative.dev/v2, kind: Broker}", "Error apiVersion: expected"),
        ("{apiVersion: sinks.knatve.dev/v1alpha1, kind: IntegrationSink}", "Error kind"),
        ("{kind: Broker}", "Error apiVersion: expected"),
    ] {
        let Recognition::Other(problem) = recognise(&yaml(text)) else { panic!("{text}") };
        assert_problems(vec![format!("{:?} {problem}", problem.severity)], &[outcome]);
    }
}

#[test]
fn a_broker_takes_the_defaults_of_its_namespace_and_keeps_its_config() {
    let config = valid(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: config-br-defaults, namespace: knative-eventing},
          data: {default-br-config: '{clusterDefault: {apiVersion: v1, kind: ConfigMap, name: c, delivery: {retry: 2}},
                 namespaceDefaults: {shop: {delivery: {retry: 7}}}}'}}",
    );
    let defaults = Defaults::new(Backend::usual(), |key| (*key == config.key()).then_some(&config));
    let broker = |namespace| {
        format!("{EVENTING}\nkind: Broker\nmetadata: {{name: b, namespace: {namespace}}}")
    };
    for (namespace, retry) in [("shop", 7), ("other", 2)] {
        let (object, _) = admit_with(&broker(namespace), &defaults, None);
        assert_eq!(object.get("spec.delivery").unwrap(), &json!({"retry": retry}));
        let (again, problems) = admit_with(&broker(namespace), &Defaults::default(), Some(&object));
        assert_eq!((again.text("spec.config.name"), problems.len()), ("c", 0));
        assert_eq!(again.get("spec.delivery.retry").unwrap(), 10);
    }
}

#[test]
fn knative_config_is_checked_and_what_is_ignored_earns_a_warning() {
    let text = "{apiVersion: v1, kind: ConfigMap, metadata: {name: config-br-defaults, namespace: knative-eventing},
        data: {_example: x, other: z, default-br-config: 'clusterDefault: {delivery: {timeout: soon}}'}}";
    assert_problems(
        problems(text),
        &[
            "Error data.default-br-config: clusterDefault.delivery.timeout: expected an ISO",
            "Warning data.other: Leat ignores this key",
        ],
    );
}

#[test]
fn a_backend_cannot_change_in_place() {
    let channel = |extra: &str| {
        format!(
            "{{apiVersion: messaging.knative.dev/v1, kind: Channel, metadata: {{name: c, {extra}}}}}"
        )
    };
    let first = valid(&channel("annotations: {leat.dev/channel: memory}"));
    assert_eq!(first.text("spec.channelTemplate.kind"), "InMemoryChannel");
    let update = |text: String| admit_with(&text, &Defaults::default(), Some(&first)).1;
    assert_problems(update(channel("")), &[]);
    assert_problems(
        update(channel("annotations: {leat.dev/channel: sled}")),
        &["cannot be changed in place"],
    );
}

#[test]
fn a_secret_is_encoded_and_never_quoted_in_a_message() {
    let secret = |content: &str| {
        format!("{{apiVersion: v1, kind: Secret, metadata: {{name: s}}, {content}}}")
    };
    assert_eq!(valid(&secret("stringData: {a: hi}")).text("data.a"), "aGk=");
    for content in ["data: {a: 'hunter2!'}", "stringData: hunter2"] {
        let problems = problems(&secret(content));
        assert!(problems.len() == 1 && !problems[0].contains("hunter2"), "{problems:?}");
    }
}

#[test]
fn an_object_reads_back_from_its_json() {
    let mut object = valid(&trigger("delivery: {retry: 1}"));
    object.status.mark("BrokerReady", ConditionState::failed("BrokerDoesNotExist", "no"));
    object.status.inform("SubscriberReachable", ConditionState::failed("Down", "down"));
    object.status.set("subscriberUri", "http://x");
    object.status.finalize(Some(1), &Status::default(), Timestamp::UNIX_EPOCH);
    assert_eq!(object.status.ready().unwrap().reason, "BrokerDoesNotExist");
    assert_eq!(serde_json::from_value::<Object>(object.to_json()).unwrap(), object);
}

#[test]
fn schedules_follow_knative() {
    // This date is a Wednesday.
    let now: Timestamp = "2026-07-01T10:20:30.5Z".parse().unwrap();
    for (schedule, zone, next) in [
        ("* * * * *", "", "2026-07-01T10:21:00Z"),
        ("*/10 * * * * *", "", "2026-07-01T10:20:40Z"),
        ("* * * * * ?", "", "2026-07-01T10:20:31Z"),
        ("5/20 * * * *", "", "2026-07-01T10:25:00Z"),
        ("@midnight", "Europe/Oslo", "2026-07-01T22:00:00Z"),
        ("CRON_TZ=Asia/Tokyo 0 9 * * *", "", "2026-07-02T00:00:00Z"),
        ("@weekly", "", "2026-07-05T00:00:00Z"),
        ("0 0 15 jul fri", "", "2026-07-03T00:00:00Z"),
        ("0 0 ? * 0", "", "2026-07-05T00:00:00Z"),
    ] {
        let tick = Schedule::parse(schedule, zone).unwrap().after(now).unwrap();
        assert_eq!(tick.to_string(), next, "{schedule}");
    }
    for (schedule, zone, field) in [
        ("@every 5s", "", "schedule"),
        ("* * * *", "", "schedule"),
        ("* * * * * * *", "", "schedule"),
        ("@daily", "Mars", "timezone"),
    ] {
        assert_eq!(Schedule::parse(schedule, zone).unwrap_err().0, field, "{schedule}");
    }
}

#[test]
fn selectors_read_as_kubectl_writes_them() {
    let labels =
        [("app", "shop"), ("tier", "web")].map(|(k, v)| (k.to_owned(), v.to_owned())).into();
    for (text, matches) in [
        ("", true),
        ("app=shop,tier==web", true),
        ("app!=shop", false),
        ("other!=x,!old,app", true),
        ("tier in (db, web),app notin (x)", true),
        ("tier in (db)", false),
    ] {
        assert_eq!(text.parse::<Selector>().unwrap().matches(&labels), matches, "{text}");
    }
    assert!("app in web".parse::<Selector>().is_err());
}

fn service(metadata: &str, template: &str, container: &str, rest: &str) -> String {
    format!(
        "{{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {{name: s, {metadata}}}, \
         spec: {{template: {{metadata: {{{template}}}, spec: {{containers: [{{{container}}}]}}}}, {rest}}}}}"
    )
}

#[test]
fn a_service_gets_knatives_defaults() {
    let spec = valid(&service("", "", "image: a", "")).get("spec").cloned();
    let container = json!({
        "image": "a", "name": "user-container", "resources": {},
        "readinessProbe": {"successThreshold": 1, "tcpSocket": {"port": 0}},
    });
    let revision =
        json!({"containerConcurrency": 0, "timeoutSeconds": 300, "containers": [container]});
    let traffic = json!([{"latestRevision": true, "percent": 100}]);
    assert_eq!(
        spec,
        Some(json!({"template": {"metadata": {}, "spec": revision}, "traffic": traffic}))
    );
}

#[test]
fn what_a_service_cannot_have_is_refused_by_name() {
    let scaling = |text: &str| format!("annotations: {{autoscaling.knative.dev/{text}}}");
    for (metadata, template, container, rest, expected) in [
        (&*scaling("min-scale: 1"), "", "image: a", "", "belongs under spec.template"),
        ("", &*scaling("window: 5s"), "image: a", "", "window]: expected a duration from 6s"),
        ("", &*scaling("class: hpa.autoscaling.knative.dev"), "image: a", "", "the only class"),
        (
            "",
            &*scaling("initialScale: 0"),
            "image: a",
            "",
            "initialScale]: expected a number from 1",
        ),
        ("", "name: other-1", "image: a", "", "must start with \"s-\""),
        ("", "", "name: a", "", "needs an image, or a command"),
        ("", "", "image: a}, {image: b", "", "must declare a port"),
        ("", "", "image: a, ports: [{}]}, {command: [b]", "", "or for none"),
        ("", "", "image: --privileged", "", "image: expected the name"),
        ("", "", "image: a, lifecycle: {preStop: {}}", "", "preStop: needs one of"),
        ("", "", "image: a, env: [{name: PORT, value: 1}]", "", "PORT is set by Leat"),
        ("", "", "image: a, ports: [{containerPort: 8012}]", "", "is reserved"),
        ("", "", "command: [a], resources: {limits: {cpu: 1}}", "", "limits.cpu: applies only"),
        ("", "", "image: a, volumeMounts: [{name: v, mountPath: /v}]", "", "no volume \"v\""),
        ("", "", "image: a", "traffic: [{percent: 60}]", "sum to 60, want 100"),
        ("", "", "image: a", "traffic: [{percent: 100, configurationName: c}]", "is for a Route"),
        ("", "", "image: a", "traffic: [{percent: 100, tag: a}, {tag: a}]", "given twice"),
    ] {
        assert_problems(problems(&service(metadata, template, container, rest)), &[expected]);
    }
    let named = |image: &str| service("", "name: s-1", &format!("image: {image}"), "");
    let changed = admit_with(&named("b"), &Defaults::default(), Some(&valid(&named("a"))));
    assert_problems(changed.1, &["must change along with spec.template.spec.containers[0].image"]);
}

#[test]
fn annotations_override_config_autoscaler_and_concurrency_caps_the_target() {
    let config = valid(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: config-autoscaler, namespace: knative-serving}, data: \
         {stable-window: 2m, container-concurrency-target-percentage: 0.5, min-scale: 1, _example: x}}",
    );
    let read = |annotations: &[(&str, &str)], limit| {
        let prefixed = annotations
            .iter()
            .map(|(name, value)| (format!("autoscaling.knative.dev/{name}"), value.to_string()));
        let read = serving_config::Autoscaling::of(
            &prefixed.collect(),
            limit,
            Some(&config),
            &FieldPath::default(),
            &mut Report::default(),
        );
        (read.target * read.utilization, read.window, read.min)
    };
    assert_eq!(read(&[], 0), (50.0, 120, 1));
    assert_eq!(read(&[("target", "80"), ("minScale", "0"), ("window", "1m30s")], 10), (5.0, 90, 0));
    assert_eq!(read(&[("metric", "rps")], 10), (140.0, 120, 1));
}

#[test]
fn what_earlier_releases_stored_is_still_admitted() {
    let order = "annotations: {kafka.eventing.knative.dev/delivery.order: 'true'}";
    let zero = "metadata: {annotations: {autoscaling.knative.dev/initial-scale: '0'}}";
    for text in [
        format!("{{apiVersion: flows.knative.dev/v1, kind: Sequence, metadata: {{name: s, {order}}}, spec: {{steps: [{{uri: 'http://x'}}]}}}}"),
        format!("{{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {{name: s}}, spec: {{template: {{{zero}, spec: {{containers: [{{image: i}}]}}}}}}}}"),
        "{apiVersion: sources.knative.dev/v1, kind: PingSource, metadata: {name: p}, spec: {timezone: Gone/Zone, sink: {uri: 'http://x'}}}".into(),
    ] {
        let stored = std::sync::Arc::new(admit_with(&text, &Defaults::default(), None).0);
        assert_eq!(Admitted::read(&stored).unwrap().object(), &stored);
    }
}

#[test]
fn a_setting_with_a_mistyped_prefix_draws_a_warning() {
    for name in ["Leat.dev/paused", "leat.io/paused"] {
        let text = format!(
            "{{apiVersion: eventing.knative.dev/v1, kind: Trigger, metadata: {{name: t, annotations: {{{name}: 'true'}}}}, spec: {{subscriber: {{uri: 'http://x'}}}}}}"
        );
        let report = admit_with(&text, &Defaults::default(), None).1;
        assert!(format!("{report:?}").contains("did you mean \\\"leat.dev/paused"), "{report:?}");
    }
}
