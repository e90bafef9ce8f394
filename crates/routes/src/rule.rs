//! What a rule does with the requests that it matches.

use std::time::Duration;

use rand::{Rng, RngExt};
use serde::Deserialize;
use serde_json::Value;

use crate::duration;
use crate::filter::{BackendSpec, Filters, ServicePort};
use crate::resource::whole;
use crate::waypoint::Waypoint;

/// One of a route's `rules`. The default has no backend, and so answers 500.
#[derive(Debug, Default)]
pub struct Rule {
    /// They apply whichever backend is drawn.
    pub filters: Filters,
    /// Each with the sum of the weights up to and including its own. `None` is an invalid one.
    backends: Vec<(u64, Option<Backend>)>,
    /// How long a request may take.
    pub timeouts: Timeouts,
    /// Without this, only a request that no application has seen is sent again.
    pub retry: Option<Retry>,
}

/// One of a rule's `backendRefs`.
#[derive(Debug)]
pub struct Backend {
    /// Where its requests go.
    pub service: ServicePort,
    /// They follow the rule's.
    pub filters: Filters,
}

/// Each runs until the response has ended. `None` is no limit.
#[derive(Debug, Default, Clone, Copy, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Timeouts {
    /// For all tries together.
    #[serde(deserialize_with = "duration::optional")]
    pub request: Option<Duration>,
    /// For each try.
    #[serde(deserialize_with = "duration::optional")]
    pub backend_request: Option<Duration>,
}

/// When a request is sent again, besides after a failed connection or a timeout.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    /// How many tries may follow the first.
    pub attempts: u32,
    /// The statuses that call for one.
    pub codes: Vec<u16>,
    /// The least wait before each.
    #[serde(deserialize_with = "duration::optional")]
    pub backoff: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct RuleSpec {
    #[serde(rename = "name")]
    _name: Option<String>,
    #[serde(rename = "matches")]
    _matches: Value,
    filters: Value,
    backend_refs: Option<Vec<BackendSpec>>,
    timeouts: Option<Timeouts>,
    retry: Option<Retry>,
    session_persistence: Option<Value>,
}

impl Default for Retry {
    /// Istio's.
    fn default() -> Self {
        Self {
            attempts: 2,
            codes: Vec::new(),
            backoff: None,
        }
    }
}

impl Rule {
    /// Reads one of a route in `namespace`, and tells `report` of what it can be served without.
    pub(crate) fn read(
        rule: &Value,
        namespace: &str,
        waypoint: &Waypoint,
        mut report: impl FnMut(String, &'static str),
    ) -> Result<Self, String> {
        let spec: RuleSpec = whole(rule)?;
        let filters = Filters::read(&spec.filters, namespace, waypoint)?;
        if spec.session_persistence.is_some() {
            let cause = "sessionPersistence is not supported";
            report(cause.into(), "so any endpoint gets any request");
        }
        let (mut backends, mut total) = (Vec::new(), 0);
        for reference in spec.backend_refs.iter().flatten() {
            let read = || {
                let backend = Backend {
                    service: reference.service(namespace, waypoint)?,
                    filters: Filters::read(&reference.filters, namespace, waypoint)?,
                };
                match filters.rewrites_path() && backend.filters.replaces_prefix() {
                    true => Err("a backend replaces a prefix that its rule has rewritten".into()),
                    false => Ok::<_, String>(backend),
                }
            };
            total += u64::from(reference.weight.unwrap_or(1));
            let backend = read().map_err(|why| report(why, "so its share gets 500"));
            backends.push((total, backend.ok()));
        }
        Ok(Self {
            filters,
            backends,
            timeouts: spec.timeouts.unwrap_or_default(),
            retry: spec.retry,
        })
    }

    /// Draws a backend by weight. `None` if the request must get 500.
    pub fn choose(&self, rng: &mut impl Rng) -> Option<&Backend> {
        let drawn = match self.backends[..] {
            [] | [.., (0, _)] => return None,
            [_] => 0,
            [.., (total, _)] => rng.random_range(0..total),
        };
        let index = self.backends.partition_point(|(sum, _)| *sum <= drawn);
        self.backends[index].1.as_ref()
    }

    /// Its own filters, and those of each backend.
    pub(crate) fn all_filters(&self) -> impl Iterator<Item = &Filters> {
        let backends = self.backends.iter().flat_map(|(_, it)| it);
        backends.map(|it| &it.filters).chain([&self.filters])
    }

    /// Every service that it sends requests or copies to.
    pub(crate) fn services(&self) -> impl Iterator<Item = &ServicePort> {
        let backends = self.backends.iter().flat_map(|(_, it)| it);
        let mirrors = self.all_filters().flat_map(|it| &it.mirrors);
        (backends.map(|it| &it.service)).chain(mirrors.map(|it| &it.service))
    }
}
