//! Whether a caller on this machine is calling directly, or may be relaying for somebody else.
//!
//! A relay connects from 127.0.0.1 just as `curl` does, and its own caller chooses every header.
//! What tells the two apart is that a relay has a second network socket, by which it is reached.
//! Linux shows that in `/proc`. Where nothing can be seen, a caller counts as a relay.

use std::collections::HashSet;
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use super::net::Peer;

/// The number by which `/proc` knows a socket.
type Inode = String;

/// Whether `peer`, which called our `port`, has no network socket but its connections to that port,
/// or is the server's supervisor. It blocks.
pub(super) fn is_direct(peer: Peer, port: u16) -> bool {
    let (callers, mut harmless) = match peer {
        Peer::Unix(process) => (Vec::from_iter(process), HashSet::new()),
        Peer::Ip(address) => match connection(&(table("tcp") + &table("tcp6")), address, port) {
            Some((own, siblings)) => (holders(&own), siblings),
            None => return false,
        },
    };
    if supervisor().is_some_and(|process| callers.contains(&process)) {
        return true;
    }
    harmless.extend(unreachable(&table("unix"), &table("netlink")));
    let has_no_other = |&process: &u32| {
        let all = sockets(process);
        // With none at all, it has gone or cannot be looked into.
        !all.is_empty() && all.is_subset(&harmless)
    };
    !callers.is_empty() && callers.iter().all(has_no_other)
}

/// The parent, if it reads the log through a pipe, and so has been told the token. Being the parent
/// is not enough: after `loadgen server & exec socat ...`, a relay is.
fn supervisor() -> Option<u32> {
    let (parent, log) = (parent_id(), fs::read_link("/proc/self/fd/2").ok()?);
    // A descriptor's link has the permissions with which it was opened.
    let is_readable =
        |path: &Path| fs::symlink_metadata(path).is_ok_and(|link| link.mode() & 0o400 != 0);
    let reads = descriptors(parent).any(|(path, file)| file == log && is_readable(&path));
    (reads && log.to_str()?.starts_with("pipe:")).then_some(parent)
}

/// The open connection from `source` to `port`, and all that go to the same address. The port alone
/// would not do for those, since a relay's caller can send from it.
fn connection(tcp: &str, source: SocketAddr, port: u16) -> Option<(Inode, HashSet<Inode>)> {
    let (sources, port) = (spellings(source), format!(":{port:04X}"));
    let open = rows(tcp).filter_map(|row| match row[..] {
        [_, from, to, _, _, _, _, _, _, inode, ..] if to.ends_with(&port) && inode != "0" => {
            Some((from, to, inode))
        }
        _ => None,
    });
    let open = Vec::from_iter(open);
    let &(_, server, own) = open
        .iter()
        .find(|(from, ..)| sources.iter().any(|it| it == from))?;
    let siblings = open.iter().filter(|(_, to, _)| *to == server);
    Some((
        own.to_owned(),
        siblings.map(|(.., inode)| (*inode).to_owned()).collect(),
    ))
}

/// The sockets by which no caller arrives: Unix ones without a name, and netlink's.
fn unreachable(unix: &str, netlink: &str) -> Vec<Inode> {
    let unnamed = rows(unix).filter(|row| row.len() == 7).map(|row| row[6]);
    let netlink = rows(netlink).filter_map(|row| row.get(9).copied());
    unnamed.chain(netlink).map(str::to_owned).collect()
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split_whitespace().collect())
}

/// `address` as the tables write it. An IPv6 socket can have an IPv4 address.
fn spellings(address: SocketAddr) -> Vec<String> {
    let spell = |octets: &[u8]| {
        let words = octets.as_chunks().0.iter();
        let ip = String::from_iter(words.map(|word| format!("{:08X}", u32::from_ne_bytes(*word))));
        format!("{ip}:{:04X}", address.port())
    };
    match address {
        SocketAddr::V4(v4) => vec![
            spell(&v4.ip().octets()),
            spell(&v4.ip().to_ipv6_mapped().octets()),
        ],
        SocketAddr::V6(v6) => vec![spell(&v6.ip().octets())],
    }
}

fn table(name: &str) -> String {
    let bytes = fs::read(format!("/proc/net/{name}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The processes, of those that we may look into, that have this socket open.
fn holders(inode: &Inode) -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    processes
        .filter(|&process| sockets(process).contains(inode))
        .collect()
}

fn sockets(process: u32) -> HashSet<Inode> {
    let inode = |(_, file): (_, PathBuf)| {
        Some(
            file.to_str()?
                .strip_prefix("socket:[")?
                .strip_suffix(']')?
                .to_owned(),
        )
    };
    descriptors(process).filter_map(inode).collect()
}

/// Each descriptor's link, and what it leads to.
fn descriptors(process: u32) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let entries = fs::read_dir(format!("/proc/{process}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    entries.filter_map(|entry| Some((entry.path(), fs::read_link(entry.path()).ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_from_our_port_number_is_not_one_to_us() {
        let address = |text: &str| text.parse().unwrap();
        let row = |from, to, inode| {
            let [from, to] = [from, to].map(|text| spellings(address(text)).remove(0));
            format!("0: {from} {to} 01 0:0 0:0 0 0 0 {inode} 1\n")
        };
        let tcp = [
            row("127.0.0.1:5000", "127.0.0.1:5432", 1),
            row("127.0.0.1:5000", "127.0.0.1:8080", 2),
            row("127.0.0.1:5001", "127.0.0.1:8080", 3),
            row("192.0.2.1:9000", "192.0.2.2:8080", 4),
            row("127.0.0.1:5002", "127.0.0.1:8080", 0),
        ]
        .concat();
        let expected = ("2".to_owned(), HashSet::from(["2", "3"].map(str::to_owned)));
        assert_eq!(
            connection(&tcp, address("127.0.0.1:5000"), 8080),
            Some(expected)
        );
        assert_eq!(connection(&tcp, address("127.0.0.1:5002"), 8080), None);
    }

    #[test]
    fn a_unix_socket_with_a_name_can_be_reached() {
        let unix = "0: 3 0 0 0001 03 7\n0: 3 0 0 0001 03 8 /run/relay.sock\n";
        assert_eq!(unreachable(unix, "0 0 1 0 0 0 0 2 0 9\n"), ["7", "9"]);
    }
}
