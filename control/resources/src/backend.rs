use std::fmt;

use serde_json::{Value, json};

use crate::kinds::{self, SLED};
use crate::settings::CHANNEL;
use crate::{Backend, InvalidValue, Kind, Object, Role, did_you_mean};

impl Backend {
    /// The values of a backend that lives in the process. Others override what differs.
    pub(crate) const LOCAL: Self = Self {
        name: "",
        is_shared: false,
        is_volatile: false,
        broker_classes: &[],
        config_maps: &[],
        check_config_key: |_, _, _| false,
        settings: &[],
        check: |_, _, _| {},
        adopt_export: |_, _| {},
    };

    pub fn all() -> impl Iterator<Item = &'static Self> + Clone {
        Kind::backing_channels().filter_map(|kind| kind.backend)
    }

    /// The backend of a server that names none.
    pub fn usual() -> &'static Self {
        &SLED
    }

    pub fn named(name: &str) -> Result<&'static Self, InvalidValue> {
        Self::all().find(|backend| backend.name == name).ok_or_else(|| {
            let hint = did_you_mean(name, Self::all().map(|backend| backend.name));
            InvalidValue(format!("unknown channel {name:?}; {hint}"))
        })
    }

    pub fn of_class(class: &str) -> Option<&'static Self> {
        Self::all().find(|backend| backend.broker_classes.contains(&class))
    }

    /// Returns a `channelTemplate` that names this backend's kind of channel.
    pub(crate) fn channel_template(&self) -> Option<Value> {
        let kind = Kind::backing_channels().find(|kind| kind.backend == Some(self))?;
        Some(json!({"apiVersion": kind.api_version(), "kind": kind.name}))
    }
}

impl Kind {
    /// Returns each backend's kind of channel.
    pub fn backing_channels() -> impl Iterator<Item = &'static Self> + Clone {
        kinds::ALL.iter().copied().filter(|kind| kind.is_backing_channel())
    }

    pub fn is_backing_channel(&self) -> bool {
        self.backend.is_some() && self.has(Role::Channel)
    }
}

impl Object {
    /// The backend that holds the resource's events, if its kind or its status says which.
    pub fn backend(&self) -> Option<&'static Backend> {
        let stated =
            self.status.annotation(CHANNEL.name).and_then(|name| Backend::named(name).ok());
        self.kind.backend.filter(|own| !own.is_volatile).or(stated).or(self.kind.backend)
    }
}

impl PartialEq for Backend {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
