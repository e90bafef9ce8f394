//! Two pods, each behind a node that routes for it.

use crate::{Error, Link, Pod, Pods, Shape};

/// The addresses of [`Pods`], with three links and two routers between them. Only IPv4 is routed.
#[derive(Debug)]
pub struct Nodes {
    /// One on each node.
    pub pods: Pods,
    _nodes: [Pod; 2],
}

impl Nodes {
    /// Makes the four namespaces.
    pub fn new() -> Result<Self, Error> {
        let nodes = [Pod::new(101)?, Pod::new(102)?];
        let wire = format!(
            "link add wire type veth peer name wire netns {}",
            nodes[1].path()
        );
        nodes[0].run("ip", &wire)?;
        Self::with_pods(nodes)
    }

    /// As [`Self::new`], with a link of `shape` between the two nodes.
    pub fn shaped(shape: Shape) -> Result<(Self, Link), Error> {
        let nodes = [Pod::new(101)?, Pod::new(102)?];
        let link = Link::new([(&nodes[0], "wire"), (&nodes[1], "wire")], shape)?;
        Ok((Self::with_pods(nodes)?, link))
    }

    fn with_pods(nodes: [Pod; 2]) -> Result<Self, Error> {
        let pods = [Pod::new(1)?, Pod::new(2)?];
        for (own, other) in [(0, 1), (1, 0)] {
            let (pod, node, peer) = (&pods[own], &nodes[own], pods[other].ipv4());
            pod.link(node)?;
            pod.run("ip", &format!("route add {peer} via {}", node.ipv4()))?;
            node.sysctl("net.ipv4.ip_forward", "1")?;
            let script = format!(
                "address add 198.51.100.{own}/31 dev wire\n\
                 link set wire up\n\
                 route add {peer} via 198.51.100.{other}\n"
            );
            node.feed("ip", "-batch -", &script)?;
        }
        let [client, server] = pods;
        Ok(Self {
            pods: Pods { client, server },
            _nodes: nodes,
        })
    }
}
