//! SOCKS5, with curl as the client.

use std::process::{Command, Stdio};

use super::{OPENED, TwoNodes};
use crate::harness::cluster::api;
use crate::harness::wire::End;

#[test]
fn a_name_or_an_address_is_routed_as_if_it_were_captured() {
    let mesh = TwoNodes::with(&[("UNSTABLE_ENABLE_SOCKS5", "true")]);
    (mesh.cluster.istiod).push([api().into(), mesh.httpbin.behind_api()]);
    mesh.cluster.istiod.settle(2);
    for host in ["api.foo".to_owned(), mesh.httpbin.address().to_string()] {
        let mut curl = Command::new("curl");
        curl.env_clear().stdout(Stdio::null());
        curl.args([
            "-fsS",
            "--socks5-hostname",
            "127.0.0.1:15080",
            &format!("http://{host}/"),
        ]);
        let mut curl = mesh.web.pod.spawn(&mut curl).unwrap();
        let request = mesh.httpbin.application.accept().serve();
        assert_eq!(request.header("host"), Some(&*host));
        assert!(curl.wait().unwrap().success());
    }
    assert_eq!(mesh.far.metric(OPENED, &["mutual_tls"]), 2.0);

    let mut udp = mesh.web.call(([127, 0, 0, 1], 15080));
    udp.send(b"\x05\x01\0\x05\x03\0\x01\0\0\0\0\0\0");
    udp.expect(b"\x05\0\x05\x07\0\x01\0\0\0\0\0\0");
    udp.expect_end(End::Fin);
}
