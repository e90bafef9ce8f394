//! What the control plane does meanwhile: pods come and go, policies change, and so does the root.

use std::sync::Arc;

use culvert_testkit::api::security::{Action, Scope};
use culvert_testkit::certs::TestCa;
use culvert_testkit::istiod::resources::{from_principal, policy};
use culvert_testkit::kube::PODS;

use crate::fixture::{Fixture, HOSTS, http_rule};

/// Rounds between two of the three steps of a change of root: far more than a renewal takes.
const ROOT_STEP: u64 = 12;

/// Rounds between two reconnections to istiod.
const RECONNECT: u64 = 20;

pub(crate) struct Changes<'a> {
    fixture: &'a Fixture,
    pub(crate) rounds: u64,
    pub(crate) roots: u64,
    /// The root that is going, and the one that is coming.
    cas: [Arc<TestCa>; 2],
}

impl<'a> Changes<'a> {
    pub(crate) fn new(fixture: &'a Fixture) -> Self {
        let cas = [fixture.cluster.ca.clone(), Arc::default()];
        Self {
            fixture,
            rounds: 0,
            roots: 0,
            cas,
        }
    }

    /// Panics if anything in it fails.
    pub(crate) fn round(&mut self) {
        self.rounds += 1;
        let (Fixture { cluster, kube, .. }, round) = (self.fixture, self.rounds);
        // Each has every open connection to the store judged again.
        let nobody = from_principal(&format!("cluster.local/ns/gone/sa/{round}"));
        cluster
            .istiod
            .push([policy("foo/deny-l4", Scope::Namespace, Action::Deny, nobody).into()]);
        kube.apply(&http_rule(round));

        self.visit_with_a_new_pod();
        if round % RECONNECT == 0 {
            cluster.istiod.recycle_streams();
            cluster.istiod.settle(2);
        }
        if round % ROOT_STEP == 0 {
            self.change_root(round / ROOT_STEP % 3);
        }
    }

    /// The pod has a new name and identity, and the address of the one before it.
    fn visit_with_a_new_pod(&self) {
        let Fixture {
            cluster,
            kube,
            web,
            store,
            ..
        } = self.fixture;
        let nodes = self.fixture.nodes();
        let (name, index) = (format!("guest-{}", self.rounds), self.rounds as usize % 2);
        let guest = cluster.member("shop", &name, 3);
        kube.label(HOSTS[index], "shop", &name, "{app: guest}");
        cluster.istiod.settle(2);
        nodes[index]
            .session
            .add(&guest.workload, &guest.pod)
            .unwrap();
        drop([guest.visit(store), web.visit(&guest)]);

        nodes[index].session.delete(&guest.workload).unwrap();
        guest.pod.run("ip", "link delete eth0").unwrap();
        cluster.istiod.remove(&guest.workload.uid);
        kube.delete(PODS, &format!("shop/{name}"));
    }

    fn change_root(&mut self, step: u64) {
        let [old, new] = &self.cas;
        let (signer, trusted): (_, &[&TestCa]) = match step {
            1 => (old, &[old, new]),
            2 => (new, &[new, old]),
            _ => (new, &[new]),
        };
        self.fixture.cluster.istiod.set_roots(signer, trusted);
        if step == 0 {
            self.cas = [new.clone(), Arc::default()];
            self.roots += 1;
        }
    }
}
