//! Numbers and durations as Go prints and parses them, which is how Fortio's users know them.

use std::time::Duration;

/// Go's `%g`: the shortest digits that read back as `value`.
pub fn float(value: f64) -> String {
    layout(value, &format!("{value:e}"), 6)
}

/// Go's `%.Ng`: at most `digits` significant digits.
pub fn float_digits(value: f64, digits: usize) -> String {
    let scientific = format!("{value:.*e}", digits.saturating_sub(1));
    layout(value, &scientific, digits as i32)
}

/// Rewrites Rust's scientific form, keeping the exponent only below -4 or from `limit` up.
fn layout(value: f64, scientific: &str, limit: i32) -> String {
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return match value {
            f64::INFINITY => "+Inf",
            f64::NEG_INFINITY => "-Inf",
            _ => "NaN",
        }
        .to_owned();
    };
    let exponent: i32 = exponent.parse().unwrap_or(0);
    if (-4..limit).contains(&exponent) {
        return scientific.parse().unwrap_or(value).to_string();
    }
    let mantissa = match mantissa.contains('.') {
        true => mantissa.trim_end_matches('0').trim_end_matches('.'),
        false => mantissa,
    };
    format!("{mantissa}e{exponent:+03}")
}

/// Go's `Duration.String`: `4m0s`, `1.5s`, `250ms`, `0s`.
pub fn duration(duration: Duration) -> String {
    let nanos = duration.as_nanos();
    match nanos {
        0 => "0s".to_owned(),
        1..1_000 => format!("{nanos}ns"),
        1_000..1_000_000 => format!("{}µs", decimal(nanos, 3)),
        1_000_000..1_000_000_000 => format!("{}ms", decimal(nanos, 6)),
        _ => {
            let minutes = duration.as_secs() / 60;
            let seconds = decimal(nanos % 60_000_000_000, 9);
            match (minutes / 60, minutes % 60) {
                (0, 0) => format!("{seconds}s"),
                (0, minutes) => format!("{minutes}m{seconds}s"),
                (hours, minutes) => format!("{hours}h{minutes}m{seconds}s"),
            }
        }
    }
}

/// `value` with the decimal point moved `places` to the left, and no trailing zeros.
fn decimal(value: u128, places: u32) -> String {
    let unit = 10u128.pow(places);
    let text = format!("{}.{:02$}", value / unit, value % unit, places as usize);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Text that is not a duration.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    /// It does not have the form of a duration.
    #[error("expected a number with a unit (ns, us, ms, s, m or h), such as 250ms or 1m30s")]
    Syntax,
    /// It is beyond Go's range.
    #[error("a duration can be at most 292 years")]
    TooLong,
    /// It is below zero where that has no meaning.
    #[error("this duration cannot be negative")]
    Negative,
}

/// Go's `time.ParseDuration`, for values that cannot be negative.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    let nanos = u64::try_from(parse_nanos(text, false)?).map_err(|_| DurationError::Negative)?;
    Ok(Duration::from_nanos(nanos))
}

/// Go's `time.ParseDuration`, in nanoseconds. With `days`, the units `d` and `w` count too.
pub fn parse_nanos(text: &str, days: bool) -> Result<i64, DurationError> {
    const SECOND: u128 = 1_000_000_000;
    let (sign, mut rest) = match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    match rest {
        "0" => return Ok(0),
        "" => return Err(DurationError::Syntax),
        _ => {}
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0i64;
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        rest = tail;
        let unit = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => 60 * SECOND,
            "h" => 3_600 * SECOND,
            "d" if days => 86_400 * SECOND,
            "w" if days => 604_800 * SECOND,
            _ => return Err(DurationError::Syntax),
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
            return Err(DurationError::Syntax);
        }
        let fraction = &fraction[..fraction.len().min(18)];
        let digits = |text: &str| match text {
            "" => Ok(0),
            _ => text.parse::<u64>().map_err(|_| DurationError::TooLong),
        };
        let nanos = u128::from(digits(whole)?) * unit
            + u128::from(digits(fraction)?) * unit / 10u128.pow(fraction.len() as u32);
        total = i64::try_from(nanos)
            .ok()
            .and_then(|nanos| total.checked_add(nanos))
            .ok_or(DurationError::TooLong)?;
    }
    Ok(sign * total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_print_as_in_go() {
        assert_eq!(float(50.0), "50");
        assert_eq!(float(0.000181781), "0.000181781");
        assert_eq!(float(8.4649e-5), "8.4649e-05");
        assert_eq!(float(1234567.0), "1.234567e+06");
        assert_eq!(float(f64::NAN), "NaN");
        assert_eq!(float_digits(0.0, 4), "0");
        assert_eq!(float_digits(49.971855, 5), "49.972");
        assert_eq!(float_digits(123456.0, 5), "1.2346e+05");
        assert_eq!(float_digits(99999.9, 5), "1e+05");
        assert_eq!(float_digits(-0.00001, 6), "-1e-05");
    }

    #[test]
    fn durations_read_back() {
        for text in ["0s", "7ns", "1.5µs", "250ms", "10s", "4m0s", "1h0m0.5s"] {
            assert_eq!(duration(parse_duration(text).unwrap()), text);
        }
    }

    #[test]
    fn durations_parse_as_in_go() {
        assert_eq!(parse_nanos("0", false), Ok(0));
        assert_eq!(parse_nanos(".25s", false), Ok(250_000_000));
        assert_eq!(parse_nanos("-1m30s", false), Ok(-90_000_000_000));
        assert_eq!(parse_nanos("1d", true), Ok(86_400_000_000_000));
        for text in ["", "5", "s", "1d", "1.2.3s", ".s", "1 s", "1s-", "1e3s"] {
            assert_eq!(parse_nanos(text, false), Err(DurationError::Syntax));
        }
        assert_eq!(parse_nanos("9999999h", false), Err(DurationError::TooLong));
        assert_eq!(parse_duration("-1s"), Err(DurationError::Negative));
    }
}
