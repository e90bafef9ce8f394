//! wireguard-go: WireGuard in user space, behind a TUN device. It is not the kernel's.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Result, ensure};

use super::adapter::Running;
use super::tunnel_end::{End, WIREGUARD_PORT as PORT, hex};
use crate::place::{Side, Testbed};
use crate::process::{TIMEOUT, poll};
use crate::tools::Tool;

pub(super) fn start(testbed: &Testbed, side: Side, own: &End, peer: &End) -> Result<Running> {
    // Its control socket has a fixed path. On a /run of its own, it meets no other and leaves nothing.
    let mut command = Command::new("unshare");
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.args(["--mount", "sh", "-c"]);
    command.arg(r#"mount -t tmpfs none /run && exec "$0" --foreground wg0"#);
    command.arg(testbed.bench.tools.find(Tool::WireguardGo)?);
    let process = testbed.start(side, &format!("{} wireguard-go", side.name()), &mut command)?;
    let mut control = poll("wireguard-go's control socket", || {
        process.check()?;
        let root = process.own_root();
        Ok(root.and_then(|root| UnixStream::connect(root.join("run/wireguard/wg0.sock")).ok()))
    })?;

    let (key, peer_key, there) = (hex(&own.key), hex(&peer.public_key()?), peer.ip);
    let settings = format!(
        "set=1\nprivate_key={key}\nlisten_port={PORT}\n\
         public_key={peer_key}\nendpoint={there}:{PORT}\nallowed_ip={there}/32\n\n"
    );
    control.set_read_timeout(Some(TIMEOUT))?;
    control.write_all(settings.as_bytes())?;
    let mut answer = String::new();
    BufReader::new(control).read_line(&mut answer)?;
    ensure!(answer == "errno=0\n", "wireguard-go answered {answer:?}");
    testbed.configure(
        &format!("{}.uapi", side.name()),
        &settings.replace(&key, "(not kept)"),
    )?;

    Ok(Running {
        side,
        process,
        port: None,
        helpers: Vec::new(),
        _session: None,
    })
}

/// It opens its port once it has noticed that the device is up.
pub(super) fn wait_until_open(testbed: &Testbed, end: &Running) -> Result<()> {
    poll("wireguard-go to open its port", || {
        end.process.check()?;
        let table = testbed.enter(end.side, || {
            std::fs::read_to_string("/proc/thread-self/net/udp")
        })?;
        Ok(table.contains(&format!(":{PORT:04X} ")).then_some(()))
    })
}
