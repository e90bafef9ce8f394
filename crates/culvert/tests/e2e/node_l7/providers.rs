//! A CUSTOM policy's provider comes from the MeshConfig, and is reached through the mesh.

use culvert_testkit::api::security::{Action, Scope};
use culvert_testkit::api::workload::{Service, TunnelProtocol, Workload};
use culvert_testkit::istiod::resources;
use serde_json::json;

use super::Fixture;
use crate::harness::authorization;
use crate::harness::cluster::PORT;

#[test]
fn the_provider_is_the_mesh_configs_and_is_reached_under_the_workloads_identity() {
    let fixture = Fixture::new();
    let configure = |service: &str| {
        let mesh = format!(
            "extensionProviders: [{{name: trace, zipkin: {{}}}}, {{name: broken, envoyExtAuthzGrpc: 7}}, \
             {{name: gate, envoyExtAuthzHttp: {{service: {service}, port: 80, failOpen: true}}}}]"
        );
        let metadata = json!({"namespace": "istio-system", "name": "istio"});
        (fixture.kube)
            .apply_json(json!({"kind": "ConfigMap", "metadata": metadata, "data": {"mesh": mesh}}));
    };
    configure("gate.auth.svc.cluster.local");
    let spec =
        "{action: CUSTOM, provider: {name: gate}, rules: [to: [operation: {paths: [/private]}]]}";
    fixture.kube.apply(&authorization("external", spec));

    // The provider takes only httpbin's identity. httpbin's own namespace lays claim to its name and
    // address, for a pod of its own.
    let provider = fixture.cluster.member("auth", "gate", 4);
    fixture.label("auth", "gate", "{app: gate}");
    let service = resources::service("auth", "gate", [198, 51, 100, 9].into(), 80, PORT);
    let rival = Service {
        namespace: "foo".into(),
        ..service.clone()
    };
    let impostor = Workload {
        tunnel_protocol: TunnelProtocol::None.into(),
        ..resources::pod("foo", "impostor", &[fixture.outsider.ipv4().into()])
    };
    let httpbin = resources::from_principal("cluster.local/ns/foo/sa/httpbin");
    fixture.cluster.istiod.push([
        resources::policy("auth/only", Scope::Namespace, Action::Allow, httpbin).into(),
        resources::behind(&service, provider.workload.clone()).into(),
        resources::behind(&rival, impostor).into(),
        service.into(),
        rival.into(),
    ]);
    let node = (fixture.launch()).serve(&[&fixture.web, &fixture.httpbin, &provider]);

    let (mut caller, mut application) = fixture.open();
    caller.send_get("/private");
    let mut check = provider.application.accept();
    assert_eq!(check.serve().start_line(), "GET /private HTTP/1.1");
    application.serve();
    assert_eq!(caller.message().status(), 200);
    caller.send_get("/private");
    check.head();
    check.send("HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(caller.message().status(), 401);

    // As in Istio, failOpen does not cover a service that the mesh lacks.
    configure("absent.auth.svc.cluster.local");
    drop((check, provider.application));
    fixture.becomes("/private", None, Some(403));
    node.proxy
        .wait_for_log(&["the mesh has no service absent.auth"]);
    fixture.expect("/public", None, [200; 3]);
}
