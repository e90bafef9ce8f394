//! The workloads that are served, and their open connections.

use std::collections::BTreeMap;
use std::sync::Arc;

use culvert_control::{Receivers, WorkloadInfo};
use culvert_proxy::metrics::OpenConnection;
use serde::Serialize;
use serde_json::{Value, json};

use super::json::List;
use crate::zds::PodStatuses;

/// The entry that a listing would have for the one workload.
pub(super) fn single(receivers: &Receivers) -> (String, (WorkloadInfo, Option<String>)) {
    let local = receivers.snapshot.borrow().local().clone();
    let info = WorkloadInfo {
        namespace: local.identity.namespace().to_owned(),
        name: local.name.clone(),
        service_account: local.identity.service_account().to_owned(),
    };
    (String::new(), (info, None))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct State<'a, C> {
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_error: Option<&'a str>,
    info: Value,
    connections: BTreeMap<&'static str, C>,
}

pub(super) fn states(
    statuses: &PodStatuses,
    open: &BTreeMap<Arc<str>, Vec<OpenConnection>>,
) -> impl Serialize {
    let states = statuses.iter().map(|(uid, (info, problem))| {
        let open = open.get(uid.as_str()).map_or(&[][..], Vec::as_slice);
        let connections = [("inbound", true), ("outbound", false)].map(|(name, is_inbound)| {
            let wanted = open.iter().filter(move |it| it.is_inbound == is_inbound);
            (name, List(wanted.map(connection)))
        });
        let state = State {
            state: if problem.is_none() { "Up" } else { "Pending" },
            last_error: problem.as_deref(),
            info: json!({
                "name": info.name,
                "namespace": info.namespace,
                "serviceAccount": info.service_account,
            }),
            connections: connections.into(),
        };
        (uid, state)
    });
    BTreeMap::from_iter(states)
}

/// As in ztunnel, an inbound connection goes from the service, if any, to the application's port.
fn connection(connection: &OpenConnection) -> Value {
    let (original, actual) = if connection.is_inbound {
        let service = connection.service.as_ref();
        (service.map(|it| it.hostname.clone()), connection.original)
    } else {
        (Some(connection.original.to_string()), connection.actual)
    };
    json!({
        "src": connection.source,
        "originalDst": original,
        "actualDst": actual,
        "protocol": if connection.is_tunnelled { "HBONE" } else { "TCP" },
    })
}
