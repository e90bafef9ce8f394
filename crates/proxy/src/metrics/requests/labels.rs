//! The labels of a request, as an Istio sidecar gives them.

use std::fmt::Write;

use culvert_proto::stats::{RequestStats, ResponseFlag};

use crate::metrics::exposition::write_label;
use crate::metrics::series::{Labels, PeerLabels};

/// The labels that differ between the requests of one connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Outcome {
    status: u16,
    is_grpc: bool,
    grpc_status: Option<u32>,
    flag: Option<ResponseFlag>,
}

impl Outcome {
    pub(super) fn of(stats: &RequestStats) -> Self {
        Self {
            status: stats.status,
            is_grpc: stats.is_grpc,
            grpc_status: stats.grpc_outcome(),
            flag: stats.flag,
        }
    }
}

/// How much a label set says of the status.
#[derive(Clone, Copy)]
pub(super) enum Status {
    Exact,
    /// Like `5xx`, which queries for `5.*` still find.
    Class,
}

/// The 25 labels, without their braces. Series are kept under this text, since different `labels`
/// can print alike, and two series never may.
pub(super) fn print(labels: &Labels, outcome: Outcome, status: Status) -> String {
    let mut out = String::with_capacity(1024);
    write_label(&mut out, "", "reporter", labels.reporter.label());
    write_side(&mut out, ",source_", &labels.source, labels.mutual_tls);
    let local = &labels.destination;
    write_side(&mut out, ",destination_", local, labels.mutual_tls);
    // For a port that no service leads to, a sidecar gives the workload's canonical name.
    let local = local.fields();
    let [hostname, name, namespace] = match labels.service.as_deref() {
        Some(service) => [&*service.hostname, &*service.name, &*service.namespace],
        None => [local.app, local.app, local.namespace],
    };
    let protocol = if outcome.is_grpc { "grpc" } else { "http" };
    for (name, value) in [
        ("destination_service", hostname),
        ("destination_service_name", name),
        ("destination_service_namespace", namespace),
        ("request_protocol", protocol),
    ] {
        write_label(&mut out, ",", name, value);
    }
    let _ = match (status, outcome.status) {
        (Status::Class, code @ 100..) => write!(out, ",response_code=\"{}xx\"", code / 100),
        (_, code) => write!(out, ",response_code=\"{code}\""),
    };
    let _ = match outcome.grpc_status {
        Some(code) => write!(out, ",grpc_response_status=\"{code}\""),
        None => write!(out, ",grpc_response_status=\"\""),
    };
    let flag = outcome.flag.map_or("-", ResponseFlag::as_str);
    write_label(&mut out, ",", "response_flags", flag);
    let security = match labels.mutual_tls {
        true => "mutual_tls",
        false => "none",
    };
    write_label(&mut out, ",", "connection_security_policy", security);
    out
}

fn write_side(out: &mut String, prefix: &str, side: &PeerLabels, mutual_tls: bool) {
    let fields = side.fields();
    let principal = side.principal.as_ref().filter(|_| mutual_tls);
    let revision = Some(fields.version).filter(|it| !it.is_empty());
    for (name, value) in [
        ("workload", fields.workload),
        ("workload_namespace", fields.namespace),
        ("canonical_service", fields.app),
        ("canonical_revision", revision.unwrap_or("latest")),
        ("principal", principal.map_or("", |id| id.as_str())),
        ("app", fields.app),
        ("version", fields.version),
        ("cluster", fields.cluster),
    ] {
        write_label(out, prefix, name, value);
    }
}
