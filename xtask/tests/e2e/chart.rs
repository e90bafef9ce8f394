use serde_json::{Value, json};
use xshell::cmd;

use crate::{Resources, named, workspace};

fn render(values: &str) -> Result<Resources, String> {
    let sh = workspace();
    let helm = cmd!(
        sh,
        "helm template mesh deploy/charts/culvert -n proxies -f -"
    );
    let output = helm.stdin(values).ignore_status().output().unwrap();
    match output.status.success() {
        true => Ok(Resources::parse(str::from_utf8(&output.stdout).unwrap())),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

fn with(values: &str) -> Resources {
    render(&format!("image: localhost/culvert:dev\n{values}")).unwrap()
}

fn template(resources: &Resources) -> &Value {
    &resources.of_kind("DaemonSet")[0]["spec"]["template"]
}

fn variable<'a>(resources: &'a Resources, name: &str) -> &'a Value {
    &named(&template(resources)["spec"]["containers"][0]["env"], name)["value"]
}

#[test]
fn without_l7_policy_the_proxy_has_no_access_to_the_api() {
    let resources = with("l7Policy: {enabled: false}");
    let kinds: Vec<_> = resources.0.iter().map(|one| &one["kind"]).collect();
    assert_eq!(kinds, ["ServiceAccount", "DaemonSet"]);
    let pod = &template(&resources)["spec"];
    assert_eq!(pod["automountServiceAccountToken"], false);
    assert_eq!(variable(&resources, "CULVERT_L7_POLICY"), &Value::Null);
    assert_eq!(
        pod["containers"][0]["securityContext"]["capabilities"],
        json!({"drop": ["ALL"], "add": ["SYS_ADMIN", "NET_ADMIN"]})
    );
}

#[test]
fn l7_policy_is_on_by_default_and_grants_only_list_and_watch() {
    let resources = with("");
    assert_eq!(variable(&resources, "CULVERT_L7_POLICY"), "true");
    assert_eq!(
        template(&resources)["spec"]["automountServiceAccountToken"],
        true
    );
    let role = resources.of_kind("ClusterRole")[0];
    for rule in role["rules"].as_array().unwrap() {
        assert_eq!(rule["verbs"], json!(["list", "watch"]));
    }
    let binding = resources.of_kind("ClusterRoleBinding")[0];
    assert_eq!(binding["roleRef"]["name"], role["metadata"]["name"]);
    assert_eq!(
        binding["subjects"],
        json!([{"kind": "ServiceAccount", "name": "ztunnel", "namespace": "proxies"}])
    );
}

#[test]
fn istiod_and_the_root_namespace_follow_istios_settings() {
    let resources = with("istio: {namespace: mesh, revision: canary, sharedMeshConfig: shared}");
    let role = resources.of_kind("Role")[0];
    assert_eq!(role["metadata"]["namespace"], "mesh");
    assert_eq!(
        role["rules"][0]["resourceNames"],
        json!(["istio-canary", "shared"])
    );
    assert_eq!(
        resources.of_kind("RoleBinding")[0]["metadata"],
        role["metadata"]
    );
    for (name, value) in [
        ("XDS_ADDRESS", "istiod-canary.mesh.svc:15012"),
        ("CA_ADDRESS", "istiod-canary.mesh.svc:15012"),
        ("CULVERT_ROOT_NAMESPACE", "mesh"),
        ("CULVERT_ISTIO_REVISION", "canary"),
        ("CULVERT_ISTIO_NAMESPACE", "mesh"),
        ("SHARED_MESH_CONFIG", "shared"),
    ] {
        assert_eq!(variable(&resources, name), value);
    }
}

#[test]
fn the_waypoints_patch_names_no_istiod_and_the_controller_grants_one_role() {
    let resources = with("nodeProxy: {enabled: false}\nwaypoint: {enabled: true, env: {SIZE: 4}}");
    let patch = resources.of_kind("ConfigMap")[0]["data"]["deployment"].as_str();
    let patch = &Resources::parse(patch.unwrap()).0[0];
    let container = named(
        &patch["spec"]["template"]["spec"]["containers"],
        "istio-proxy",
    );
    assert_eq!(container["image"], "localhost/culvert:dev");
    assert_eq!(named(&container["env"], "SIZE")["value"], "4");
    assert_eq!(named(&container["env"], "XDS_ADDRESS"), &Value::Null);

    for role in resources.of_kind("ClusterRole") {
        let rules = role["rules"].as_array().unwrap().iter();
        for rule in rules.filter(|it| it["verbs"] != json!(["list", "watch"])) {
            let is_narrow = rule["resourceNames"] == json!(["culvert-waypoint"]);
            assert!(
                is_narrow || rule["resources"] == json!(["events"]),
                "{rule}"
            );
        }
    }
}

#[test]
fn the_root_namespace_is_set_without_the_watch() {
    let resources = with("l7Policy: {enabled: false}\nistio: {rootNamespace: root}");
    assert_eq!(variable(&resources, "CULVERT_ROOT_NAMESPACE"), "root");
}

/// As after `helm upgrade --reuse-values`.
#[test]
fn a_value_that_is_absent_sets_no_variable() {
    let resources = with("istio: {sharedMeshConfig: null}");
    assert_eq!(variable(&resources, "SHARED_MESH_CONFIG"), &Value::Null);
}

#[test]
fn variables_keep_their_spelling() {
    let resources = with(r#"env: {SIZE: 4194304, FLAG: false, NONE: 0, RUST_LOG: 'a: "b"'}"#);
    for (name, value) in [
        ("SIZE", "4194304"),
        ("FLAG", "false"),
        ("NONE", "0"),
        ("RUST_LOG", r#"a: "b""#),
    ] {
        assert_eq!(variable(&resources, name), value);
    }
}

#[test]
fn the_labels_that_istio_needs_cannot_be_overridden() {
    let resources = with("podLabels: {app: other, team: net}\npodMonitor: {enabled: true}");
    let pod = template(&resources);
    assert_eq!(pod["metadata"]["labels"]["app"], "ztunnel");
    assert_eq!(pod["metadata"]["labels"]["team"], "net");
    let monitor = &resources.of_kind("PodMonitor")[0]["spec"];
    let port = monitor["podMetricsEndpoints"][0]["port"].as_str().unwrap();
    let ports = &pod["spec"]["containers"][0]["ports"];
    assert_eq!(named(ports, port)["containerPort"], 15020);
}

#[test]
fn mistakes_in_the_values_are_named() {
    for (values, expected) in [
        ("{}", "set `image`"),
        ("{image: x, l7policy: {enabled: true}}", "l7policy"),
        ("{image: x, l7Policy: {enabled: 'false'}}", "enabled"),
        ("{image: x, istio: {xdsAddress: istiod}}", "xdsAddress"),
    ] {
        let error = render(values).err().expect(values);
        assert!(error.contains(expected), "{values}: {error}");
    }
}

#[test]
fn switches_reach_the_node_proxy() {
    for (value, name) in [
        ("registryOnly", "CULVERT_REGISTRY_ONLY"),
        ("httpMetrics", "CULVERT_HTTP_METRICS"),
        ("httpAccessLog", "CULVERT_HTTP_ACCESS_LOG"),
    ] {
        assert_eq!(variable(&with(""), name), &Value::Null);
        assert_eq!(variable(&with(&format!("{value}: true")), name), "true");
    }
}

#[test]
fn the_gateway_stands_alone_and_unprivileged() {
    let resources = with("nodeProxy: {enabled: false}\negressGateway: {enabled: true, name: out}");
    assert!(resources.of_kind("DaemonSet").is_empty());
    let pod = &resources.of_kind("Deployment")[0]["spec"]["template"];
    // istiod gives the node proxy's account the certificates of other pods.
    assert_eq!(pod["spec"]["serviceAccountName"], "out");
    let security = &pod["spec"]["containers"][0]["securityContext"];
    assert_eq!(security["runAsNonRoot"], true);
    assert_eq!(security["capabilities"], json!({"drop": ["ALL"]}));

    let gateway = &resources.of_kind("Gateway")[0]["spec"];
    assert_eq!(
        gateway["addresses"][0]["value"],
        "out.proxies.svc.cluster.local"
    );
    assert_eq!(
        gateway["listeners"][0]["allowedRoutes"]["namespaces"]["from"],
        "Same"
    );
    let selector = &resources.of_kind("Service")[0]["spec"]["selector"];
    for (key, value) in selector.as_object().unwrap() {
        assert_eq!(&pod["metadata"]["labels"][key], value);
    }
}

#[test]
fn a_platform_adds_what_it_needs_to_admit_the_proxy() {
    let gke = with("platform: gke");
    let scope = &gke.of_kind("ResourceQuota")[0]["spec"]["scopeSelector"]["matchExpressions"][0];
    assert_eq!(scope["values"], json!(["system-node-critical"]));

    let openshift = with("platform: openshift\nl7Policy: {enabled: false}");
    let rule = &openshift.of_kind("Role")[0]["rules"][0];
    assert_eq!(rule["resourceNames"], json!(["privileged"]));
    assert_eq!(
        openshift.of_kind("RoleBinding")[0]["subjects"][0]["name"],
        "ztunnel"
    );
    let context = &template(&openshift)["spec"]["containers"][0]["securityContext"];
    assert_eq!(context["seLinuxOptions"], json!({"type": "spc_t"}));
}
