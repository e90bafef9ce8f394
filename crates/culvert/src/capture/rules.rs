//! The rules, as input for `iptables-restore --noflush`.
//!
//! They live in chains of our own, which such a restore empties and refills in one step per table.
//! Only the jumps to those chains sit among other people's rules.

use std::fmt::Write;

use culvert_mesh::{HBONE_PORT, OUTBOUND_PORT, PLAINTEXT_PORT};
use ipnet::IpNet;

use super::flags::{Capture, DNS_PORT, Proxy};
use super::lists::{self, Cidr};

/// Marks connections from the proxy to the application, whose replies must go back to the proxy
/// even when they are addressed to the caller whose address it borrowed.
pub(super) const RETURN_MARK: &str = "0x111/0xfff";

const DNS_PROXY_PORT: u16 = 15053;

/// The table and built-in chain of each of our chains, which is named after the latter.
/// `nat` is last, so that nothing is redirected before what it relies on is in place.
const HOOKS: [Hook; 5] = [
    ("raw", "PREROUTING"),
    ("raw", "OUTPUT"),
    ("mangle", "OUTPUT"),
    ("nat", "PREROUTING"),
    ("nat", "OUTPUT"),
];

type Hook = (&'static str, &'static str);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    V4,
    V6,
}

impl Family {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }

    fn of(self, cidrs: impl IntoIterator<Item = Cidr>) -> impl Iterator<Item = IpNet> {
        let blocks = cidrs.into_iter().map(|Cidr(block)| block);
        blocks.filter(move |block| block.addr().is_ipv4() == (self == Self::V4))
    }
}

/// What a namespace already has, in one family.
#[derive(Debug, Default)]
pub(super) struct InstalledRules {
    chains: Vec<Hook>,
    /// Once for each jump.
    jumps: Vec<Hook>,
    pub(super) has_istio: bool,
    pub(super) has_route: bool,
    pub(super) has_route_rule: bool,
    /// IPv6 can be turned off for a namespace, which then refuses routes.
    pub(super) refuses_routes: bool,
}

impl InstalledRules {
    /// Reads the output of `iptables-save`.
    pub(super) fn in_saved(saved: &str) -> Self {
        let (mut found, mut current) = (Self::default(), "");
        for line in saved.lines() {
            current = line.strip_prefix('*').unwrap_or(current);
            found.has_istio |= current == "nat" && line.starts_with(":ISTIO_OUTPUT ");
            for hook @ (_, chain) in HOOKS.into_iter().filter(|(table, _)| *table == current) {
                if line.starts_with(&format!(":CULVERT_{chain} ")) {
                    found.chains.push(hook);
                } else if line.trim_end() == format!("-A {chain} -j CULVERT_{chain}") {
                    found.jumps.push(hook);
                }
            }
        }
        found
    }

    /// What the fullest installation leaves.
    pub(super) fn everything() -> Self {
        Self {
            chains: HOOKS.into(),
            jumps: HOOKS.into(),
            has_route: true,
            has_route_rule: true,
            ..Self::default()
        }
    }
}

/// The input that turns `found` into `capture`, or into no rules. Empty if there is nothing to do.
pub(super) fn restore_input(
    capture: Option<&Capture>,
    family: Family,
    found: &InstalledRules,
) -> String {
    let mut tables: Vec<_> = HOOKS.chunk_by(|a, b| a.0 == b.0).collect();
    if capture.is_none() {
        tables.reverse();
    }
    let mut input = String::new();
    for hooks in tables {
        let (mut declarations, mut edits) = (String::new(), Vec::new());
        for hook @ (_, chain) in hooks {
            let rules = capture.map_or_else(Vec::new, |capture| capture.rules(*hook, family));
            if rules.is_empty() && !found.chains.contains(hook) {
                continue;
            }
            let _ = writeln!(declarations, ":CULVERT_{chain} - [0:0]");
            let jumps = found.jumps.iter().filter(|jump| *jump == hook);
            edits.extend(jumps.map(|_| format!("-D {chain} -j CULVERT_{chain}")));
            edits.extend(
                rules
                    .iter()
                    .map(|rule| format!("-A CULVERT_{chain} {rule}")),
            );
            // First, so that no ACCEPT of somebody else's lets a caller past the proxy.
            edits.push(match rules.is_empty() {
                true => format!("-X CULVERT_{chain}"),
                false => format!("-I {chain} 1 -j CULVERT_{chain}"),
            });
        }
        if !edits.is_empty() {
            let (table, edits) = (hooks[0].0, edits.join("\n"));
            let _ = writeln!(input, "*{table}\n{declarations}{edits}\nCOMMIT");
        }
    }
    input
}

impl Capture {
    fn rules(&self, hook: Hook, family: Family) -> Vec<String> {
        match hook {
            ("nat", "PREROUTING") => self.inbound(family),
            ("nat", _) => self.outbound(family),
            ("mangle", _) => self.return_path(),
            (_, chain) if self.dns => self.dns_zone(chain == "OUTPUT", family),
            _ => Vec::new(),
        }
    }

    /// What is not captured RETURNs, and so still meets other people's rules.
    fn inbound(&self, family: Family) -> Vec<String> {
        let mut rules = vec![format!("-p tcp --dport {HBONE_PORT} -j RETURN")];
        let ports = self.status_ports.0.iter().copied();
        let ports = ports.chain(lists::all(&self.exclude_inbound_ports));
        rules.extend(ports.map(|ports| format!("-p tcp --dport {ports} -j RETURN")));
        let callers = family.of(lists::all(&self.exclude_inbound_cidrs));
        rules.extend(callers.map(|block| format!("-s {block} -j RETURN")));

        let redirect = format!("-j REDIRECT --to-ports {PLAINTEXT_PORT}");
        let selections = &self.include_inbound_ports;
        match lists::included(selections).filter(|_| !selections.is_empty()) {
            None => rules.push(format!("-p tcp {redirect}")),
            Some(ports) => rules
                .extend((ports.iter()).map(|ports| format!("-p tcp --dport {ports} {redirect}"))),
        }
        // A caller that reached the outbound listener would be sent on under the pod's identity.
        rules.insert(0, format!("-p tcp --dport {OUTBOUND_PORT} {redirect}"));
        rules
    }

    fn outbound(&self, family: Family) -> Vec<String> {
        // Loopback, and the pod's own addresses.
        let mut rules = vec!["-o lo -j RETURN".to_owned()];
        rules.extend(self.proxy.matches().map(|own| format!("{own} -j RETURN")));
        let ports = lists::all(&self.exclude_outbound_ports);
        rules.extend(ports.map(|ports| format!("-p tcp --dport {ports} -j RETURN")));
        let blocks = family.of(lists::all(&self.exclude_outbound_cidrs));
        rules.extend(blocks.map(|block| format!("-d {block} -j RETURN")));
        if self.dns {
            rules.extend(["udp", "tcp"].map(|protocol| {
                format!("-p {protocol} --dport {DNS_PORT} -j REDIRECT --to-ports {DNS_PROXY_PORT}")
            }));
        }

        let redirect = format!("-j REDIRECT --to-ports {OUTBOUND_PORT}");
        let (ports, cidrs) = (&self.include_outbound_ports, &self.include_outbound_cidrs);
        let is_narrowed = !ports.is_empty() || !cidrs.is_empty();
        match (lists::included(ports), lists::included(cidrs)) {
            (Some(ports), Some(cidrs)) if is_narrowed => {
                let ports = ports.iter().map(|ports| format!("-p tcp --dport {ports}"));
                let blocks = family.of(cidrs).map(|block| format!("-d {block} -p tcp"));
                rules.extend(ports.chain(blocks).map(|test| format!("{test} {redirect}")));
            }
            _ => rules.push(format!("-p tcp {redirect}")),
        }
        rules
    }

    fn return_path(&self) -> Vec<String> {
        let opens = self
            .proxy
            .matches()
            .map(|own| format!("-o lo -p tcp --syn {own} -j CONNMARK --set-xmark {RETURN_MARK}"));
        let replies = format!(
            "! -o lo -m connmark --mark {RETURN_MARK} -j CONNMARK --restore-mark --mask 0xfff"
        );
        opens.chain([replies]).collect()
    }

    /// Tracks the proxy's queries apart from the application's. Otherwise one that happens to leave
    /// from a port that the application has just used is taken for its query, and redirected.
    fn dns_zone(&self, is_query: bool, family: Family) -> Vec<String> {
        let side = if is_query { "-d" } else { "-s" };
        let excluded = family.of(lists::all(&self.exclude_outbound_cidrs));
        let mut rules: Vec<_> = excluded
            .map(|block| format!("{side} {block} -j RETURN"))
            .collect();
        match is_query {
            true => rules.extend(
                (self.proxy.matches())
                    .map(|own| format!("! -o lo -p udp --dport {DNS_PORT} {own} -j CT --zone 1")),
            ),
            false => rules.push(format!("! -i lo -p udp --sport {DNS_PORT} -j CT --zone 1")),
        }
        rules
    }
}

impl Proxy {
    /// Any one of these finds a packet of the proxy's.
    fn matches(&self) -> impl Iterator<Item = String> {
        let matches = [
            self.uid.map(|uid| format!("-m owner --uid-owner {uid}")),
            self.gid.map(|gid| format!("-m owner --gid-owner {gid}")),
            self.mark.map(|mark| format!("-m mark --mark {mark:#x}")),
        ];
        matches.into_iter().flatten()
    }
}
