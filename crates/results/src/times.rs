//! Distributions of times as a result holds them, for a run, a step or an endpoint.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::format;
use crate::histogram::{Histogram, Unit};
use crate::moments::Moments;
use crate::packed::Packed;
use crate::timing::Timing;

/// One distribution, in seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Times {
    /// How many values there are.
    pub count: u64,
    /// The smallest.
    pub min: f64,
    /// The mean.
    pub avg: f64,
    /// The largest.
    pub max: f64,
    /// By names such as `p99.9`.
    percentiles: BTreeMap<String, f64>,
    /// Steps leave it out.
    #[serde(rename = "HDR", skip_serializing_if = "Option::is_none")]
    hdr: Option<Packed>,
    /// The same for the calls that succeeded, if others are among the values.
    #[serde(skip_serializing_if = "Option::is_none")]
    successes: Option<Box<Self>>,
}

impl Times {
    /// Keeps the full data, and lists `percentiles` beside p50 and p99.
    pub fn new(all: &Histogram, successes: Option<&Histogram>, percentiles: &[f64]) -> Self {
        let moments = all.moments.scaled(|nanos| Unit::Seconds.export(nanos));
        let listed = percentiles.iter().chain(&[50.0, 99.0]);
        let listed = listed.filter(|_| all.count() > 0).map(|&percent| {
            let value = Unit::Seconds.export(all.percentile(percent) as f64);
            (format::percentile(percent), value)
        });
        Self {
            count: moments.count,
            min: moments.min,
            avg: moments.mean(),
            max: moments.max,
            percentiles: listed.collect(),
            hdr: Some(all.pack()),
            successes: successes.map(|it| Box::new(Self::new(it, None, percentiles))),
        }
    }

    /// The value at `percent`. `None` without values, or where only other percentiles were kept.
    pub fn percentile(&self, percent: f64) -> Option<f64> {
        match self.percentiles.get(&format::percentile(percent)) {
            _ if self.count == 0 => None,
            _ if percent >= 100.0 => Some(self.max),
            Some(&listed) => Some(listed),
            None => Some(Unit::Seconds.export(self.histogram()?.percentile(percent) as f64)),
        }
    }

    /// The times of the calls that succeeded.
    pub fn successes(&self) -> &Self {
        self.successes.as_deref().unwrap_or(self)
    }

    fn histogram(&self) -> Option<Histogram> {
        let moments = Moments {
            count: self.count,
            min: Unit::Seconds.import(self.min),
            max: Unit::Seconds.import(self.max),
            sum: self.avg * 1e9 * self.count as f64,
            squares: 0.0,
        };
        Some(self.hdr.as_ref()?.unpack().with_moments(moments))
    }

    fn merge(parts: &[&Self], percentiles: &[f64]) -> Self {
        let sum = |pick: fn(&Self) -> &Self| {
            let mut sum = Histogram::new();
            for part in parts.iter().filter_map(|part| pick(part).histogram()) {
                sum.merge(&part);
            }
            sum
        };
        let some_failed = parts.iter().any(|part| part.successes.is_some());
        let successes = some_failed.then(|| sum(Self::successes));
        Self::new(&sum(|all| all), successes.as_ref(), percentiles)
    }

    fn adds_up(&self) -> bool {
        let in_hdr = self.hdr.as_ref().map(|hdr| hdr.decode().len());
        in_hdr.unwrap_or(0) == self.count && self.successes.iter().all(|it| it.adds_up())
    }
}

/// The distributions of some calls, by [`Timing::key`]. A later release may add keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timings(BTreeMap<String, Times>);

impl Timings {
    /// One of them, if it was measured.
    pub fn get(&self, timing: Timing) -> Option<&Times> {
        self.0.get(timing.key())
    }

    /// Those that were measured, in the order of [`Timing::ALL`].
    pub fn iter(&self) -> impl Iterator<Item = (Timing, &Times)> {
        let all = Timing::ALL.into_iter();
        all.filter_map(|timing| Some((timing, self.get(timing)?)))
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Keeps only what is listed, as a step does.
    pub fn drop_hdr(&mut self) {
        for times in self.0.values_mut() {
            times.hdr = None;
            times.successes.iter_mut().for_each(|it| it.hdr = None);
        }
    }

    /// Joins them without loss.
    pub(crate) fn merge(parts: &[&Self], percentiles: &[f64]) -> Self {
        let joined = Timing::ALL.into_iter().filter_map(|timing| {
            let parts = Vec::from_iter(parts.iter().filter_map(|part| part.get(timing)));
            (!parts.is_empty()).then(|| (timing, Times::merge(&parts, percentiles)))
        });
        joined.collect()
    }

    /// Whether each has its full data, with as many values as it says.
    pub(crate) fn add_up(&self) -> bool {
        self.iter().all(|(_, times)| times.adds_up())
    }
}

impl FromIterator<(Timing, Times)> for Timings {
    fn from_iter<I: IntoIterator<Item = (Timing, Times)>>(entries: I) -> Self {
        let keyed = (entries.into_iter()).map(|(timing, times)| (timing.key().to_owned(), times));
        Self(keyed.collect())
    }
}
