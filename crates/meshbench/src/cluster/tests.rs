//! The variants that no test cluster has, against API objects in the shape that their charts give.

use std::net::Ipv4Addr;

use anyhow::Result;
use serde_json::{Value, json};

use super::manifests::Manifests;
use super::{ClusterInfo, StudyFlags, deploy};
use crate::place::Side;
use crate::plane::{Issuer, Proxy, Variant};
use crate::study::{Plan, Source};

const NODES: &str = include_str!("objects/nodes.yaml");
const ISTIO: &str = include_str!("objects/istio.yaml");
const LINKERD: &str = include_str!("objects/linkerd.yaml");
const CILIUM: &str = include_str!("objects/cilium.yaml");
const KINDNET: &str = include_str!("objects/kindnet.yaml");

fn objects(files: &[&str]) -> Vec<Value> {
    serde_saphyr::from_multiple(&files.join("---\n")).unwrap()
}

fn cluster_info(files: &[&str]) -> ClusterInfo {
    ClusterInfo::of(&objects(files), &[]).unwrap()
}

/// Calls `inspect` with a variant of the `encryption` study, and whether it can run.
fn with_variant<T>(
    cluster_info: &ClusterInfo,
    id: &str,
    inspect: impl FnOnce(Manifests, Result<()>) -> T,
) -> T {
    let plan = Plan {
        source: Source::find("encryption").unwrap(),
        cluster: Some(cluster_info.clone()),
        ..Plan::default()
    };
    let (study, flags) = (plan.study().unwrap(), &StudyFlags::default());
    let (_, trial) = study.trials().find(|(_, it)| it.variant.id == id).unwrap();
    let manifests = Manifests {
        flags,
        cluster_info,
        variant: &trial.variant,
    };
    inspect(manifests, manifests.check(trial.load))
}

#[test]
fn only_nodes_that_take_pods_are_chosen() {
    let plain = cluster_info(&[NODES]);
    assert_eq!(
        Vec::from_iter(plain.nodes.iter().map(|it| &it.name)),
        ["a", "b"]
    );
    assert!(!plain.nodes_share_a_machine());
    assert!(cluster_info(&[&NODES.replace("boot-b", "boot-a")]).nodes_share_a_machine());
    let command = ClusterInfo::of(&objects(&[NODES]), &["b".to_owned()]).unwrap();
    with_variant(&command, "none.across-nodes", |_, check| {
        assert!(check.is_err())
    });
    assert!(ClusterInfo::of(&objects(&[NODES]), &["z".to_owned()]).is_err());
}

#[test]
fn what_is_not_installed_is_not_run() {
    let plain = cluster_info(&[NODES, &CILIUM.replace("\"true\"", "\"false\""), KINDNET]);
    for id in ["ambient", "istio-sidecars", "linkerd", "cni.across-nodes"] {
        let reason = with_variant(&plain, id, |_, check| check.unwrap_err().to_string());
        assert!(reason.contains("installed"), "{reason}");
    }
}

#[test]
fn a_cni_that_encrypts_is_named_and_watched_at_the_node() {
    let calico = NODES.replace(
        "annotations: {}",
        "annotations: {projectcalico.org/WireguardPublicKey: a2V5}",
    );
    for (files, name) in [
        ([NODES, CILIUM], "Cilium, WireGuard"),
        (
            [NODES, &CILIUM.replace("enable-wireguard", "enable-ipsec")],
            "Cilium, IPsec",
        ),
        ([&calico, KINDNET], "Calico, WireGuard"),
        (
            [NODES, &KINDNET.replace("overlay=false", "overlay=true")],
            "kindnet, IPsec",
        ),
    ] {
        let cluster_info = cluster_info(&files);
        let on_host = |manifests: Manifests| {
            let objects = manifests.objects("x").into_iter();
            Vec::from_iter(
                objects
                    .filter(|it| it["spec"]["hostNetwork"] == true)
                    .map(|it| it["metadata"]["name"].clone()),
            )
        };
        with_variant(&cluster_info, "cni.across-nodes", |manifests, check| {
            check.unwrap();
            assert!(manifests.variant.label.contains(name));
            assert_eq!(on_host(manifests), ["tap"]);
        });
        with_variant(&cluster_info, "cni", |_, check| assert!(check.is_err()));
        assert_eq!(
            with_variant(&cluster_info, "none.across-nodes", |it, _| on_host(it)),
            ["server", "tap"]
        );
        assert!(with_variant(&cluster_info, "none", |it, _| on_host(it)).is_empty());
    }
}

#[test]
fn istio_sidecars_are_asked_for_by_the_label_that_the_injector_selects() {
    let revision_only = ISTIO
        .replace("name: namespace.sidecar", "name: object.sidecar")
        .replace("[default]", "[1-27]");
    for (webhook, expected) in [
        (
            ISTIO,
            json!({"istio-injection": "enabled", "istio.io/dataplane-mode": "none"}),
        ),
        (
            &revision_only,
            json!({"istio.io/rev": "1-27", "istio.io/dataplane-mode": "none"}),
        ),
    ] {
        with_variant(
            &cluster_info(&[NODES, webhook]),
            "istio-sidecars",
            |manifests, check| {
                check.unwrap();
                assert_eq!(json!(manifests.mesh_labels().labels), expected);
                assert_eq!(manifests.objects("x").last().unwrap()["kind"], "Service");
                let policies = manifests
                    .policies(&Issuer::default(), "x", Ipv4Addr::LOCALHOST)
                    .unwrap();
                assert!(policies.iter().all(|it| it["metadata"]["namespace"] == "x"));
                assert_eq!(policies[0]["spec"]["mtls"]["mode"], "STRICT");
                let source = &policies[1]["spec"]["rules"][0]["from"][0]["source"];
                assert_eq!(
                    source["principals"],
                    json!(["cluster.local/ns/x/sa/client"])
                );
            },
        );
    }
}

#[test]
fn linkerd_is_joined_by_annotation_and_its_denying_copy_denies() {
    with_variant(
        &cluster_info(&[NODES, LINKERD]),
        "linkerd",
        |manifests, check| {
            check.unwrap();
            let denying = Variant {
                plane: manifests.variant.plane.refusing().unwrap().0,
                ..manifests.variant.clone()
            };
            for (variant, policy) in [(manifests.variant, "all-authenticated"), (&denying, "deny")]
            {
                let expected = json!({
                    "linkerd.io/inject": "enabled",
                    "config.linkerd.io/default-inbound-policy": policy,
                    "config.linkerd.io/opaque-ports": "18081",
                });
                assert_eq!(
                    json!(
                        Manifests {
                            variant,
                            ..manifests
                        }
                        .mesh_labels()
                        .annotations
                    ),
                    expected
                );
            }
            assert_eq!(
                manifests.objects("x")[0]["spec"]["automountServiceAccountToken"],
                true
            );
        },
    );
}

#[test]
fn an_injected_proxy_is_found_and_a_missing_one_fails() {
    for (file, id, proxy, name) in [
        (ISTIO, "istio-sidecars", Proxy::IstioSidecar, "istio-proxy"),
        (LINKERD, "linkerd", Proxy::Linkerd, "linkerd-proxy"),
    ] {
        with_variant(&cluster_info(&[NODES, file]), id, |manifests, _| {
            assert_eq!(manifests.installed().unwrap().server, proxy);
            let injected = objects(&[file]).pop().unwrap();
            let found = deploy::proxies(manifests, &[injected], &[]).unwrap();
            assert_eq!(
                (found[0].container.name, found[0].side),
                (name, Some(Side::Server))
            );
            assert!(deploy::proxies(manifests, &manifests.objects("x")[..1], &[]).is_err());
        });
    }
}
