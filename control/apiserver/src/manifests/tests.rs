use serde_json::json;

use super::*;

const BROKER: &str =
    "apiVersion: eventing.knative.dev/v1\nkind: Broker\nmetadata:\n  name: default\n";

fn load(text: &str) -> (Manifests, HashMap<Key, Admitted>) {
    let mut manifests = Manifests::default();
    manifests.add("m.yaml", text);
    let addresses = Addresses {
        oidc_issuers: Vec::new(),
        cluster: None,
        plain_listen: None,
        listen: "127.0.0.1:1".parse().unwrap(),
        servers: Default::default(),
        external_url: None,
        overrides: vec![],
    };
    let objects = manifests.check(&addresses);
    (manifests, objects)
}

fn data_of(text: &str) -> Value {
    let (manifests, objects) = load(text);
    assert_eq!(manifests.diagnostics.to_string(), "");
    objects.values().next().unwrap().get("data").unwrap().clone()
}

#[test]
fn problems_come_with_their_lines_in_order() {
    let text = format!(
        "{BROKER}---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: t
spec:
  broker: default
  serviceAccountName: x
  filters:
    - exact:
        type: ''
---
{BROKER}"
    );
    let shown = load(&text).0.diagnostics.to_string();
    let expected = [
        "m.yaml:10: error: Trigger default/t: spec.subscriber: needs a ref or a uri",
        "m.yaml:12: warning: Trigger default/t: spec.serviceAccountName: means nothing",
        "m.yaml:15: error: Trigger default/t: spec.filters[0].exact.type: must not be empty",
        "m.yaml:20: error: Broker default/default: metadata.name: is also declared at m.yaml:1;",
    ];
    assert_eq!(shown.lines().count(), expected.len(), "{shown}");
    assert!(shown.lines().zip(expected).all(|(line, start)| line.starts_with(start)), "{shown}");
}

#[test]
fn scalars_keep_their_spelling() {
    let text = "\u{feff}# é\r\n---\r\n---\r\napiVersion: v1\r\nkind: ConfigMap\r\nmetadata: {name: 7}\r\n\
        data: {a: 1.10, b: 007, c: True, d: no, e: &x 0x1F, f: *x, g: 1e3, 8: 2024-01-02, i: .inf, j: 123456789012345678901234567890, k: 1_000}\r\n";
    let expected = json!({"a": "1.10", "b": "007", "c": "True", "d": "no", "e": "0x1F", "f": "0x1F", "g": "1e3",
        "8": "2024-01-02", "i": ".inf", "j": "123456789012345678901234567890", "k": "1_000"});
    assert_eq!(data_of(text), expected);
}

#[test]
fn json_lists_and_merge_keys_are_read() {
    let json = "{\n\t\"kind\": \"List\",\n\t\"items\": [{\"apiVersion\":\"v1\",\"kind\":\"ConfigMap\",\n\
        \t\t\"metadata\":{\"name\":\"a\"},\"data\":{\"a\":\"\\ud83d\\ude00 \\/\"}}]\n}";
    assert_eq!(data_of(json), json!({"a": "😀 /"}));
    let merged = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a, labels: &l {a: 1.0}}\ndata: {<<: *l, b: c}";
    assert_eq!(data_of(merged), json!({"a": "1.0", "b": "c"}));
}

#[test]
fn bad_yaml_is_refused_with_its_line() {
    for (text, line) in [("a: 1\nb: [\n", 3), ("kind: A\nkind: B", 2), ("a:\n\tb: 1", 2)] {
        let diagnostics = load(text).0.diagnostics;
        assert!(
            diagnostics.has_errors()
                && diagnostics.sorted()[0].line.is_some_and(|l| l.abs_diff(line) <= 1),
            "{diagnostics}"
        );
    }
}

#[test]
fn bombs_are_refused() {
    let aliases: String =
        (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    for text in [format!("a0: &a0 x\n{aliases}"), "[".repeat(100_000)] {
        assert!(load(&text).0.diagnostics.has_errors());
    }
}

#[test]
fn thousands_of_documents_fit_one_file() {
    let text: String = (0..1500)
        .map(|n| format!("---\n{}", BROKER.replace("default", &format!("b{n}"))))
        .collect();
    assert_eq!(load(&text).1.len(), 1500);
}

#[test]
fn a_no_break_space_is_named() {
    let mut manifests = Manifests::default();
    manifests.add("a.yaml", "kind: Broker\nmetadata:\n  name:\u{a0}a\n  namespace: b\n");
    assert!(manifests.diagnostics.to_string().contains("U+00A0"), "{}", manifests.diagnostics);
}
