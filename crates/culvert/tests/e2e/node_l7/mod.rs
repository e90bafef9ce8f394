//! HTTP and JWT rules at the node, from a scripted Kubernetes API server.

mod aliases;
mod handover;
mod lost_watch;
mod peer_authentication;
mod providers;
mod rules;
mod unsynced_watch;

use std::io::ErrorKind;

use culvert_policy::Signer;
use culvert_testkit::api::security::{Action, Authorization, Match, Scope};
use culvert_testkit::istiod::resources;
use culvert_testkit::netns::Pod;
use serde_json::json;

use crate::harness::cluster::{AppPod, Cluster, Node, NodeProcess, VIP, api};
use crate::harness::kube::Kube;
use crate::harness::wire::Wire;
use crate::harness::{authorization, eventually};

const WEB: &str = "cluster.local/ns/shop/sa/web";

/// `shop/web` and `foo/httpbin`, which is behind a service, and a caller outside the mesh.
struct Fixture {
    web: AppPod,
    httpbin: AppPod,
    outsider: Pod,
    kube: Kube,
    cluster: Cluster,
}

/// The ways to reach `httpbin`.
#[derive(Clone, Copy)]
enum Via {
    Service,
    PodIp,
    Plaintext,
}

impl Fixture {
    fn new() -> Self {
        let cluster = Cluster::new();
        let fixture = Self {
            web: cluster.member("shop", "web", 1),
            httpbin: cluster.member("foo", "httpbin", 2),
            outsider: cluster.lan.join(3).unwrap(),
            kube: Kube::start(&cluster),
            cluster,
        };
        let service = [api().into(), fixture.httpbin.behind_api()];
        fixture.cluster.istiod.push(service);
        fixture.label("shop", "web", "{app: web}");
        fixture.label("foo", "httpbin", "{app: httpbin}");
        fixture
    }

    fn label(&self, namespace: &str, name: &str, labels: &str) {
        self.kube.label(101, namespace, name, labels);
    }

    fn launch(&self) -> NodeProcess {
        self.kube
            .launch(&self.cluster, 101, &[("CULVERT_WORKLOAD_WAIT", "30s")])
    }

    fn node(&self) -> Node {
        self.launch().serve(&[&self.web, &self.httpbin])
    }

    /// Creates the ALLOW policy `foo/rules`. Its rules are all about HTTP, so istiod sends none.
    fn allow(&self, rules: &str) {
        let spec = format!("{{selector: {{matchLabels: {{app: httpbin}}}}, rules: {rules}}}");
        self.kube.apply(&authorization("rules", &spec));
        let (scope, action) = (Scope::WorkloadSelector, Action::Allow);
        let stripped = Authorization {
            rules: Vec::new(),
            ..resources::policy("foo/rules", scope, action, Match::default())
        };
        let mut workload = resources::behind(&api(), self.httpbin.workload.clone());
        workload.authorization_policies.push("foo/rules".into());
        self.cluster.istiod.push([workload.into(), stripped.into()]);
    }

    /// Creates or replaces a DENY policy for the namespace. istiod's copy would deny nothing.
    fn deny(&self, path: &str) {
        let spec =
            format!("{{action: DENY, rules: [{{to: [{{operation: {{paths: [{path}]}}}}]}}]}}");
        self.kube.apply(&authorization("deny", &spec));
    }

    /// Both ends of a connection that has carried a request.
    fn open(&self) -> (Wire, Wire) {
        let mut caller = self.call(Via::Service);
        caller.send_get("/public");
        let mut application = self.httpbin.application.accept();
        application.serve();
        assert_eq!(caller.message().status(), 200);
        (caller, application)
    }

    /// Shows that `edit` cuts a request for `path` that is under way, and refuses the next one on a
    /// connection that it leaves open.
    #[track_caller]
    fn forbids(&self, path: &str, edit: impl FnOnce()) {
        let ((mut busy, mut application), (mut idle, _application)) = (self.open(), self.open());
        busy.send_get(path);
        application.message();
        edit();
        busy.expect_nothing();
        assert_eq!(idle.get(path).status(), 403);
    }

    fn call(&self, way: Via) -> Wire {
        match way {
            Via::Service => self.web.call(VIP),
            Via::PodIp => self.web.call(self.httpbin.address()),
            Via::Plaintext => self
                .outsider
                .enter(|| Wire::connect(self.httpbin.address())),
        }
    }

    /// A new connection's outcome in each way. Only an allowed request reaches the application.
    #[track_caller]
    fn expect(&self, path: &str, token: Option<&str>, statuses: [u16; 3]) {
        let ways = [Via::Service, Via::PodIp, Via::Plaintext];
        for (way, status) in ways.into_iter().zip(statuses) {
            let mut caller = self.call(way);
            request(&mut caller, path, token);
            let mut application = self.httpbin.application.accept();
            if status == 200 {
                application.serve();
            }
            assert_eq!(caller.message().status(), status, "{path}");
            drop(caller);
            application.expect_nothing();
        }
    }

    /// Waits until the proxy closes connections without dialling the application.
    fn wait_until_closed(&self, node: &Node) {
        node.proxy.wait_for_log(&["refuse every caller"]);
        self.wait_for_closed(node, 1);
        self.web.expect_refusal_by(&self.httpbin);
    }

    #[track_caller]
    fn wait_for_closed(&self, node: &NodeProcess, count: u8) {
        eventually(&format!("{count} closed workloads"), || {
            (node.metric("culvert_failed_closed_workloads", &[]) == f64::from(count)).then_some(())
        });
    }

    /// Has istiod say that these policies select `httpbin`.
    fn name_policies(&self, names: &[&str]) {
        let mut workload = resources::behind(&api(), self.httpbin.workload.clone());
        workload.authorization_policies = names.iter().map(|&name| name.into()).collect();
        self.cluster.istiod.push([workload.into()]);
    }

    /// Waits until a request from `web` gets `status`. `None` is a reset, and 200 any request that
    /// reaches the application.
    #[track_caller]
    fn becomes(&self, path: &str, token: Option<&str>, status: Option<u16>) {
        eventually(&format!("{status:?} for {path}"), || {
            (self.attempt(Via::PodIp, path, token) == status).then_some(())
        });
    }

    fn attempt(&self, way: Via, path: &str, token: Option<&str>) -> Option<u16> {
        let (mut caller, listener) = (self.call(way), self.httpbin.application.listener());
        request(&mut caller, path, token);
        caller.stream().set_nonblocking(true).unwrap();
        let has_bytes = |stream: &std::net::TcpStream| match stream.peek(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            peeked => Some(peeked.is_ok_and(|length| length > 0)),
        };
        listener.set_nonblocking(true).unwrap();
        let mut application = None;
        let is_answered = eventually("an outcome", || {
            application = application.take().or_else(|| listener.accept().ok());
            if let Some((stream, _)) = &application {
                stream.set_nonblocking(true).unwrap();
                if has_bytes(stream) == Some(true) {
                    return Some(None);
                }
            }
            has_bytes(caller.stream()).map(Some)
        });
        caller.stream().set_nonblocking(false).unwrap();
        // The dial can be ahead of the refusal, and must not be taken for the next caller's.
        drop(listener.accept());
        listener.set_nonblocking(false).unwrap();
        is_answered.map_or(Some(200), |is| is.then(|| caller.message().status()))
    }
}

fn request(caller: &mut Wire, path: &str, token: Option<&str>) {
    let header = token.map_or(String::new(), |it| {
        format!("Authorization: Bearer {it}\r\n")
    });
    caller.offer(format!("GET {path} HTTP/1.1\r\nHost: app\r\n{header}\r\n"));
}

fn token(signer: &Signer) -> String {
    signer.sign(&json!({"iss": "shop", "sub": "ann"})).unwrap()
}

const PUBLIC: &str = "[{to: [{operation: {paths: [/public]}}]}]";
const SIGNED_IN: &str = "[{from: [{source: {requestPrincipals: [shop/ann]}}]}]";
