//! `meshbench agent`: what runs inside the pods. Each command answers on standard output.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use culvert_results::StartTime;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::api::text;
use super::bundle::Bundle;
use super::linkerd::{self, Callers};
use super::pods::{HTTP_PORT, SETUP_DIR};
use crate::environment::Environment;
use crate::http;
use crate::plane::tunnel::Step;
use crate::plane::tunnel_end::End;
use crate::plane::{HBONE_PORT, Tunnel};
use crate::process::{TIMEOUT, is_listening, log_tail, poll};
use crate::progress::print;
use crate::proof::{SMALL, exchange, is_readable};

#[derive(clap::Subcommand)]
pub(crate) enum Agent {
    /// Keeps a container alive.
    Idle,
    /// Gives a [`Description`] of the node.
    Describe {
        #[arg(long)]
        tunnels: bool,
    },
    /// Carries out the [`Setup`] on the first line of its input.
    Setup,
    /// Gives the number of requests that the pod's echo server has had.
    Count {
        /// A port that must be listening first.
        #[arg(long)]
        after: Option<u16>,
    },
    /// Gives the [`Callers`] that the pod's Linkerd proxy has had.
    LinkerdCallers,
    /// Has a body echoed, and gives a [`Probe`].
    Probe {
        entry: SocketAddr,
        #[arg(long)]
        after: Option<u16>,
        #[arg(long)]
        authorization: Option<String>,
    },
    /// Names the device that leads to this address, watches it until its input ends, and gives a [`Wire`].
    Tap { toward: IpAddr },
    /// Greets, reads any [`Bundle`] and the arguments of `loadgen load`, gives its clock, reads the time to start, and runs
    /// loadgen. The end of its input stops that.
    Load,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    pub(super) version: String,
    pub(super) debug_build: bool,
    pub(super) cpu: String,
    pub(super) mtu: u32,
    /// The kernel's error for each tunnel that it does not support.
    pub(super) no_wireguard: Option<String>,
    pub(super) no_ipsec: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) files: BTreeMap<String, String>,
    pub(super) steps: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Probe {
    Carried,
    Refused(String),
}

/// All that leaves the pod of what a tap saw, since a node's wire carries other people's traffic.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Wire {
    pub(super) bytes: usize,
    pub(super) readable: bool,
    #[serde(default)]
    pub(super) has_tunnel: bool,
}

impl Agent {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Idle => loop {
                thread::park();
            },
            Self::Describe { tunnels } => answer(&describe(tunnels)?),
            Self::Setup => set_up(serde_json::from_str(&line()?)?),
            Self::Count { after } => answer(&count(after)?),
            Self::LinkerdCallers => answer(&Callers::from_metrics(&get(
                linkerd::ADMIN_PORT,
                "/metrics",
            )?)),
            Self::Probe {
                entry,
                after,
                authorization,
            } => {
                wait_for(after)?;
                answer(&probe(entry, authorization.as_deref())?)
            }
            Self::Tap { toward } => answer(&tap(toward)?),
            Self::Load => load(),
        }
    }
}

fn answer(value: &impl Serialize) -> Result<()> {
    print(&(serde_json::to_string(value)? + "\n"));
    Ok(())
}

fn line() -> Result<String> {
    Ok(io::stdin()
        .lines()
        .next()
        .context("the input ended early")??)
}

fn wait_for(port: Option<u16>) -> Result<()> {
    let Some(port) = port else { return Ok(()) };
    let what = format!("a listener on port {port}");
    poll(
        &what,
        || Ok(is_listening(process::id(), port).then_some(())),
    )
}

/// Runs a network tool, and returns what it printed.
fn tool(program: &str, arguments: &str, input: &str) -> Result<String> {
    let (stdin, mut writer) = io::pipe()?;
    writer.write_all(input.as_bytes())?;
    drop(writer);
    let output = Command::new(program)
        .args(arguments.split(' '))
        .stdin(stdin)
        .output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The first thing that `ip` lists.
fn ip(arguments: &str) -> Result<Value> {
    let mut list: Value = serde_json::from_str(&tool("ip", &format!("-json {arguments}"), "")?)?;
    Ok(list.get_mut(0).context("`ip` listed nothing")?.take())
}

fn describe(tunnels: bool) -> Result<Description> {
    let [own, peer] = [1, 2].map(|host| End::new(Ipv4Addr::new(192, 0, 2, host)));
    // The first step is the one that needs the kernel's support.
    let refusal = |tunnel: Tunnel| -> Result<_> {
        let step = &tunnel.steps(&own, &peer, 0)?[0];
        let outcome = tunnels.then(|| tool(&step.program, &step.arguments, &step.input));
        Ok(outcome.and_then(Result::err).map(|error| error.to_string()))
    };
    let Environment {
        cpu, debug_build, ..
    } = Environment::observe(0);
    Ok(Description {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        debug_build,
        cpu,
        mtu: serde_json::from_value(ip("link show dev eth0")?["mtu"].take())?,
        no_wireguard: refusal(Tunnel::Wireguard)?,
        no_ipsec: refusal(Tunnel::Ipsec)?,
    })
}

fn set_up(Setup { files, steps }: Setup) -> Result<()> {
    for (name, text) in files {
        fs::write(Path::new(SETUP_DIR).join(name), text)?;
    }
    (steps.iter()).try_for_each(|step| tool(&step.program, &step.arguments, &step.input).map(drop))
}

/// A page of one of the pod's own servers.
fn get(port: u16, path: &str) -> Result<String> {
    let stream = http::Connection::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?)?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n");
    Ok(String::from_utf8_lossy(&http::call(&stream, &request)?).into_owned())
}

fn count(after: Option<u16>) -> Result<u64> {
    wait_for(after).and(wait_for(Some(HTTP_PORT)))?;
    let metrics = get(HTTP_PORT, "/debug/metrics")?;
    let count = metrics.lines().find_map(|line| {
        line.strip_prefix("fortio_echo_requests_total ")?
            .parse()
            .ok()
    });
    count.context("the server does not count its requests")
}

fn probe(entry: SocketAddr, authorization: Option<&str>) -> Result<Probe> {
    let (head, body) = (
        http::request_head(entry, authorization, SMALL),
        exchange::body(SMALL),
    );
    let stream = TcpStream::connect_timeout(&entry, TIMEOUT / 6);
    match stream.and_then(|stream| exchange::call(stream, head.as_bytes(), &body)) {
        Ok(Some(response)) if response.is_ok() => {
            ensure!(response.body == body, "the body came back changed");
            Ok(Probe::Carried)
        }
        other => exchange::refusal(other).map(Probe::Refused),
    }
}

fn tap(toward: IpAddr) -> Result<Wire> {
    const ETH_P_ALL: u16 = 3;
    let route = ip(&format!("route get {toward}"))?;
    let device = text(&route["dev"]);
    let index: u32 =
        serde_json::from_value(ip(&format!("link show dev {device}"))?["ifindex"].take())?;
    let mut socket = Socket::new(
        Domain::PACKET,
        Type::RAW,
        Some(Protocol::from(i32::from(ETH_P_ALL.to_be()))),
    )
    .context("cannot watch the wire")?;
    socket.attach_filter(&[
        // Load the frame's device, compare it, and keep all or nothing.
        SockFilter::new(0x20, 0, 0, 0xffff_f008),
        SockFilter::new(0x15, 0, 1, index),
        SockFilter::new(0x06, 0, 0, u32::MAX),
        SockFilter::new(0x06, 0, 0, 0),
    ])?;
    socket.set_recv_buffer_size(4 << 20)?;
    socket.set_read_timeout(Some(Duration::from_millis(20)))?;
    print(&format!("{device}\n"));

    let input = thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
    let (mut wire, mut frame) = (Wire::default(), vec![0; 1 << 17]);
    while !input.is_finished() {
        match socket.read(&mut frame) {
            Ok(length) => {
                wire.bytes += length;
                wire.readable |= is_readable(&frame[..length]);
                wire.has_tunnel |= is_to_a_tunnel(&frame[..length]);
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => bail!(error),
        }
    }
    Ok(wire)
}

/// Whether an Ethernet frame has a TCP segment for the HBONE port.
fn is_to_a_tunnel(frame: &[u8]) -> bool {
    const TCP: u8 = 6;
    let header = match frame.get(12..24) {
        Some(&[0x08, 0x00, first, .., TCP]) => 4 * usize::from(first & 15),
        Some(&[0x86, 0xdd, .., TCP, _, _, _]) => 40,
        _ => return false,
    };
    frame.get(14 + header + 2..14 + header + 4) == Some(&HBONE_PORT.to_be_bytes())
}

fn load() -> Result<()> {
    answer(&"ready")?;
    let (mut command, mut first) = (Command::new("loadgen"), line()?);
    let mut _files = None;
    if first.starts_with('{') {
        _files = Some(serde_json::from_str::<Bundle>(&first)?.unpack(&mut command)?);
        answer(&"unpacked")?;
        first = line()?;
    }
    let arguments: Vec<String> = serde_json::from_str(&first)?;
    answer(&SystemTime::UNIX_EPOCH.elapsed()?.as_nanos())?;
    let mut start = StartTime::default();
    start.timestamp += Duration::from_nanos(line()?.parse()?);
    command.args(["load", "-json", "-", "-start-at", &start.to_string()]);
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stderr(Stdio::piped());
    let loadgen = command.spawn().context("cannot run loadgen")?;
    let id = Pid::from_child(&loadgen);
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        kill_process(id, Signal::INT)
    });
    let output = loadgen.wait_with_output()?;
    // Status 3 is a missed threshold, which the result itself states.
    ensure!(
        matches!(output.status.code(), Some(0 | 3)),
        "loadgen ended with {}: {}",
        output.status,
        log_tail(&String::from_utf8_lossy(&output.stderr))
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tunnel_is_told_by_its_tcp_port_in_both_families() {
        let frame = |start: [u8; 3], (at, protocol): (usize, u8), tcp: usize, port: u16| {
            let mut frame = vec![0; 80];
            frame[12..15].copy_from_slice(&start);
            frame[at] = protocol;
            frame[tcp + 2..tcp + 4].copy_from_slice(&port.to_be_bytes());
            is_to_a_tunnel(&frame)
        };
        let (v4, v6, arp) = ([8, 0, 0x46], [0x86, 0xdd, 0x60], [8, 6, 0x46]);
        assert!(frame(v4, (23, 6), 38, 15008) && frame(v6, (20, 6), 54, 15008));
        assert!(!frame(v4, (23, 6), 38, 8080) && !frame(v4, (23, 17), 38, 15008));
        assert!(!frame(arp, (23, 6), 38, 15008) && !is_to_a_tunnel(&[0; 13]));
    }
}
