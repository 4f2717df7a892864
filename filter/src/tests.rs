use std::sync::Arc;

use leat_event::{Draft, Event, Value};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::cesql::Expression;
use crate::{Comparison, Filter, Index};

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
        let mut places = Vec::new();
        index.candidates(&event("t77."), &mut places);
        assert_eq!(places, [77]);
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
        let mut places = Vec::new();
        for event in &events {
            index.matches(event, &mut places);
            for (place, filter) in filters.iter().enumerate() {
                prop_assert_eq!(places.contains(&place), filter.matches(event), "{}", filter);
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
