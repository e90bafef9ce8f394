//! Pods on one link, with node proxies under a scripted istiod and scripted CNI agents. Needs root.

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::{Arc, Mutex};

use culvert_testkit::api::workload::{Service, Workload};
use culvert_testkit::certs::TestCa;
use culvert_testkit::cni::{Agent, Session};
use culvert_testkit::istiod::Istiod;
use culvert_testkit::istiod::resources::{self, Resource};
use culvert_testkit::netns::{Lan, Pod};
use serde_json::Value;
use tempfile::TempDir;

use super::eventually;
use super::proxy::Proxy;
use super::wire::{Application, Message, Wire, converse};

/// The port of every pod's application.
pub(crate) const PORT: u16 = 8080;
pub(crate) const VIP: (Ipv4Addr, u16) = (Ipv4Addr::new(198, 51, 100, 1), 80);

/// The service `foo/api`, at [`VIP`].
pub(crate) fn api() -> Service {
    resources::service("foo", "api", VIP.0.into(), VIP.1, PORT)
}

pub(crate) struct Cluster {
    pub(crate) istiod: Istiod,
    pub(crate) ca: Arc<TestCa>,
    pub(crate) lan: Lan,
    /// By the name of the node, the folder that holds its agent's socket.
    folders: Mutex<HashMap<OsString, Arc<TempDir>>>,
}

impl Cluster {
    pub(crate) fn new() -> Self {
        let (lan, ca) = (Lan::new().unwrap(), Arc::default());
        let gateway = &lan.gateway;
        let istiod = gateway.enter(|| Istiod::start_on(gateway.ipv4().into(), &ca));
        Self {
            istiod,
            ca,
            lan,
            folders: Mutex::default(),
        }
    }

    /// A captured pod, of which neither istiod nor a proxy knows yet.
    pub(crate) fn unannounced(&self, namespace: &str, name: &str, host: u8) -> AppPod {
        let pod = self.lan.join(host).unwrap();
        pod.capture().unwrap();
        let addresses = [pod.ipv4().into(), pod.ipv6().into()];
        AppPod {
            workload: resources::pod(namespace, name, &addresses),
            application: pod.enter(|| Application::bind(("::", PORT))),
            pod,
        }
    }

    /// A captured pod that istiod knows.
    pub(crate) fn member(&self, namespace: &str, name: &str, host: u8) -> AppPod {
        let member = self.unannounced(namespace, name, host);
        self.istiod.push([member.resource()]);
        member
    }

    /// `culvert proxy ztunnel`, pointed at istiod.
    pub(crate) fn command(&self) -> Command {
        let mut command = Proxy::command();
        command
            .arg("ztunnel")
            .envs(self.istiod.environment())
            .envs([
                ("POD_NAME", "ztunnel-0"),
                ("POD_NAMESPACE", "istio-system"),
                ("ZTUNNEL_WORKER_THREADS", "2"),
            ]);
        command
    }

    /// Starts a node proxy in a pod of its own, and leaves the dialogue with it to the test.
    pub(crate) fn launch(&self, host: u8, variables: &[(&str, &str)]) -> NodeProcess {
        let mut command = self.command();
        command.envs(variables.iter().copied());
        self.launch_with(host, command)
    }

    /// The same, for a `command` that ends in running [the usual one](Self::command).
    pub(crate) fn launch_with(&self, host: u8, mut command: Command) -> NodeProcess {
        if !command.get_envs().any(|(name, _)| name == "NODE_NAME") {
            command.env("NODE_NAME", format!("node-{host}"));
        }
        let node = command.get_envs().find(|(name, _)| *name == "NODE_NAME");
        let folder = (self.folders.lock().unwrap())
            .entry(node.and_then(|(_, name)| name).unwrap().to_owned())
            .or_insert_with(|| tempfile::tempdir().unwrap().into())
            .clone();
        let (pod, agent) = (self.lan.join(host).unwrap(), Agent::start_in(folder));
        command.env("INPOD_UDS", agent.path());
        let proxy = pod.enter(|| Proxy::spawn(&mut command));
        NodeProcess { proxy, agent, pod }
    }

    /// A ready node proxy that serves `members`.
    pub(crate) fn node(&self, host: u8, members: &[&AppPod]) -> Node {
        self.launch(host, &[]).serve(members)
    }
}

/// A pod with an application.
pub(crate) struct AppPod {
    pub(crate) workload: Workload,
    pub(crate) application: Application,
    pub(crate) pod: Pod,
}

impl AppPod {
    pub(crate) fn resource(&self) -> Resource {
        self.workload.clone().into()
    }

    /// The workload as an endpoint of [`api`].
    pub(crate) fn behind_api(&self) -> Resource {
        resources::behind(&api(), self.workload.clone()).into()
    }

    pub(crate) fn address(&self) -> SocketAddr {
        (self.pod.ipv4(), PORT).into()
    }

    #[track_caller]
    pub(crate) fn call(&self, destination: impl Into<SocketAddr>) -> Wire {
        let destination = destination.into();
        self.pod.enter(|| Wire::connect(destination))
    }

    /// Calls `destination`, and shows that `server` answers there.
    #[track_caller]
    pub(crate) fn reach(
        &self,
        destination: impl Into<SocketAddr>,
        server: &Self,
    ) -> ConnectionEnds {
        let mut flow = ConnectionEnds {
            client: self.call(destination),
            server: server.application.accept(),
        };
        flow.converse();
        flow
    }

    /// Calls `server` by its address.
    #[track_caller]
    pub(crate) fn visit(&self, server: &Self) -> ConnectionEnds {
        self.reach(server.address(), server)
    }

    #[track_caller]
    pub(crate) fn expect_refusal_by(&self, server: &Self) {
        self.call(server.address()).expect_nothing();
        server.application.expect_no_connection();
    }
}

/// Both ends of one connection.
pub(crate) struct ConnectionEnds {
    pub(crate) client: Wire,
    pub(crate) server: Wire,
}

impl ConnectionEnds {
    #[track_caller]
    pub(crate) fn converse(&mut self) {
        converse(&mut self.client, &mut self.server);
    }

    #[track_caller]
    pub(crate) fn expect_cut(mut self) {
        self.client.expect_nothing();
        self.server.expect_nothing();
    }

    /// The caller's address, as the application sees it.
    pub(crate) fn source(&self) -> IpAddr {
        self.server
            .stream()
            .peer_addr()
            .unwrap()
            .ip()
            .to_canonical()
    }
}

/// A node proxy's process, its agent's socket and its own pod.
pub(crate) struct NodeProcess {
    pub(crate) proxy: Proxy,
    pub(crate) agent: Agent,
    pub(crate) pod: Pod,
}

impl NodeProcess {
    /// Sends a snapshot of `members`, and waits until the proxy is ready.
    pub(crate) fn serve(self, members: &[&AppPod]) -> Node {
        let session = self.agent.accept();
        for member in members {
            session.add(&member.workload, &member.pod).unwrap();
        }
        session.snapshot_sent().unwrap();
        self.wait_for_readiness(200);
        Node {
            session,
            process: self,
        }
    }

    /// Waits for the probe to give `status`, and returns the body.
    #[track_caller]
    pub(crate) fn wait_for_readiness(&self, status: u16) -> String {
        self.proxy.wait_for_log(&[r#""listener":"readiness""#]);
        eventually(&format!("readiness to be {status}"), || {
            let response = self.get(15021, "/healthz/ready");
            (response.status() == status).then_some(response.body)
        })
    }

    pub(crate) fn config_dump(&self) -> Value {
        serde_json::from_str(&self.get(15000, "/config_dump").body).unwrap()
    }

    pub(crate) fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        self.pod.enter(|| self.proxy.metric(name, labels))
    }

    pub(crate) fn get(&self, port: u16, path: &str) -> Message {
        let connect = || Wire::connect((Ipv4Addr::LOCALHOST, port));
        let mut wire = self.pod.enter(connect);
        wire.send(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"));
        wire.message()
    }
}

/// A node proxy that has had its snapshot.
pub(crate) struct Node {
    pub(crate) session: Session,
    pub(crate) process: NodeProcess,
}

impl std::ops::Deref for Node {
    type Target = NodeProcess;

    fn deref(&self) -> &NodeProcess {
        &self.process
    }
}
