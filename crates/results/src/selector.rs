//! How thresholds and a comparison's limits name a figure, as in `ttft.p99{name:search}`.

use crate::timing::{Figure, Timing};

/// The name that stands for each endpoint in turn.
pub const EACH: &str = "*";

/// The entries of a list. A comma within braces belongs to an endpoint's name.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let (mut depth, mut start, mut entries) = (0_usize, 0, Vec::new());
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            b'{' => depth += 1,
            b'}' => depth = depth.saturating_sub(1),
            b',' if depth == 0 => {
                entries.push(&text[std::mem::replace(&mut start, at + 1)..at]);
            }
            _ => {}
        }
    }
    entries.into_iter().chain([&text[start..]]).map(str::trim)
}

/// The text before `{name:NAME}`, the name, and the text after. `None` if the braces hold
/// anything else.
pub fn split_endpoint(text: &str) -> Option<(&str, Option<&str>, &str)> {
    let Some((before, rest)) = text.split_once('{') else {
        return Some((text, None, ""));
    };
    let (inside, after) = rest.rsplit_once('}')?;
    let (key, name) = inside.split_once(':')?;
    let name = name.trim();
    (key.trim() == "name" && !name.is_empty()).then_some((before, Some(name), after))
}

/// `p99`, `service.max` or `ttft.mean`: the timing, and the percentile or `None` for the mean.
pub fn time(name: &str) -> Option<(Timing, Option<f64>)> {
    let prefixed = Timing::ALL.into_iter().find_map(|timing| {
        let statistic = name.strip_prefix(timing.key())?.strip_prefix('.')?;
        Some((timing, statistic))
    });
    let (timing, statistic) = prefixed.unwrap_or((Timing::Call(Figure::Schedule), name));
    let percentile = match statistic {
        "mean" | "avg" => return Some((timing, None)),
        "max" => 100.0,
        _ => statistic.strip_prefix('p')?.parse().ok()?,
    };
    (0.0..=100.0)
        .contains(&percentile)
        .then_some((timing, Some(percentile)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_braces_commas_and_signs() {
        let list = Vec::from_iter(split_list("p99{name:GET /a/{id}?x=1,2}<1s, valid"));
        assert_eq!(list[1..], ["valid"]);
        assert_eq!(
            split_endpoint(list[0]),
            Some(("p99", Some("GET /a/{id}?x=1,2"), "<1s"))
        );
        for bad in [
            "p99{search}<1s",
            "p99{name:}<1s",
            "p99{url:a}",
            "p99{name:a",
        ] {
            assert_eq!(split_endpoint(bad), None, "{bad}");
        }
    }
}
