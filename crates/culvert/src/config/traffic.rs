//! What explicit forwards and transparent capture each resolve to.

use std::path::PathBuf;

use culvert_control::{MeshSource, WorkloadInfo};
use culvert_mesh::InboundPorts;
use culvert_proxy::{Listener, OriginalSource};

use super::{Dns, Endpoints, OwnPod};

/// The part of a plan that depends on how traffic arrives.
pub(super) struct TrafficSettings {
    pub(super) listeners: Vec<Listener>,
    pub(super) endpoints: Endpoints,
    pub(super) mesh: MeshSource,
    pub(super) workload: Option<WorkloadInfo>,
    pub(super) agent: Option<PathBuf>,
    pub(super) dns: Option<Dns>,
    pub(super) own_pod: Option<OwnPod>,
    pub(super) inbound_ports: InboundPorts,
    pub(super) original_source: OriginalSource,
}
