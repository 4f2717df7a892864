use std::sync::Arc;

use leat_event::{Draft, Event, Value};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::cesql::Expression;
use crate::{Candidate, Comparison, DataExpression, Filter, Index};

fn compare(attribute: &str, how: Comparison, value: &str) -> Filter {
    Filter::Compare { attribute: attribute.into(), how, value: value.into() }
}

fn cesql(source: &str) -> Filter {
    Filter::Cesql(Expression::parse(source).unwrap())
}

fn event(kind: &str) -> Event {
    Draft::new("1", "/shop", kind).unwrap().finish().unwrap()
}

#[test]
fn an_explanation_names_the_clause_and_the_value() {
    let filter = Filter::All(vec![
        compare("source", Comparison::Exact, "/shop"),
        compare("type", Comparison::Prefix, "order."),
        cesql("total > 5"),
    ]);
    let mismatch = filter.explain(&event("user.created")).unwrap();
    assert_eq!(mismatch.clause, r#"prefix type: "order.""#);
    assert_eq!(mismatch.actual, [("type".into(), Some("user.created".into()))]);

    let mismatch = filter.explain(&event("order.created")).unwrap();
    assert_eq!(mismatch.actual, [("total".into(), None)]);
    assert!(mismatch.error.unwrap().contains("lacks an attribute"));
}

#[test]
fn cesql_errors_and_non_booleans_do_not_match_and_are_counted() {
    let filter = Filter::Any(vec![cesql("missing = 1"), cesql("'true'"), cesql("FALSE")]);
    assert!(!filter.matches(&event("t")));
    assert_eq!(filter.evaluation_errors(), 2);
}

#[test]
fn the_index_proposes_one_filter_among_a_thousand() {
    let shapes: [fn(&str) -> Filter; 5] = [
        |kind| compare("type", Comparison::Prefix, kind),
        |kind| compare("type", Comparison::Suffix, kind),
        |kind| cesql(&format!("source = '/shop' AND type = '{kind}'")),
        |kind| cesql(&format!("type LIKE '{kind}%' OR type IN ('x{kind}')")),
        |kind| {
            let source = compare("source", Comparison::Exact, "/shop");
            Filter::All(vec![source, compare("type", Comparison::Exact, kind)])
        },
    ];
    for shape in shapes {
        let index = Index::new((0..1000).map(|n| Arc::new(shape(&format!("t{n}.")))).collect());
        let mut positions = Vec::new();
        index.candidates(&event("t77."), &mut positions);
        assert_eq!(positions, [77]);
    }
}

const TEXTS: &[&str] = &["a", "ab", "aé", "b", "éa", "7", "07", "true", "TRUE"];

fn any_cesql() -> impl Strategy<Value = String> {
    let leaf = (select(&["x", "y"]), select(TEXTS), 0..8usize).prop_map(|(name, text, shape)| {
        [
            format!("{name} = '{text}'"),
            format!("'{text}' = {name}"),
            format!("{name} != '{text}'"),
            format!("{name} IN ('{text}', 'b')"),
            format!("{name} NOT IN ('{text}')"),
            format!("{name} LIKE '{text}%'"),
            format!("{name} LIKE '_{text}'"),
            format!("{name} NOT LIKE '{text}'"),
        ][shape]
            .clone()
    });
    leaf.prop_recursive(3, 8, 2, |inner| {
        (inner.clone(), select(&["AND", "OR", "XOR"]), inner, select(&["", "(", "NOT ("])).prop_map(
            |(left, operator, right, open)| {
                format!("{open}{left} {operator} {right}{}", if open.is_empty() { "" } else { ")" })
            },
        )
    })
}

fn any_filter() -> impl Strategy<Value = Filter> {
    let how = select(&[Comparison::Exact, Comparison::Prefix, Comparison::Suffix]);
    let leaf = prop_oneof![
        (select(&["x", "y"]), how, select(TEXTS)).prop_map(|(a, how, v)| compare(a, how, v)),
        Just(Filter::Present("x".into())),
        any_cesql().prop_map(|source| cesql(&source)),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Filter::All),
            prop::collection::vec(inner.clone(), 0..3).prop_map(Filter::Any),
            inner.prop_map(|filter| Filter::Not(Box::new(filter))),
        ]
    })
}

fn any_event() -> impl Strategy<Value = Event> {
    let value = prop_oneof![
        4 => select(TEXTS).prop_map(|text| Value::String(text.into())),
        1 => Just(Value::Integer(7)),
        1 => Just(Value::Boolean(true)),
    ];
    prop::collection::btree_map(select(&["x", "y"]), value, 0..=2).prop_map(|extensions| {
        let mut draft = Draft::new("1", "/s", "t").unwrap();
        extensions.into_iter().for_each(|(name, value)| draft.value(name, value).unwrap());
        draft.finish().unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_index_and_explanations_agree_with_plain_evaluation(
        filters in prop::collection::vec(any_filter(), 0..20),
        events in prop::collection::vec(any_event(), 10),
    ) {
        let index = Index::new(filters.iter().cloned().map(Arc::new).collect());
        let mut positions = Vec::new();
        for event in &events {
            index.matches(event, &mut positions);
            for (position, filter) in filters.iter().enumerate() {
                prop_assert_eq!(positions.contains(&position), filter.matches(event), "{}", filter);
                prop_assert_eq!(filter.explain(event).is_none(), filter.matches(event));
            }
        }
    }

    #[test]
    fn a_stored_filter_reads_back_the_same(filter in any_filter()) {
        let stored = serde_json::to_string(&filter).unwrap();
        prop_assert_eq!(serde_json::from_str::<Filter>(&stored).unwrap(), filter);
    }
}

fn with_data(json: &str) -> Event {
    let mut draft = Draft::new("1", "/shop", "order").unwrap();
    draft.data(json.to_owned());
    draft.finish().unwrap()
}

fn data_filter(source: &str) -> Filter {
    Filter::Data(DataExpression::parse(source).unwrap())
}

#[test]
fn a_data_filter_sees_the_json_and_the_attributes() {
    let event = with_data(
        r#"{"total": 120, "rate": 0.5, "big": 18446744073709551615, "note": null, "items": [{"sku": "Tea"}]}"#,
    );
    for source in [
        "data.total > 100 && data.total + 1 == 121 && data.total > 119.5 && data.total == 120.0",
        "data.rate < 1 && data.big > 0 && data.note == null && !has(data.other)",
        "type == 'order' && source.startsWith('/s') && data['total'] in [120]",
        "data.items.exists(item, item.sku.lowerAscii().matches('^t'))",
    ] {
        assert_eq!(data_filter(source).explain(&event), None, "{source}");
    }
    let mismatch = data_filter("data.total > 500").explain(&event).unwrap();
    assert_eq!(
        (mismatch.actual, mismatch.error),
        (vec![("data.total".into(), Some(120.into()))], None)
    );
    for (source, json, cause) in [
        ("data.other > 1", "{}", "other"),
        ("data.total", r#"{"total": 1}"#, "no boolean"),
        ("data.a / 0 == 1", r#"{"a": 1}"#, "zero"),
        ("data.a + data.a > 0", r#"{"a": 9223372036854775807}"#, "verflow"),
        ("data.a", "<xml/>", "not JSON"),
        ("data.a", &"[".repeat(100_000), "not JSON"),
    ] {
        let (filter, event) = (data_filter(source), with_data(json));
        assert_eq!((filter.matches(&event), filter.evaluation_errors()), (false, 1));
        let error = filter.explain(&event).unwrap().error.unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_data_filter_compares_timestamps_and_durations() {
    let event = with_data(
        r#"{"paid": "2030-01-31T12:00:00Z", "shipped": "2030-02-02T13:00:00+02:00", "grace": "36h"}"#,
    );
    for (source, expected) in [
        ("timestamp(data.shipped) - timestamp(data.paid) == duration('47h')", true),
        ("timestamp(data.paid) + duration(data.grace) > timestamp(data.shipped)", false),
        ("timestamp(data.paid).getDayOfWeek() == 4 && duration(data.grace).getHours() == 36", true),
        ("timestamp(data.grace) < timestamp(data.paid)", false),
    ] {
        assert_eq!(data_filter(source).matches(&event), expected, "{source}");
    }
}

#[test]
fn the_data_is_parsed_only_when_it_decides() {
    let event = with_data("{}");
    let candidate = Candidate::new(&event);
    let admits = |filter: Filter| filter.judge(&candidate) == crate::Verdict::Match;
    assert!(!admits(Filter::All(vec![Filter::Present("subject".into()), data_filter("data.a")])));
    assert!(admits(data_filter("type == 'order' || data.a")) && !candidate.has_parsed());
    assert!(admits(data_filter("size(data) == 0")) && candidate.has_parsed());
}

#[test]
fn large_data_gives_each_filter_the_verdict_that_small_data_does() {
    let with_padding = |len: usize| {
        let data = serde_json::json!({
            "total": 120, "pad": "x".repeat(len), "items": [{"n": 1}, {"n": 7}], "who": {"id": "a", "vip": true}
        });
        with_data(&data.to_string())
    };
    for event in [with_padding(1), with_padding(100_000)] {
        let candidate = Candidate::new(&event);
        for (source, expected) in [
            ("data.total > 100", true),
            ("data.who.vip && !has(data.who.name)", true),
            ("data.items.exists(item, item.n + data.total == 127)", true),
            (".data.total > 100", true),
            ("data.items.n == 1", false),
            ("size(data.who) == 2", true),
            ("data.missing == 1", false),
            ("'pad' in data && data['total'] == 120", true),
        ] {
            let filter = data_filter(source);
            assert_eq!(filter.matches(&event), expected, "{source}");
            assert_eq!(filter.judge(&candidate) == crate::Verdict::Match, expected, "{source}");
        }
    }
}

#[test]
fn every_kind_of_loop_ends_with_the_budget_and_works_within_it() {
    let list = |count: usize| with_data(&serde_json::json!(vec![1; count]).to_string());
    let (short, long) = (list(1), list(20_000));
    for source in [
        "!data.exists(a, data.exists(b, a != b))",
        "data.all(a, data.all(b, a == b))",
        "data.exists_one(a, data.exists_one(b, a == b))",
        "size(data.map(a, size(data.map(b, a)))) == 1",
        "{'k': size(data.filter(a, size(data.filter(b, a == b)) > 0))}.k == 1",
    ] {
        let filter = data_filter(source);
        assert!(filter.matches(&short), "{source}");
        assert_eq!(filter.judge(&Candidate::new(&long)), crate::Verdict::OverBudget, "{source}");
    }
    assert!(data_filter("matches(type, '^ord')").matches(&short));
}

#[test]
fn a_call_whose_cost_is_a_product_of_sizes_is_refused_before_it_runs() {
    let data = |count: usize| {
        let text = "x".repeat(count);
        with_data(&serde_json::json!({"a": text, "b": text, "list": vec![""; count]}).to_string())
    };
    let (short, long) = (data(2), data(100_000));
    for source in [
        "data.a.replace('x', data.b) == 'xxxx'",
        "data.list.join(data.b) == 'xx'",
        "data.a.indexOf(data.b + 'y') == -1",
        "data.a.matches(data.b)",
    ] {
        let filter = data_filter(source);
        assert_eq!(filter.judge(&Candidate::new(&long)), crate::Verdict::OverBudget, "{source}");
        assert!(filter.matches(&short), "{source}");
    }
    assert!(data_filter("data.a.replace('x', 'yy').indexOf('z') == -1").matches(&long));
}

#[test]
fn cel_that_is_too_deep_or_too_long_is_refused() {
    let nested = |open: &str, close: &str| format!("{}1{}", open.repeat(600), close.repeat(600));
    for source in [
        "(".repeat(4096),
        "[".repeat(4096),
        "-".repeat(4096),
        nested("(", ")"),
        nested("[", "]"),
        nested("1+", ""),
        nested("a?b:", ""),
        nested("f(", ")"),
        format!("a{}", ".b".repeat(2000)),
        "1 ".repeat(3000),
        String::new(),
        "é >".into(),
    ] {
        assert!(DataExpression::parse(&source).is_err(), "{source:.20}");
    }
    for source in [
        format!("{}true", "!".repeat(4000)),
        format!("{}true", "a||".repeat(1300)),
        format!("{}1 > 0", "1+".repeat(29)),
    ] {
        assert!(data_filter(&source).matches(&with_data("{}")));
    }
}

#[test]
fn a_function_that_does_not_exist_is_refused() {
    for (source, name) in
        [("data.a.startswith('a')", "startswith"), ("data.all(x, weekday(x) > 1)", "weekday")]
    {
        assert!(DataExpression::parse(source).unwrap_err().contains(name));
    }
    assert!(
        data_filter("(int('1') == 1 ? strings.quote('a') : string(2)).size() == 3")
            .matches(&with_data("{}"))
    );
}
