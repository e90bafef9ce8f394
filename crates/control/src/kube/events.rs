//! Tells the authors of resources what a waypoint does not do, where `kubectl describe` shows it.

use culvert_routes::Problem;
use http::Method;
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::mpsc;
use tracing::warn;

use super::{KubeSource, client};

/// Writes an Event for each problem, as `reporter`, until there are no more.
pub(crate) async fn report(
    source: &KubeSource,
    reporter: &str,
    mut problems: mpsc::Receiver<Problem>,
) {
    while let Some(Problem { resource, message }) = problems.recv().await {
        let (metadata, now) = (&resource.metadata, format!("{:.0}", Timestamp::now()));
        let event = json!({
            "metadata": {"generateName": "culvert-"},
            "involvedObject": {
                "apiVersion": resource.api_version,
                "kind": resource.kind,
                "namespace": metadata.namespace,
                "name": metadata.name,
                "uid": metadata.uid,
            },
            "type": "Warning",
            "reason": "Unsupported",
            "message": format!("At the waypoint {reporter}, {message:.900}"),
            "source": {"component": "culvert"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let path = format!("/api/v1/namespaces/{}/events", metadata.namespace);
        if let Err(error) = client::write(source, Method::POST, &path, &event).await {
            warn!(target: "kube", %resource, %error, "cannot write an Event");
        }
    }
}
