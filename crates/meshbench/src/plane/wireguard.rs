//! wireguard-go: WireGuard in user space, behind a TUN device. It is not the kernel's.

use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::agreement::{PrivateKey, X25519};

use super::Running;
use crate::place::{Side, Site};
use crate::process::{PATIENCE, poll};
use crate::tools::Tool;

const PORT: u16 = 51820;

/// Routes each pod's address through the tunnel, whose own packets use a second subnet.
pub(super) fn start(site: &Site) -> Result<Vec<Running>> {
    let [client, server] = [Side::Client, Side::Server].map(|side| (side, rand::random()));
    Ok(vec![end(site, server, client)?, end(site, client, server)?])
}

/// A side, and its private key.
type Peer = (Side, [u8; 32]);

fn end(site: &Site, (side, key): Peer, (peer, peer_key): Peer) -> Result<Running> {
    // Its control socket has a fixed path. On a /run of its own, it meets no other and leaves nothing.
    let mut command = Command::new("unshare");
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.args(["--mount", "sh", "-c"]);
    command.arg(r#"mount -t tmpfs none /run && exec "$0" --foreground wg0"#);
    command.arg(site.bench.tools.find(Tool::WireguardGo)?);
    let process = site.start(side, &format!("{} wireguard-go", side.name()), &mut command)?;
    let mut control = poll("wireguard-go's control socket", || {
        process.check()?;
        let root = process.own_root();
        Ok(root.and_then(|root| UnixStream::connect(root.join("run/wireguard/wg0.sock")).ok()))
    })?;

    let outer = |side| Ipv4Addr::new(198, 51, 100, site.ip(side).octets()[3]);
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let peer_key = PrivateKey::from_private_key(&X25519, &peer_key)?.compute_public_key();
    let (key, peer_key) = (hex(&key), hex(peer_key.context("no public key")?.as_ref()));
    let (endpoint, inner) = (outer(peer), site.ip(peer));
    let settings = format!(
        "set=1\nprivate_key={key}\nlisten_port={PORT}\n\
         public_key={peer_key}\nendpoint={endpoint}:{PORT}\nallowed_ip={inner}/32\n\n"
    );
    control.set_read_timeout(Some(PATIENCE))?;
    control.write_all(settings.as_bytes())?;
    let mut answer = String::new();
    BufReader::new(control).read_line(&mut answer)?;
    ensure!(answer == "errno=0\n", "wireguard-go answered {answer:?}");
    site.configure(
        &format!("{}.uapi", side.name()),
        &settings.replace(&key, "(not kept)"),
    )?;

    for arguments in [
        format!("address add {}/24 dev eth0", outer(side)),
        "link set wg0 up".to_owned(),
        format!("route add {inner}/32 dev wg0 src {}", site.ip(side)),
    ] {
        site.namespace(side)?.run("ip", &arguments)?;
    }
    // It opens its port once it has noticed that the device is up.
    poll("wireguard-go to open its port", || {
        process.check()?;
        let table = site.enter(side, || {
            std::fs::read_to_string("/proc/thread-self/net/udp")
        })?;
        Ok(table.contains(&format!(":{PORT:04X} ")).then_some(()))
    })?;
    Ok(Running {
        side,
        process,
        port: None,
        helper: None,
    })
}
