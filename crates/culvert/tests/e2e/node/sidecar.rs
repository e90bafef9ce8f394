//! Dedicated mode under istiod, beside a node proxy.

use culvert_testkit::api::security::{Action, Scope};
use culvert_testkit::istiod::resources::{from_principal, policy};
use culvert_testkit::netns::PACKET_MARK;

use crate::harness::cluster::{Cluster, VIP, api};
use crate::harness::proxy::Proxy;
use crate::harness::{CLIENT, SERVER};

#[test]
fn a_sidecar_takes_its_mesh_policy_and_certificate_from_istiod() {
    let cluster = Cluster::new();
    let (web, httpbin) = (
        cluster.member("shop", "web", 1),
        cluster.member("foo", "httpbin", 2),
    );
    cluster.istiod.push([api().into(), httpbin.behind_api()]);
    let _node = cluster.node(101, &[&httpbin]);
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
