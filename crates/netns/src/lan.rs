//! Any number of pods on one link.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Error, Pod};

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
        let pod = Pod::new(host)?;
        let (port, path) = (self.ports.fetch_add(1, Ordering::Relaxed), pod.path());
        // The hardware address follows from the host, so that neighbours' caches survive a reuse.
        let script = format!(
            "link add port{port} type veth peer name eth0 address 02:00:00:00:00:{host:02x} netns {path}\n\
             link set port{port} master eth0 up\n"
        );
        self.gateway.feed("ip", "-batch -", &script)?;
        pod.bring_up()?;
        let (ipv4, ipv6) = (self.gateway.ipv4(), self.gateway.ipv6());
        let routes = format!("route add default via {ipv4}\nroute add ::/0 via {ipv6}\n");
        pod.feed("ip", "-batch -", &routes)?;
        Ok(pod)
    }
}
