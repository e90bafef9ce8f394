//! The endpoints of one port of a service, and the choice among them.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_proto::head::Head;
use culvert_routes::{HostHealth, Outcome, OutlierDetection};
use http::Version;
use rand::RngExt;
use rand::seq::IndexedRandom;
use tracing::warn;

use super::upstream::{Host, Pool};

/// Draws that may find a usable endpoint, before all are looked through.
const DRAWS: usize = 4;

/// One worker's view of one port of a service. A change of the service makes a new one, which keeps
/// the endpoints that have stayed.
pub struct Cluster<H> {
    /// Each with the sum of the weights up to and including its own.
    endpoints: Vec<(u64, Rc<Endpoint<H>>)>,
    version: Option<Version>,
    outlier_detection: Option<OutlierDetection>,
    /// Its mirrored requests that are open.
    pub(super) mirrors: Cell<usize>,
}

/// One endpoint, with one worker's connections to it.
pub struct Endpoint<H> {
    /// How it is reached.
    pub host: H,
    weight: u32,
    health: Arc<HostHealth>,
    open: Cell<u32>,
    pub(super) pool: Pool,
}

/// Counts a request as open at an endpoint.
pub(super) struct Load<'a>(&'a Cell<u32>);

impl<H: Host> Cluster<H> {
    /// `version` is what the port is declared to speak.
    pub fn new(
        endpoints: impl IntoIterator<Item = Rc<Endpoint<H>>>,
        version: Option<Version>,
        outlier_detection: Option<OutlierDetection>,
    ) -> Self {
        let summed = endpoints.into_iter().scan(0, |sum, endpoint| {
            *sum += u64::from(endpoint.weight);
            Some((*sum, endpoint))
        });
        Self {
            endpoints: summed.collect(),
            version,
            outlier_detection,
            mirrors: Cell::new(0),
        }
    }

    /// Its endpoints, ejected or not.
    pub fn endpoints(&self) -> impl Iterator<Item = &Rc<Endpoint<H>>> + Clone {
        self.endpoints.iter().map(|(_, endpoint)| endpoint)
    }

    /// The version in which to send a request that came in `version`.
    pub(super) fn version_for(&self, request: &Head, version: Version, is_grpc: bool) -> Version {
        match self.version {
            _ if request.contains("upgrade") => Version::HTTP_11,
            // It could not work in HTTP/1, whatever the port is called.
            Some(_) if is_grpc && version == Version::HTTP_2 => version,
            declared => declared.unwrap_or(version),
        }
    }

    /// Of two endpoints that are drawn by weight, takes the one with fewer requests open. It takes one
    /// of those `tried` only if there is no other.
    pub(super) fn pick(&self, tried: &[Rc<Endpoint<H>>], now: Instant) -> Option<&Rc<Endpoint<H>>> {
        let is_in =
            |it: &Endpoint<H>| self.outlier_detection.is_none() || !it.health.is_ejected(now);
        let is_new = |it: &Endpoint<H>| !tried.iter().any(|old| std::ptr::eq(&**old, it));
        let is_panicking =
            || (self.outlier_detection).is_some_and(|it| it.is_panicking(self.health(), now));
        let mut is_any_in = None;
        let mut is_usable =
            |it: &Endpoint<H>| is_in(it) || *is_any_in.get_or_insert_with(is_panicking);
        let mut draw =
            || (self.draw(|it| is_new(it) && is_usable(it))).or_else(|| self.draw(&mut is_usable));
        let (first, second) = (draw()?, draw()?);
        let load = |it: &Endpoint<H>, other: &Endpoint<H>| {
            u64::from(it.open.get()) * u64::from(other.weight)
        };
        Some(match load(second, first) < load(first, second) {
            true => second,
            false => first,
        })
    }

    fn draw(&self, mut test: impl FnMut(&Endpoint<H>) -> bool) -> Option<&Rc<Endpoint<H>>> {
        let (rng, (total, _)) = (&mut rand::rng(), self.endpoints.last()?);
        let mut draws = (0..DRAWS).map(|_| {
            let drawn = rng.random_range(0..*total);
            &self.endpoints[self.endpoints.partition_point(|(sum, _)| *sum <= drawn)].1
        });
        draws.find(|it| test(it)).or_else(|| {
            let usable = Vec::from_iter(self.endpoints().filter(|it| test(it)));
            usable
                .choose_weighted(rng, |it| u64::from(it.weight))
                .ok()
                .copied()
        })
    }

    /// Notes what came of a request to `endpoint`, which may eject it.
    pub(super) fn record(&self, endpoint: &Endpoint<H>, outcome: impl FnOnce() -> Option<Outcome>) {
        if let Some(detection) = &self.outlier_detection
            && let Some(outcome) = outcome()
            && detection.record(&endpoint.health, outcome, self.health(), Instant::now())
        {
            warn!(target: "routes", endpoint = %endpoint.host, "ejected an endpoint that keeps failing");
        }
    }

    fn health(&self) -> impl Iterator<Item = &HostHealth> {
        self.endpoints().map(|it| &*it.health)
    }
}

impl<H> Endpoint<H> {
    /// All workers must be given the same `health`.
    pub fn new(host: H, weight: u32, health: Arc<HostHealth>) -> Self {
        Self {
            host,
            weight: weight.max(1),
            health,
            open: Cell::new(0),
            pool: Pool::default(),
        }
    }

    /// Closes the connections that have gone unused for this long, and those that the endpoint has
    /// closed. Returns whether it is still in use.
    pub fn close_idle(&self, idle: Duration) -> bool {
        self.pool.close_idle(idle) || self.open.get() > 0
    }

    pub(super) fn add_load(&self) -> Load<'_> {
        self.open.update(|open| open + 1);
        Load(&self.open)
    }
}

impl Drop for Load<'_> {
    fn drop(&mut self) {
        self.0.update(|open| open - 1);
    }
}
