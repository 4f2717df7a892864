use ::http::{HeaderMap, HeaderName, HeaderValue};
use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::http::{self, Format};
use crate::{Draft, Event, InvalidEvent, MAX_ATTRIBUTE_BYTES, MAX_ATTRIBUTES, Value, json, kafka};

const CORE: &str = r#""specversion":"1.0","id":"1","source":"/s","type":"t""#;

fn from_json(members: &str) -> Result<Event, InvalidEvent> {
    json::decode(format!("{{{CORE},{members}}}").as_bytes())
}

fn from_headers(extra: &[(&str, &[u8])], body: &[u8]) -> Result<Event, InvalidEvent> {
    let core: [(&str, &[u8]); 4] =
        [("ce-specversion", b"1.0"), ("ce-id", b"1"), ("ce-source", b"/s"), ("ce-type", b"t")];
    let mut headers = HeaderMap::new();
    for (name, value) in core.iter().chain(extra) {
        let name = HeaderName::from_bytes(name.as_bytes()).unwrap();
        headers.append(name, HeaderValue::from_bytes(value).unwrap());
    }
    http::decode(&headers, Bytes::copy_from_slice(body)).map(|mut events| events.remove(0))
}

fn encode(event: &Event, format: Format) -> (HeaderMap, Bytes) {
    let mut headers = HeaderMap::new();
    let body = http::encode(event, format, &mut headers);
    (headers, body)
}

fn json_text(event: &Event) -> String {
    String::from_utf8(json::encode(event)).unwrap()
}

#[test]
fn json_data_and_attribute_text_are_kept_to_the_byte() {
    let members = r#""time":"2026-01-01T10:00:00.1000000000+02:00","n":7,"b":true,"data":{"z": 12345678901234567890123, "a":1.10}"#;
    let event = from_json(members).unwrap();
    assert_eq!(json_text(&event), format!("{{{CORE},{members}}}"));
    let (headers, body) = encode(&event, Format::Binary);
    assert_eq!(body, r#"{"z": 12345678901234567890123, "a":1.10}"#);
    assert_eq!(headers["content-type"], "application/json");
    assert_eq!(headers["ce-n"], "7");
}

#[test]
fn the_content_type_decides_whether_a_string_keeps_its_quotes() {
    let data = |members: &str| from_json(members).unwrap().data().cloned();
    let json = r#""datacontenttype":"Application/X+JSON; charset=utf-8","data":"a""#;
    assert_eq!(data(json).unwrap(), "\"a\"");
    assert_eq!(data(r#""datacontenttype":"text/plain","data":"a\n""#).unwrap(), "a\n");
    assert_eq!(data(r#""data":null"#).unwrap(), "null");
    assert_eq!(data(r#""data":null,"data_base64":"AAE=""#).unwrap(), [0, 1].as_slice());
    assert_eq!(data(r#""subject":null"#), None);
}

#[test]
fn version_0_3_marks_base64_with_an_attribute() {
    let text = r#"{"specversion":"0.3","id":"1","source":"/s","type":"t","datacontentencoding":"base64","data":"AP8="}"#;
    let event = json::decode(text.as_bytes()).unwrap();
    assert_eq!(event.data().unwrap(), [0, 255].as_slice());
    assert_eq!(json_text(&event), text);
}

#[test]
fn a_refusal_names_the_attribute() {
    for (members, attribute) in [
        (r#""time":"2026-01-01 10:00""#, "time"),
        (r#""time":"2026-02-30T10:00:00Z""#, "time"),
        (r#""time":"2026-02-01T10:00:00""#, "time"),
        (r#""dataschema":"a\nb""#, "dataschema"),
        (r#""my-ext":"x""#, "my-ext"),
        (r#""ext":{"a":1}"#, "ext"),
        (r#""ext":[1]"#, "ext"),
        (r#""subject":5"#, "subject"),
        (r#""id":"2""#, "id"),
        (r#""data":1,"data_base64":"AA==""#, "data_base64"),
        (r#""data_base64":"!""#, "data_base64"),
        (r#""knativebrokerttl":0"#, "knativebrokerttl"),
        (r#""datacontenttype":"a\r\nb: c""#, "datacontenttype"),
        (&format!(r#""big":"{}""#, "x".repeat(70_000)), "big"),
    ] {
        assert_eq!(from_json(members).unwrap_err().attribute.as_deref(), Some(attribute));
    }
}

#[test]
fn a_bad_event_refuses_its_batch_by_index() {
    let error = json::decode_batch(format!(r#"[{{{CORE}}},{{"id":"2"}}]"#).as_bytes()).unwrap_err();
    assert_eq!((error.index, error.attribute.as_deref()), (Some(1), Some("specversion")));
}

#[test]
fn header_bytes_are_relayed_untouched_and_read_decoded_once() {
    let sent: [(&str, &[u8]); 5] = [
        ("ce-subject", b"a%2520b"),
        ("ce-pct", b"100%"),
        ("ce-bad", b"%ff"),
        ("ce-latin", b"caf\xe9"),
        ("ce-dataschema", b"http://x/a%20b"),
    ];
    let event = from_headers(&sent, b"").unwrap();
    let (headers, _) = encode(&event, Format::Binary);
    for (name, bytes) in sent {
        assert_eq!(headers[name].as_bytes(), bytes);
    }
    let read =
        ["subject", "pct", "bad", "latin", "dataschema"].map(|name| event.text(name).unwrap());
    assert_eq!(read, ["a%20b", "100%", "%ff", "caf%E9", "http://x/a%20b"]);
}

#[test]
fn a_json_value_is_escaped_only_where_it_would_not_survive() {
    let event = from_json(r#""subject":"a \"b\" 100% %41 é\n ""#).unwrap();
    let (headers, _) = encode(&event, Format::Binary);
    assert_eq!(headers["ce-subject"], "a \"b\" 100% %2541 %C3%A9%0A%20");
}

#[test]
fn only_trace_headers_travel_with_the_event_and_on_to_its_reply() {
    let extra: [(&str, &[u8]); 3] =
        [("traceparent", b"00-1"), ("authorization", b"secret"), ("ce-knativebrokerttl", b"9")];
    let cause = from_headers(&extra, b"").unwrap();
    let reply = from_json(r#""a":1"#).unwrap().caused_by(&cause);
    assert_eq!(reply.ttl(), 9);
    for format in [Format::Binary, Format::Structured] {
        let (headers, _) = encode(&reply, format);
        assert_eq!(headers["traceparent"], "00-1");
        assert!(!headers.contains_key("authorization"));
        assert!(!headers.contains_key("ce-knativebrokerttl"));
    }
}

#[test]
fn an_event_that_carries_an_event_is_not_mistaken_for_it() {
    let members = r#""datacontenttype":"application/cloudevents+json","data":{"id":"inner"}"#;
    let event = from_json(members).unwrap();
    let (headers, body) = encode(&event, Format::Binary);
    assert_eq!(http::decode(&headers, body).unwrap(), [event]);
}

#[test]
fn printing_escapes_terminal_controls() {
    let event =
        from_json(r#""subject":"\u001b[2J","datacontenttype":"text/plain","data":"a\u0007\nb""#);
    let shown = event.unwrap().to_string();
    assert!(shown.contains("subject: \\u{1b}[2J\n") && shown.ends_with("    a\\u{7}\n    b\n"));
}

fn any_event() -> impl Strategy<Value = Event> {
    let value = prop_oneof![
        "(?s)(.|%|%4|%41| ){0,8}".prop_map(|text| Value::String(text.into())),
        any::<bool>().prop_map(Value::Boolean),
        any::<i32>().prop_map(Value::Integer),
    ];
    let media_type = prop::sample::select(vec!["", "text/plain", "application/json", "image/png"]);
    let data = prop_oneof![
        prop::collection::vec(any::<u8>(), 1..40),
        "\\PC{1,20}x".prop_map(String::into_bytes),
        Just(br#"{"b": 1, "a": [1.0]}"#.to_vec()),
    ];
    let extensions = prop::collection::btree_map("x[a-z0-9]{0,6}", value, 0..5);
    (extensions, media_type, prop::option::of(data)).prop_map(|(extensions, media_type, data)| {
        let mut draft = Draft::new("id", "/source%20x", "type").unwrap();
        draft.text("datacontenttype", media_type).unwrap();
        for (name, value) in extensions {
            draft.value(&name, value).unwrap();
        }
        data.into_iter().for_each(|data| draft.data(data));
        draft.finish().unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_stored_and_json_encodings_lose_nothing(event in any_event()) {
        let mut stored = Vec::new();
        event.write_stored(&mut stored);
        prop_assert_eq!(stored.len(), event.stored_len());
        prop_assert_eq!(&Event::from_stored(&stored).unwrap(), &event);
        prop_assert_eq!(&json::decode(&json::encode(&event)).unwrap(), &event);
    }

    #[test]
    fn binary_mode_keeps_every_text_and_the_data(event in any_event()) {
        let (headers, body) = encode(&event, Format::Binary);
        let decoded = http::decode(&headers, body).unwrap().remove(0);
        prop_assert_eq!(decoded.data(), event.data());
        prop_assert_eq!(decoded.attributes().count(), event.attributes().count());
        for (name, value) in event.attributes() {
            prop_assert_eq!(decoded.text(name), Some(value.into_text()));
        }
    }

    #[test]
    fn damaged_json_is_refused_or_read_but_never_garbled(
        event in any_event(), at: prop::sample::Index, byte: u8,
    ) {
        let mut text = json::encode(&event);
        *at.get_mut(&mut text) = byte;
        if let Ok(read) = json::decode(&text) {
            prop_assert_eq!(json::decode(&json::encode(&read)).unwrap().data().cloned(), read.data().cloned());
        }
    }
}

fn through_kafka(event: &Event, format: Format, change: impl Fn(&str, &mut Vec<u8>)) -> Event {
    let mut headers = Vec::new();
    let value =
        kafka::encode(event, format, |name, value| headers.push((name.to_owned(), value.to_vec())));
    headers.iter_mut().for_each(|(name, value)| change(name, value));
    let headers: Vec<_> =
        headers.iter().map(|(name, value)| (name.as_str(), value.as_slice())).collect();
    kafka::decode(&headers, value.as_deref()).unwrap()
}

#[test]
fn kafka_keeps_header_bytes_types_and_the_loop_guard() {
    let extra: [(&str, &[u8]); 4] = [
        ("ce-subject", b"a%20b"),
        ("ce-raw", b"\xff 100%"),
        ("traceparent", b"00-1"),
        ("ce-knativebrokerttl", b"9"),
    ];
    let event = from_headers(&extra, b"\0").unwrap();
    let read = through_kafka(&event, Format::Binary, |name, value| {
        assert!(name != "ce_subject" || value == b"a b")
    });
    assert_eq!((encode(&read, Format::Binary), read.ttl()), (encode(&event, Format::Binary), 9));

    let typed =
        from_json(r#""n":7,"b":true,"datacontenttype":"application/json","data":[1.10]"#).unwrap();
    for format in [Format::Binary, Format::Structured] {
        assert_eq!(json_text(&through_kafka(&typed, format, |_, _| {})), json_text(&typed));
    }
    let changed = through_kafka(&typed, Format::Binary, |name, value| {
        value.extend(b"x".iter().filter(|_| name == "ce_n"))
    });
    assert_eq!(changed.get("n"), Some(Value::String("7x".into())));
}

/// Returns events that are just within the limits, each in a way that some encoding makes larger.
fn events_at_the_limits() -> Vec<Event> {
    const ROOM: usize = MAX_ATTRIBUTE_BYTES - "specversion1.0id1source/stypet".len();
    let many: Vec<_> = (4..MAX_ATTRIBUTES).map(|number| format!(r#""x{number}":1"#)).collect();
    let long = |name: &str, unit: &str, len: usize| {
        from_json(&format!(r#""{name}":"{}""#, unit.repeat((ROOM - name.len()) / len))).unwrap()
    };
    vec![
        from_json(&(many.join(",") + r#","data":{"implied":true}"#)).unwrap(),
        long("x", "x", 1),
        long("x", "é", 2),
        long("x", "\\u0001", 1),
        long("x", "%41", 1),
        long("schemaurl", "é", 2),
        from_headers(&[("ce-x", &vec![0xff; ROOM - 1])], b"\xff").unwrap(),
    ]
}

/// Returns the event as each encoding gives it back.
fn in_every_encoding(event: &Event) -> Vec<Event> {
    let mut stored = Vec::new();
    event.write_stored(&mut stored);
    let line = json::encode_line(event);
    assert!(line.len() <= json::max_len(event.data().map_or(0, Bytes::len)));
    let mut all = vec![Event::from_stored(&stored).unwrap(), json::decode(&line).unwrap()];
    for format in [Format::Binary, Format::Structured] {
        let (headers, body) = encode(event, format);
        let size = headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32);
        assert!(headers.len() <= 280 && size.sum::<usize>() <= 224 * 1024);
        all.extend(http::decode(&headers, body).unwrap());
        all.push(through_kafka(event, format, |_, _| {}));
    }
    all
}

#[test]
fn an_event_at_the_limits_is_accepted_again_with_all_that_leat_adds() {
    for accepted in events_at_the_limits() {
        let stamped = ["arrivaltime", "kafkapartition", "kafkaoffset", "errordest", "errordata"]
            .iter()
            .fold(accepted.clone(), |event, name| {
                event.with_extension(&format!("knative{name}"), &"v".repeat(1024))
            })
            .with_extension("knativeerrorcode", "500")
            .with_traceparent("00-1-2-01")
            .with_ttl(9);
        assert!(!json_text(&stamped).contains("leatextended"));
        let overridden = (0..MAX_ATTRIBUTES).fold(stamped.clone(), |event, number| {
            event.with_extension(&format!("o{number}"), &"v".repeat(200))
        });
        let cause = from_headers(&[("baggage", &[b'b'; 50_000])], b"").unwrap();
        for event in [stamped.clone().caused_by(&cause), overridden, stamped] {
            for again in in_every_encoding(&event).iter().flat_map(in_every_encoding) {
                assert!(again.text("x") == accepted.text("x") && again.data() == accepted.data());
                assert_eq!(again.get("leatextended"), None);
            }
        }
    }
}

#[test]
fn a_sender_cannot_pass_the_limits_under_the_names_that_leat_adds() {
    let many = |count: usize| (4..count).map(|n| format!(r#""x{n}":1,"#)).collect::<String>();
    for members in [
        many(MAX_ATTRIBUTES) + r#""last":1"#,
        many(2 * MAX_ATTRIBUTES) + r#""last":1,"leatextended":true"#,
        format!(r#""knativeerrordata":"{}""#, "x".repeat(64 * 1024)),
    ] {
        assert!(from_json(&members).unwrap_err().cause.contains("passes the limit"));
    }
    assert!(from_headers(&[("traceparent", &b"1"[..]); 254], b"").is_err());
}

#[test]
fn a_line_of_json_keeps_the_data_and_its_type_within_a_bounded_length() {
    let legacy = |encoding: &str, data: &'static [u8]| {
        let mut draft = Draft::default();
        let core = [("specversion", "0.3"), ("id", "1"), ("source", "/s"), ("type", "t")];
        let more = [("datacontenttype", "application/json"), ("datacontentencoding", encoding)];
        core.iter().chain(&more).for_each(|(name, text)| draft.text(name, text).unwrap());
        draft.data(data);
        draft.finish().unwrap()
    };
    for event in [
        from_json("\"data\":{\n}").unwrap(),
        from_headers(&[("content-type", b"text/plain")], &vec![1; 1 << 20]).unwrap(),
        legacy("base64", b"{}"),
        legacy("other", b"\xff"),
    ] {
        for again in in_every_encoding(&event) {
            assert!(again.data() == event.data());
            assert_eq!(again.content_type(), event.content_type());
        }
    }
}

/// Overwrites, cuts and repeats parts.
fn mutated(mut bytes: Vec<u8>, changes: &[(prop::sample::Index, u8, u8)]) -> Vec<u8> {
    for (place, kind, byte) in changes {
        let at = place.index(bytes.len() + 1);
        let end = bytes.len().min(at + usize::from(*byte % 8));
        let new = match kind % 4 {
            0 => vec![*byte],
            1 => Vec::new(),
            2 => bytes[at..end].repeat(2),
            _ => vec![b"%\\\"{}[],:-0e\xc3"[usize::from(*byte) % 13]],
        };
        bytes.splice(at..end, new);
    }
    bytes
}

/// Whatever is accepted can be written in every encoding, and read back.
fn relay(event: &Event) {
    assert!(!event.to_string().contains('\x1b'));
    assert_eq!(json::decode(&json::encode_line(event)).unwrap().id(), event.id());
    for format in [Format::Binary, Format::Structured] {
        let (headers, body) = encode(event, format);
        assert_eq!(crate::http::decode(&headers, body).unwrap()[0].id(), event.id());
        assert_eq!(through_kafka(event, format, |_, _| {}).id(), event.id());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_mutation_of_any_encoding_panics_or_yields_an_event_that_cannot_be_relayed(
        event in any_event(),
        changes in prop::collection::vec(any::<(prop::sample::Index, u8, u8)>(), 1..4),
        which in any::<prop::sample::Index>(),
    ) {
        let text = json::encode(&event);
        json::decode(&mutated(text.clone(), &changes)).iter().for_each(relay);
        json::decode_batch(&mutated([b"[", &text[..], b"]"].concat(), &changes)).iter().flatten().for_each(relay);

        let mut stored = Vec::new();
        event.write_stored(&mut stored);
        Event::from_stored(&mutated(stored, &changes)).map(|read| (read.to_string(), json::encode(&read), encode(&read, Format::Binary)));

        let (mut headers, body) = encode(&event, Format::Binary);
        let place = which.index(headers.len());
        let value = headers.values_mut().nth(place).unwrap();
        *value = ::http::HeaderValue::from_bytes(mutated(value.as_bytes().into(), &changes).trim_ascii()).unwrap_or(value.clone());
        crate::http::decode(&headers, body).iter().flatten().for_each(relay);

        let mut fields = Vec::new();
        let value = crate::kafka::encode(&event, Format::Binary, |name, value| fields.push((name.to_owned(), value.to_vec())));
        let place = which.index(fields.len());
        fields[place].1 = mutated(fields[place].1.clone(), &changes);
        let fields: Vec<_> = fields.iter().map(|(name, value)| (name.as_str(), &value[..])).collect();
        crate::kafka::decode(&fields, value.as_deref()).iter().for_each(relay);
    }
}
