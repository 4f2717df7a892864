//! Checks a resource's annotations against the declared settings.

use crate::report::nearest;
use crate::settings::{
    BATCH_BYTES, BATCH_SIZE, BATCH_WAIT, DELIVER_AT, DELIVERY_ORDER, EXTERNAL, ORDER, REPLIES,
    SETTINGS,
};
use crate::{AnySetting, Backend, FieldPath, Kind, Object, Report, Role};

const PREFIX: &str = "leat.dev/";

/// Returns every setting, including those of the backends.
pub fn all_settings() -> impl Iterator<Item = &'static dyn AnySetting> {
    SETTINGS.iter().chain(Backend::all().flat_map(|backend| backend.settings)).copied()
}

impl Kind {
    pub fn takes(&self, setting: &dyn AnySetting) -> bool {
        let (roles, names) = setting.scope();
        // Kubernetes has a Service too, which takes none.
        roles.iter().any(|role| self.has(*role))
            || (names.contains(&self.name) && !self.group.is_empty())
    }

    pub fn settings(&self) -> impl Iterator<Item = &'static dyn AnySetting> {
        all_settings().filter(|setting| self.takes(*setting))
    }
}

impl Object {
    /// Returns the resource's annotations, without the `leat.dev/` settings that do not apply to
    /// `kind`.
    pub fn annotations_for(&self, kind: &Kind) -> impl Iterator<Item = (String, String)> {
        let applies = |name: &str| {
            !name.starts_with(PREFIX) || kind.settings().any(|setting| setting.name() == name)
        };
        self.metadata.annotations.clone().into_iter().filter(move |(name, _)| applies(name))
    }

    /// Returns the settings that this resource passes on to its parts of that kind.
    pub fn settings_for(&self, kind: &Kind) -> impl Iterator<Item = (String, String)> {
        let shared = kind.settings().filter(|setting| self.kind.takes(*setting));
        let names = shared.map(AnySetting::name);
        names.filter_map(|name| Some((name.to_owned(), self.annotation(name)?.to_owned())))
    }
}

pub(super) fn check(object: &Object, report: &mut Report) {
    let kind = object.kind;
    for (name, value) in &object.metadata.annotations {
        let known = all_settings().find(|setting| setting.name() == name);
        let message = match (known, name.strip_prefix(PREFIX)) {
            (Some(setting), _) if kind.takes(setting) => {
                setting.check(value).err().map(String::from)
            }
            (_, None) => {
                if let Some(meant) = with_mistyped_prefix(name) {
                    let message = format!("is ignored; did you mean \"{meant}\"?");
                    report.warn(FieldPath::annotation(name), message);
                }
                None
            }
            (Some(_), Some(_)) => Some(format!("does not apply to a {}; remove it", kind.name)),
            (None, Some(word)) => Some(format!("unknown setting; {}", hint(word, kind))),
        };
        match message {
            // Flows were stored with any value here, and must go on running.
            Some(message) if name == DELIVERY_ORDER.name && kind.has(Role::Flow) => {
                report.warn(FieldPath::annotation(name), format!("is ignored; {message}"));
            }
            Some(message) => report.error(FieldPath::annotation(name), message),
            None => {}
        }
    }
    if kind.has(Role::Subscriber) {
        check_together(object, report);
    }
}

/// Finds the settings of a subscriber that contradict or need each other.
fn check_together(object: &Object, report: &mut Report) {
    let has = |name: &str| object.annotation(name).is_some();
    if has(DELIVERY_ORDER.name) && object.setting_if_valid(&ORDER).is_some() {
        report.warn(
            FieldPath::annotation(DELIVERY_ORDER.name),
            format!("is ignored, since {ORDER} is given"),
        );
    }
    if has(DELIVER_AT.name)
        && (has(ORDER.name) || object.setting_if_valid(&DELIVERY_ORDER) == Some(true))
    {
        report.error(
            FieldPath::annotation(DELIVER_AT.name),
            "sends events by their due time, so it cannot keep their order; remove one of the two",
        );
    }
    for name in [BATCH_WAIT.name, BATCH_BYTES.name]
        .into_iter()
        .filter(|name| has(name) && !has(BATCH_SIZE.name))
    {
        report.error(FieldPath::annotation(name), format!("needs {BATCH_SIZE}"));
    }
    if [&EXTERNAL, &REPLIES].iter().all(|setting| object.setting_if_valid(setting) == Some(true)) {
        report.error(
            FieldPath::annotation(REPLIES.name),
            "cannot route the replies of an outside endpoint; remove it",
        );
    }
}

/// Returns the setting that a name such as `Leat.dev/paused` or `leat.io/paused` stands for. Such a
/// name is a valid annotation, so it draws only a warning.
fn with_mistyped_prefix(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_lowercase();
    let (_, word) = name.split_once('/').filter(|(prefix, _)| prefix.starts_with("leat"))?;
    all_settings().map(AnySetting::name).find(|known| known.strip_prefix(PREFIX) == Some(word))
}

fn hint(word: &str, kind: &Kind) -> String {
    let words = all_settings().filter_map(|setting| setting.name().strip_prefix(PREFIX));
    let names = kind.settings().map(AnySetting::name).filter(|name| name.starts_with(PREFIX));
    match (nearest(word, words), Vec::from_iter(names)) {
        (Some(meant), _) => format!("did you mean \"{PREFIX}{meant}\"?"),
        (None, names) if names.is_empty() => format!("a {} has none", kind.name),
        (None, names) => format!("expected one of: {}", names.join(", ")),
    }
}
