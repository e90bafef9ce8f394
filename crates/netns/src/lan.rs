//! Any number of pods on one link.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Error, Link, Pod, Shape};

/// A bridge for `192.0.2.0/24` and `2001:db8::/64`.
#[derive(Debug)]
pub struct Lan {
    /// Holds the bridge, at `192.0.2.254`. It is every pod's default route, and has none itself.
    pub gateway: Pod,
    ports: AtomicU32,
}

impl Lan {
    /// Makes the bridge.
    pub fn new() -> Result<Self, Error> {
        let gateway = Pod::new(254)?;
        // Left to itself, a bridge changes its hardware address as ports come and go.
        gateway.run("ip", "link add eth0 address 02:00:00:00:00:fe type bridge")?;
        gateway.bring_up()?;
        Ok(Self {
            gateway,
            ports: AtomicU32::new(0),
        })
    }

    /// Makes a pod whose addresses end in `host`. Once its `eth0` is deleted, another may take them.
    pub fn join(&self, host: u8) -> Result<Pod, Error> {
        let (pod, port) = (Pod::new(host)?, self.next_port());
        let veth = format!(
            "link add {port} type veth peer name eth0 netns {}",
            pod.path()
        );
        self.gateway.run("ip", &veth)?;
        self.attach(&pod, host, &port)?;
        Ok(pod)
    }

    /// As [`Self::join`], with a link of `shape` between the pod and the bridge.
    pub fn join_shaped(&self, host: u8, shape: Shape) -> Result<(Pod, Link), Error> {
        let (pod, port) = (Pod::new(host)?, self.next_port());
        let link = Link::new([(&pod, "eth0"), (&self.gateway, &port)], shape)?;
        self.attach(&pod, host, &port)?;
        Ok((pod, link))
    }

    fn next_port(&self) -> String {
        format!("port{}", self.ports.fetch_add(1, Ordering::Relaxed))
    }

    fn attach(&self, pod: &Pod, host: u8, port: &str) -> Result<(), Error> {
        // The hardware address follows from the host, so that neighbours' caches survive a reuse.
        pod.run(
            "ip",
            &format!("link set eth0 address 02:00:00:00:00:{host:02x}"),
        )?;
        self.gateway
            .run("ip", &format!("link set {port} master eth0 up"))?;
        pod.bring_up()?;
        let (ipv4, ipv6) = (self.gateway.ipv4(), self.gateway.ipv6());
        let routes = format!("route add default via {ipv4}\nroute add ::/0 via {ipv6}\n");
        pod.feed("ip", "-batch -", &routes).map(drop)
    }
}
