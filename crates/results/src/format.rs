//! Numbers as people read them: three significant digits and a fitting unit.
//!
//! A value that is not finite is shown as [`MISSING`], never as `NaN`.

/// Stands in for a figure that was not measured.
pub const MISSING: &str = "–";

/// What a figure measures, which decides how it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// A duration in seconds: `412 µs`.
    Seconds,
    /// A plain number: `12,480`.
    Count,
    /// Events per second: `12,480/s`.
    PerSecond,
    /// A size in bytes: `3.25 MiB`.
    Bytes,
    /// Bits per second: `9.41 Gbit/s`.
    BitsPerSecond,
    /// A ratio: `1.62×`.
    Ratio,
    /// A share from 0 to 1: `12.5%`.
    Share,
}

impl Unit {
    /// Writes `value` for a table or a tooltip.
    pub fn format(self, value: f64) -> String {
        self.write(value, number)
    }

    /// Writes a difference, with its sign: `+41.0 µs`.
    pub fn signed(self, value: f64) -> String {
        let sign = if value > 0.0 && value.is_finite() {
            "+"
        } else {
            ""
        };
        format!("{sign}{}", self.format(value))
    }

    /// Writes `value` as briefly as possible, for an axis: `2 ms`, `15k/s`.
    pub fn brief(self, value: f64) -> String {
        match self {
            Self::Count | Self::PerSecond => self.write(value, |value| {
                let (value, prefix) = scaled(value, 1e3, &["", "k", "M", "G"]);
                format!("{}{prefix}", trimmed(value))
            }),
            _ => self.write(value, trimmed),
        }
    }

    fn write(self, value: f64, digits: impl Fn(f64) -> String) -> String {
        if !value.is_finite() {
            return MISSING.to_owned();
        }
        let (value, suffix) = match self {
            Self::Seconds if value == 0.0 => return "0".to_owned(),
            Self::Seconds => scaled(value * 1e9, 1e3, &[" ns", " µs", " ms", " s"]),
            Self::Count => (value, ""),
            Self::PerSecond => (value, "/s"),
            Self::Bytes => scaled(value, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB"]),
            Self::BitsPerSecond => scaled(value, 1e3, &[" bit/s", " kbit/s", " Mbit/s", " Gbit/s"]),
            Self::Ratio => (value, "×"),
            // Nearly all must not read as all.
            Self::Share if (0.999..1.0).contains(&value) => {
                let decimals = (-(100.0 - value * 100.0).log10()).ceil().min(9.0) as usize + 1;
                return format!(
                    "{}%",
                    without_zeros(&format!("{:.decimals$}", value * 100.0))
                );
            }
            Self::Share => (value * 100.0, "%"),
        };
        let whole =
            matches!(suffix, "" | " B" | "%") && value.fract() == 0.0 && value.abs() < 100.0;
        if whole {
            return format!("{}{suffix}", value + 0.0);
        }
        digits(value) + suffix
    }
}

/// Writes at least three significant digits, with thousands grouped: `0.0412`, `4.12`, `41,200`.
pub fn number(value: f64) -> String {
    if !value.is_finite() {
        return MISSING.to_owned();
    }
    if value == 0.0 {
        return "0".to_owned();
    }
    // The nudge gives 9.996 the decimals of the 10.0 that it rounds to.
    let magnitude = (value.abs() * 1.0005).log10().floor();
    let decimals = (2.0 - magnitude).clamp(0.0, 12.0) as usize;
    if decimals > 0 {
        return format!("{value:.decimals$}");
    }
    let sign = if value < 0.0 { "-" } else { "" };
    format!("{sign}{}", grouped(&format!("{:.0}", value.abs())))
}

/// Writes a count in full: `1,204,377`.
pub fn count(value: u64) -> String {
    grouped(&value.to_string())
}

/// Names a percentile: `p99.9`, and `max` for 100.
pub fn percentile(percent: f64) -> String {
    if percent >= 100.0 {
        return "max".to_owned();
    }
    format!("p{}", without_zeros(&format!("{percent:.6}")))
}

/// Writes a time since the start of a run: `2.5 s`, `4m30s`, `2h15m`.
pub fn elapsed(seconds: f64) -> String {
    if seconds < 120.0 || !seconds.is_finite() {
        return format!("{} s", trimmed(seconds));
    }
    let total = seconds.round() as u64;
    [
        (total / 3600, 'h'),
        (total / 60 % 60, 'm'),
        (total % 60, 's'),
    ]
    .iter()
    .filter(|(amount, _)| *amount > 0)
    .map(|(amount, unit)| format!("{amount}{unit}"))
    .collect()
}

fn scaled(mut value: f64, step: f64, units: &[&'static str]) -> (f64, &'static str) {
    let mut index = 0;
    while value.abs() >= step - 0.5 && index + 1 < units.len() {
        value /= step;
        index += 1;
    }
    (value, units[index])
}

fn trimmed(value: f64) -> String {
    without_zeros(&number(value)).to_owned()
}

fn without_zeros(text: &str) -> &str {
    if text.contains('.') {
        text.trim_end_matches('0').trim_end_matches('.')
    } else {
        text
    }
}

fn grouped(digits: &str) -> String {
    let mut text = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_get_three_digits_and_a_unit() {
        for (unit, value, expected) in [
            (Unit::Seconds, 0.000_412_3, "412 µs"),
            (Unit::Seconds, 0.000_999_7, "1.00 ms"),
            (Unit::Seconds, 0.009_996, "10.0 ms"),
            (Unit::Seconds, -0.000_041, "-41.0 µs"),
            (Unit::Seconds, 4321.0, "4,321 s"),
            (Unit::Seconds, f64::NAN, MISSING),
            (Unit::Count, 7.0, "7"),
            (Unit::PerSecond, 123_456.7, "123,457/s"),
            (Unit::Bytes, 3.25 * 1_048_576.0, "3.25 MiB"),
            (Unit::BitsPerSecond, 9.41e9, "9.41 Gbit/s"),
            (Unit::Ratio, 1.0, "1.00×"),
            (Unit::Share, 0.000_012, "0.00120%"),
            (Unit::Share, 0.0, "0%"),
            (Unit::Share, 0.999_987, "99.9987%"),
        ] {
            assert_eq!(unit.format(value), expected);
        }
    }

    #[test]
    fn labels_are_brief() {
        assert_eq!(Unit::Seconds.brief(0.002), "2 ms");
        assert_eq!(Unit::PerSecond.brief(15_000.0), "15k/s");
        assert_eq!(Unit::Seconds.signed(0.000_041), "+41.0 µs");
        assert_eq!(percentile(99.9), "p99.9");
        assert_eq!(percentile(50.0), "p50");
        assert_eq!(elapsed(270.0), "4m30s");
        assert_eq!(count(1_204_377), "1,204,377");
    }
}
