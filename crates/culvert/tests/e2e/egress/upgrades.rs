//! SIGUSR2 in a proxy that captures its pod's traffic.

use std::net::UdpSocket;

use super::{Fixture, HOST, PORT, Running, with_files};
use crate::harness::proxy::Proxy;
use crate::harness::{CLIENT, DEADLINE, with_resolv_conf};

#[test]
fn a_successor_that_fails_once_it_is_ready_leaves_the_dns_proxy_answering() {
    let fixture = Fixture::new();
    let (host, policies) = (fixture.listen(HOST, PORT), fixture.declare(&[]));
    let use_certificates =
        |name| fixture.write("own.yaml", &format!("version: 1\ncertDir: certs/{name}\n"));
    let config = use_certificates("web");
    // The usual command names the certificates itself.
    let (usual, mut command) = (fixture.sidecar_command(config, policies), Proxy::command());
    command.envs(usual.get_envs().filter_map(|(name, it)| Some((name, it?))));
    command.env("ISTIO_META_DNS_CAPTURE", "true");
    with_files(&mut command, fixture.dir.path(), config, policies);
    fixture.web.capture().unwrap();
    let resolv_conf = fixture.path(fixture.write("resolv.conf", "nameserver 192.0.2.254"));
    let sidecar = Running::start(&fixture.web, with_resolv_conf(&command, &resolv_conf));
    let mut flow = fixture.reach((HOST, PORT), b"", &host);
    let socket = fixture
        .web
        .enter(|| UdpSocket::bind("127.0.0.1:0"))
        .unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    let mut expect_service = || {
        let query = b"\0\x01\x01\0\0\0\0\0\0\0\0\0";
        socket.send_to(query, "127.0.0.1:15053").unwrap();
        rustix::io::retry_on_intr(|| rustix::io::read(&socket, &mut [0; 512])).unwrap();
        flow.converse();
    };

    (fixture.ca).write_foreign_dir(CLIENT, fixture.path("certs/foreign"));
    use_certificates("foreign");
    let error = sidecar.try_upgrade().unwrap_err();
    assert!(error.contains("took nothing"), "{error}");
    sidecar.wait_for_log(&[r#""message":"stopped""#]);
    expect_service();

    use_certificates("web");
    sidecar.upgrade();
    expect_service();
}
