//! `culvert capture`, judged by where real connections end up.

use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use culvert_testkit::certs::TestCa;
use culvert_testkit::netns::{Pod, Pods};
use rustix::process::{Gid, Uid};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use socket2::SockRef;

use crate::harness::proxy::Proxy;
use crate::harness::wire::{Application, Wire, converse};
use crate::harness::{CLIENT, DEADLINE, SERVER, eventually, resource};
use crate::pods::{capturing_proxy, connect, workload};

const CULVERT: &str = env!("CARGO_BIN_EXE_culvert");
const ANY: Ipv6Addr = Ipv6Addr::UNSPECIFIED;

#[track_caller]
fn capture(pod: &Pod, arguments: &str) -> String {
    pod.run(CULVERT, &format!("capture {arguments}")).unwrap()
}

/// The rules and routes, without counters, comments and tables' empty frames.
fn state(pod: &Pod, backend: &str) -> Vec<String> {
    let saved = ["iptables", "ip6tables"].map(|stem| pod.run(&format!("{stem}{backend}-save"), ""));
    let routes = [
        "-4 rule",
        "-6 rule",
        "-4 route list table all",
        "-6 route list table all",
    ];
    let all = saved.into_iter().chain(routes.map(|it| pod.run("ip", it)));
    let text: String = all.map(Result::unwrap).collect();
    let is_kept = |line: &&str| {
        line.starts_with("-A") || line.starts_with(":CULVERT") || line.contains("15006")
    };
    let mut lines: Vec<_> = text.lines().filter(is_kept).map(str::to_owned).collect();
    // Tables are saved in the order in which they were made.
    lines.sort();
    lines
}

/// The server's pod is the captured one. Plain listeners stand in for its proxy.
struct Fixture {
    pods: Pods,
    listeners: Vec<(&'static str, TcpListener)>,
}

impl Fixture {
    fn new() -> Self {
        let pods = Pods::new().unwrap();
        let (pod, peer) = (&pods.server, &pods.client);
        let places = [
            ("outbound", pod, &[15001][..]),
            ("inbound", pod, &[15006]),
            ("dns", pod, &[15053]),
            ("direct", pod, &[80, 81, 82, 15008, 15021]),
            ("direct", peer, &[53, 80, 81, 82]),
        ];
        let mut listeners = Vec::new();
        for (name, pod, ports) in places {
            for &port in ports {
                let listener = pod.enter(|| TcpListener::bind((ANY, port))).unwrap();
                listener.set_nonblocking(true).unwrap();
                listeners.push((name, listener));
            }
        }
        Self { pods, listeners }
    }

    fn capture(&self, arguments: &str) {
        capture(&self.pods.server, arguments);
    }

    /// Who gets a connection, over IPv4 and over IPv6. `become_someone` runs on the dialling thread.
    fn route(&self, from: &Pod, to: &Pod, port: u16, become_someone: fn()) -> [&'static str; 2] {
        [IpAddr::from(to.ipv4()), to.ipv6().into()].map(|ip| {
            let _wire = from.enter(|| {
                become_someone();
                Wire::connect((ip, port))
            });
            let mut listeners = self.listeners.iter().cycle();
            let count = self.listeners.len();
            eventually("the connection to arrive", || {
                let mut round = listeners.by_ref().take(count);
                round.find_map(|(name, listener)| listener.accept().ok().map(|_| *name))
            })
        })
    }

    fn inbound(&self, port: u16) -> [&'static str; 2] {
        self.route(&self.pods.client, &self.pods.server, port, || {})
    }

    fn outbound(&self, port: u16) -> [&'static str; 2] {
        self.outbound_as(port, || {})
    }

    fn outbound_as(&self, port: u16, become_someone: fn()) -> [&'static str; 2] {
        self.route(&self.pods.server, &self.pods.client, port, become_someone)
    }
}

fn proxy_user() {
    rustix::thread::set_thread_uid(Uid::from_raw(1337)).unwrap();
}

fn proxy_group() {
    rustix::thread::set_thread_gid(Gid::from_raw(1338)).unwrap();
}

#[test]
fn everything_but_the_proxys_own_traffic_is_captured_by_default() {
    let fixture = Fixture::new();
    fixture.capture("install --proxy-uid 1337 --proxy-gid 1338");
    assert_eq!(fixture.inbound(80), ["inbound"; 2]);
    assert_eq!(fixture.inbound(15001), ["inbound"; 2]);
    assert_eq!(fixture.inbound(15008), ["direct"; 2]);
    assert_eq!(fixture.inbound(15021), ["direct"; 2]);
    assert_eq!(fixture.outbound(80), ["outbound"; 2]);
    assert_eq!(fixture.outbound(53), ["outbound"; 2]);
    assert_eq!(fixture.outbound_as(80, proxy_user), ["direct"; 2]);
    assert_eq!(fixture.outbound_as(80, proxy_group), ["direct"; 2]);
    let pod = &fixture.pods.server;
    assert_eq!(fixture.route(pod, pod, 80, || {}), ["direct"; 2]);

    fixture.capture("remove");
    assert_eq!(
        [fixture.inbound(80), fixture.outbound(80)],
        [["direct"; 2]; 2]
    );
}

#[test]
fn each_installation_replaces_the_lists_of_the_last() {
    let fixture = Fixture::new();
    let install = |flags| fixture.capture(&format!("install --proxy-uid 1337 {flags}"));
    let ports = |route: fn(&Fixture, u16) -> [&'static str; 2]| {
        [80, 81, 82].map(|port| route(&fixture, port).map(|name| name != "direct"))
    };
    let (yes, no, v4, v6) = ([true; 2], [false; 2], [true, false], [false, true]);
    for (flags, inbound, outbound) in [
        (
            "--exclude-inbound-ports 81-82 --exclude-outbound-ports 80",
            [yes, no, no],
            [no, yes, yes],
        ),
        (
            "--include-inbound-ports 80-81 --exclude-inbound-ports 80",
            [no, yes, no],
            [yes; 3],
        ),
        (
            "--exclude-inbound-cidrs 192.0.2.1 --exclude-outbound-cidrs 2001:db8::/64",
            [v6; 3],
            [v4; 3],
        ),
        (
            "--include-outbound-cidrs 192.0.2.0/24 --include-outbound-ports 82",
            [yes; 3],
            [v4, v4, yes],
        ),
        (
            "--include-outbound-ports 80,81 --exclude-outbound-cidrs 192.0.2.1",
            [yes; 3],
            [v6, v6, no],
        ),
        (
            "--include-inbound-ports none --include-outbound-cidrs none",
            [no; 3],
            [no; 3],
        ),
        ("", [yes; 3], [yes; 3]),
    ] {
        install(flags);
        assert_eq!(ports(Fixture::inbound), inbound, "{flags}");
        assert_eq!(ports(Fixture::outbound), outbound, "{flags}");
        assert_ne!(fixture.inbound(15001), ["outbound"; 2], "{flags}");
    }
}

#[test]
fn it_can_be_repeated_and_leaves_other_rules_alone() {
    for backend in ["nft", "legacy"] {
        let fixture = Fixture::new();
        let (pod, suffix) = (&fixture.pods.server, format!("-{backend}"));
        for rule in ["-t nat -A PREROUTING -j ACCEPT", "-A INPUT -p udp -j DROP"] {
            pod.run(&format!("iptables{suffix}"), &format!("--wait {rule}"))
                .unwrap();
        }
        let run = |arguments: &str| {
            fixture.capture(&format!("{arguments} --backend {backend}"));
            state(pod, &suffix)
        };
        let theirs = run("remove");
        assert_eq!(theirs.len(), 2);
        let first = run("install --proxy-uid 1337");
        assert!(theirs.iter().all(|rule| first.contains(rule)));
        assert_eq!(fixture.inbound(80), ["inbound"; 2]);
        assert_eq!(run("install --proxy-uid 1337"), first);
        assert_ne!(run("install --proxy-mark 1337 --dns"), first);
        assert_eq!(run("install --proxy-uid 1337"), first);
        run("install --proxy-gid 1337 --dns");
        assert_eq!(run("remove"), theirs);
        assert_eq!(run("remove"), theirs);
    }
}

#[test]
fn the_printed_script_does_what_the_command_does() {
    let (pods, dir) = (Pods::new().unwrap(), tempfile::tempdir().unwrap());
    for arguments in [
        "install --proxy-uid 1337 --dns --exclude-outbound-cidrs 192.0.2.9",
        "remove",
    ] {
        let before = state(&pods.client, "");
        let script = dir.path().join("script");
        fs::write(
            &script,
            capture(&pods.client, &format!("{arguments} --print")),
        )
        .unwrap();
        assert_eq!(state(&pods.client, ""), before);
        pods.client
            .run("sh", &format!("-e {}", script.display()))
            .unwrap();
        capture(&pods.server, arguments);
        assert_eq!(state(&pods.client, ""), state(&pods.server, ""));
    }
}

#[test]
fn dns_is_captured_and_the_proxy_may_reuse_the_applications_port() {
    let fixture = Fixture::new();
    let (pod, peer) = (&fixture.pods.server, &fixture.pods.client);
    fixture.capture("install --proxy-uid 1337 --dns");
    assert_eq!(fixture.outbound(53), ["dns"; 2]);
    assert_eq!(fixture.outbound_as(53, proxy_user), ["direct"; 2]);

    let bind = |pod: &Pod, port, become_someone: fn()| {
        let socket = pod.enter(|| {
            become_someone();
            UdpSocket::bind((ANY, port)).unwrap()
        });
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket
    };
    let exchange = |asker: UdpSocket, to: SocketAddr, answerer: &UdpSocket| {
        asker.connect(to).unwrap();
        asker.send(b"?").unwrap();
        let (_, from) = answerer.recv_from(&mut [0]).unwrap();
        answerer.send_to(b"!", from).unwrap();
        asker.recv(&mut [0]).unwrap();
    };
    let upstream = bind(peer, 53, || {});
    for (ip, loopback) in [
        (peer.ipv4().to_ipv6_mapped(), "127.0.0.1"),
        (peer.ipv6(), "::1"),
    ] {
        let proxy = pod.enter(|| UdpSocket::bind((loopback, 15053))).unwrap();
        SockRef::from(&proxy)
            .set_read_timeout(Some(DEADLINE))
            .unwrap();
        exchange(bind(pod, 4000, || {}), (ip, 53).into(), &proxy);
        exchange(bind(pod, 4000, proxy_user), (ip, 53).into(), &upstream);
    }
}

#[test]
fn a_pod_with_ipv6_turned_off_is_captured() {
    let pod = Pods::new().unwrap().server;
    pod.sysctl("net.ipv6.conf.all.disable_ipv6", "1").unwrap();
    capture(&pod, "install --proxy-uid 1337");
    assert!(state(&pod, "").iter().any(|rule| rule.contains("REDIRECT")));
    capture(&pod, "remove");
    assert_eq!(state(&pod, ""), [""; 0]);
}

#[test]
fn what_stands_in_the_way_is_named_and_nothing_is_changed() {
    let (pod, dir) = (Pods::new().unwrap().server, tempfile::tempdir().unwrap());
    let refusal = |prepare: fn()| {
        let output = pod.enter(|| {
            prepare();
            let mut command = Command::new(CULVERT);
            command.args(["capture", "install", "--proxy-uid=1337"]);
            command.env("PATH", dir.path()).output().unwrap()
        });
        assert_eq!(output.status.code(), Some(1));
        assert_eq!(state(&pod, ""), [""; 0]);
        String::from_utf8(output.stderr).unwrap()
    };
    let error = refusal(|| remove_capability_from_bounding_set(CapabilitySet::NET_ADMIN).unwrap());
    assert!(error.contains("needs CAP_NET_ADMIN"), "{error}");

    let broken = dir.path().join("ip6tables-save");
    std::os::unix::fs::symlink("/bin/false", &broken).unwrap();
    let error = refusal(|| {});
    assert!(
        error.contains("`ip6tables-save` failed") && error.contains("--ipv4-only"),
        "{error}"
    );
    fs::remove_file(broken).unwrap();

    pod.run("iptables", "-t nat -N ISTIO_OUTPUT").unwrap();
    let error = refusal(|| {});
    assert!(error.contains("Istio already captures"), "{error}");
}

/// The client's proxy has no privilege at all. The server's keeps callers' addresses.
#[test]
fn two_sidecars_carry_traffic_under_these_rules() {
    let (pods, dir, ca) = (
        Pods::new().unwrap(),
        tempfile::tempdir().unwrap(),
        TestCa::new(),
    );
    fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let path = |name| dir.path().join(name);
    ca.write_dir(CLIENT, path("client"));
    ca.write_dir(SERVER, path("server"));
    let strict = resource("PeerAuthentication", "strict", "{mtls: {mode: STRICT}}");
    fs::write(path("rules.yaml"), strict).unwrap();
    let addresses = |pod: &Pod| [IpAddr::from(pod.ipv4()), pod.ipv6().into()];
    let (clients, servers) = (addresses(&pods.client), addresses(&pods.server));
    let mesh = format!(
        "workloads:\n{}{}",
        workload("shop", "web", &clients, ""),
        workload("foo", "httpbin", &servers, "")
    );
    capture(&pods.client, "install --proxy-uid 1337 --proxy-mark 1337");
    capture(&pods.server, "install --proxy-gid 1337");
    let _client = pods.client.enter(|| {
        let usual = capturing_proxy("shop/web/web", &mesh, &path("client"));
        // The checkout may be closed to other users.
        let binary = fs::File::open(CULVERT).unwrap();
        let mut command = Command::new(format!(
            "/proc/self/fd/{}",
            std::os::fd::AsRawFd::as_raw_fd(&binary)
        ));
        command.args(usual.get_args()).env_clear();
        command.envs(
            usual
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        Proxy::start(command.env_remove("PACKET_MARK").uid(1337).gid(1337))
    });
    let _server = pods.server.enter(|| {
        let mut command = capturing_proxy("foo/httpbin/httpbin", &mesh, &path("server"));
        command.arg("--policies").arg(path("rules.yaml"));
        Proxy::start(command.env_remove("PACKET_MARK").gid(1337))
    });
    let application = pods.server.enter(|| Application::bind((ANY, 8080)));

    for (from, to) in clients.into_iter().zip(servers) {
        let mut caller = pods.client.enter(|| Wire::connect((to, 8080)));
        let mut served = application.accept();
        converse(&mut caller, &mut served);
        assert_eq!(
            served.stream().peer_addr().unwrap().ip().to_canonical(),
            from
        );

        let plaintext =
            |port| Wire::new(pods.client.enter(|| connect(from, (to, port).into(), true)));
        plaintext(8080).expect_nothing();
        application.expect_no_connection();
        assert_eq!(plaintext(15021).get("/healthz/ready").status(), 200);
    }
}
