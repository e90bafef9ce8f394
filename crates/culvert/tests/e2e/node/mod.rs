//! The node proxy against a scripted istiod and scripted CNI agents.

mod certificates;
mod dump;
mod pods;
mod policy;
mod restarts;
mod sidecar;
mod traffic;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use crate::harness::cluster::{Cluster, Member, Node};
use crate::harness::eventually;
use crate::harness::wire::{Wire, converse};

const OPENED: &str = "istio_tcp_connections_opened_total";

/// `shop/web` on one node, and `foo/httpbin` on another.
struct TwoNodes {
    near: Node,
    far: Node,
    web: Member,
    httpbin: Member,
    cluster: Cluster,
}

impl TwoNodes {
    fn start() -> Self {
        Self::with(&[])
    }

    fn with(variables: &[(&str, &str)]) -> Self {
        let cluster = Cluster::new();
        let web = cluster.member("shop", "web", 1);
        let httpbin = cluster.member("foo", "httpbin", 2);
        Self {
            near: cluster.launch(101, variables).serve(&[&web]),
            far: cluster.launch(102, variables).serve(&[&httpbin]),
            web,
            httpbin,
            cluster,
        }
    }
}

/// Runs `disturbance` while `client` makes one connection after another to `server`, and fails if
/// any of them does. The disturbance is given a function that waits for twenty more.
fn under_load(client: &Member, server: &Member, disturbance: impl FnOnce(&dyn Fn())) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let (stop, made) = (AtomicBool::new(false), AtomicUsize::new(0));
    let load = |destination: SocketAddr| {
        while !stop.load(Ordering::Relaxed) {
            let mut caller = Wire::connect(destination);
            converse(&mut caller, &mut server.application.accept());
            made.fetch_add(1, Ordering::Relaxed);
            thread::sleep(std::time::Duration::from_millis(1));
        }
    };
    thread::scope(|scope| {
        let _stop = Stop(&stop);
        let load = scope.spawn(|| client.pod.enter(|| load(server.address())));
        let progress = || {
            let target = made.load(Ordering::Relaxed) + 20;
            eventually("more connections", || {
                assert!(!load.is_finished(), "a connection failed");
                (made.load(Ordering::Relaxed) >= target).then_some(())
            });
        };
        progress();
        disturbance(&progress);
        progress();
    });
}
