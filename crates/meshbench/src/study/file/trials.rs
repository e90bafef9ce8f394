//! A measure's variants, load and policy, multiplied out into trials.

use culvert_results::format::count;
use serde_saphyr::Spanned;

use super::schema::{self, Counts, Kind, Nodes};
use super::{Checked, Reader, error, keep};
use crate::cluster::MAX_CLIENTS;
use crate::command_line::CommandLine;
use crate::load::{Generator, Load, Mix, Protocol, Requests, Server};
use crate::plane::{Action, Pair, Plane, Policy, Proxy, Rule, Variant};
use crate::study::{Axis, Point, Target, Trial};

const MAX_CONNECTIONS: u32 = 1000;
const MAX_RATE: u32 = 1_000_000;
const MAX_ENTRIES: u32 = 10_000;

/// The load and the policy at each step along a measure's axis. With no axis there is one step.
pub(super) struct Steps {
    pub(super) axis: Option<Axis>,
    each: Vec<Step>,
}

#[derive(Clone, Copy)]
struct Step {
    value: Option<u32>,
    load: Load,
    policy: Option<Policy>,
    across_nodes: bool,
    node_proxy: bool,
    clients: u32,
}

impl Steps {
    pub(super) fn description(&self, trials: &[Trial]) -> String {
        let Step {
            load,
            policy,
            across_nodes,
            clients,
            ..
        } = self.each[0];
        let number = |axis, value: u32| match self.axis == Some(axis) {
            true => "a rising number of".to_owned(),
            false => count(value.into()),
        };
        let mut text = match load {
            Load::Requests(load) => {
                let pace = load.rate.map_or("requests flat out".to_owned(), |rate| {
                    format!("{} requests/s, evenly spaced,", number(Axis::Rate, rate))
                });
                let has_url = (trials.iter()).any(|it| matches!(it.variant.plane, Plane::Url(_)));
                let exchange = match load.protocol {
                    _ if has_url || !load.is_built_in() => {
                        "The study's file says what is asked, and who answers"
                    }
                    Protocol::Tls => "Each has 620 bytes, which a TLS server echoes",
                    Protocol::Mongodb => {
                        "Each has 620 bytes, which MongoDB stores and returns over TLS"
                    }
                    _ => "Each answer has 1 KiB",
                };
                let connections = number(Axis::Connections, load.connections);
                format!("loadgen sends {pace} on {connections} connections. {exchange}.")
            }
            Load::Bulk(sender) => format!("One TCP stream, from {}.", sender.tool().name()),
            _ => String::new(),
        };
        if clients > 1 {
            text += &format!(" {clients} pods share the load.");
        }
        if across_nodes {
            text += " Client and server are on different nodes.";
        }
        text += match policy.map(|policy| policy.action) {
            Some(Action::Allow) => " The load matches only the last entry of an ALLOW policy.",
            Some(Action::Deny) => " The load matches no entry of a DENY policy.",
            None => "",
        };
        text
    }
}

impl Reader<'_> {
    pub(super) fn steps(
        &self,
        entry: &Spanned<schema::Load>,
        policy: Option<&Spanned<schema::Policy>>,
    ) -> Checked<Steps> {
        let load = &entry.value;
        match load.kind {
            Kind::Bulk => self.require(
                load.rate.is_none() && load.connections.is_none(),
                entry,
                "a bulk load is one stream, flat out; remove `rate` and `connections`",
            )?,
            _ => self.require(
                load.connections.is_some(),
                entry,
                "give the number of `connections`",
            )?,
        }
        let has_two_nodes = (self.plan.cluster.as_ref()).is_some_and(|it| it.nodes.len() > 1);
        let by_default = has_two_nodes && load.kind != Kind::Tls && !load.node_proxy;
        let across_nodes = load.nodes.map_or(by_default, |it| it == Nodes::Different);
        let mut clients = 1;
        if let Some(pods) = &load.pods {
            clients = self.at_most(MAX_CLIENTS, pods)?;
            let fewest = (load.connections.as_ref()).and_then(|it| it.value.0.first());
            let suffices = fewest.is_some_and(|count| *count >= clients.into());
            self.require(suffices, pods, "the load needs a connection for each pod")?;
        }
        let message = "loopback has one node; use `place: namespaces`";
        self.require(!(across_nodes && self.is_on_loopback()), entry, message)?;
        let message = "`nodeProxy` needs `place: namespaces`, and both pods on the same node";
        let has_room = !across_nodes && !self.is_on_loopback();
        self.require(has_room || !load.node_proxy, entry, message)?;
        // A cluster has the node proxy that is installed there, and no other.
        let node_proxy = load.node_proxy && self.plan.cluster.is_none();
        let lists = [
            (
                Axis::Connections,
                load.connections.as_ref(),
                MAX_CONNECTIONS,
            ),
            (Axis::Rate, load.rate.as_ref(), MAX_RATE),
            (
                Axis::Entries,
                policy.map(|it| &it.value.entries),
                MAX_ENTRIES,
            ),
        ];
        let (mut axis, mut values, mut firsts) = (None, vec![None], [None; 3]);
        for ((kind, list, most), first) in lists.into_iter().zip(&mut firsts) {
            let Some(list) = list else { continue };
            let counts = self.counts(list, most)?;
            *first = Some(counts[0]);
            if counts.len() > 1 {
                let message =
                    "only one of `connections`, `rate` and `entries` may be a list in a measure";
                self.require(axis.replace(kind).is_none(), list, message)?;
                values = counts.into_iter().map(Some).collect();
            }
        }
        if let Some(at @ Spanned { value: policy, .. }) = policy {
            self.require(
                policy.rule != Rule::JwtIssuer || (policy.shape, policy.action) == (None, None),
                at,
                "issuers have no `shape` or `action`",
            )?;
        }

        let own = (self.backend()?, self.mix(entry)?);
        let step = |value: Option<u32>| {
            let [connections, rate, entries] =
                [0, 1, 2].map(|index| match axis == Some(lists[index].0) {
                    true => value,
                    false => firsts[index],
                });
            Step {
                value,
                across_nodes,
                node_proxy,
                clients,
                load: connections.map_or(Load::Bulk(self.plan.sender), |connections| {
                    self.requests(load.kind, connections, rate, own)
                }),
                policy: policy
                    .zip(entries)
                    .map(|(Spanned { value: policy, .. }, entries)| Policy {
                        shape: policy.shape.unwrap_or_default(),
                        action: policy.action.unwrap_or_default(),
                        ..Policy::of(entries as u16, policy.rule)
                    }),
            }
        };
        Ok(Steps {
            axis,
            each: values.into_iter().map(step).collect(),
        })
    }

    fn requests(
        &self,
        kind: Kind,
        connections: u32,
        rate: Option<u32>,
        (backend, mix): (Option<&'static CommandLine>, Option<&'static Mix>),
    ) -> Load {
        let (server, protocol) = match (kind, self.plan.target) {
            (Kind::Tls, Target::Echo) => (Server::Echo, Protocol::Tls),
            (Kind::Tls, Target::Mongodb) => (Server::Mongod, Protocol::Mongodb),
            _ => match backend {
                Some(command) => (Server::Command(command), Protocol::Http1),
                None if self.is_on_loopback() => (Server::Echo, Protocol::Http1),
                None => (Server::Nginx, Protocol::Http1),
            },
        };
        Load::Requests(Requests {
            generator: Generator::Loadgen,
            server,
            protocol,
            connections,
            rate,
            pinned: false,
            mix,
        })
    }

    fn counts(&self, list: &Spanned<Counts>, most: u32) -> Checked<Vec<u32>> {
        let counts = &list.value.0;
        self.check_length(counts.len(), list)?;
        let in_range = counts.iter().all(|count| (1..=most.into()).contains(count));
        self.require(in_range, list, format!("give 1 to {most}"))?;
        self.require(
            counts.is_sorted_by(|one, next| one < next),
            list,
            "list them in rising order",
        )?;
        Ok(counts.iter().map(|count| *count as u32).collect())
    }

    pub(super) fn trials(&self, measure: &schema::Measure, steps: &Steps) -> Checked<Vec<Trial>> {
        let all = &self.document.variants.value;
        let ids = match &measure.variants {
            Some(list) => self
                .check_ids(list, |id| id)
                .map(|()| Vec::from_iter(&list.value))?,
            None => all.iter().map(|variant| &variant.value.id).collect(),
        };
        let mut trials = Vec::new();
        for id in ids {
            let entry = self.find(id, all, |variant| &variant.value.id)?;
            let mut series = Variant {
                id: keep(&id.value),
                label: keep(entry.value.label.as_ref().unwrap_or(&id.value)).to_owned(),
                plane: self.plane(entry)?,
                across_nodes: false,
                clients: 1,
            };
            if let Some(cluster) = &self.plan.cluster {
                series.label = cluster.label(&series.label, series.plane);
            }
            for step in &steps.each {
                let trial = step.trial(&series, &measure.id.value, steps.axis);
                if let Some(why) = mismatch(trial.variant.plane, *step) {
                    let message =
                        format!("`{}` cannot be in `{}`: {why}", id.value, measure.id.value);
                    return Err(error(self.file, id, message));
                }
                trials.push(trial);
            }
        }
        Ok(trials)
    }
}

impl Step {
    /// Dots join the parts of generated ids, since no id in a file has one.
    fn trial(&self, series: &Variant, measure: &str, axis: Option<Axis>) -> Trial {
        let mut variant = series.clone();
        if let (Plane::Proxies(pair), Some(policy)) = (&mut variant.plane, self.policy) {
            pair.policy = policy;
            variant.id = keep(&format!("{}.{measure}.{}", series.id, policy.count));
            variant.label += &format!(", {}", policy.description());
        }
        if self.across_nodes {
            variant.across_nodes = true;
            variant.id = keep(&format!("{}.across-nodes", variant.id));
            variant.label += ", across nodes";
        }
        if let Some(plane) = variant.plane.with_node_proxy().filter(|_| self.node_proxy) {
            variant.plane = plane;
            variant.id = keep(&format!("{}.node-proxy", variant.id));
            variant.label += ", as the node proxy";
        }
        if self.clients > 1 {
            variant.clients = self.clients;
            variant.id = keep(&format!("{}.{}-pods", variant.id, self.clients));
            variant.label += &format!(", from {} pods", self.clients);
        }
        let mut trial = Trial {
            id: series.id,
            label: series.label.clone(),
            variant,
            load: self.load,
            point: None,
        };
        if let Some((axis, value)) = axis.zip(self.value) {
            trial.id = keep(&format!("{}.{value}", series.id));
            trial.label += &format!(", {}", axis.at(value));
            trial.point = Some(Point {
                series: series.id,
                label: series.label.clone(),
                value,
            });
        }
        trial
    }
}

/// Why `plane` cannot carry the step's load or enforce its policy.
fn mismatch(
    plane: Plane,
    Step {
        load,
        policy,
        across_nodes,
        ..
    }: Step,
) -> Option<&'static str> {
    let speaks = |protocol| matches!(load, Load::Requests(load) if load.protocol == protocol);
    match plane {
        Plane::Url(_) if !speaks(Protocol::Http1) => Some("a URL needs a load of `kind: http`"),
        Plane::Proxies(pair) if pair.policy_files.is_some() && policy.is_some() => {
            Some("it has its own `policy`")
        }
        Plane::Egress(_) if !(speaks(Protocol::Tls) || speaks(Protocol::Mongodb)) => {
            Some("egress needs a load of `kind: tls`")
        }
        Plane::Waypoint(_) if !speaks(Protocol::Http1) => {
            Some("a waypoint needs a load of `kind: http`")
        }
        Plane::Egress(_) | Plane::Waypoint(_) if across_nodes => {
            Some("its server is on no node, so it takes no `nodes`")
        }
        Plane::Egress(_) | Plane::Waypoint(_) | Plane::Tunnel(_) | Plane::Relay
            if policy.is_some() =>
        {
            Some("it takes no `policy`")
        }
        Plane::Proxies(pair)
            if pair.policy.rule == Rule::Path
                && matches!(load, Load::Requests(load) if !load.is_built_in()) =>
        {
            Some(
                "generated path rules allow only the built-in request; use the variant's own `policy`",
            )
        }
        Plane::Proxies(Pair {
            server,
            policy,
            mtls,
            node_proxy,
            ..
        }) => {
            if policy.reads_http() && node_proxy {
                Some("a node proxy takes paths and JWTs only from a cluster")
            } else if policy.reads_http() && matches!(server, Proxy::Ztunnel | Proxy::EnvoyTcp) {
                Some("it does not read HTTP, as paths and JWTs require")
            } else if (policy.reads_http() || server == Proxy::EnvoyHttp)
                && !speaks(Protocol::Http1)
            {
                Some("it reads HTTP, and the load is not of `kind: http`")
            } else {
                (policy.rule == Rule::Principal && !mtls).then_some("principals need mutual TLS")
            }
        }
        _ => None,
    }
}
