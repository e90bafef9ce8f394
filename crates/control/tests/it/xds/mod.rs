//! The xDS client against a scripted istiod.

mod addresses;
mod policies;
mod stream;

use std::net::IpAddr;
use std::sync::Arc;

use culvert_control::istiod::Endpoint;
use culvert_control::xds::{self, Push, XdsHealth, XdsSource};
use culvert_mesh::{Service, Workload};
use culvert_policy::ztunnel::Policy;
use culvert_testkit::istiod::Istiod;
use culvert_testkit::istiod::resources::Resource;
use tokio::sync::{mpsc, oneshot, watch};

use crate::istiod::{Background, endpoint};

struct Client {
    pushes: mpsc::Receiver<(Push, oneshot::Sender<()>)>,
    health: watch::Receiver<XdsHealth>,
    background: Background,
}

impl Client {
    fn start(endpoint: Endpoint) -> Self {
        let source = XdsSource {
            endpoint,
            node_id: "ztunnel~10.0.0.1~z.istio-system~istio-system.svc.cluster.local".into(),
            metadata: [("NODE_NAME".into(), "n1".into())].into(),
            root_namespace: "istio-system".into(),
        };
        let ((sender, pushes), background) = (mpsc::channel(1), Background::new());
        let (reporter, health) = watch::channel(XdsHealth::default());
        background.0.spawn(xds::follow(source, sender, reporter));
        Self {
            pushes,
            health,
            background,
        }
    }

    /// A client of a new server that holds `resources`.
    fn of(resources: impl IntoIterator<Item = Resource>) -> (Self, Istiod) {
        let istiod = Istiod::start(&Arc::default());
        istiod.push(resources);
        (Self::start(endpoint(&istiod)), istiod)
    }

    #[track_caller]
    fn next(&mut self) -> Push {
        let (push, applied) = self.background.wait(self.pushes.recv()).unwrap();
        applied.send(()).unwrap();
        push
    }

    #[track_caller]
    fn addresses(&mut self) -> (Vec<Workload>, Vec<Service>, Vec<String>) {
        match self.next() {
            Push::Addresses {
                workloads,
                services,
                removed,
            } => (workloads, services, removed),
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn policies(&mut self) -> (Vec<Policy>, Vec<Policy>, Vec<String>) {
        match self.next() {
            Push::Policies {
                policies,
                unreadable,
                removed,
            } => (policies, unreadable, removed),
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn wait_for_end(&mut self, reason: &str) {
        let ended = |health: &XdsHealth| health.terminations.contains_key(reason);
        drop(self.background.wait(self.health.wait_for(ended)).unwrap());
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}
