//! The client's side of the delta protocol: what it holds, and what it answers. No I/O.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::vec;

use culvert_istio_api::discovery::{DeltaRequest, DeltaResponse, Node, Resource, Status};
use culvert_istio_api::{security, workload};
use culvert_mesh::{Service, Workload};
use hyper::body::Bytes;
use prost::{DecodeError, Message};

use super::address::{self, Address};
use super::{Push, policy};

/// How many reasons a NACK and its log line spell out, and how much of each.
const MAX_REASONS: usize = 10;
const MAX_REASON_CHARS: usize = 500;

/// The most changes to known addresses that are applied at once. Until it is published, each takes
/// memory beside what it replaces.
const PART: usize = 4096;

/// The resource versions that the client holds, across streams.
#[derive(Default)]
pub struct DeltaState {
    root_namespace: String,
    hasher: RandomState,
    addresses: ResourceVersions,
    policies: ResourceVersions,
}

/// What one response holds, or one part of a large one.
pub struct Decoded {
    /// The type of its resources.
    pub type_url: &'static str,
    /// What it changes.
    pub push: Push,
    /// How many of its resources were rejected.
    pub rejected: u64,
    /// The ACK or NACK.
    pub reply: DeltaRequest,
    /// If there is more, `rejected` and `reply` are not final.
    pub rest: Option<Rest>,
}

/// What is left of a large response, for [`DeltaState::read_rest`].
pub struct Rest {
    nonce: String,
    resources: vec::IntoIter<Resource>,
    last_part: Addresses,
    removed: Vec<String>,
    rejections: Rejections,
}

enum Change {
    Added,
    Replaced,
    /// Replaced, with other addresses or services. Another resource may be taking those over.
    Moved,
}

#[derive(Default)]
struct Addresses {
    workloads: Vec<Workload>,
    services: Vec<Service>,
}

impl Addresses {
    fn add(&mut self, address: Address) {
        match address {
            Address::Workload(workload) => self.workloads.push(workload),
            Address::Service(service) => self.services.push(service),
        }
    }
}

impl DeltaState {
    /// Holds nothing. Only the policies of `root_namespace` can reach into other namespaces.
    pub fn new(root_namespace: String) -> Self {
        Self {
            root_namespace,
            ..Self::default()
        }
    }

    /// The first requests of a stream. Without `list_addresses`, the server is told of none that are
    /// held, and those missing from its first response are taken as removed.
    pub(super) fn subscribe(&mut self, node: &Node, list_addresses: bool) -> [DeltaRequest; 2] {
        [
            (workload::TYPE_URL, self.addresses.list(list_addresses)),
            (security::TYPE_URL, self.policies.list(true)),
        ]
        .map(|(type_url, initial_resource_versions)| DeltaRequest {
            node: Some(node.clone()),
            type_url: type_url.to_owned(),
            initial_resource_versions,
            ..DeltaRequest::default()
        })
    }

    /// `None` for a type that was not asked for: a reply would subscribe to it.
    pub fn read(&mut self, response: Bytes) -> Result<Option<Decoded>, DecodeError> {
        let mut response = DeltaResponse::decode(response)?;
        let nonce = std::mem::take(&mut response.nonce);
        Ok(match response.type_url.as_str() {
            workload::TYPE_URL => {
                let removed = self.addresses.removals(&mut response);
                let mut resources = response.resources;
                if resources.len() > PART {
                    // Additions come first and removals last, so that no part names what is missing.
                    let is_held = |it: &Resource| self.addresses.versions.contains_key(&*it.name);
                    resources.sort_by_cached_key(is_held);
                }
                Some(self.read_rest(Rest {
                    nonce,
                    resources: resources.into_iter(),
                    last_part: Addresses::default(),
                    removed,
                    rejections: Rejections::default(),
                }))
            }
            security::TYPE_URL => {
                let mut rejections = Rejections::default();
                let push = self.policies(response, &mut rejections);
                Some(rejections.answer(security::TYPE_URL, nonce, push))
            }
            _ => None,
        })
    }

    /// Reads the next part of a response.
    pub fn read_rest(&mut self, mut rest: Rest) -> Decoded {
        let (mut part, mut replaced) = (Addresses::default(), 0);
        while replaced < PART
            && let Some(resource) = rest.resources.next()
        {
            match self.address(resource, &mut rest.rejections) {
                None => {}
                Some((address, Change::Added)) => part.add(address),
                Some((address, Change::Replaced)) => {
                    replaced += 1;
                    part.add(address);
                }
                Some((address, Change::Moved)) => rest.last_part.add(address),
            }
        }
        let (is_last, mut removed) = (rest.resources.len() == 0, Vec::new());
        if is_last {
            part.workloads.append(&mut rest.last_part.workloads);
            part.services.append(&mut rest.last_part.services);
            removed.append(&mut rest.removed);
            self.addresses.forget(&removed);
        }
        let push = Push::Addresses {
            workloads: part.workloads,
            services: part.services,
            removed,
        };
        let decoded = (rest.rejections).answer(workload::TYPE_URL, rest.nonce.clone(), push);
        Decoded {
            rest: (!is_last).then_some(rest),
            ..decoded
        }
    }

    /// `None` if there is nothing to apply.
    fn address(
        &mut self,
        resource: Resource,
        rejections: &mut Rejections,
    ) -> Option<(Address, Change)> {
        let content = resource.resource.as_ref().map(|any| &any.value);
        let digest = Some(NonZeroU64::MIN | self.hasher.hash_one(content));
        let held = self.addresses.versions.get_mut(resource.name.as_str());
        let held_keys = held.as_ref().map(|held| held.keys);
        // A server that ignores our versions sends the whole mesh again at each reconnection.
        if let Some(held) = held.filter(|held| held.digest == digest) {
            held.text = resource.version.into();
            return None;
        }
        let name = Arc::from(resource.name.as_str());
        let read = decode(&resource).and_then(|message| address::convert(&name, message));
        let (problem, keys) = match &read {
            Ok(address) => (address.rejected(), address.hash_keys(&self.hasher)),
            Err(problem) => (Some(problem.as_str()), held_keys.unwrap_or(0)),
        };
        let version = Version {
            text: rejections.version(resource, problem),
            digest: digest.filter(|_| problem.is_none()),
            keys,
        };
        self.addresses.versions.insert(name, version);
        let change = match held_keys {
            None => Change::Added,
            Some(held) if held == keys => Change::Replaced,
            Some(_) => Change::Moved,
        };
        Some((read.ok()?, change))
    }

    fn policies(&mut self, mut response: DeltaResponse, rejections: &mut Rejections) -> Push {
        let removed = self.policies.removals(&mut response);
        let (mut policies, mut unreadable) = (Vec::new(), Vec::new());
        for resource in response.resources {
            let name: Arc<str> = resource.name.as_str().into();
            let message = decode(&resource);
            let read = message.as_ref().map_err(String::clone);
            let read = read.and_then(|message| policy::convert(&name, message));
            let text = rejections.version(resource, read.as_ref().err().map(String::as_str));
            match read {
                Ok(policy) => policies.push(policy),
                Err(_) => {
                    unreadable.push(policy::stand_in(&name, message.ok(), &self.root_namespace));
                }
            }
            self.policies.versions.insert(
                name,
                Version {
                    text,
                    ..Version::default()
                },
            );
        }
        self.policies.forget(&removed);
        Push::Policies {
            policies,
            unreadable,
            removed,
        }
    }
}

fn decode<M: Message + Default>(resource: &Resource) -> Result<M, String> {
    let any = resource.resource.as_ref().ok_or("it has no content")?;
    M::decode(any.value.clone()).map_err(|error| error.to_string())
}

/// The resources of one type.
#[derive(Default)]
struct ResourceVersions {
    versions: HashMap<Arc<str>, Version>,
    /// Whether the server does not know what is held, and so cannot say what has gone.
    unlisted: bool,
}

#[derive(Default)]
struct Version {
    /// As the server named it.
    text: Box<str>,
    /// Of the content, if the same again need not be read.
    digest: Option<NonZeroU64>,
    /// A hash of the addresses and the services that lead to it.
    keys: u64,
}

impl ResourceVersions {
    fn list(&mut self, tell: bool) -> HashMap<String, String> {
        self.unlisted = !tell;
        let told = self.versions.iter().filter(|_| tell);
        told.map(|(name, version)| (name.to_string(), version.text.to_string()))
            .collect()
    }

    fn removals(&mut self, response: &mut DeltaResponse) -> Vec<String> {
        let mut removed = std::mem::take(&mut response.removed_resources);
        if std::mem::take(&mut self.unlisted) {
            let sent = response.resources.iter();
            let sent: HashSet<_> = sent.map(|resource| resource.name.as_str()).collect();
            let gone = self.versions.keys().filter(|name| !sent.contains(&***name));
            removed.extend(gone.map(|name| name.to_string()));
        }
        removed
    }

    fn forget(&mut self, removed: &[String]) {
        for name in removed {
            self.versions.remove(name.as_str());
        }
    }
}

#[derive(Default)]
struct Rejections {
    count: u64,
    reasons: Vec<String>,
}

impl Rejections {
    /// The version to record. A rejected resource gets none: the next stream then sends it again,
    /// or reports that it has gone.
    fn version(&mut self, resource: Resource, problem: Option<&str>) -> Box<str> {
        let Some(problem) = problem else {
            return resource.version.into();
        };
        self.count += 1;
        if self.reasons.len() < MAX_REASONS {
            let reason = format!("{}: {problem}", resource.name);
            self.reasons
                .push(reason.chars().take(MAX_REASON_CHARS).collect());
        }
        Box::default()
    }

    /// `push`, with the ACK or the NACK.
    fn answer(&self, type_url: &'static str, nonce: String, push: Push) -> Decoded {
        let mut message = self.reasons.join("; ");
        if let more @ 1.. = self.count - self.reasons.len() as u64 {
            message += &format!("; and {more} more");
        }
        let code = tonic::Code::InvalidArgument.into();
        Decoded {
            type_url,
            push,
            rejected: self.count,
            reply: DeltaRequest {
                type_url: type_url.to_owned(),
                response_nonce: nonce,
                error_detail: (self.count > 0).then_some(Status { code, message }),
                ..DeltaRequest::default()
            },
            rest: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use culvert_istio_api::discovery::Any;

    use super::*;

    fn response(numbers: std::ops::Range<usize>, revision: &str, removed: &[&str]) -> Bytes {
        let resource = |number: usize| {
            let workload = workload::Workload {
                canonical_revision: revision.to_owned(),
                // This one alone moves.
                network: if number == 5 { revision } else { "" }.to_owned(),
                ..Default::default()
            };
            let kind = (number > 0).then(|| workload::AddressKind::Workload(workload.into()));
            let value = workload::Address { kind }.encode_to_vec().into();
            Resource {
                name: number.to_string(),
                resource: Some(Any {
                    value,
                    ..Default::default()
                }),
                ..Default::default()
            }
        };
        let response = DeltaResponse {
            type_url: workload::TYPE_URL.to_owned(),
            resources: numbers.map(resource).collect(),
            removed_resources: removed.iter().map(|&it| it.to_owned()).collect(),
            ..Default::default()
        };
        response.encode_to_vec().into()
    }

    #[test]
    fn a_large_change_comes_in_parts_that_add_first_and_move_and_remove_last() {
        let mut state = DeltaState::default();
        let first = state
            .read(response(0..3 * PART, "v1", &[]))
            .unwrap()
            .unwrap();
        assert!(first.rest.is_none(), "a mesh arrives whole");

        let second = response(0..3 * PART + 2, "v2", &["gone"]);
        let (mut next, mut parts) = (state.read(second).unwrap(), Vec::new());
        while let Some(Decoded {
            push,
            rest,
            rejected,
            ..
        }) = next
        {
            let Push::Addresses {
                workloads, removed, ..
            } = push
            else {
                panic!("{push:?}");
            };
            parts.push((
                workloads[0].uid.parse().unwrap(),
                workloads.last().unwrap().uid.parse().unwrap(),
                workloads.len(),
                removed.len(),
                rejected,
            ));
            next = rest.map(|rest| state.read_rest(rest));
        }
        let expected = [
            (3 * PART, PART + 1, PART + 2, 0, 1),
            (PART + 2, 2 * PART + 1, PART, 0, 1),
            (2 * PART + 2, 5, PART - 1, 1, 1),
        ];
        assert_eq!(parts, expected);

        let again = state.read(response(0..3 * PART, "v2", &[])).unwrap();
        assert!(again.unwrap().rest.is_none(), "only changes count");
    }
}
