//! `culvert proxy waypoint` between two pods' node proxy, under a scripted istiod and API server.

mod balancing;
mod bypass;
mod connections;
mod files;
mod policy;
mod routing;
mod unsupported;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};
use std::thread;

use culvert_testkit::api::workload::{AppProtocol, Service, Workload};
use culvert_testkit::istiod::resources::{behind, pod, service, waypoint};
use culvert_testkit::netns::Pod;

use crate::harness::cluster::{AppPod, Cluster, Node, PORT, VIP, api};
use crate::harness::kube::Kube;
use crate::harness::proxy::Proxy;
use crate::harness::wire::Wire;
use crate::harness::{authorization, eventually};

const API: &str = "{group: '', kind: Service, name: api}";

/// `foo/api`, whose waypoint is `foo/waypoint`, and `foo/canary`. Each has one endpoint, and there is
/// a spare pod. `shop/web` and `sandbox/default` call.
struct Fixture {
    waypoint: Proxy,
    node: Node,
    web: AppPod,
    stranger: AppPod,
    httpbin: AppPod,
    canary: AppPod,
    spare: AppPod,
    own: Pod,
    kube: Kube,
    cluster: Cluster,
}

fn front() -> Service {
    service(
        "foo",
        "waypoint",
        IpAddr::from([198, 51, 100, 9]),
        15008,
        15008,
    )
}

/// `foo/api` with its waypoint, and this protocol on its port.
fn bound(protocol: AppProtocol) -> Service {
    let mut service = api();
    service.waypoint = Some(waypoint(&front()));
    service.ports[0].set_app_protocol(protocol);
    service
}

fn replica(own: &Pod) -> Workload {
    let workload = Workload {
        name: format!("waypoint-{}", own.ipv4().octets()[3]),
        uid: format!("waypoint-{}", own.ipv4()),
        ..pod("foo", "waypoint", &[own.ipv4().into()])
    };
    behind(&front(), workload)
}

/// Starts a waypoint in `own`, with the arguments and variables of istiod's template.
fn spawn(cluster: &Cluster, kube: &Kube, own: &Pod) -> Proxy {
    let mut command = Proxy::command();
    command
        .args(["waypoint", "--gateway", "waypoint"])
        .args(["--domain", "foo.svc.cluster.local"])
        .args([
            "--serviceCluster",
            "waypoint.foo",
            "--proxyLogLevel",
            "warning",
        ])
        .args(["--log_output_level", "default:info"])
        .envs(cluster.istiod.environment())
        .envs(kube.variables())
        .envs([
            ("POD_NAME", &*replica(own).name),
            ("POD_NAMESPACE", "foo"),
            ("SERVICE_ACCOUNT", "waypoint"),
            ("ISTIO_META_NODE_NAME", "node-101"),
            ("ISTIO_CPU_LIMIT", "2"),
            ("PROXY_CONFIG", "{}"),
        ]);
    own.enter(|| Proxy::spawn(&mut command))
}

impl Fixture {
    fn new() -> Self {
        Self::with(AppProtocol::Unknown, |_| {})
    }

    /// `prepare` runs before any proxy starts.
    fn with(protocol: AppProtocol, prepare: impl FnOnce(&Kube)) -> Self {
        let cluster = Cluster::new();
        let (kube, own) = (Kube::start(&cluster), cluster.lan.join(9).unwrap());
        let members = [
            ("shop", "web", 1),
            ("sandbox", "default", 3),
            ("foo", "httpbin", 2),
            ("foo", "canary", 4),
            ("foo", "spare", 5),
        ]
        .map(|(namespace, name, host)| {
            kube.label(101, namespace, name, &format!("{{app: {name}}}"));
            cluster.member(namespace, name, host)
        });
        let second = service("foo", "canary", [198, 51, 100, 2].into(), 80, PORT);
        cluster.istiod.push([
            front().into(),
            replica(&own).into(),
            bound(protocol).into(),
            members[2].behind_api(),
            behind(&second, members[3].workload.clone()).into(),
            second.into(),
        ]);
        prepare(&kube);
        let waypoint = spawn(&cluster, &kube, &own);
        let node = kube.launch(&cluster, 101, &[]).serve(&members.each_ref());
        waypoint.wait_for_log(&[r#""message":"ready""#]);
        let [web, stranger, httpbin, canary, spare] = members;
        Self {
            waypoint,
            node,
            web,
            stranger,
            httpbin,
            canary,
            spare,
            own,
            kube,
            cluster,
        }
    }

    /// A fixture whose `foo/api` has an HTTPRoute with these rules.
    fn routed(rules: &str) -> Self {
        Self::with(AppProtocol::Http11, |kube| {
            kube.apply(&route("HTTPRoute", rules))
        })
    }

    /// Makes the spare pod a second endpoint of `foo/api`.
    fn scale_up(&self) {
        self.cluster.istiod.push([self.spare.behind_api()]);
        self.cluster.istiod.settle(2);
    }

    fn call(&self) -> Wire {
        self.web.call(VIP)
    }

    #[track_caller]
    fn becomes(&self, caller: &AppPod, path: &str, status: u16) {
        eventually(&format!("{status} for {path}"), || {
            // A change cuts a request that it forbids, if that is under way.
            let mut wire = caller.call(VIP);
            wire.send_get(path);
            (wire.has_more() && wire.message().status() == status).then_some(())
        });
    }

    #[track_caller]
    fn wait_for_metric(&self, name: &str, labels: &[&str], value: f64) {
        (self.own).enter(|| self.waypoint.wait_for_metric(name, labels, value));
    }

    fn waypoint_ip(&self) -> Ipv4Addr {
        self.own.ipv4()
    }
}

/// The route `foo/api`, of this kind.
fn route(kind: &str, rules: &str) -> String {
    format!(
        "{{apiVersion: gateway.networking.k8s.io/v1, kind: {kind}, metadata: {{namespace: foo, name: api}}, \
         spec: {{parentRefs: [{API}], rules: {rules}}}}}"
    )
}

/// A policy that is aimed at `foo/api`.
fn for_api(name: &str, spec: &str) -> String {
    authorization(name, &format!("{{targetRefs: [{API}], {spec}}}"))
}

/// The start lines of the requests that an application has had.
#[derive(Clone, Default)]
struct Served(Arc<Mutex<Vec<String>>>);

impl Served {
    /// Has the pod's application answer every request with this status, and with the pod's name.
    fn by(pod: &AppPod, status: u16) -> Self {
        let listener = pod.application.listener().try_clone().unwrap();
        let (served, name) = (Self::default(), pod.workload.name.clone());
        let response = format!(
            "HTTP/1.1 {status} -\r\nContent-Length: {}\r\n\r\n{name}",
            name.len()
        );
        let all = served.clone();
        // It ends once the listener has been idle for as long as a test may wait.
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let (mut wire, served, response) =
                    (Wire::new(stream), all.clone(), response.clone());
                thread::spawn(move || {
                    while wire.has_more() {
                        let line = wire.message().start_line().to_owned();
                        served.0.lock().unwrap().push(line);
                        wire.offer(&response);
                    }
                });
            }
        });
        served
    }

    fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}
