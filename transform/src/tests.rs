use std::path::Path;

use leat_event::{Event, json};
use serde_json::Value;

use crate::{Expression, Plain};

fn evaluate(source: &str, input: &str) -> Result<Option<String>, String> {
    let (result, document) =
        Expression::parse(source)?.ok_or("empty")?.evaluate(input.to_owned())?;
    (!result.is_undefined()).then(|| document.write(&result)).transpose()
}

fn transform(source: &str, plain: Plain) -> Result<Vec<Event>, String> {
    let event =
        br#"{"specversion":"1.0","id":"1","source":"/s","type":"t","data":{"items":[1,2]}}"#;
    Expression::parse(source)?.unwrap().transform(&json::decode(event).unwrap().with_ttl(7), plain)
}

#[test]
fn a_number_that_is_passed_through_keeps_its_digits() {
    let input = r#"{"a":1234567890123456789,"b":1234567890123456790,"price":10.50,"one":1.0,
        "wide":0.1234567890123456789012,"huge":1e999,"inner":{"n":5.00,"id":-98765432109876543210987}}"#;
    for (source, expected) in [
        (
            "[a, b, price, wide, huge]",
            "[1234567890123456789,1234567890123456790,10.50,0.1234567890123456789012,1e999]",
        ),
        ("{'moved': inner}", r#"{"moved":{"n":5.00,"id":-98765432109876543210987}}"#),
        ("$merge([inner, {'n': $count(a)}])", r#"{"n":1,"id":-98765432109876543210987}"#),
        (
            "['#' & a & '/' & b, $string(b), b.$string(), b ~> $string]",
            r##"["#1234567890123456789/1234567890123456790","1234567890123456790","1234567890123456790","1234567890123456790"]"##,
        ),
        ("$string({'id': b})", r#""{\"id\":1234567890123456790}""#),
        (
            "[a = b, a = 1234567890123456790, b = 1234567890123456790, price * 2]",
            "[false,false,true,21]",
        ),
    ] {
        assert_eq!(evaluate(source, input).unwrap().unwrap(), expected, "{source}");
    }
    assert_eq!(
        evaluate("$map([a, 1], $string)", input).unwrap().unwrap(),
        r#"["1234567890123456789","1"]"#
    );
    assert_eq!(jsonata_core::evaluator::live_lambda_count(), 0);
    let ids = Vec::from_iter((0..20_000_u64).map(|number| (1 << 62) + number));
    let input =
        serde_json::json!(Vec::from_iter(ids.iter().map(|id| serde_json::json!({"id": id}))));
    assert_eq!(
        evaluate("id", &input.to_string()).unwrap().unwrap(),
        serde_json::json!(ids).to_string()
    );
}

#[test]
fn numbers_that_share_a_double_stay_apart() {
    let input = r#"{"a":1234567890123456789,"b":1234567890123456790,"c":-1234567890123456790,"d":0.1,
        "e":0.10000000000000001,"f":1.0000000000000000001,"g":0.99999999999999999999,"h":10.000000000000000000}"#;
    for (source, expected) in [
        (
            "[a, b, c].($ = 1234567890123456789 ? 1 : $ = 1234567890123456790 ? 2 : $ = -1234567890123456790)",
            "[1,2,true]",
        ),
        (
            "['1234567890123456789', 1234567890123456790]",
            r#"["1234567890123456789",1234567890123456790]"#,
        ),
        ("[d, e, f, g]", "[0.1,0.10000000000000001,1.0000000000000000001,0.99999999999999999999]"),
        ("[$floor(f), $floor(g), h = 10, d = 0.1]", "[1,0,true,true]"),
    ] {
        assert_eq!(evaluate(source, input).unwrap().unwrap(), expected, "{source}");
    }
}

#[test]
fn a_long_array_is_made_distinct_within_the_budget() {
    let numbers = serde_json::json!({"all": Vec::from_iter((0..200_000).map(|number| number / 2))});
    assert_eq!(
        evaluate("$count($distinct(all))", &numbers.to_string()).unwrap().unwrap(),
        "100000"
    );
    let objects = "$distinct([1..200].($ % 2 = 0 ? {'a': 1, 'b': [$ % 4]} : {'b': [0], 'a': 1}))";
    assert_eq!(evaluate(objects, "{}").unwrap().unwrap(), r#"[{"b":[0],"a":1},{"a":1,"b":[2]}]"#);
}

#[test]
fn a_regular_expression_has_no_look_around() {
    assert!(evaluate("$contains('ab', /a(?=b)/)", "{}").is_err());
}

#[test]
fn an_evaluation_ends_when_its_time_or_memory_is_spent() {
    for (source, cause) in [
        ("($f := function($n){ $f($n + 1) }; $f(0))", "takes over"),
        ("($f := function($n){ 1 + $f($n + 1) }; $f(0))", "Stack overflow"),
        ("$reduce([1..60], function($text, $n){ $text & $text }, 'x')", "memory"),
        ("[1..100000].{'a': [1..100000]}", "memory"),
        ("[1..9000000]", "sequence"),
        ("$pad('', n)", "memory"),
        ("$map([n], $pad('', ?))", "memory"),
        ("$eval('$pad(\"\", n)')", "memory"),
        ("($s := $pad('', 100000); $join([1..100000].$s))", "memory"),
        ("($s := $pad('', 100000); $s ~> $replace(' ', $s))", "memory"),
        ("$string($reduce([1..60], function($all, $n){ {'a': $all, 'b': $all} }, 1))", "memory"),
        ("$reduce([1..60], function($all, $n){ {'a': $all, 'b': $all} }, 1)", "memory"),
    ] {
        let error = evaluate(source, r#"{"n":1e12}"#).unwrap_err();
        assert!(error.contains(cause), "{source}: {error}");
    }
    assert!(
        evaluate("$", &("[".repeat(100_000) + &"]".repeat(100_000)))
            .unwrap_err()
            .contains("levels")
    );
    assert!(Expression::parse(&"(".repeat(30_000)).is_err());
}

#[test]
fn a_result_is_events_data_or_nothing() {
    let each =
        "data.items.{'specversion': '1.0', 'id': $$.id & '-' & $, 'source': '/t', 'type': 'item'}";
    let events = transform(each, Plain::IsRefused).unwrap();
    assert_eq!(
        Vec::from_iter(events.iter().map(|event| (event.id().into_owned(), event.ttl()))),
        [("1-1".into(), 7), ("1-2".into(), 7)]
    );
    let plain = transform("{'n': $count(data.items)}", Plain::IsData).unwrap().remove(0);
    assert_eq!((&*plain.id(), &plain.data().unwrap()[..]), ("1", &br#"{"n":2}"#[..]));
    for dropping in ["type = 'other' ? $", "[]"] {
        assert_eq!(transform(dropping, Plain::IsRefused), Ok(Vec::new()));
    }
    for (source, cause) in [
        ("{'n': 1}", "specversion"),
        ("null", "undefined"),
        ("{'specversion': '1.0'}", "id"),
        ("$error('no stock')", "no stock"),
    ] {
        assert!(transform(source, Plain::IsRefused).unwrap_err().contains(cause), "{source}");
    }
}

#[test]
fn comment_lines_and_unknown_functions_are_recognised() {
    assert!(Expression::parse("# only this\n").unwrap().is_none());
    let expression =
        Expression::parse("# a\n($f := function($g){ $g() }; $f($indexOf(id)) & $now())");
    assert_eq!(expression.unwrap().unwrap().unknown_functions(), ["indexOf"]);
}

/// The cases that pass Leat's budget, that need an evaluation without any input, or that expect an
/// error where Leat has none.
const KNOWN_DIFFERENCES: [&str; 12] = [
    "function-string/case021.json",
    "range-operator/case021.json",
    "range-operator/case024.json",
    "flattening/large.json",
    "descendent-operator/case016.json",
    "transform/case022.json",
    "encoding/case001.json",
    "encoding/case003.json",
    "function-trim/case002.json",
    "function-string/case022.json",
    "function-eval/case006.json",
    "tail-recursion/case002.json",
];

#[test]
#[ignore = "needs JSONATA_SUITE_DIR, the test/test-suite folder of jsonata-js/jsonata"]
fn jsonatas_own_test_suite() {
    let folder = std::env::var("JSONATA_SUITE_DIR").unwrap();
    let read = |path: &Path| std::fs::read_to_string(path).unwrap();
    let entries =
        |path: &Path| Vec::from_iter(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let files =
        entries(&Path::new(&folder).join("groups")).into_iter().flat_map(|group| entries(&group));
    let (mut passed, mut failed) = (0, Vec::new());
    for file in files.filter(|file| file.extension().unwrap() == "json") {
        // A few cases hold half a surrogate pair, which no Rust string can.
        let Ok(cases) = serde_json::from_str::<Value>(&read(&file)) else { continue };
        for case in cases.as_array().cloned().unwrap_or(vec![cases]) {
            let source = case["expr-file"].as_str().map(|name| read(&file.with_file_name(name)));
            let mut source = source.unwrap_or(case["expr"].as_str().unwrap_or_default().to_owned());
            for (name, value) in case["bindings"].as_object().into_iter().flatten() {
                source = format!("(${name} := {value}; {source})");
            }
            let input = match (case.get("data"), case["dataset"].as_str()) {
                (Some(data), _) => data.to_string(),
                (None, Some(name)) => {
                    read(&Path::new(&folder).join(format!("datasets/{name}.json")))
                }
                // A transform always has an input.
                (None, None) => "{}".into(),
            };
            let got = evaluate(&source, &input);
            let is_right = match (&got, case.get("result")) {
                (Ok(Some(json)), Some(expected)) => {
                    is_same(&serde_json::from_str(json).unwrap(), expected)
                }
                (Ok(None), _) => case["undefinedResult"] == true,
                (Err(_), _) => case.get("code").or(case.get("error")).is_some(),
                (Ok(Some(_)), None) => false,
            };
            passed += usize::from(is_right);
            if !is_right && !KNOWN_DIFFERENCES.iter().any(|name| file.ends_with(name)) {
                failed.push(format!("{}: {source:.100} gives {got:?}", file.display()));
            }
        }
    }
    println!("{passed} cases pass");
    assert!(passed > 1600 && failed.is_empty(), "{failed:#?}");
}

fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(_), Value::Number(_)) => one.as_f64() == other.as_f64(),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len()
                && one.iter().zip(other).all(|(one, other)| is_same(one, other))
        }
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len()
                && one
                    .iter()
                    .all(|(name, one)| other.get(name).is_some_and(|other| is_same(one, other)))
        }
        _ => one == other,
    }
}
