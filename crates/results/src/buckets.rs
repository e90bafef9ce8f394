//! Fortio's view of a distribution: exact moments and 57 fixed buckets, as JSON and as text.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::go::{float, float_digits};
use crate::histogram::{Histogram, Unit};
use crate::moments::Moments;
use crate::packed::Packed;

/// The buckets' upper bounds, in units of the resolution. One more bucket holds the rest.
const BOUNDS: [u32; 57] = [
    0,
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    9,
    10,
    11,
    12,
    14,
    16,
    18,
    20,
    25,
    30,
    35,
    40,
    45,
    50,
    60,
    70,
    80,
    90,
    100,
    120,
    140,
    160,
    180,
    200,
    250,
    300,
    350,
    400,
    450,
    500,
    600,
    700,
    800,
    900,
    1000,
    2000,
    3000,
    4000,
    5000,
    7500,
    10000,
    20000,
    30000,
    40000,
    50000,
    75000,
    100000,
    u32::MAX,
];

/// Where Fortio's buckets lie: its `-offset` and `-r`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    /// The upper bound of the first bucket.
    pub offset: f64,
    /// The width of the narrowest buckets.
    pub resolution: f64,
}

impl Scale {
    /// Fortio's default for durations.
    pub const DURATIONS: Self = Self::of(0.001);
    /// The scale of `Sizes`.
    pub const SIZES: Self = Self::of(100.0);
    /// The scale of `HeaderSizes`.
    pub const HEADER_SIZES: Self = Self::of(5.0);

    /// A scale that starts at zero.
    pub const fn of(resolution: f64) -> Self {
        Self {
            offset: 0.0,
            resolution,
        }
    }

    fn index(self, value: f64) -> usize {
        // The margin keeps a value that lies on a bound below it, despite the division's rounding.
        let scaled = (value - self.offset) / self.resolution - 1e-9;
        BOUNDS[..BOUNDS.len() - 1].partition_point(|&bound| f64::from(bound) < scaled)
    }

    fn bound(self, index: usize) -> f64 {
        self.resolution * f64::from(BOUNDS[index]) + self.offset
    }
}

/// Fortio's own histogram. It serves the values that can be negative: sleep times and clock skew.
#[derive(Clone, Debug)]
pub struct Buckets {
    scale: Scale,
    counts: [u64; BOUNDS.len()],
    pub(crate) moments: Moments,
}

impl Buckets {
    /// An empty histogram.
    pub fn new(scale: Scale) -> Self {
        Self {
            scale,
            counts: [0; BOUNDS.len()],
            moments: Moments::default(),
        }
    }

    /// Adds one value.
    pub fn record(&mut self, value: f64) {
        self.record_n(value, 1);
    }

    pub(crate) fn record_n(&mut self, value: f64, count: u64) {
        let slot = &mut self.counts[self.scale.index(value)];
        *slot = slot.saturating_add(count);
        self.moments.record_n(value, count);
    }

    /// Adds all of `other`, which has the same scale.
    pub fn merge(&mut self, other: &Self) {
        for (ours, theirs) in self.counts.iter_mut().zip(other.counts) {
            *ours = ours.saturating_add(theirs);
        }
        self.moments.merge(&other.moments);
    }

    /// The form that is saved and printed, with percentiles interpolated as Fortio does.
    pub fn export(&self, percentiles: &[f64]) -> HistogramData {
        let moments = &self.moments;
        let mut data = Vec::<Bucket>::new();
        let mut seen = 0.0;
        for (index, &count) in self.counts.iter().enumerate().filter(|(_, n)| **n > 0) {
            seen += count as f64;
            data.push(Bucket {
                start: match data.is_empty() {
                    true => moments.min,
                    false => self.scale.bound(index - 1),
                },
                end: self.scale.bound(index),
                percent: 100.0 * seen / moments.count as f64,
                count,
            });
        }
        if let Some(last) = data.last_mut() {
            last.end = moments.max;
        }
        let mut exported = HistogramData {
            count: moments.count,
            min: moments.min,
            max: moments.max,
            sum: moments.sum,
            avg: moments.mean(),
            std_dev: moments.deviation(),
            data,
            ..HistogramData::default()
        };
        exported.percentiles = exported.percentiles_at(percentiles);
        exported
    }
}

/// A distribution as a result file holds it: seconds for durations, bytes for sizes.
///
/// Prints as Fortio's block of text, from `count` to the last `# target` line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HistogramData {
    /// How many values there are.
    pub count: u64,
    /// The smallest value.
    pub min: f64,
    /// The largest value.
    pub max: f64,
    /// The sum of all values.
    pub sum: f64,
    /// The mean.
    pub avg: f64,
    /// The population's standard deviation.
    pub std_dev: f64,
    /// The buckets that are not empty, in ascending order.
    #[serde(default, with = "crate::null::null_if_empty")]
    pub data: Vec<Bucket>,
    /// The percentiles that the run asked for. [`Self::percentile`] gives any other.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(deserialize_with = "crate::null::null_if_empty::deserialize")]
    pub percentiles: Vec<Percentile>,
    /// Saved under the result's `HDR` key, so that this object has only Fortio's keys.
    #[serde(skip)]
    pub(crate) hdr: Option<(Packed, Unit)>,
}

/// One of Fortio's buckets.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Bucket {
    /// The lower bound, which only the first bucket includes.
    pub start: f64,
    /// The upper bound, included.
    pub end: f64,
    /// The share of all values up to `end`, from 0 to 100.
    pub percent: f64,
    /// How many values fell here.
    pub count: u64,
}

/// The value at one percentile.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Percentile {
    /// Between 0 and 100.
    pub percentile: f64,
    /// In the histogram's unit.
    pub value: f64,
}

impl HistogramData {
    /// The value at `percentile` (0 to 100), or `None` of an empty histogram.
    pub fn percentile(&self, percentile: f64) -> Option<f64> {
        self.percentiles_at(&[percentile]).first().map(|p| p.value)
    }

    /// The values at several percentiles, or none of an empty histogram. They come from the HDR
    /// data where there is some, else from the file's list, else by Fortio's interpolation.
    pub fn percentiles_at(&self, percentiles: &[f64]) -> Vec<Percentile> {
        if self.count == 0 {
            return Vec::new();
        }
        let exact = self.histogram().zip(self.hdr.as_ref());
        let at = |percentile| match &exact {
            Some((histogram, (_, unit))) => unit.export(histogram.percentile(percentile) as f64),
            None => {
                (self.saved_percentile(percentile)).unwrap_or_else(|| self.interpolate(percentile))
            }
        };
        let entry = |&percentile| Percentile {
            percentile,
            value: at(percentile),
        };
        percentiles.iter().map(entry).collect()
    }

    /// The value at `percentile`, if the file lists it.
    pub(crate) fn saved_percentile(&self, percentile: f64) -> Option<f64> {
        let stated = self.percentiles.iter().find(|p| p.percentile == percentile);
        stated.map(|p| p.value)
    }

    /// The value at `percentile` once `part` of the values is taken out, if any are left.
    pub(crate) fn percentile_without(&self, part: &Self, percentile: f64) -> Option<f64> {
        let count = self
            .count
            .checked_sub(part.count)
            .filter(|&left| left > 0)?;
        if let (Some((all, unit)), Some((part, _))) = (&self.hdr, &part.hdr) {
            let mut rest = all.unpack().hdr().clone();
            rest.subtract(part.unpack().hdr()).ok()?;
            return Some(unit.export(Histogram::from_hdr(&rest).percentile(percentile) as f64));
        }
        let mut data = self.data.clone();
        for taken in &part.data {
            let index = data.partition_point(|bucket| bucket.end < taken.end);
            let bucket = data.get_mut(index)?;
            bucket.count = bucket.count.checked_sub(taken.count)?;
        }
        data.retain(|bucket| bucket.count > 0);
        let mut seen = 0.0;
        for bucket in &mut data {
            seen += bucket.count as f64;
            bucket.percent = 100.0 * seen / count as f64;
        }
        let rest = Self {
            count,
            min: data.first()?.start,
            max: data.last()?.end,
            data,
            ..Self::default()
        };
        Some(rest.interpolate(percentile))
    }

    fn interpolate(&self, percentile: f64) -> f64 {
        let mut previous = 100.0 / self.count as f64;
        if percentile <= previous {
            return self.min;
        }
        for bucket in &self.data {
            if percentile <= bucket.percent {
                let share = (percentile - previous) / (bucket.percent - previous);
                return bucket.start + share * (bucket.end - bucket.start);
            }
            previous = bucket.percent;
        }
        self.max
    }

    /// The full histogram, in nanoseconds or bytes. Fortio's own files have none.
    pub fn histogram(&self) -> Option<Histogram> {
        let (packed, unit) = self.hdr.as_ref()?;
        let moments = self.moments().scaled(|value| unit.import(value));
        Some(packed.unpack().with_moments(moments))
    }

    /// Joins histograms without loss. `None` if one that has values lacks HDR data.
    pub fn merge<'a>(
        parts: impl IntoIterator<Item = &'a Self>,
        scale: Scale,
        percentiles: &[f64],
    ) -> Option<Self> {
        let (mut sum, mut unit) = (Histogram::new(), Unit::Seconds);
        for part in parts.into_iter().filter(|part| part.count > 0) {
            sum.merge(&part.histogram()?);
            unit = part.hdr.as_ref()?.1;
        }
        Some(sum.export(unit, scale, percentiles))
    }

    /// Count, extremes, mean and deviation.
    pub fn moments(&self) -> Moments {
        Moments {
            count: self.count,
            min: self.min,
            max: self.max,
            sum: self.sum,
            squares: (self.std_dev.powi(2) + self.avg.powi(2)) * self.count as f64,
        }
    }
}

impl fmt::Display for HistogramData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.data.is_empty() {
            return f.write_str("no data");
        }
        let moments = self.moments();
        write!(f, "{moments}\n# range, mid point, percentile, count")?;
        for (index, bucket) in self.data.iter().enumerate() {
            write!(
                f,
                "\n{} {} <= {} , {} , {:.2}, {}",
                if index == 0 { ">=" } else { ">" },
                float_digits(bucket.start, 6),
                float_digits(bucket.end, 6),
                float_digits((bucket.start + bucket.end) / 2.0, 6),
                bucket.percent,
                bucket.count,
            )?;
        }
        self.percentiles.iter().try_for_each(|p| write!(f, "\n{p}"))
    }
}

impl fmt::Display for Percentile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (percentile, value) = (float(self.percentile), float_digits(self.value, 6));
        write!(f, "# target {percentile}% {value}")
    }
}

impl Histogram {
    /// The form that is saved and printed: Fortio's buckets, with percentiles from the HDR data.
    pub fn export(&self, unit: Unit, scale: Scale, percentiles: &[f64]) -> HistogramData {
        let mut buckets = Buckets::new(scale);
        for step in self.hdr.iter_recorded() {
            let value = self.hdr.lowest_equivalent(step.value_iterated_to()) as f64;
            let value = value.max(self.moments.min);
            buckets.record_n(unit.export(value), step.count_at_value());
        }
        buckets.moments = self.moments.scaled(|value| unit.export(value));
        let mut data = buckets.export(&[]);
        data.hdr = Some((self.pack(), unit));
        data.percentiles = data.percentiles_at(percentiles);
        data
    }
}
