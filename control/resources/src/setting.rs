//! The form in which an annotation is declared.

use std::fmt;

use crate::{InvalidValue, Role};

/// An annotation with a value of type `T`. Read it with [`Admitted::setting`](crate::Admitted::setting).
pub struct Setting<T> {
    pub name: &'static str,
    /// It applies to the kinds that have one of these roles.
    pub(crate) roles: &'static [Role],
    /// It also applies to the kinds of Knative and Leat that have these names.
    pub(crate) kinds: &'static [&'static str],
    pub parse: fn(&str) -> Result<T, InvalidValue>,
}

/// A [`Setting`] of any type.
pub trait AnySetting: Sync {
    fn name(&self) -> &'static str;

    /// The roles and the names of the kinds that it applies to.
    fn scope(&self) -> (&'static [Role], &'static [&'static str]);

    fn check(&self, text: &str) -> Result<(), InvalidValue>;
}

impl<T> AnySetting for Setting<T> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn scope(&self) -> (&'static [Role], &'static [&'static str]) {
        (self.roles, self.kinds)
    }

    fn check(&self, text: &str) -> Result<(), InvalidValue> {
        (self.parse)(text).map(drop)
    }
}

impl<T> fmt::Display for Setting<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Declares settings, and lists them in `SETTINGS`, so that none can be left out of admission.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $value:ty = $setting:expr;)*) => {
        $($(#[$doc])* pub static $name: $crate::Setting<$value> = $setting;)*

        pub(crate) static SETTINGS: &[&dyn $crate::AnySetting] = &[$(&$name),*];
    };
}

pub(crate) use settings;
