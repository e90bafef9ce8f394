//! Dedicated mode under istiod, beside a node proxy.

use std::fs;
use std::process::Command;

use culvert_testkit::api::security::{Action, Scope};
use culvert_testkit::istiod::resources::{from_principal, policy};
use culvert_testkit::netns::PACKET_MARK;

use crate::harness::cluster::{AppPod, Cluster, VIP, api};
use crate::harness::kube::Kube;
use crate::harness::proxy::Proxy;
use crate::harness::wire::{Application, converse};
use crate::harness::{CLIENT, SERVER, authorization};

/// The command for a sidecar in `web`, which is `shop/web`.
fn sidecar(cluster: &Cluster, web: &AppPod) -> Command {
    // `culvert capture` exempts these connections by the proxy's user, which here is everybody's.
    let exempt = format!(
        "-t nat -I OUTPUT -d {} -j ACCEPT",
        cluster.lan.gateway.ipv4()
    );
    web.pod.run("iptables", &exempt).unwrap();
    let mut command = cluster.command();
    command.envs([
        ("PROXY_MODE", "dedicated"),
        ("PROXY_WORKLOAD_INFO", "shop/web/web"),
        ("PACKET_MARK", &PACKET_MARK.to_string()),
    ]);
    command
}

#[test]
fn a_sidecar_takes_its_mesh_policy_and_certificate_from_istiod() {
    let cluster = Cluster::new();
    let (web, httpbin) = (
        cluster.member("shop", "web", 1),
        cluster.member("foo", "httpbin", 2),
    );
    cluster.istiod.push([api().into(), httpbin.behind_api()]);
    let _node = cluster.node(101, &[&httpbin]);
    let mut command = sidecar(&cluster, &web);
    let _sidecar = web.pod.enter(|| Proxy::start(&mut command));

    assert_eq!(web.reach(VIP, &httpbin).source(), web.pod.ipv4());
    let inbound = httpbin.visit(&web);
    let deny = policy(
        "shop/no",
        Scope::Namespace,
        Action::Deny,
        from_principal(SERVER),
    );
    cluster.istiod.push([deny.into()]);
    inbound.expect_cut();

    let mut signings = cluster.istiod.record().signings.into_iter();
    let own = signings.find(|it| it.identity.principal() == CLIENT);
    assert_eq!(own.unwrap().impersonated, None);
}

#[test]
fn a_policy_that_cannot_be_enforced_does_not_send_a_sidecar_round_its_gateway() {
    let cluster = Cluster::new();
    let (web, kube) = (cluster.member("shop", "web", 1), Kube::start(&cluster));
    let pod = cluster.lan.join(2).unwrap();
    let gateway = pod.enter(|| Application::bind((pod.ipv4(), 25)));
    kube.label(1, "shop", "web", "{}");
    let odd = authorization(
        "odd",
        "{action: DENY, rules: [{to: [{operation: {verbs: [GET]}}]}]}",
    );
    kube.apply(&odd.replace("namespace: foo", "namespace: shop"));

    let dir = tempfile::tempdir().unwrap();
    let config = format!(
        "version: 1\npolicies: mail.yaml\negress: {{gateways: [{{name: out, address: {}, plaintext: true}}]}}",
        pod.ipv4()
    );
    let entry = "apiVersion: networking.istio.io/v1\nkind: ServiceEntry\n\
        metadata: {name: mail, namespace: shop, labels: {istio.io/use-waypoint: out}}\n\
        spec: {hosts: [mail.example.com], addresses: [192.0.2.99], ports: [{number: 25, name: smtp}]}";
    fs::write(dir.path().join("sidecar.yaml"), config).unwrap();
    fs::write(dir.path().join("mail.yaml"), entry).unwrap();
    let mut command = sidecar(&cluster, &web);
    command.arg("--config").arg(dir.path().join("sidecar.yaml"));
    command.envs(kube.variables()).env("NODE_NAME", "node-1");
    let sidecar = web.pod.enter(|| Proxy::start(&mut command));
    sidecar.wait_for_log(&["refuse every caller"]);

    converse(&mut web.call(([192, 0, 2, 99], 25)), &mut gateway.accept());
}
