//! The environment, with errors that name the variable.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

/// Environment variables. An empty one counts as unset.
pub(crate) struct Env {
    values: HashMap<OsString, OsString>,
    /// Every name that has been looked up.
    asked: RefCell<BTreeSet<String>>,
}

impl Env {
    pub(crate) fn new(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        Self {
            asked: RefCell::default(),
            values: variables
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        }
    }

    /// Gives a variable this value, unless it has one. An empty one stays so.
    pub(super) fn set_default(&mut self, name: &str, value: &str) {
        self.values
            .entry(name.into())
            .or_insert_with(|| value.into());
    }

    /// Each `CULVERT_` variable that nothing has asked for but that is close to one that was, and that
    /// one. Others are left alone: Kubernetes makes such variables for a Service called culvert.
    pub(crate) fn misspelt(&self) -> Vec<(&str, String)> {
        let asked = self.asked.borrow();
        let names = self.values.keys().filter_map(|name| name.to_str());
        let nearest = |name: &str| {
            let distances = asked
                .iter()
                .map(|known| (strsim::damerau_levenshtein(name, known), known));
            distances
                .min()
                .filter(|(distance, _)| (1..=3).contains(distance))
                .map(|(_, known)| known.clone())
        };
        names
            .filter(|name| name.starts_with("CULVERT_"))
            .filter_map(|name| Some((name, nearest(name)?)))
            .collect()
    }

    /// The value as it is, for text whose indentation matters.
    pub(super) fn raw(&self, name: &str) -> Result<Option<&str>> {
        self.asked.borrow_mut().insert(name.to_owned());
        let value = self
            .values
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
        for name in self.values.keys().filter_map(|name| name.to_str()) {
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
    pub(super) fn labels(&self) -> Result<Option<BTreeMap<String, String>>> {
        let wanted = r#"a JSON object of strings, like {"app":"web"}"#;
        self.parse("ISTIO_METAJSON_LABELS", wanted, |json| {
            serde_json::from_str(json).ok()
        })
    }
}
