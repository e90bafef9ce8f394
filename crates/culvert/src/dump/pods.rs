//! The workloads that are served, and their open connections.

use std::collections::BTreeMap;
use std::sync::Arc;

use culvert_control::{Receivers, WorkloadInfo};
use serde_json::{Value, json};

use super::present;
use crate::telemetry::Connection;
use crate::zds::Listing;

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

pub(super) fn states(listing: &Listing, open: &BTreeMap<Arc<str>, Vec<Connection>>) -> Value {
    let states = listing.iter().map(|(uid, (info, problem))| {
        let open = open.get(uid.as_str()).map_or(&[][..], Vec::as_slice);
        let [inbound, outbound] = [true, false].map(|is_inbound| {
            let wanted = open.iter().filter(|it| it.is_inbound == is_inbound);
            Vec::from_iter(wanted.map(connection))
        });
        let state = json!({
            "state": if problem.is_none() { "Up" } else { "Pending" },
            "lastError": problem,
            "info": {
                "name": info.name,
                "namespace": info.namespace,
                "serviceAccount": info.service_account,
            },
            "connections": {"inbound": inbound, "outbound": outbound},
        });
        (uid, present(state))
    });
    states.collect()
}

/// As in ztunnel, an inbound connection goes from the service, if any, to the application's port.
fn connection(connection: &Connection) -> Value {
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
