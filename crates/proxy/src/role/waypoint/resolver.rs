//! The mesh, as the requests of one caller's connection see it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use culvert_http::RequestReporter;
use culvert_http::router::{self, Cluster, Unroutable};
use culvert_mesh::{ServiceName, Workload};
use culvert_routes::ServicePort;

use super::clusters::{Clusters, WorkloadPort};
use super::host::Host;
use crate::metrics::ConnectionLog;

/// The destinations whose series a connection remembers. One more costs a look-up in the table.
const REMEMBERED: usize = 16;

/// What the caller has dialled.
pub(super) enum Dialled {
    Service(ServicePort),
    Workload(WorkloadPort),
}

pub(super) struct Resolver {
    clusters: Rc<Clusters>,
    dialled: Dialled,
    log: Rc<ConnectionLog>,
    reporters: RefCell<Vec<Reporter>>,
}

/// It serves every endpoint of its service that has the same labels as this one.
struct Reporter {
    service: Option<Arc<ServiceName>>,
    endpoint: Arc<Workload>,
    reporter: Rc<dyn RequestReporter>,
}

impl Resolver {
    pub(super) fn new(clusters: Rc<Clusters>, dialled: Dialled, log: Rc<ConnectionLog>) -> Self {
        Self {
            clusters,
            dialled,
            log,
            reporters: RefCell::default(),
        }
    }
}

impl router::Resolver for Resolver {
    type Host = Host;

    fn cluster(&self, backend: Option<&ServicePort>) -> Result<Rc<Cluster<Host>>, Unroutable> {
        match (backend, &self.dialled) {
            (Some(port), _) | (None, Dialled::Service(port)) => self.clusters.service(port),
            (None, Dialled::Workload(port)) => self.clusters.workload(port),
        }
    }

    fn reporter(&self, host: &Host) -> Rc<dyn RequestReporter> {
        let (endpoint, service) = (
            &host.endpoint,
            host.service.as_ref().map(|(it, _)| &it.name),
        );
        let mut reporters = self.reporters.borrow_mut();
        let found = reporters.iter().find(|it| {
            it.service.as_ref() == service
                && (&it.endpoint.metadata, &it.endpoint.identity)
                    == (&endpoint.metadata, &endpoint.identity)
        });
        if let Some(found) = found {
            return found.reporter.clone();
        }
        let reporter =
            (host.waypoint.proxy.telemetry).routed_requests(&self.log, service, endpoint);
        reporters.truncate(REMEMBERED - 1);
        let remembered = Reporter {
            service: service.cloned(),
            endpoint: endpoint.clone(),
            reporter: reporter.clone(),
        };
        reporters.insert(0, remembered);
        reporter
    }
}
