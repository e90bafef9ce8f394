//! One HTTPRoute or GRPCRoute: what it is attached to, and its rules.

use std::sync::Arc;

use culvert_policy::Target;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::filter::Filters;
use crate::matches::{Match, PathMatch};
use crate::resource::{Mistake, Problem, Resource, items, part};
use crate::rule::Rule;
use crate::waypoint::{Waypoint, target};

pub(crate) struct Route {
    pub(crate) resource: Arc<Resource>,
    /// Each with its port, if it is not attached to all.
    pub(crate) parents: Vec<(Target, Option<u16>)>,
    /// In the order in which they are written.
    pub(crate) matches: Vec<(Match, Arc<Rule>)>,
}

/// The fields that a route may have. A service has no use for `hostnames`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct RouteSpec {
    parent_refs: Vec<ParentSpec>,
    hostnames: Value,
    use_default_gateways: Value,
    rules: Option<Vec<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct ParentSpec {
    group: Option<String>,
    kind: Option<String>,
    namespace: Option<String>,
    name: String,
    section_name: Option<String>,
    port: Option<u16>,
}

impl Route {
    /// `None` unless it is attached to one of the waypoint's services.
    pub(crate) fn read(
        resource: &Arc<Resource>,
        waypoint: &Waypoint,
        problems: &mut Vec<Problem>,
    ) -> Option<Self> {
        let mut report = |message: String| problems.push(resource.problem(message));
        let parents = parents(resource, waypoint, &mut report);
        (!parents.is_empty()).then(|| Self {
            resource: resource.clone(),
            parents,
            matches: matches(resource, waypoint, &mut |it| {
                report(format!("{it}, {}", it.outcome))
            }),
        })
    }

    pub(crate) fn is_grpc(&self) -> bool {
        self.resource.kind == "GRPCRoute"
    }
}

fn parents(
    resource: &Resource,
    waypoint: &Waypoint,
    report: &mut impl FnMut(String),
) -> Vec<(Target, Option<u16>)> {
    let (namespace, mut parents) = (&resource.metadata.namespace, Vec::new());
    for reference in items(&resource.spec["parentRefs"]) {
        let parent = target(reference, "Gateway", namespace);
        let Some(parent) = parent.filter(|it| waypoint.answers_for(it)) else {
            continue;
        };
        let obstacle = match waypoint.service(&parent) {
            None => "a waypoint's routes attach to services",
            Some(_) if parent.namespace != *namespace => "that is in another namespace",
            Some(service) if !service.has_endpoints => "its connections are passed on unread",
            Some(_) => {
                let port = reference["port"].as_u64().and_then(|it| it.try_into().ok());
                if reference["sectionName"].is_string() && port.is_none() {
                    report("sectionName is ignored, as by Istio, so the route has every port; give port".into());
                }
                parents.push((parent, port));
                continue;
            }
        };
        report(format!("it has no effect on {parent}, since {obstacle}"));
    }
    parents
}

/// Reads the rules, and tells `report` of what is wrong with each.
pub(crate) fn matches(
    resource: &Resource,
    waypoint: &Waypoint,
    report: &mut impl FnMut(Mistake),
) -> Vec<(Match, Arc<Rule>)> {
    let mut report = |rule, cause, outcome| {
        report(Mistake {
            rule,
            cause,
            outcome,
        })
    };
    if let Err(why) = part::<RouteSpec>(&resource.spec) {
        report(None, why, "which is passed over");
    }
    let read_matches = match &*resource.kind {
        "GRPCRoute" => Match::grpc,
        _ => Match::http,
    };
    // What the API server would have put in the place of an HTTPRoute's missing rules.
    let default = json!([{}]);
    let rules = Some(&resource.spec["rules"]).filter(|it| !it.is_null());
    let mut all = Vec::new();
    for (index, spec) in items(rules.unwrap_or(&default)).enumerate() {
        let mut report = |cause, outcome| report(Some(index), cause, outcome);
        let matches = read_matches(&spec["matches"]).unwrap_or_else(|why| {
            report(why, "so the rule matches no request");
            Vec::new()
        });
        let is_by_prefix = (matches.iter()).all(|it| matches!(it.path, PathMatch::Prefix(_)));
        let rule = match Rule::read(spec, &resource.metadata.namespace, waypoint, &mut report) {
            Ok(rule) if !is_by_prefix && rule.all_filters().any(Filters::replaces_prefix) => {
                Err("ReplacePrefixMatch needs every match to be a PathPrefix".to_owned())
            }
            rule => rule,
        };
        let rule = Arc::new(rule.unwrap_or_else(|why| {
            report(why, "so the rule's requests get 500");
            Rule::default()
        }));
        all.extend(matches.into_iter().map(|it| (it, rule.clone())));
    }
    all
}
