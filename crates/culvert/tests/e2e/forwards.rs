//! A forward whose hosts have DNS names.

use std::net::Ipv4Addr;

use culvert_testkit::certs::TestCa;
use culvert_testkit::netns::{Lan, NameServer, Pod};

use crate::harness::proxy::Proxy;
use crate::harness::wire::{Application, Wire, converse};
use crate::harness::{CLIENT, SERVER, with_resolv_conf};

#[test]
fn a_forward_follows_its_name_and_outlasts_the_name_server() {
    let (lan, ca, dir) = (
        Lan::new().unwrap(),
        TestCa::new(),
        tempfile::tempdir().unwrap(),
    );
    let [web, old, new] = [1, 2, 3].map(|host| lan.join(host).unwrap());
    let names = NameServer::start(&lan.gateway).unwrap();
    let command = |name: &str, identity, settings: &str| {
        ca.write_dir(identity, dir.path().join(name));
        let config = format!("version: 1\ncertDir: {name}\n{settings}");
        Proxy::configured(&dir.path().join(format!("{name}.yaml")), &config)
    };
    let host = |pod: &Pod, name| {
        let mut command = command(name, SERVER, "inbound: {ports: [80]}");
        let application = || Application::bind((Ipv4Addr::UNSPECIFIED, 80));
        pod.enter(|| (Proxy::start(&mut command), application()))
    };
    let (at_old, at_new) = (host(&old, "old"), host(&new, "new"));

    let resolv_conf = dir.path().join("resolv.conf");
    let resolver = format!("nameserver {}\nsearch example.com\n", names.address().ip());
    std::fs::write(&resolv_conf, resolver).unwrap();
    let forwards = ["orders", "lost"].map(|name| {
        format!("{{listen: 127.0.0.1:0, to: [gone.example.com:80, {name}:80], identity: {SERVER}}}")
    });
    let forwards = format!("forwards: [{}]", forwards.join(", "));
    let mut client = with_resolv_conf(&command("web", CLIENT, &forwards), &resolv_conf);
    let client = web.enter(|| Proxy::start(&mut client));
    let call = |forward: usize| web.enter(|| Wire::connect(client.listeners("forward")[forward]));
    let reach = |application: &Application| converse(&mut call(0), &mut application.accept());

    names.set("orders.example.com", &[old.ipv4().into()], 0);
    reach(&at_old.1);
    call(1).expect_nothing();
    let causes = "cannot resolve gone.example.com: there is no such name; cannot resolve lost: ";
    client.wait_for_log(&[causes]);

    names.set("orders.example.com", &[new.ipv4().into()], 0);
    reach(&at_new.1);
    drop(names);
    reach(&at_new.1);
}
