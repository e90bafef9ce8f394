//! All that one waypoint's resources say, compiled.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use culvert_policy::Target;
use foldhash::HashMap;

use crate::destination_rule::{DestinationRules, TrafficPolicy};
use crate::resource::{Mistake, Problem, Resource};
use crate::route::{self, Route};
use crate::table::RouteTable;
use crate::unsupported;
use crate::waypoint::Waypoint;

/// The routes of one waypoint. The default serves no service.
#[derive(Debug, Default)]
pub struct Routes {
    waypoint: Waypoint,
    /// Under `None` is the table for the ports that no route names.
    tables: HashMap<Target, BTreeMap<Option<u16>, Arc<RouteTable>>>,
    destination_rules: DestinationRules,
    closed: BTreeSet<Target>,
    problems: Vec<Problem>,
}

impl Routes {
    /// Keeps what `resources` say of the services of `waypoint`.
    pub fn compile(resources: &[Arc<Resource>], waypoint: Waypoint) -> Self {
        let mut resources = Vec::from_iter(resources);
        resources.sort_by_key(|it| it.age());
        let (routes, others): (Vec<_>, Vec<_>) = resources.into_iter().partition(|it| is_route(it));
        let mut problems = Vec::new();
        let routes = routes.into_iter();
        let routes =
            Vec::from_iter(routes.filter_map(|it| Route::read(it, &waypoint, &mut problems)));

        let rules = routes.iter().flat_map(|it| &it.matches);
        let backends = rules.flat_map(|(_, rule)| rule.services().map(|it| &it.hostname));
        let own = waypoint.services.iter().map(|it| &it.hostname);
        let hosts = BTreeSet::from_iter(own.chain(backends).cloned());
        let (mut destination_rules, mut closed) = (DestinationRules::default(), BTreeSet::new());
        for resource in others {
            let (scope, problems) = ((&waypoint, &hosts), &mut problems);
            match resource.kind.as_str() {
                "DestinationRule" => destination_rules.add_rule(resource, scope, problems),
                "BackendTLSPolicy" => destination_rules.add_tls_policy(resource, scope, problems),
                _ => closed.extend(unsupported::review(resource, &waypoint, problems)),
            }
        }
        Self {
            tables: tables(&routes, &mut problems),
            waypoint,
            destination_rules,
            closed,
            problems,
        }
    }

    /// The first thing that is wrong with a route, whatever it is attached to.
    pub fn check(resource: &Resource) -> Result<(), Mistake> {
        let mut first = None;
        if is_route(resource) {
            let report = &mut |mistake| _ = first.get_or_insert(mistake);
            route::matches(resource, &Waypoint::default(), report);
        }
        first.map_or(Ok(()), Err)
    }

    /// What they were compiled for.
    pub fn waypoint(&self) -> &Waypoint {
        &self.waypoint
    }

    /// Whether they were compiled for this service, and so are known to be all that it has.
    pub fn serves(&self, service: &Target) -> bool {
        self.waypoint.service(service).is_some()
    }

    /// `None` if no route is attached to this port, whose requests then go to the service itself.
    pub fn table(&self, service: &Target, port: u16) -> Option<&Arc<RouteTable>> {
        let tables = self.tables.get(service)?;
        tables.get(&Some(port)).or_else(|| tables.get(&None))
    }

    /// How a port of the service with this namespace and hostname is to be reached.
    pub fn traffic_policy(&self, service: (&str, &str), port: u16) -> TrafficPolicy {
        self.destination_rules.find(&self.waypoint, service, port)
    }

    /// What must refuse every caller, since an extension that cannot run is aimed at it.
    pub fn closed(&self) -> &BTreeSet<Target> {
        &self.closed
    }

    /// All that is not done as it is written.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }
}

pub(crate) fn is_route(resource: &Resource) -> bool {
    matches!(resource.kind.as_str(), "HTTPRoute" | "GRPCRoute")
}

/// `routes` are sorted by age.
fn tables(
    routes: &[Route],
    problems: &mut Vec<Problem>,
) -> HashMap<Target, BTreeMap<Option<u16>, Arc<RouteTable>>> {
    let mut attached = BTreeMap::<_, Vec<_>>::new();
    for route in routes {
        for (parent, port) in &route.parents {
            attached.entry(parent).or_default().push((*port, route));
        }
    }
    let mut tables = HashMap::<_, BTreeMap<_, _>>::default();
    for (parent, attached) in attached {
        for port in BTreeSet::from_iter(attached.iter().map(|(port, _)| *port)) {
            let here = attached
                .iter()
                .filter(|(it, _)| it.is_none() || *it == port);
            let here = here.map(|(_, route)| route);
            // The two kinds are never merged (GEP-1294).
            let is_grpc = here.clone().any(|it| it.is_grpc());
            let (used, unused): (Vec<&Route>, Vec<_>) =
                here.partition(|it| it.is_grpc() == is_grpc);
            for route in unused {
                let message = format!("it has no effect where {parent} has a GRPCRoute");
                let problem = route.resource.problem(message);
                if !problems.contains(&problem) {
                    problems.push(problem);
                }
            }
            let table = RouteTable::new(used.iter().flat_map(|it| &it.matches));
            (tables.entry(parent.clone()).or_default()).insert(port, Arc::new(table));
        }
    }
    tables
}
