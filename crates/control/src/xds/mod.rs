//! The delta xDS client: workloads, services and policies from istiod.

mod address;
mod delta;
mod field;
mod policy;
mod push;

use std::collections::BTreeMap;
use std::time::Duration;

use culvert_istio_api::discovery::{DELTA_RESOURCES, Node};
use culvert_istio_api::grpc;
use hyper::body::Bytes;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};
use tonic::Code;
use tracing::{debug, error, info, warn};

pub use self::delta::{Decoded, DeltaState, Rest};
pub use self::push::Push;
use crate::background::in_background;
use crate::backoff::Backoff;
use crate::istiod::{self, CallError, Endpoint, Responses};

/// As ztunnel's: room for about half a million workloads in one response.
const MAX_RESPONSE: usize = 200 << 20;
/// The largest request that istiod takes, unless its operator has raised the limit.
const USUAL_REQUEST_LIMIT: usize = 4 << 20;
/// About a hundred workloads. A larger response would hold up probes and the CNI agent.
const MAX_INLINE: usize = 32 << 10;
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_secs(15);
/// A stream that ends sooner than this does not count as having worked.
const STEADY: Duration = Duration::from_secs(5);

/// The xDS server, and who the proxy tells it that it is.
#[derive(Debug, Clone)]
pub struct XdsSource {
    /// The server.
    pub endpoint: Endpoint,
    /// `ztunnel~IP~POD.NAMESPACE~NAMESPACE.svc.cluster.local`.
    pub node_id: String,
    /// The node's metadata.
    pub metadata: BTreeMap<String, serde_json::Value>,
    /// Istio's root namespace, whose policies alone can reach into other namespaces.
    pub root_namespace: String,
}

/// How following istiod has gone, for metrics.
#[derive(Debug, Clone, Default)]
pub struct XdsHealth {
    /// Whether a stream is open.
    pub connected: bool,
    /// Ended streams and failed attempts, by ztunnel's names for the reasons.
    pub terminations: BTreeMap<&'static str, u64>,
    /// Responses, by type URL.
    pub messages: BTreeMap<&'static str, u64>,
    /// Their sizes, by type URL.
    pub bytes: BTreeMap<&'static str, u64>,
    /// Resources that were rejected.
    pub rejected: u64,
}

/// Follows `source` for as long as `pushes` is received. Each response is acknowledged once its
/// oneshot is answered or dropped.
pub async fn follow(
    source: XdsSource,
    pushes: mpsc::Sender<(Push, oneshot::Sender<()>)>,
    health: watch::Sender<XdsHealth>,
) {
    let mut client = Client {
        delta: DeltaState::new(source.root_namespace.clone()),
        list_too_long: false,
        source,
        pushes: pushes.clone(),
        health,
    };
    tokio::select! {
        () = pushes.closed() => {}
        () = client.run() => {}
    }
}

struct Client {
    source: XdsSource,
    delta: DeltaState,
    /// Whether the server has refused the list of what is held, for its size.
    list_too_long: bool,
    pushes: mpsc::Sender<(Push, oneshot::Sender<()>)>,
    health: watch::Sender<XdsHealth>,
}

impl Client {
    async fn run(&mut self) {
        let mut backoff = Backoff::new(FIRST_RETRY);
        loop {
            let started = Instant::now();
            let outcome = self.stream().await;
            let connected = self.health.borrow().connected;
            if connected && started.elapsed() >= STEADY {
                backoff.reset();
            }
            let (wait, address) = (backoff.next(LAST_RETRY), &self.source.endpoint.address);
            let reason = termination(&outcome, connected);
            match outcome {
                Err(error) if reason != "Reconnect" => {
                    warn!(target: "xds", %address, %error, retry_in = ?wait, "no stream from istiod; keeping the configuration held");
                }
                _ => info!(target: "xds", %address, "istiod ended the stream; reconnecting"),
            }
            self.health.send_modify(|health| {
                health.connected = false;
                *health.terminations.entry(reason).or_default() += 1;
            });
            sleep(wait).await;
        }
    }

    async fn stream(&mut self) -> Result<(), CallError> {
        let node = Node {
            id: self.source.node_id.clone(),
            metadata: Some(istiod::structure(self.source.metadata.clone())),
        };
        let (requests, queue) = mpsc::channel(16);
        let mut oversized = false;
        for request in self.delta.subscribe(&node, !self.list_too_long) {
            let request = grpc::frame(&request);
            oversized |= request.len() > USUAL_REQUEST_LIMIT;
            let _ = requests.try_send(request);
        }
        let outcome = async {
            let endpoint = &self.source.endpoint;
            let responses = endpoint
                .stream(DELTA_RESOURCES, queue, MAX_RESPONSE)
                .await?;
            info!(target: "xds", address = %endpoint.address, "connected to istiod");
            self.health.send_modify(|health| health.connected = true);
            self.answer(responses, requests).await
        }
        .await;
        if oversized && matches!(outcome, Err(CallError::Status(Code::ResourceExhausted, _))) {
            warn!(target: "xds", "istiod refuses the list of resources held, so each reconnection will fetch them all; raise its ISTIO_GPRC_MAXRECVMSGSIZE");
            self.list_too_long = true;
        }
        outcome
    }

    async fn answer(
        &mut self,
        mut responses: Responses,
        requests: mpsc::Sender<Bytes>,
    ) -> Result<(), CallError> {
        while let Some(response) = responses.next().await? {
            let size = response.len() as u64;
            let Some(mut decoded) = self.read(response).await? else {
                continue;
            };
            while let Some(rest) = decoded.rest {
                self.apply(decoded.push).await;
                decoded = self.in_background(|delta| delta.read_rest(rest)).await;
            }
            let Decoded {
                type_url,
                push,
                rejected,
                reply,
                rest: _,
            } = decoded;
            debug!(target: "xds", type_url, size, "received a push");
            if let Some(detail) = &reply.error_detail {
                error!(target: "xds", type_url, rejected, error = detail.message, "rejected some resources; the rest apply");
            }
            self.apply(push).await;
            self.health.send_modify(|health| {
                *health.messages.entry(type_url).or_default() += 1;
                *health.bytes.entry(type_url).or_default() += size;
                health.rejected += rejected;
            });
            // If the stream has ended, the next read says why.
            let _ = requests.send(grpc::frame(&reply)).await;
        }
        Ok(())
    }

    async fn read(&mut self, response: Bytes) -> Result<Option<Decoded>, CallError> {
        if response.len() <= MAX_INLINE {
            return Ok(self.delta.read(response)?);
        }
        Ok(self.in_background(|delta| delta.read(response)).await?)
    }

    async fn in_background<T: Send + 'static>(
        &mut self,
        read: impl FnOnce(&mut DeltaState) -> T + Send + 'static,
    ) -> T {
        let mut delta = std::mem::take(&mut self.delta);
        let decoded;
        (decoded, self.delta) = in_background(move || (read(&mut delta), delta)).await;
        decoded
    }

    async fn apply(&self, push: Push) {
        let (applied, done) = oneshot::channel();
        let _ = self.pushes.send((push, applied)).await;
        let _ = done.await;
    }
}

fn termination(outcome: &Result<(), CallError>, connected: bool) -> &'static str {
    match outcome {
        Ok(()) => "Complete",
        Err(_) if !connected => "ConnectionError",
        // istiod ends each stream after half an hour, to spread the proxies over its replicas.
        Err(CallError::Status(Code::Unavailable | Code::Cancelled, _)) => "Reconnect",
        Err(_) => "Error",
    }
}
