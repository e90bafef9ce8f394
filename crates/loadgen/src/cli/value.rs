//! Parsers for the values of flags, which accept what Go accepts.

use std::time::Duration;

pub(crate) use culvert_results::go::parse_duration as duration;
use culvert_results::go::{DurationError, parse_nanos};

pub(crate) fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("expected true or false"),
    }
}

/// A whole number in any of Go's bases: `16`, `0x10`, `0o20`, `020`, `0b10000`, `1_000`.
pub(crate) fn int<T: TryFrom<i128>>(text: &str) -> Result<T, &'static str> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let unsigned = unsigned.replace('_', "").to_ascii_lowercase();
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x", digits)) => (16, digits),
        Some(("0o", digits)) => (8, digits),
        Some(("0b", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, &*unsigned),
        _ => (10, &*unsigned),
    };
    if digits.is_empty() || !digits.chars().all(|c| c.is_digit(radix)) {
        return Err("expected a whole number");
    }
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let number = i128::from_str_radix(digits, radix).ok();
    number
        .and_then(|number| T::try_from(sign * number).ok())
        .ok_or("the number is out of range")
}

pub(crate) fn float(text: &str) -> Result<f64, &'static str> {
    let number = text.replace('_', "").parse::<f64>().ok();
    number.filter(|n| n.is_finite()).ok_or("expected a number")
}

/// A duration that may be negative, in nanoseconds.
pub(crate) fn signed_duration(text: &str) -> Result<i64, DurationError> {
    parse_nanos(text, false)
}

/// A duration in which days count too, and anything negative is zero.
pub(crate) fn long_duration(text: &str) -> Result<Duration, DurationError> {
    let nanos = parse_nanos(text, true)?;
    Ok(Duration::from_nanos(nanos.try_into().unwrap_or(0)))
}

/// `Key: Value`. The value keeps its white space, since `User-Agent:` and `User-Agent: ` differ.
pub(crate) fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once(':').ok_or("expected `Key: Value`")?;
    let name = name.trim();
    http::HeaderName::try_from(name).map_err(|_| "that is not a valid header name")?;
    http::HeaderValue::try_from(value.trim())
        .map_err(|_| "a header's value cannot hold control characters")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// `min:max` in either order, or one number for both. Empty is `0:0`.
pub(crate) fn range(text: &str) -> Result<[u32; 2], &'static str> {
    if text.is_empty() {
        return Ok([0, 0]);
    }
    let (first, second) = text.split_once(':').unwrap_or((text, text));
    match (first.parse::<u32>(), second.parse::<u32>()) {
        (Ok(a), Ok(b)) => Ok([a.min(b), a.max(b)]),
        _ => Err("expected a count of calls, or a range such as 10:30"),
    }
}

/// Percentiles between commas, each above 0 and below 100.
pub(crate) fn percentiles(text: &str) -> Result<Vec<f64>, &'static str> {
    let items = text
        .split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty());
    let list = items
        .map(float)
        .collect::<Result<Vec<_>, _>>()
        .unwrap_or_default();
    match !list.is_empty() && list.iter().all(|&p| p > 0.0 && p < 100.0) {
        true => Ok(list),
        false => Err("expected numbers above 0 and below 100, such as 50,99,99.9"),
    }
}

/// Rates between commas, or `first:last:step`.
pub(crate) fn rates(text: &str) -> Result<Box<[f64]>, &'static str> {
    const MAX: usize = 1000;
    let list: Box<[f64]> = match *text.split(':').collect::<Vec<_>>() {
        [list] => list.split(',').map(rate).collect::<Result<_, _>>()?,
        [first, last, step] => {
            let (first, last, step) = (rate(first)?, rate(last)?, rate(step)?);
            let count = ((last - first).abs() / step + 1e-9) as usize;
            let step = step.copysign(last - first);
            (0..=count.min(MAX))
                .map(|index| first + step * index as f64)
                .collect()
        }
        _ => return Err("expected a list such as 100,500,2000, or first:last:step"),
    };
    Some(list)
        .filter(|list| list.len() <= MAX)
        .ok_or("that is more than 1000 steps")
}

/// `min:max`, in calls per second.
pub(crate) fn rate_range(text: &str) -> Result<[f64; 2], &'static str> {
    let (min, max) = text
        .split_once(':')
        .ok_or("expected min:max, such as 100:20000")?;
    let range = [rate(min)?, rate(max)?];
    Some(range)
        .filter(|[min, max]| min <= max)
        .ok_or("the lower rate comes first")
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = float(text.trim()).ok().filter(|&rate| rate > 0.0);
    rate.ok_or("every rate must be a number above 0")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_parse_as_in_go() {
        for text in ["16", "+16", "0x10", "0X10", "0o20", "020", "0b10000", "1_6"] {
            assert_eq!(int::<i64>(text), Ok(16), "{text}");
        }
        assert_eq!(int::<i64>("-1"), Ok(-1));
        assert_eq!(int::<i64>("0"), Ok(0));
        for text in ["", "-", "1.0", "1e3", "09", "0x", "--1", "0x-1", "é"] {
            assert_eq!(int::<i64>(text), Err("expected a whole number"), "{text}");
        }
        assert_eq!(int::<u8>("256"), Err("the number is out of range"));
    }
}
