//! Encryption below TCP, between the two pods: the kernel's WireGuard and IPsec, and wireguard-go.

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use culvert_netns::Pods;
use serde::{Deserialize, Serialize};

use super::adapter::Running;
use super::tunnel_end::{End, WIREGUARD_PORT, hex};
use super::variant::Tunnel;
use super::wireguard_go;
use crate::place::{Side, Testbed};

/// What WireGuard adds to a packet, at most.
const WIREGUARD_OVERHEAD: u32 = 80;
const VETH_MTU: u32 = 1500;
/// By number, since `ip` looks names up in /etc/protocols, which an image may lack.
const TCP: u8 = 6;

/// A network tool to run in a pod. Keys are in its input, where `ps` does not show them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) program: String,
    pub(crate) arguments: String,
    pub(crate) input: String,
}

impl Step {
    fn new(program: &str, arguments: &str, input: String) -> Self {
        Self {
            program: program.to_owned(),
            arguments: arguments.to_owned(),
            input,
        }
    }

    fn ip(script: String) -> Self {
        Self::new("ip", "-batch -", script)
    }
}

impl Tunnel {
    pub(super) fn start(self, testbed: &Testbed) -> Result<Vec<Running>> {
        let [client, server] = [Side::Client, Side::Server].map(|side| End::new(testbed.ip(side)));
        let mut processes = Vec::new();
        for (side, own, peer) in [
            (Side::Server, server, client),
            (Side::Client, client, server),
        ] {
            if self == Self::WireguardGo {
                processes.push(wireguard_go::start(testbed, side, &own, &peer)?);
            }
            let steps = self.steps(&own, &peer, VETH_MTU)?;
            let file = format!("{}-tunnel.txt", side.name());
            testbed.configure(&file, &describe(&steps, &own, &peer))?;
            for step in steps {
                (testbed.namespace(side)?).feed(&step.program, &step.arguments, &step.input)?;
            }
        }
        (processes.iter()).try_for_each(|it| wireguard_go::wait_until_open(testbed, it))?;
        Ok(processes)
    }

    /// Fails unless this machine's kernel has the tunnel, if it is the kernel's.
    pub(super) fn check(self) -> Result<()> {
        if self == Self::WireguardGo {
            return Ok(());
        }
        let pods = Pods::new()?;
        let [own, peer] = [&pods.client, &pods.server].map(|pod| End::new(pod.ipv4()));
        for step in self.steps(&own, &peer, VETH_MTU)? {
            let outcome = pods
                .client
                .feed(&step.program, &step.arguments, &step.input);
            if let Err(culvert_netns::Error::Failed { stderr, .. }) = &outcome {
                anyhow::bail!(self.unsupported("this machine's kernel", stderr));
            }
            outcome?;
        }
        Ok(())
    }

    /// Why the tunnel cannot run, from what a step printed.
    pub(crate) fn unsupported(self, kernel: &str, printed: &str) -> String {
        let (name, modules) = match self {
            Self::Ipsec => ("ESP with AES-GCM", "modules esp4, xfrm_user and gcm"),
            _ => ("WireGuard", "module wireguard"),
        };
        let reason = printed.lines().next().unwrap_or_default();
        let reason = reason.trim_start_matches("Error: ").trim_end_matches('.');
        format!("{kernel} has no {name} ({reason}); it needs the {modules}")
    }

    /// What sends the pod's TCP to `peer` through the tunnel, over a link of this `mtu`.
    pub(crate) fn steps(self, own: &End, peer: &End, mtu: u32) -> Result<Vec<Step>> {
        let (here, there) = (own.ip, peer.ip);
        // The tunnel's own packets go to the same address, but are UDP.
        let route = Step::ip(format!(
            "link set wg0 mtu {} up\n\
             route add {there}/32 dev wg0 src {here} table {WIREGUARD_PORT}\n\
             rule add to {there} ipproto {TCP} lookup {WIREGUARD_PORT}\n",
            mtu.saturating_sub(WIREGUARD_OVERHEAD)
        ));
        Ok(match self {
            Self::Cni => Vec::new(),
            Self::WireguardGo => vec![route],
            Self::Wireguard => {
                let settings = format!(
                    "[Interface]\nPrivateKey = {}\nListenPort = {WIREGUARD_PORT}\n\
                     [Peer]\nPublicKey = {}\nEndpoint = {there}:{WIREGUARD_PORT}\nAllowedIPs = {there}/32\n",
                    BASE64.encode(own.key),
                    BASE64.encode(peer.public_key()?)
                );
                vec![
                    Step::ip("link add wg0 type wireguard\n".to_owned()),
                    Step::new("wg", "setconf wg0 /proc/self/fd/0", settings),
                    route,
                ]
            }
            Self::Ipsec => vec![Step::ip(esp(own, peer, "out") + &esp(peer, own, "in"))],
        })
    }
}

/// One direction's security association, and the policy that demands it.
fn esp(from: &End, to: &End, direction: &str) -> String {
    let (ends, key) = (format!("src {} dst {}", from.ip, to.ip), esp_key(from));
    format!(
        "xfrm state add {ends} proto esp spi 0x100 mode transport aead rfc4106(gcm(aes)) 0x{key} 128\n\
         xfrm policy add {ends} proto {TCP} dir {direction} tmpl proto esp mode transport\n"
    )
}

fn esp_key(end: &End) -> String {
    hex(&end.key[..20])
}

/// The steps without their keys, for the output folder.
pub(crate) fn describe(steps: &[Step], own: &End, peer: &End) -> String {
    let step = |it: &Step| format!("$ {} {}\n{}", it.program, it.arguments, it.input);
    let secrets = [BASE64.encode(own.key), esp_key(own), esp_key(peer)];
    (secrets.iter()).fold(steps.iter().map(step).collect(), |text: String, secret| {
        text.replace(secret, "(not kept)")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;

    #[test]
    fn no_key_is_kept() {
        let [own, peer] = [1, 2].map(|host| End::new(Ipv4Addr::new(192, 0, 2, host)));
        for (tunnel, keys) in [(Tunnel::Wireguard, 1), (Tunnel::Ipsec, 2)] {
            let text = describe(&tunnel.steps(&own, &peer, 1500).unwrap(), &own, &peer);
            assert_eq!(text.matches("(not kept)").count(), keys, "{text}");
        }
    }
}
