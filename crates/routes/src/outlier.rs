//! Takes an endpoint that keeps failing out of the balance for a while, as Envoy does.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Deserialize;

use crate::duration;

/// Envoy's defaults, which Istio leaves in place.
const INTERVAL: Duration = Duration::from_secs(10);
const BASE_EJECTION_TIME: Duration = Duration::from_secs(30);
const MAX_EJECTION_TIME: Duration = Duration::from_secs(300);

/// A DestinationRule's `outlierDetection`. A count of 0 turns its test off.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OutlierDetection {
    consecutive5xx_errors: Option<u32>,
    consecutive_gateway_errors: u32,
    #[serde(deserialize_with = "duration::optional")]
    interval: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    base_ejection_time: Option<Duration>,
    max_ejection_percent: u32,
    min_health_percent: u32,
}

/// What came of sending a request to an endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// It answered with this status.
    Status(u16),
    /// It could not be reached, or gave no response in time.
    Failed,
}

/// One endpoint's recent outcomes, which all workers share.
#[derive(Debug, Default)]
pub struct HostHealth(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    errors: u32,
    gateway_errors: u32,
    /// How many times the base time its last ejection took, and when that ends.
    ejection: Option<(u32, Instant)>,
}

impl OutlierDetection {
    /// The fields that are read.
    pub(crate) const FIELDS: [&str; 6] = [
        "consecutive5xxErrors",
        "consecutiveGatewayErrors",
        "interval",
        "baseEjectionTime",
        "maxEjectionPercent",
        "minHealthPercent",
    ];

    /// Notes an outcome at `host`, which is one of `all`. Returns whether that has ejected it.
    pub fn record<'h>(
        &self,
        host: &HostHealth,
        outcome: Outcome,
        all: impl Iterator<Item = &'h HostHealth>,
        now: Instant,
    ) -> bool {
        if !self.count(host, outcome) || host.is_ejected(now) {
            return false;
        }
        let (ejected, total) = tally(all, now);
        let most = match self.max_ejection_percent {
            0 => 10,
            percent => u64::from(percent),
        };
        if (ejected + 1) * 100 > most * total {
            return false;
        }
        let interval = self.interval.unwrap_or(INTERVAL);
        let base = self.base_ejection_time.unwrap_or(BASE_EJECTION_TIME);
        let mut state = host.state();
        // Each interval in good health takes one ejection off its record.
        let multiple = 1 + state.ejection.map_or(0, |(multiple, ended)| {
            let intervals = now.saturating_duration_since(ended).as_nanos() / interval.as_nanos();
            multiple.saturating_sub(intervals.try_into().unwrap_or(u32::MAX))
        });
        let time = (base.saturating_mul(multiple)).min(base.max(MAX_EJECTION_TIME));
        // It comes back at a review, and there is one in each interval.
        let reviews = time.as_nanos().div_ceil(interval.as_nanos());
        let time = interval.saturating_mul(reviews.try_into().unwrap_or(u32::MAX));
        state.ejection = Some((multiple, now + time));
        true
    }

    /// Returns whether this outcome completes a run of errors.
    fn count(&self, host: &HostHealth, outcome: Outcome) -> bool {
        let state = &mut *host.state();
        let is_error = matches!(outcome, Outcome::Failed | Outcome::Status(500..600));
        let is_gateways = matches!(outcome, Outcome::Failed | Outcome::Status(502..=504));
        let completes = |run: &mut u32, goes_on: bool, limit: u32| {
            *run = if goes_on { run.saturating_add(1) } else { 0 };
            let is_complete = limit > 0 && *run >= limit;
            if is_complete {
                *run = 0;
            }
            is_complete
        };
        let limit = self.consecutive5xx_errors.unwrap_or(5);
        let gateway_limit = self.consecutive_gateway_errors;
        completes(&mut state.errors, is_error, limit)
            | completes(&mut state.gateway_errors, is_gateways, gateway_limit)
    }

    /// Whether so few of `all` are in good health that the ejected ones get requests too.
    pub fn is_panicking<'h>(
        &self,
        all: impl Iterator<Item = &'h HostHealth>,
        now: Instant,
    ) -> bool {
        let (ejected, total) = tally(all, now);
        (total - ejected) * 100 < u64::from(self.min_health_percent) * total
    }
}

impl HostHealth {
    /// Whether it is out of the balance.
    pub fn is_ejected(&self, now: Instant) -> bool {
        self.state().ejection.is_some_and(|(_, ends)| now < ends)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// How many are ejected, and how many there are.
fn tally<'h>(all: impl Iterator<Item = &'h HostHealth>, now: Instant) -> (u64, u64) {
    all.fold((0, 0), |(ejected, total), it| {
        (ejected + u64::from(it.is_ejected(now)), total + 1)
    })
}
