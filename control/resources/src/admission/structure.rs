//! Checks JSON against a schema that was derived from a Rust type.
//!
//! serde would stop at the first problem. This finds them all, and takes each bad part out, so that
//! the rest can be read and validated in the same run.

use serde_json::{Map, Value};

use crate::report::nearest;
use crate::{FieldPath, Report, did_you_mean};

/// Kubernetes fields that people carry over and that have no effect here. They are dropped with a
/// warning.
const MEANINGLESS: [&str; 2] = ["serviceAccountName", "serviceAccount"];
/// Kubernetes fields that would have an effect but that Leat lacks. They are refused even where
/// unknown fields are allowed.
const UNSUPPORTED: [&str; 19] = [
    "affinity",
    "csi",
    "dnsConfig",
    "ephemeralContainers",
    "fsGroup",
    "hostIPC",
    "hostNetwork",
    "hostPID",
    "hostPath",
    "hostPort",
    "nodeName",
    "nodeSelector",
    "persistentVolumeClaim",
    "priorityClassName",
    "privileged",
    "runtimeClassName",
    "serviceAccountToken",
    "tolerations",
    "topologySpreadConstraints",
];
pub(crate) const MEANS_NOTHING: &str = "means nothing without Kubernetes, and is skipped";

pub(crate) fn check(value: &mut Value, schema: &Value, strict: bool, report: &mut Report) {
    Checker { root: schema, strict, report }.check(value, schema, &FieldPath::default());
}

struct Checker<'a> {
    root: &'a Value,
    strict: bool,
    report: &'a mut Report,
}

impl<'a> Checker<'a> {
    /// Checks a value, and returns whether it may stay in the document.
    fn check(&mut self, value: &mut Value, schema: &'a Value, path: &FieldPath) -> bool {
        let schema = self.resolve(schema);
        let wanted = schema["type"].as_str().unwrap_or_default();
        coerce(value, wanted);
        let expected = match (wanted, &mut *value) {
            ("object", Value::Object(fields)) => return self.check_fields(fields, schema, path),
            ("array", Value::Array(items)) => {
                return self.check_items(items, &schema["items"], path);
            }
            ("string", Value::String(text)) => return self.check_choice(text, schema, path),
            ("integer", value) if value.as_i64().is_some_and(|n| range(schema).contains(&n)) => {
                return true;
            }
            ("boolean", Value::Bool(_)) | ("", _) => return true,
            ("integer", _) => {
                format!("a whole number from {} to {}", range(schema).start(), range(schema).end())
            }
            ("boolean", _) => "true or false".into(),
            ("object", _) => "a mapping".into(),
            ("array", _) => "a list".into(),
            (other, _) => format!("a {other}"),
        };
        let found = match value {
            Value::Null => "no value".into(),
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "a mapping".into(),
            // A misplaced value in a Secret must not reach a log.
            _ if self.root["title"] == "Secret" => "something else".into(),
            scalar => scalar.to_string().chars().take(60).collect::<String>(),
        };
        self.refuse(path, format!("expected {expected}, found {found}"))
    }

    fn check_fields(
        &mut self,
        fields: &mut Map<String, Value>,
        schema: &'a Value,
        path: &FieldPath,
    ) -> bool {
        let holds_data = matches!(self.root["title"].as_str(), Some("ConfigMap" | "Secret"));
        fields.retain(|name, value| {
            match (schema["properties"].get(name), schema.get("additionalProperties")) {
                (Some(_), _) if value.is_null() => false,
                // Kubernetes reads a key of these kinds that has no value as an empty string.
                (None, Some(_)) if value.is_null() && holds_data => {
                    *value = "".into();
                    true
                }
                (Some(schema), _) | (None, Some(schema)) => {
                    self.check(value, schema, &path.field(name))
                }
                (None, None) => self.drop_unknown(name, schema, path),
            }
        });
        true
    }

    /// Checks a list. A bad item is replaced by an empty mapping, so that the others keep their
    /// indices.
    fn check_items(&mut self, items: &mut [Value], schema: &'a Value, path: &FieldPath) -> bool {
        let mut sound = true;
        for (index, item) in items.iter_mut().enumerate() {
            if !self.check(item, schema, &path.index(index)) {
                *item = Map::new().into();
                sound &= self.resolve(schema)["type"] == "object";
            }
        }
        if !sound {
            self.report.explain(path.clone());
        }
        sound
    }

    fn check_choice(&mut self, text: &str, schema: &Value, path: &FieldPath) -> bool {
        let Some(choices) = schema["enum"].as_array() else { return true };
        let choices = choices.iter().filter_map(Value::as_str);
        choices.clone().any(|choice| choice == text)
            || self.refuse(path, format!("unknown value {text:?}; {}", did_you_mean(text, choices)))
    }

    fn drop_unknown(&mut self, name: &str, schema: &Value, parent: &FieldPath) -> bool {
        let known =
            schema["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        let (path, message) =
            (parent.field(name), format!("unknown field; {}", did_you_mean(name, known.clone())));
        if MEANINGLESS.contains(&name) {
            self.report.warn(path, MEANS_NOTHING);
        } else if UNSUPPORTED.contains(&name) {
            self.refuse(&path, "is not supported by Leat; remove it".into());
        } else if self.strict {
            self.refuse(&path, message);
            if let Some(meant) = nearest(name, known) {
                self.report.explain(parent.field(meant));
            }
        } else {
            self.report.warn(path, message);
        }
        false
    }

    fn refuse(&mut self, path: &FieldPath, message: String) -> bool {
        self.report.error(path.clone(), message);
        self.report.explain(path.clone());
        false
    }

    /// Follows the indirections that schemars writes for a recursive type.
    fn resolve(&self, schema: &'a Value) -> &'a Value {
        let reference =
            schema["$ref"].as_str().and_then(|to| self.root.pointer(to.strip_prefix('#')?));
        let inner = reference.or(schema["allOf"].get(0)).or(schema["anyOf"].get(0));
        inner.map_or(schema, |inner| self.resolve(inner))
    }
}

/// YAML makes `count: 3` a number even where only a string can be meant, and templates quote
/// what is meant as a number. A scalar such as `0644` or `yes` comes as a string, since only its
/// field tells what it means.
fn coerce(value: &mut Value, wanted: &str) {
    *value = match (wanted, &*value) {
        ("string", Value::Number(_) | Value::Bool(_)) => value.to_string().into(),
        ("integer", Value::String(text)) if let Some(number) = yaml_integer(text) => number.into(),
        ("integer", Value::Number(number))
            if let Some(whole) = yaml_integer(&number.to_string()) =>
        {
            whole.into()
        }
        ("boolean", Value::String(text)) => match &*text.to_ascii_lowercase() {
            "true" | "yes" | "y" | "on" => true.into(),
            "false" | "no" | "n" | "off" => false.into(),
            _ => return,
        },
        _ => return,
    };
}

/// Reads a whole number as kubectl does, which follows YAML 1.1: `0644` is octal there.
fn yaml_integer(text: &str) -> Option<i64> {
    let text = text.replace('_', "");
    let (sign, digits) =
        text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |rest| (-1, rest));
    let in_radix = |(prefix, radix): (&str, u32)| {
        u32::from_str_radix(digits.strip_prefix(prefix)?, radix).ok()
    };
    if let Some(number) =
        [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)].into_iter().find_map(in_radix)
    {
        return Some(sign * i64::from(number));
    }
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < 1e15;
    text.parse()
        .ok()
        .or_else(|| text.parse().ok().filter(is_whole).map(|number: f64| number as i64))
}

fn range(schema: &Value) -> std::ops::RangeInclusive<i64> {
    let widest = if schema["format"] == "uint64" { i64::MAX } else { i32::MAX.into() };
    schema["minimum"].as_i64().unwrap_or(i32::MIN.into())
        ..=schema["maximum"].as_i64().unwrap_or(widest)
}
