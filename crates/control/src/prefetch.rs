//! The pods that istiod places on this node. Their certificates are asked for before the CNI agent
//! hands them over.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use culvert_identity::Credentials;
use culvert_mesh::Workload;
use tokio::sync::watch;

use crate::WorkloadInfo;
use crate::issuer::{Issuer, Urgency};
use crate::xds::Push;

/// A pod that the node's proxy is expected to serve.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct NodePod {
    /// Its names.
    pub info: WorkloadInfo,
    /// One of its addresses.
    pub address: IpAddr,
}

/// Both maps are by the workload's uid.
#[derive(Default)]
pub(crate) struct Prefetch {
    /// The issuer keeps a certificate while somebody holds its receiver.
    certificates: HashMap<Arc<str>, watch::Receiver<Option<Arc<Credentials>>>>,
    pub(crate) pods: watch::Sender<HashMap<Arc<str>, NodePod>>,
}

impl Prefetch {
    pub(crate) fn follow(&mut self, push: &Push, node: &str, issuer: &Issuer) {
        let Push::Addresses {
            workloads, removed, ..
        } = push
        else {
            return;
        };
        self.pods.send_modify(|pods| {
            for workload in workloads {
                let uid = &workload.uid;
                pods.remove(uid);
                if workload.locality.node == node && workload.hbone && !workload.native_tunnel {
                    let certificate = issuer.subscribe(&workload.identity, Urgency::Prefetch);
                    self.certificates.insert(uid.clone(), certificate);
                    pods.extend(node_pod(workload).map(|pod| (uid.clone(), pod)));
                } else {
                    self.certificates.remove(uid);
                }
            }
            for name in removed {
                self.certificates.remove(name.as_str());
                pods.remove(name.as_str());
            }
        });
    }
}

fn node_pod(workload: &Workload) -> Option<NodePod> {
    Some(NodePod {
        address: *workload.addresses.first().filter(|_| workload.is_pod())?,
        info: WorkloadInfo {
            namespace: workload.identity.namespace().to_owned(),
            name: workload.name.clone(),
            service_account: workload.identity.service_account().to_owned(),
        },
    })
}
