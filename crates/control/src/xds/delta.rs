//! The client's side of the delta protocol: what it holds, and what it answers. No I/O.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use culvert_istio_api::discovery::{DeltaRequest, DeltaResponse, Node, Resource, Status};
use culvert_istio_api::{security, workload};
use hyper::body::Bytes;
use prost::{DecodeError, Message};

use super::address::{self, Address};
use super::{Push, policy};

/// How many reasons a NACK and its log line spell out, and how much of each.
const MAX_REASONS: usize = 10;
const MAX_REASON_CHARS: usize = 500;

/// The resource versions that the client holds, across streams.
#[derive(Default)]
pub struct DeltaState {
    root_namespace: String,
    hasher: RandomState,
    addresses: ResourceVersions,
    policies: ResourceVersions,
}

/// What one response holds.
pub struct Decoded {
    /// The type of its resources.
    pub type_url: &'static str,
    /// What it changes.
    pub push: Push,
    /// How many of its resources were rejected.
    pub rejected: u64,
    /// The ACK or NACK.
    pub reply: DeltaRequest,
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
        let mut rejections = Rejections::default();
        let (type_url, push) = match response.type_url.as_str() {
            workload::TYPE_URL => (
                workload::TYPE_URL,
                self.addresses(response, &mut rejections),
            ),
            security::TYPE_URL => (security::TYPE_URL, self.policies(response, &mut rejections)),
            _ => return Ok(None),
        };
        Ok(Some(Decoded {
            type_url,
            push,
            rejected: rejections.count,
            reply: DeltaRequest {
                type_url: type_url.to_owned(),
                response_nonce: nonce,
                error_detail: rejections.into_status(),
                ..DeltaRequest::default()
            },
        }))
    }

    fn addresses(&mut self, mut response: DeltaResponse, rejections: &mut Rejections) -> Push {
        let removed = self.addresses.removals(&mut response);
        let (mut workloads, mut services) = (Vec::new(), Vec::new());
        for resource in response.resources {
            let content = resource.resource.as_ref().map(|any| &any.value);
            let digest = Some(self.hasher.hash_one(content));
            // A server that ignores our versions sends the whole mesh again at each reconnection.
            if let Some(held) = self.addresses.versions.get_mut(resource.name.as_str())
                && held.digest == digest
            {
                held.text = resource.version.into();
                continue;
            }
            let name = Arc::from(resource.name.as_str());
            let read = decode(&resource).and_then(|message| address::convert(&name, message));
            let problem = match &read {
                Ok(address) => address.rejected(),
                Err(problem) => Some(problem.as_str()),
            };
            let version = Version {
                text: rejections.version(resource, problem),
                digest: digest.filter(|_| problem.is_none()),
            };
            self.addresses.versions.insert(name, version);
            match read {
                Ok(Address::Workload(workload)) => workloads.push(workload),
                Ok(Address::Service(service)) => services.push(service),
                Err(_) => {}
            }
        }
        self.addresses.forget(&removed);
        Push::Addresses {
            workloads,
            services,
            removed,
        }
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
            self.policies
                .versions
                .insert(name, Version { text, digest: None });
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

struct Version {
    /// As the server named it.
    text: Box<str>,
    /// Of the content, if the same again need not be read.
    digest: Option<u64>,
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

    fn into_status(mut self) -> Option<Status> {
        if let more @ 1.. = self.count - self.reasons.len() as u64 {
            self.reasons.push(format!("and {more} more"));
        }
        (self.count > 0).then(|| Status {
            code: tonic::Code::InvalidArgument.into(),
            message: self.reasons.join("; "),
        })
    }
}
