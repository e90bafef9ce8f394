//! A pod on each node before the study: it looks at the kernel, and shows which images the node has.

use std::collections::BTreeMap;

use serde_json::Value;

use super::api::{items, text};
use super::discovery::Node;
use super::pods::{self, APP, User, image_id};
use super::{ClusterInfo, StudyFlags};
use crate::environment::Program;
use crate::plane::{Plane, Proxy, Tunnel};
use crate::study::Study;

pub(super) fn tries_tunnels(study: &Study) -> bool {
    (study.variants()).any(|it| {
        matches!(
            it.plane,
            Plane::Tunnel(Tunnel::Wireguard | Tunnel::Ipsec | Tunnel::Cni)
        )
    })
}

pub(super) fn pods(
    flags: &StudyFlags,
    cluster_info: &ClusterInfo,
    study: &Study,
    namespace: &str,
) -> Vec<Value> {
    let capabilities = &["NET_RAW", "NET_ADMIN"][..=usize::from(tries_tunnels(study))];
    let sidecars =
        BTreeMap::from_iter(study.variants().filter_map(|variant| match variant.plane {
            Plane::Proxies(pair) if pair.server == Proxy::Culvert => {
                Some(("culvert", flags.common.image("culvert")))
            }
            Plane::Proxies(pair) if matches!(pair.server, Proxy::EnvoyHttp | Proxy::EnvoyTcp) => {
                Some(("envoy", flags.envoy_image.clone()?))
            }
            _ => None,
        }));
    let probe = |(index, node): (usize, &Node)| {
        let app = pods::idle_container(&flags.common, User::Root(capabilities));
        let mut spec = pods::spec(&flags.common, "client", Some(&node.name), app);
        spec["initContainers"] = (sidecars.iter())
            .map(|(name, image)| pods::container(name, image, &[name, "--version"], User::Proxy))
            .collect();
        pods::pod(namespace, &format!("scout-{index}"), spec)
    };
    cluster_info.nodes.iter().enumerate().map(probe).collect()
}

/// What the running probe pods were made from, by the name of each image's program.
pub(super) fn images(scouts: &[Value]) -> BTreeMap<String, Program> {
    let containers = scouts.iter().take(1).flat_map(|pod| {
        items(&pod["spec"]["initContainers"]).chain(items(&pod["spec"]["containers"]))
    });
    let found = |container: &Value| {
        let name = text(&container["name"]);
        let program = if name == APP { "meshbench" } else { name };
        (
            program.to_owned(),
            image(text(&container["image"]), &image_id(scouts, name)),
        )
    };
    containers.map(found).collect()
}

/// A tag can be moved, so it is the digest that tells two builds apart.
pub(super) fn image(name: &str, id: &str) -> Program {
    Program {
        path: name.to_owned(),
        version: format!("{name}, {id}"),
        modified: 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_image_is_known_by_its_digest_on_every_node() {
        let probe = |id| {
            json!({
                "spec": {
                    "initContainers": [{"name": "culvert", "image": "r/culvert:dev"}],
                    "containers": [{"name": APP, "image": "r/meshbench:dev"}],
                },
                "status": {
                    "initContainerStatuses": [{"name": "culvert", "imageID": id}],
                    "containerStatuses": [{"name": APP, "imageID": "r/meshbench@sha256:c"}],
                },
            })
        };
        let images = images(&[probe("sha256:a"), probe("sha256:b")]);
        assert_eq!(
            images["culvert"].version,
            "r/culvert:dev, sha256:a and sha256:b"
        );
        assert_eq!(images["meshbench"].version, "r/meshbench:dev, sha256:c");
    }
}
