//! Asks for the certificates of a node's pods before the CNI agent hands the pods over.

use std::collections::HashMap;
use std::sync::Arc;

use culvert_identity::Credentials;
use tokio::sync::watch;

use crate::issuer::{Issuer, Urgency};
use crate::xds::Push;

/// By the workload's uid. The issuer keeps a certificate while somebody holds its receiver.
#[derive(Default)]
pub(crate) struct Prefetch(HashMap<Arc<str>, watch::Receiver<Option<Arc<Credentials>>>>);

impl Prefetch {
    pub(crate) fn follow(&mut self, push: &Push, node: &str, issuer: &Issuer) {
        let Push::Addresses {
            workloads, removed, ..
        } = push
        else {
            return;
        };
        for workload in workloads {
            if workload.place.node == node && workload.hbone && !workload.native_tunnel {
                let certificate = issuer.subscribe(&workload.identity, Urgency::Prefetch);
                self.0.insert(workload.uid.clone(), certificate);
            } else {
                self.0.remove(&workload.uid);
            }
        }
        for name in removed {
            self.0.remove(name.as_str());
        }
    }
}
