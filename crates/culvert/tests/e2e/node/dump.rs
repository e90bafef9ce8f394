//! `/config_dump`, field by field as `istioctl ztunnel-config` reads it.

use base64::prelude::{BASE64_STANDARD, Engine};
use culvert_identity::certificates;
use culvert_testkit::api::security::{Action, Scope};
use culvert_testkit::cni::pod_uid;
use culvert_testkit::istiod::resources::{from_principal, policy};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::TwoNodes;
use crate::harness::cluster::{VIP, api};
use crate::harness::{CLIENT, eventually};

#[test]
fn shows_the_mesh_the_certificates_and_the_open_connections() {
    let mesh = TwoNodes::start();
    let allow = policy(
        "foo/p",
        Scope::Namespace,
        Action::Allow,
        from_principal(CLIENT),
    );
    let istiod = &mesh.cluster.istiod;
    istiod.push([mesh.httpbin.behind_api(), api().into(), allow.into()]);
    istiod.settle(2);
    let flow = mesh.web.reach(VIP, &mesh.httpbin);
    let (near, far) = (mesh.near.config_dump(), mesh.far.config_dump());

    let uid = "Kubernetes//Pod/foo/httpbin";
    assert_eq!(
        near["workloads"][0],
        json!({
            "uid": uid, "name": "httpbin", "namespace": "foo", "serviceAccount": "httpbin",
            "trustDomain": "cluster.local", "workloadIps": ["192.0.2.2", "2001:db8::2"],
            "protocol": "HBONE", "networkMode": "Standard", "status": "Healthy", "capacity": 1,
            "services": ["foo/api.foo.svc.cluster.local"], "authorizationPolicies": [],
            "workloadName": "httpbin", "workloadType": "deployment", "canonicalName": "httpbin",
            "canonicalRevision": "latest", "clusterId": "Kubernetes", "network": "", "node": "",
            "locality": {"region": "", "zone": "", "subzone": ""},
        })
    );
    assert_eq!(
        near["services"],
        json!([{
            "name": "api", "namespace": "foo", "hostname": "api.foo.svc.cluster.local",
            "vips": ["/198.51.100.1"], "cidrVips": [], "ports": {"80": 8080}, "subjectAltNames": [],
            "endpoints": {uid: {"workloadUid": uid, "port": {"80": 8080}, "status": "Healthy"}},
            "loadBalancer": {"mode": "Standard", "routingPreferences": [], "healthPolicy": "OnlyHealthy"},
            "canonical": false, "visibility": "Public",
        }])
    );
    assert_eq!(
        near["policies"],
        json!([{
            "name": "p", "namespace": "foo", "scope": "Namespace", "action": "Allow", "dryRun": false,
            "rules": [[[{"principals": [{"Exact": CLIENT}]}]]],
        }])
    );

    let held = &near["certificates"][0];
    assert_eq!(held["identity"], format!("spiffe://{CLIENT}"));
    let root = BASE64_STANDARD.decode(held["rootCerts"][0]["pem"].as_str().unwrap());
    let expected = certificates(mesh.cluster.ca.root_pem().as_bytes());
    assert_eq!(certificates(&root.unwrap()).unwrap(), expected.unwrap());
    let leaf = |field: &str| held["certChain"][0][field].as_str().unwrap();
    let [from, to] =
        ["validFrom", "expirationTime"].map(|it| leaf(it).parse::<Timestamp>().unwrap());
    assert!((from..to).contains(&Timestamp::now()));
    leaf("serialNumber").parse::<u128>().unwrap();

    let web = pod_uid(&mesh.web.workload);
    let source = flow.client.stream().local_addr().unwrap();
    assert_eq!(
        near["workloadState"][&web],
        json!({
            "state": "Up",
            "info": {"name": "web", "namespace": "shop", "serviceAccount": "web"},
            "connections": {"inbound": [], "outbound": [{
                "src": source, "originalDst": "198.51.100.1:80", "actualDst": "192.0.2.2:15008",
                "protocol": "HBONE",
            }]},
        })
    );
    let inbound = &far["workloadState"][pod_uid(&mesh.httpbin.workload)]["connections"]["inbound"];
    assert_eq!(
        ["originalDst", "actualDst", "protocol"].map(|field| &inbound[0][field]),
        ["api.foo.svc.cluster.local", "192.0.2.2:8080", "HBONE"]
            .map(Value::from)
            .each_ref()
    );

    drop(flow);
    eventually("the connection to leave the dump", || {
        let state = &mesh.near.config_dump()["workloadState"][&web];
        (state["connections"]["outbound"] == json!([])).then_some(())
    });
}
