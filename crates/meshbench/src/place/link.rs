//! The link that a study asks for between the client and the server.

use std::time::{Duration, Instant};
use std::{fmt, fs};

use anyhow::Context;
use culvert_netns::{Pod, Shape};
use culvert_results::format::Unit;
use culvert_results::go;
use serde::{Deserialize, Serialize};

const MILLION: f64 = 1e6;
/// The Ethernet, IPv4 and TCP headers of a segment.
pub(crate) const TCP_HEADERS: f64 = 66.0;

/// The time, and the bytes of TCP payload that have reached the pod by then.
pub(crate) fn received_payload(pod: &Pod) -> anyhow::Result<(Instant, f64)> {
    let (now, table) = pod.enter(|| {
        let table = fs::read_to_string("/proc/thread-self/net/dev");
        (Instant::now(), table)
    });
    let table = table?;
    let counters = (table.lines()).find_map(|line| line.trim_start().strip_prefix("eth0:"));
    let mut numbers = (counters.unwrap_or_default().split_whitespace()).flat_map(str::parse::<f64>);
    let (bytes, frames) = (numbers.next().zip(numbers.next())).context("eth0 has no counters")?;
    // A frame of many segments has their headers only once.
    Ok((now, bytes - frames * TCP_HEADERS))
}

/// Each property holds in both directions. One that is not set is perfect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
#[serde(rename_all = "camelCase")]
#[command(next_help_heading = "The link between client and server (needs namespaces)")]
pub(crate) struct LinkSpec {
    /// Its rate in each direction, such as 10Mbit or 1Gbit [default: the study's own]
    #[arg(long = "link-rate", value_name = "RATE", value_parser = Self::parse_rate)]
    pub(crate) rate: Option<u64>,
    /// Its delay in each direction, such as 25ms for a round trip of 50 [default: the study's own]
    #[arg(long = "link-delay", value_name = "DURATION", value_parser = Self::parse_delay)]
    pub(crate) delay: Option<Duration>,
    /// The packets that it loses in each direction, such as 1% [default: the study's own]
    #[arg(long = "link-loss", value_name = "PERCENT", value_parser = Self::parse_loss)]
    pub(crate) loss_per_million: Option<u32>,
}

impl LinkSpec {
    /// `link` with whatever is set here in place of its own, or nothing if neither sets anything.
    pub(crate) fn over(self, link: Option<Self>) -> Option<Self> {
        if self == Self::default() {
            return link;
        }
        let link = link.unwrap_or_default();
        Some(Self {
            rate: self.rate.or(link.rate),
            delay: self.delay.or(link.delay),
            loss_per_million: self.loss_per_million.or(link.loss_per_million),
        })
    }

    pub(crate) fn shape(self, seed: u64) -> Shape {
        Shape {
            rate: self.rate,
            delay: self.delay.unwrap_or_default(),
            loss: f64::from(self.loss_per_million.unwrap_or(0)) / MILLION,
            seed,
            ..Shape::default()
        }
    }

    pub(crate) fn parse_rate(text: &str) -> Result<u64, String> {
        let text = text.to_ascii_lowercase();
        let text = text.strip_suffix("/s").unwrap_or(&text);
        let scaled = |(unit, scale): (&str, f64)| Some(number_before(unit, text)? * scale);
        let mut units = [("kbit", 1e3), ("mbit", 1e6), ("gbit", 1e9)].into_iter();
        (units.find_map(scaled))
            .filter(|rate| (1e5..=1e10).contains(rate))
            .map(|rate| rate.round() as u64)
            .ok_or_else(|| "give 100kbit to 10Gbit, such as 10Mbit".to_owned())
    }

    pub(crate) fn parse_delay(text: &str) -> Result<Duration, String> {
        (go::parse_duration(text).ok())
            .filter(|delay| *delay <= Duration::from_millis(500))
            .ok_or_else(|| "give 0ms to 500ms, such as 25ms".to_owned())
    }

    pub(crate) fn parse_loss(text: &str) -> Result<u32, String> {
        number_before("%", text)
            .filter(|percent| *percent == 0.0 || (0.01..=20.0).contains(percent))
            .map(|percent| (percent / 100.0 * MILLION).round() as u32)
            .ok_or_else(|| "give 0%, or 0.01% to 20%, with the percent sign".to_owned())
    }
}

fn number_before(unit: &str, text: &str) -> Option<f64> {
    text.strip_suffix(unit)?.trim().parse().ok()
}

/// Such as "1 Gbit/s, a 50 ms round trip and 1% loss".
impl fmt::Display for LinkSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape { delay, loss, .. } = self.shape(0);
        let rate = (self.rate).map_or("no rate limit".to_owned(), |rate| {
            Unit::BitsPerSecond.brief(rate as f64)
        });
        let delay = match (2 * delay).as_secs_f64() {
            0.0 => "no added delay".to_owned(),
            seconds => format!("a round trip of {}", Unit::Seconds.brief(seconds)),
        };
        let loss = match loss {
            0.0 => "no".to_owned(),
            share => Unit::Share.brief(share),
        };
        write!(formatter, "{rate}, {delay} and {loss} loss")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_needs_a_unit_that_has_one_meaning() {
        for text in ["1.5Mbit", "1500kbit", "1.5 Mbit/s", "0.0015gbit"] {
            assert_eq!(LinkSpec::parse_rate(text), Ok(1_500_000), "{text}");
        }
        // To `tc`, mbps is megabytes.
        for text in [
            "10", "10M", "10mbps", "1,5Mbit", "NaNMbit", "0Mbit", "1kbit",
        ] {
            assert!(LinkSpec::parse_rate(text).is_err(), "{text}");
        }
        assert_eq!(LinkSpec::parse_loss("0.07 %"), Ok(700));
        for text in ["0.01", "1", "-1%", "100%", "inf%"] {
            assert!(LinkSpec::parse_loss(text).is_err(), "{text}");
        }
        for text in ["25", "-1ms", "2s"] {
            assert!(LinkSpec::parse_delay(text).is_err(), "{text}");
        }
    }
}
