//! The environment, with errors that name the variable.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

/// Environment variables. An empty one counts as unset.
pub(crate) struct Env(HashMap<OsString, OsString>);

impl Env {
    pub(crate) fn new(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        Self(
            variables
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        )
    }

    /// The value as it is, for text whose indentation matters.
    pub(super) fn raw(&self, name: &str) -> Result<Option<&str>> {
        let value = self
            .0
            .get(&OsString::from(name))
            .filter(|value| !value.is_empty());
        value
            .map(|value| {
                value
                    .to_str()
                    .with_context(|| format!("{name} is not UTF-8"))
            })
            .transpose()
    }

    pub(crate) fn text(&self, name: &str) -> Result<Option<&str>> {
        Ok(self
            .raw(name)?
            .map(str::trim)
            .filter(|value| !value.is_empty()))
    }

    /// The variables whose names start with `prefix`, without it.
    pub(super) fn prefixed(&self, prefix: &str) -> Result<BTreeMap<&str, &str>> {
        let mut found = BTreeMap::new();
        for name in self.0.keys().filter_map(|name| name.to_str()) {
            if let Some(rest) = name.strip_prefix(prefix) {
                found.extend(self.text(name)?.map(|value| (rest, value)));
            }
        }
        Ok(found)
    }

    /// `wanted` completes "give ...", for when `parse` finds nothing.
    pub(crate) fn parse<T>(
        &self,
        name: &str,
        wanted: impl Display,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let invalid = |value| anyhow!("{name}={value:?} is invalid; give {wanted}");
        self.text(name)?
            .map(|value| parse(value).ok_or_else(|| invalid(value)))
            .transpose()
    }

    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.parse(name, "true or false", |value| {
            value.to_ascii_lowercase().parse().ok()
        })
    }

    pub(super) fn number<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: FromStr + PartialOrd + Display,
    {
        let wanted = format_args!("a number from {} to {}", range.start(), range.end());
        self.parse(name, wanted, |value| {
            value.parse().ok().filter(|number| range.contains(number))
        })
    }

    pub(super) fn duration(
        &self,
        name: &str,
        seconds: RangeInclusive<u64>,
    ) -> Result<Option<Duration>> {
        let wanted = format_args!(
            "a duration like 25s or 5m, from {} to {} seconds",
            seconds.start(),
            seconds.end()
        );
        self.parse(name, wanted, |value| {
            crate::duration::parse(value)
                .ok()
                .filter(|duration| seconds.contains(&duration.as_secs()))
        })
    }

    /// The pod's labels, as Istio hands them to a sidecar.
    pub(super) fn labels(&self) -> Result<BTreeMap<String, String>> {
        let wanted = r#"a JSON object of strings, like {"app":"web"}"#;
        Ok(self
            .parse("ISTIO_METAJSON_LABELS", wanted, |json| {
                serde_json::from_str(json).ok()
            })?
            .unwrap_or_default())
    }
}
