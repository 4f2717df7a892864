use std::sync::Arc;

use leat_event::{Draft, Event, Value, json};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value as Json, json};

use super::like::Pattern;
use super::{ErrorKind, Expression};

fn event() -> Event {
    let mut draft = Draft::new("1", "/s", "t").unwrap();
    draft.text("subject", "héllo").unwrap();
    draft.finish().unwrap()
}

fn run(source: &str, event: &Event) -> (Json, Option<ErrorKind>) {
    let as_json = |value| match value {
        Value::String(text) => json!(text),
        Value::Boolean(flag) => json!(flag),
        Value::Integer(number) => json!(number),
    };
    match Expression::parse(source) {
        Err(error) => (json!(false), Some(error.kind)),
        Ok(expression) => match expression.evaluate(event) {
            Ok(value) => (as_json(value), None),
            Err(fault) => (as_json(fault.value), Some(fault.kind)),
        },
    }
}

#[test]
fn corners_that_the_conformance_kit_leaves_out() {
    for (source, value, error) in [
        ("2-1", json!(1), None),
        ("10 - 2 - 3", json!(5), None),
        ("-2147483648 % -1", json!(0), None),
        ("2147483647 + 1", json!(0), Some(ErrorKind::Math)),
        ("-2147483648 / -1", json!(0), Some(ErrorKind::Math)),
        ("2147483648", json!(false), Some(ErrorKind::Parse)),
        ("'it''s'", json!("it's"), None),
        ("RIGHT(subject, 4)", json!("éllo"), None),
        ("subject LIKE 'h_llo'", json!(true), None),
        ("SUBSTRING(subject, -2147483648)", json!(""), Some(ErrorKind::FunctionEvaluation)),
        ("FALSE AND FALSE OR TRUE", json!(false), None),
        ("TRUE XOR TRUE OR missing", json!(false), None),
        ("type == 't'", json!(false), Some(ErrorKind::Parse)),
        ("type IN ()", json!(false), Some(ErrorKind::Parse)),
    ] {
        assert_eq!(run(source, &event()), (value, error), "{source}");
    }
}

#[test]
fn mixed_operators_are_noticed() {
    let mixes = |source| Expression::parse(source).unwrap().mixes_operators();
    assert!(mixes("a AND b OR c"));
    assert!(!mixes("(a AND b) OR c OR d"));
}

#[test]
fn depth_is_bounded_but_long_lists_are_fine() {
    for deep in [
        "(".repeat(5000),
        "NOT ".repeat(3000) + "a",
        "1+".repeat(5000) + "1",
        "a IN (".repeat(2000),
        "a".to_owned() + &" LIKE ''".repeat(1000),
    ] {
        assert!(Expression::parse(&deep).unwrap_err().to_string().contains("64 levels"));
    }
    assert_eq!(run(&("id = 'x' OR ".repeat(1000) + "TRUE"), &event()), (json!(true), None));
}

#[test]
fn like_and_concat_cannot_be_made_to_explode() {
    assert!(!Pattern::new(&("%a_".repeat(200) + "%b%")).matches(&"a".repeat(20_000)));
    let nested =
        (0..25).fold("subject".to_owned(), |inner, _| format!("CONCAT_WS({inner},1,1,1,1)"));
    assert_eq!(run(&nested, &event()).1, Some(ErrorKind::FunctionEvaluation));
}

fn backtracking_like(pattern: &[char], text: &[char]) -> bool {
    match (pattern, text) {
        ([], _) => text.is_empty(),
        (['%', rest @ ..], _) => (0..=text.len()).any(|n| backtracking_like(rest, &text[n..])),
        ([p, rest @ ..], [t, more @ ..]) => (*p == '_' || p == t) && backtracking_like(rest, more),
        _ => false,
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 3000, ..ProptestConfig::default()
    })]

    #[test]
    fn like_agrees_with_backtracking(pattern in "[aé%_]{0,7}", text in "[aé]{0,7}") {
        let chars = |text: &str| text.chars().collect::<Vec<_>>();
        let expected = backtracking_like(&chars(&pattern), &chars(&text));
        prop_assert_eq!(Pattern::new(&pattern).matches(&text), expected);
    }
}

#[test]
#[ignore = "needs CESQL_TCK_DIR: the cesql/cesql_tck folder of cloudevents/spec"]
fn conformance_kit() {
    #[derive(serde::Deserialize)]
    struct Suite {
        tests: Vec<Case>,
    }
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Case {
        expression: String,
        result: Option<Json>,
        error: Option<String>,
        event: Option<Json>,
        #[serde(default)]
        event_overrides: serde_json::Map<String, Json>,
    }
    let mut passed = 0;
    for entry in std::fs::read_dir(std::env::var("CESQL_TCK_DIR").unwrap()).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "yaml") {
            continue;
        }
        let suite: Suite = serde_saphyr::from_slice(&std::fs::read(path).unwrap()).unwrap();
        for case in suite.tests {
            let plain = json!({"specversion": "1.0", "id": "1", "source": "/s", "type": "t"});
            let mut event = case.event.unwrap_or(plain);
            event.as_object_mut().unwrap().extend(case.event_overrides);
            let event = json::decode(event.to_string().as_bytes()).unwrap();
            let (value, error) = run(&case.expression, &event);
            let error = error.map(|kind| format!("{kind:?}").to_lowercase());
            assert_eq!(error, case.error.map(|kind| kind.to_lowercase()), "{}", case.expression);
            if let Some(expected) = case.result {
                assert_eq!(value, expected, "{}", case.expression);
            }
            passed += 1;
        }
    }
    assert_eq!(passed, 275);
}

fn any_expression() -> impl Strategy<Value = String> {
    let one_of = |words: &'static str| prop::sample::select(words.split(' ').collect::<Vec<_>>());
    let leaf = one_of("0 1 -1 2147483647 -2147483648 99999999999 '' 'é%_' '\\'' \"-7\" 'true' TRUE false type id subject missing").prop_map(String::from);
    leaf.prop_recursive(4, 24, 3, move |inner| {
        let functions =
            "LENGTH CONCAT CONCAT_WS LOWER UPPER TRIM LEFT RIGHT SUBSTRING ABS INT BOOL STRING";
        prop_oneof![
            (inner.clone(), one_of("+ - * / % = != <> < <= > >= AND OR XOR"), inner.clone())
                .prop_map(|(a, op, b)| format!("({a} {op} {b})")),
            (one_of("NOT - EXISTS"), inner.clone()).prop_map(|(op, a)| format!("{op} {a}")),
            (inner.clone(), "[é%_\\\\]{0,4}")
                .prop_map(|(a, pattern)| format!("{a} NOT LIKE '{pattern}'")),
            (inner.clone(), inner.clone()).prop_map(|(a, b)| format!("{a} IN ({b}, {a})")),
            (one_of(functions), prop::collection::vec(inner, 0..4))
                .prop_map(|(name, all)| format!("{name}({})", all.join(","))),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_expression_panics_and_the_index_agrees_on_each(source in any_expression(), cut in any::<prop::sample::Index>(), stray in any::<char>()) {
        let mut damaged: Vec<char> = source.chars().collect();
        let position = cut.index(damaged.len());
        damaged[position] = stray;
        for source in [source, damaged[..position].iter().collect(), damaged.iter().collect()] {
            let Ok(expression) = Expression::parse(&source) else { continue };
            let (filter, event, mut positions) = (Arc::new(crate::Filter::Cesql(expression)), event(), Vec::new());
            crate::Index::new(vec![filter.clone()]).matches(&event, &mut positions);
            prop_assert_eq!(positions.is_empty(), filter.explain(&event).is_some());
        }
    }
}
