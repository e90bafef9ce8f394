//! Durations as the Gateway API and Istio write them, such as `1m30s` or `0.5s`.

use std::time::Duration;

use jiff::SignedDuration;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Longer ones could overflow the clock, and mean the same.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// Reads a field that may be absent. Zero is the same as absent.
pub(crate) fn optional<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Duration>, D::Error> {
    let text = match Value::deserialize(field)? {
        Value::Null => return Ok(None),
        Value::String(text) => text,
        other => other.to_string(),
    };
    let parsed = text.parse::<SignedDuration>().ok();
    match parsed.and_then(|it| Duration::try_from(it).ok()) {
        Some(Duration::ZERO) => Ok(None),
        Some(duration) => Ok(Some(duration.min(LONGEST))),
        None => Err(D::Error::custom(format!(
            "{text:?} is not a duration like 10s or 500ms"
        ))),
    }
}
