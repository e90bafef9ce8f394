//! `-goodput`: the bounds within which a call counts as good.

use std::str::FromStr;
use std::time::Duration;

use culvert_results::{Figure, Timing, go};

use crate::clock::{self, Nanos};

#[derive(Clone, Debug)]
pub(crate) struct Bound {
    pub(super) timing: Timing,
    pub(super) limit: Nanos,
}

impl Bound {
    pub(crate) fn describe(&self) -> String {
        let name = if matches!(self.timing, Timing::Call(_)) {
            "e2el"
        } else {
            self.timing.key()
        };
        format!("{name}:{}", go::duration(Duration::from_nanos(self.limit)))
    }
}

/// As `vllm bench serve` takes it, where a bare number is milliseconds.
impl FromStr for Bound {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (timing, limit) = match text.trim().split_once(':') {
            Some(("ttft", limit)) => (Timing::FirstEvent, limit),
            Some(("tpot", limit)) => (Timing::PerToken, limit),
            Some(("e2el", limit)) => (Timing::Call(Figure::Schedule), limit),
            _ => return Err("expected bounds such as ttft:500ms,tpot:50ms,e2el:10s".into()),
        };
        let limit = match limit
            .parse()
            .map(|millis: f64| Duration::try_from_secs_f64(millis / 1e3))
        {
            Ok(limit) => limit.map_err(|error| error.to_string())?,
            Err(_) => go::parse_duration(limit).map_err(|error| error.to_string())?,
        };
        let limit = clock::nanos(limit);
        Ok(Self { timing, limit })
    }
}
