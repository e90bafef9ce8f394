//! A stand-in for istio-cni's in-pod redirection.
//!
//! These are not the rules of `culvert capture`, on purpose: a node proxy has to work under Istio's.

use crate::{Error, Pod};

/// The mark that exempts a proxy's own sockets from capture: the value for its `PACKET_MARK`.
pub const PACKET_MARK: u32 = 1337;

/// Marks connections that the proxy opened to the application from the client's address, so that
/// the application's replies are routed back to the proxy and not to the client.
const RETURN_MARK: &str = "0x111/0xfff";

impl Pod {
    /// Redirects the pod's TCP traffic, IPv4 and IPv6, to a proxy inside it: outbound to port
    /// 15001, and inbound to 15006 unless it is for the HBONE port, 15008.
    ///
    /// Traffic within the pod, and from sockets marked [`PACKET_MARK`], is left alone.
    pub fn capture(&self) -> Result<(), Error> {
        for (restore, family, loopback, everything) in [
            ("iptables-restore", "-4", "127.0.0.1/32", "0.0.0.0/0"),
            ("ip6tables-restore", "-6", "::1/128", "::/0"),
        ] {
            self.feed(restore, "--wait --noflush", &rules(loopback))?;
            let routes = format!(
                "route add local {everything} dev lo table 100\n\
                 rule add fwmark {RETURN_MARK} lookup 100\n"
            );
            self.feed("ip", &format!("{family} -batch -"), &routes)?;
        }
        Ok(())
    }

    /// Also redirects DNS, over UDP and TCP, to port 15053.
    pub fn capture_dns(&self) -> Result<(), Error> {
        let proxy = format!("--mark {PACKET_MARK:#x}/0xfff");
        let rules = format!(
            "*raw
-A OUTPUT -p udp --dport 53 -m mark {proxy} -j CT --zone 1
-A PREROUTING -p udp --sport 53 -m mark ! {proxy} -j CT --zone 1
COMMIT
*nat
-I OUTPUT ! -o lo -p udp --dport 53 -m mark ! {proxy} -j REDIRECT --to-ports 15053
-I OUTPUT ! -o lo -p tcp --dport 53 -m mark ! {proxy} -j REDIRECT --to-ports 15053
COMMIT
"
        );
        ["iptables-restore", "ip6tables-restore"]
            .into_iter()
            .try_for_each(|restore| self.feed(restore, "--wait --noflush", &rules).map(drop))
    }
}

fn rules(loopback: &str) -> String {
    let proxy = format!("{PACKET_MARK:#x}/0xfff");
    format!(
        "*mangle
-A PREROUTING -m mark --mark {proxy} -j CONNMARK --set-xmark {RETURN_MARK}
-A OUTPUT -m connmark --mark {RETURN_MARK} -j CONNMARK --restore-mark
COMMIT
*nat
-A OUTPUT -p tcp -m mark --mark {RETURN_MARK} -j ACCEPT
-A OUTPUT ! -d {loopback} -o lo -j ACCEPT
-A OUTPUT ! -d {loopback} -p tcp -m mark ! --mark {proxy} -j REDIRECT --to-ports 15001
-A PREROUTING ! -d {loopback} -p tcp ! --dport 15008 -m mark ! --mark {proxy} -j REDIRECT --to-ports 15006
COMMIT
"
    )
}
