//! Durations as people write them in flags, files and the environment.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// Parses `500ms`, `25s`, `1h30m`, `30d` and the like. A bare number is seconds, as in ztunnel.
pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if let Ok(seconds) = text.parse::<u32>() {
        return Ok(Duration::from_secs(seconds.into()));
    }
    text.parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .and_then(Duration::try_from)
        .map_err(|_| format!("{text:?} is not a duration; write it like 500ms, 25s, 1h30m or 30d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_forms() {
        for (text, millis) in [
            ("0", 0),
            ("7", 7_000),
            ("500ms", 500),
            ("1.5s", 1_500),
            ("5m", 300_000),
            ("1h30m", 5_400_000),
            ("2d", 172_800_000),
        ] {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "-5s", "soon", "5 parsecs", "1mo"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
