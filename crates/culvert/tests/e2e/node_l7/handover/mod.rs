//! A node proxy that is told to stop gives its connections to another that serves the node.

mod samples;
mod steps;

use std::fs;
use std::process::Command;

use culvert_handover::{Caller, Receiver, Rendezvous};
use rustix::event::{PollFd, PollFlags, poll};

use super::{Fixture, Via};
use crate::harness::cluster::{ConnectionEnds, Node, NodeProcess};
use crate::harness::usage::raise_descriptor_limit;
use crate::harness::wire::{Application, Wire};
use crate::harness::{DEADLINE, eventually};

/// A port of `httpbin` that no rule inspects.
const TCP_PORT: u16 = 5432;

impl Fixture {
    /// Has only the usual port inspected, and listens on the other.
    fn with_two_ports() -> (Self, Application) {
        Self::denying("")
    }

    /// The same, where `from` says who may not ask for `/admin`.
    fn denying(from: &str) -> (Self, Application) {
        let this = Self::new();
        let rule = format!("{{{from}to: [{{operation: {{paths: [/admin], ports: ['8080']}}}}]}}");
        let spec = format!("{{action: DENY, rules: [{rule}]}}");
        this.kube
            .apply(&crate::harness::authorization("deny", &spec));
        let database = (this.httpbin.pod).enter(|| Application::bind(("::", TCP_PORT)));
        (this, database)
    }

    /// Starts a proxy in the pod at `host`, on the one node.
    fn launch_at(&self, host: u8, variables: &[(&str, &str)]) -> NodeProcess {
        let mut all = vec![
            ("NODE_NAME", "node-101"),
            ("CULVERT_WORKLOAD_WAIT", "30s"),
            ("CONNECTION_TERMINATION_DEADLINE", "10m"),
        ];
        all.extend(variables);
        self.kube.launch(&self.cluster, host, &all)
    }

    fn node_at(&self, host: u8, variables: &[(&str, &str)]) -> Node {
        (self.launch_at(host, variables)).serve(&[&self.web, &self.httpbin])
    }

    /// A connection to the uninspected port, through a tunnel or in plaintext.
    fn tcp(&self, database: &Application, is_tunnelled: bool) -> ConnectionEnds {
        let address = (self.httpbin.pod.ipv4(), TCP_PORT);
        let mut flow = ConnectionEnds {
            client: match is_tunnelled {
                true => self.web.call(address),
                false => self.outsider.enter(|| Wire::connect(address)),
            },
            server: database.accept(),
        };
        flow.converse();
        flow
    }
}

/// Stops `old`, which can exit only by handing everything over.
#[track_caller]
fn stop(mut old: Node) -> Node {
    old.proxy.terminate();
    assert!(old.process.proxy.wait_for_exit().success());
    old
}

/// The test's own place among the node's proxies.
struct Scripted {
    rendezvous: Rendezvous,
    listener: std::os::unix::net::UnixListener,
}

impl Scripted {
    fn beside(node: &NodeProcess) -> Self {
        let (rendezvous, listener) =
            Rendezvous::join(&node.agent.path().with_file_name("culvert")).unwrap();
        Self {
            rendezvous,
            listener,
        }
    }

    /// Waits for a proxy to offer the pod called `name`.
    fn caller(&self, name: &str) -> Caller {
        eventually("a proxy to call", || {
            self.any_caller().filter(|it| it.pod.name == name)
        })
    }

    fn any_caller(&self) -> Option<Caller> {
        let wait = (DEADLINE / 100).try_into().ok();
        let _ = poll(
            &mut [PollFd::new(&self.listener, PollFlags::IN)],
            wait.as_ref(),
        );
        Caller::greet(self.rendezvous.link(self.listener.accept().ok()?.0)).ok()
    }

    fn receiver(&self, fixture: &Fixture, name: &str, identity: &str) -> Receiver {
        let credentials = fixture.cluster.ca.credentials(identity);
        let (proved, _) = self.caller(name).prove(&credentials).unwrap();
        proved.accept().unwrap()
    }
}

#[test]
fn connections_of_every_kind_outlast_a_series_of_rollouts() {
    let (fixture, database) = Fixture::with_two_ports();
    let mut node = fixture.node_at(101, &[]);
    let mut flows = [true, false].map(|is_tunnelled| fixture.tcp(&database, is_tunnelled));
    let mut inspected = [Via::Service, Via::Plaintext].map(|via| {
        let mut caller = fixture.call(via);
        caller.send_get("/public");
        (caller, fixture.httpbin.application.accept())
    });
    // A connection from the pod to a host outside the mesh.
    let external = fixture.outsider.enter(|| Application::bind(("0.0.0.0", 0)));
    let mut outbound = ConnectionEnds {
        client: (fixture.web).call((fixture.outsider.ipv4(), external.address().port())),
        server: external.accept(),
    };
    for host in 102..105 {
        let new = fixture.node_at(host, &[]);
        // This deletes the old proxy's pod too.
        drop(stop(std::mem::replace(&mut node, new)));
        flows.iter_mut().for_each(ConnectionEnds::converse);
        outbound.converse();
        for (caller, application) in &mut inspected {
            application.serve();
            assert_eq!(caller.message().status(), 200);
            assert_eq!(caller.get("/admin").status(), 403);
            caller.send_get("/public");
        }
    }
    let folder = node.agent.path().with_file_name("culvert");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1);

    node.session.delete(&fixture.httpbin.workload).unwrap();
    flows.into_iter().for_each(ConnectionEnds::expect_cut);
}

#[test]
fn more_connections_move_than_one_offer_or_one_tunnel_holds() {
    assert!(raise_descriptor_limit() > 3000);
    let (fixture, database) = Fixture::with_two_ports();
    let old = fixture.node_at(101, &[("RUST_LOG", "info,access=off")]);
    let mut flows = Vec::from_iter((0..450).map(|index| fixture.tcp(&database, index % 3 > 0)));
    let _new = fixture.node_at(102, &[("RUST_LOG", "info,access=off")]);
    stop(old);
    flows.iter_mut().for_each(ConnectionEnds::converse);
}

#[test]
fn proxies_that_are_confined_as_in_their_pods_find_each_other() {
    let (fixture, database) = Fixture::with_two_ports();
    let confined = |host| {
        let (inner, mut command) = (fixture.cluster.command(), Command::new("unshare"));
        command
            .args([
                "--pid",
                "--mount-proc",
                "--kill-child",
                "setpriv",
                "--regid=1337",
            ])
            .args([
                "--clear-groups",
                "--bounding-set=-all,+sys_admin,+net_admin",
            ])
            // A change of group would otherwise undo `--kill-child`.
            .arg("--pdeathsig=KILL")
            .arg(inner.get_program())
            .args(inner.get_args())
            .envs(inner.get_envs().filter_map(|(name, it)| Some((name, it?))))
            .envs([
                ("NODE_NAME", "node-101"),
                ("CONNECTION_TERMINATION_DEADLINE", "10m"),
            ]);
        (fixture.cluster.launch_with(host, command)).serve(&[&fixture.web, &fixture.httpbin])
    };
    let mut old = confined(101);
    let mut flows = [true, false].map(|is_tunnelled| fixture.tcp(&database, is_tunnelled));
    let _new = confined(102);
    // `unshare` would not pass a signal on.
    let mut admin = old.pod.enter(|| Wire::connect(([127, 0, 0, 1], 15000)));
    admin.send("POST /quitquitquit HTTP/1.1\r\nHost: localhost\r\n\r\n");
    assert!(old.process.proxy.wait_for_exit().success());
    drop(old);
    flows.iter_mut().for_each(ConnectionEnds::converse);
}

#[test]
fn a_successor_that_starts_during_the_drain_takes_over() {
    let (fixture, database) = Fixture::with_two_ports();
    let mut old = fixture.node_at(101, &[]);
    let mut flow = fixture.tcp(&database, true);
    old.proxy.terminate();
    old.proxy.wait_for_log(&["draining"]);
    let _new = fixture.node_at(102, &[]);
    assert!(old.process.proxy.wait_for_exit().success());
    flow.converse();
}

#[test]
fn a_pod_whose_namespace_the_agent_has_lost_is_taken_from_the_predecessor() {
    for is_idle in [false, true] {
        let (fixture, database) = Fixture::with_two_ports();
        let old = fixture.node_at(101, &[]);
        let mut flow = Some(fixture.tcp(&database, true));
        if flow.take_if(|_| is_idle).is_some() {
            eventually("the pod to be idle", || {
                (old.metric("istio_tcp_connections_closed_total", &[]) == 2.0).then_some(())
            });
        }
        let new = fixture.launch_at(102, &[]);
        let session = new.agent.accept();
        session
            .add(&fixture.web.workload, &fixture.web.pod)
            .unwrap();
        session.keep(&fixture.httpbin.workload).unwrap();
        session.snapshot_sent().unwrap();
        stop(old);
        flow.iter_mut().for_each(ConnectionEnds::converse);
        new.proxy.wait_for_log(&["serving a pod", "httpbin"]);
        fixture.tcp(&database, true);
    }
}

#[test]
fn a_pod_that_gets_no_answer_does_not_starve_the_next() {
    let (fixture, database) = Fixture::with_two_ports();
    let old = fixture.node_at(101, &[]);
    let _flow = fixture.tcp(&database, true);
    let scripted = Scripted::beside(&old);
    old.proxy.terminate();
    let mut unanswered = Vec::new();
    eventually("both pods to be offered", || {
        unanswered.push(scripted.any_caller()?);
        let is_offered = |name| unanswered.iter().any(|it| it.pod.name == name);
        (is_offered("web") && is_offered("httpbin")).then_some(())
    });
}

#[test]
fn an_abandoned_successor_gives_back_a_pod_that_only_it_was_told_of() {
    let (fixture, database) = Fixture::with_two_ports();
    let survivor = fixture.launch_at(101, &[]).serve(&[&fixture.web]);
    let mut abandoned = fixture.node_at(102, &[]);
    let mut flow = fixture.tcp(&database, true);
    abandoned.proxy.terminate();
    let list = survivor.agent.accept();
    for member in [&fixture.web, &fixture.httpbin] {
        list.add(&member.workload, &member.pod).unwrap();
    }
    list.offer_snapshot().expect_hang_up();
    assert!(abandoned.process.proxy.wait_for_exit().success());
    flow.converse();
}

#[test]
fn with_the_hand_over_off_a_proxy_is_not_found_and_finds_nobody() {
    let (fixture, database) = Fixture::with_two_ports();
    let variables = [
        ("CULVERT_HANDOVER", "false"),
        ("CONNECTION_TERMINATION_DEADLINE", "1s"),
    ];
    let old = fixture.node_at(101, &variables);
    assert!(!old.agent.path().with_file_name("culvert").exists());
    let flow = fixture.tcp(&database, true);
    let _new = fixture.node_at(102, &[]);
    stop(old);
    flow.expect_cut();
}
