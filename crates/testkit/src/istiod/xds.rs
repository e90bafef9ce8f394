//! Delta xDS, with istiod's handling of versions and removals.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use culvert_istio_api::discovery::{self, Any, DeltaRequest, DeltaResponse};
use culvert_istio_api::{grpc, security, workload};
use tokio::sync::mpsc;

use super::Record;
use super::call::Code;
use super::resources::Resource;

/// In the order that istiod pushes them.
const TYPES: [&str; 2] = [workload::TYPE_URL, security::TYPE_URL];

#[derive(Default)]
pub(super) struct Xds {
    /// For each of [`TYPES`], by name.
    resources: [BTreeMap<String, discovery::Resource>; 2],
    streams: BTreeMap<u64, Stream>,
    /// Gives versions, nonces and the keys of streams.
    counter: u64,
}

struct Stream {
    responses: mpsc::UnboundedSender<Bytes>,
    subscribed: [bool; 2],
    unanswered: HashSet<String>,
}

impl Xds {
    pub(super) fn push(&mut self, resources: Vec<Resource>) {
        let version = self.count().to_string();
        for (kind, type_url) in TYPES.into_iter().enumerate() {
            let of_kind = resources.iter().filter(|it| it.type_url == type_url);
            let sent = Vec::from_iter(of_kind.map(|resource| discovery::Resource {
                name: resource.name.clone(),
                version: version.clone(),
                resource: Some(Any {
                    type_url: Bytes::from_static(type_url.as_bytes()),
                    value: resource.value.clone(),
                }),
            }));
            if !sent.is_empty() {
                self.resources[kind].extend(sent.iter().map(|it| (it.name.clone(), it.clone())));
                self.send(None, kind, sent, Vec::new());
            }
        }
    }

    pub(super) fn remove(&mut self, name: &str) {
        let mut kinds = self.resources.iter_mut();
        let kind = kinds.position(|held| held.remove(name).is_some());
        let kind = kind.expect("the name of a resource");
        self.send(None, kind, Vec::new(), vec![name.to_owned()]);
    }

    pub(super) fn end_streams(&mut self) {
        self.streams.clear();
    }

    pub(super) fn is_settled(&self, streams: usize) -> bool {
        let settled = |it: &Stream| it.subscribed == [true; 2] && it.unanswered.is_empty();
        self.streams.len() == streams && self.streams.values().all(settled)
    }

    pub(super) fn open(&mut self, responses: mpsc::UnboundedSender<Bytes>) -> u64 {
        let key = self.count();
        let stream = Stream {
            responses,
            subscribed: [false; 2],
            unanswered: HashSet::new(),
        };
        self.streams.insert(key, stream);
        key
    }

    pub(super) fn close(&mut self, key: u64) {
        self.streams.remove(&key);
    }

    pub(super) fn receive(
        &mut self,
        key: u64,
        request: DeltaRequest,
        record: &mut Record,
    ) -> Result<(), Code> {
        let stream = self.streams.get_mut(&key).ok_or(Code::Unavailable)?;
        let kind = TYPES.iter().position(|url| *url == request.type_url);
        let kind = kind.ok_or(Code::InvalidArgument)?;
        if std::mem::replace(&mut stream.subscribed[kind], true) {
            record
                .nacks
                .extend(request.error_detail.map(|it| it.message));
            let answers = stream.unanswered.remove(&request.response_nonce);
            return answers.then_some(()).ok_or(Code::InvalidArgument);
        }
        let (ours, theirs) = (&self.resources[kind], &request.initial_resource_versions);
        let changed = (ours.values()).filter(|it| theirs.get(&it.name) != Some(&it.version));
        let gone = theirs.keys().filter(|name| !ours.contains_key(*name));
        let (changed, gone) = (changed.cloned().collect(), gone.cloned().collect());
        self.send(Some(key), kind, changed, gone);
        record.subscriptions.push(request);
        Ok(())
    }

    fn send(
        &mut self,
        only: Option<u64>,
        kind: usize,
        resources: Vec<discovery::Resource>,
        removed_resources: Vec<String>,
    ) {
        let response = DeltaResponse {
            resources,
            type_url: TYPES[kind].to_owned(),
            nonce: self.count().to_string(),
            removed_resources,
        };
        for (key, stream) in &mut self.streams {
            if stream.subscribed[kind] && only.is_none_or(|only| only == *key) {
                stream.unanswered.insert(response.nonce.clone());
                let _ = stream.responses.send(grpc::frame(&response));
            }
        }
    }

    fn count(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }
}
