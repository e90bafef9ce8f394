//! Looking at the network namespace and changing it, with iptables and `ip`.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fmt, fs, io, thread};

use anyhow::{Context, Result, bail};
use rustix::thread::{CapabilitySet, capabilities};

use super::flags::Capture;
use super::rules::{self, Family, InstalledRules, RETURN_MARK};

/// The routing table that delivers everything locally, and the priority of the rule that leads to
/// it. The number is the inbound port's, which nothing else is likely to have picked.
const TABLE: u16 = culvert_mesh::PLAINTEXT_PORT;

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub(super) enum Backend {
    Nft,
    Legacy,
}

/// One run of a program.
pub(super) struct Step {
    program: String,
    /// Split at spaces.
    arguments: String,
    input: String,
}

pub(super) fn check_privilege() -> Result<()> {
    let held = capabilities(None).context("cannot read this process's capabilities")?;
    if !held.effective.contains(CapabilitySet::NET_ADMIN) {
        bail!(
            "changing the firewall needs CAP_NET_ADMIN; run as user 0 with the capabilities \
             NET_ADMIN and NET_RAW, or see the rules with --print"
        );
    }
    Ok(())
}

/// False only for a kernel that was built or booted without IPv6.
pub(super) fn has(family: Family) -> bool {
    let socket = || socket2::Socket::new(socket2::Domain::IPV6, socket2::Type::STREAM, None);
    let unsupported = Some(rustix::io::Errno::AFNOSUPPORT.raw_os_error());
    family == Family::V4 || !socket().is_err_and(|error| error.raw_os_error() == unsupported)
}

pub(super) fn survey(family: Family, backend: Option<Backend>) -> Result<InstalledRules> {
    let mut found = InstalledRules::in_saved(&Step::iptables(family, backend, "save").run()?);
    let ours = format!(" {TABLE}");
    // Asking for one table is an error while that table does not exist.
    let routes = Step::ip(family, "route list table all").run()?;
    found.has_route = routes.contains(&format!("local default dev lo table{ours} "));
    let route_rules = Step::ip(family, "rule list").run()?;
    found.has_route_rule = route_rules
        .lines()
        .any(|rule| rule.contains(RETURN_MARK) && rule.trim_end().ends_with(&ours));
    let disabled = fs::read_to_string("/proc/sys/net/ipv6/conf/lo/disable_ipv6");
    found.refuses_routes = family == Family::V6 && disabled.is_ok_and(|value| value.trim() != "0");
    Ok(found)
}

/// What turns `found` into `capture`, or into nothing.
pub(super) fn steps(
    capture: Option<&Capture>,
    family: Family,
    backend: Option<Backend>,
    found: &InstalledRules,
) -> Vec<Step> {
    let wanted = capture.is_some();
    let verb = if wanted { "add" } else { "del" };
    let mut steps = Vec::new();
    if found.has_route != wanted && !found.refuses_routes {
        let route = format!("route {verb} local default dev lo table {TABLE}");
        steps.push(Step::ip(family, &route));
    }
    if found.has_route_rule != wanted {
        let rule = format!("rule {verb} priority {TABLE} fwmark {RETURN_MARK} lookup {TABLE}");
        steps.push(Step::ip(family, &rule));
    }
    let input = rules::restore_input(capture, family, found);
    if !input.is_empty() {
        steps.push(Step {
            arguments: "--wait 30 --noflush".to_owned(),
            input,
            ..Step::iptables(family, backend, "restore")
        });
    }
    if !wanted {
        steps.reverse();
    }
    steps
}

impl Step {
    fn iptables(family: Family, backend: Option<Backend>, action: &str) -> Self {
        let stem = match family {
            Family::V4 => "iptables",
            Family::V6 => "ip6tables",
        };
        let backend = match backend {
            None => "",
            Some(Backend::Nft) => "-nft",
            Some(Backend::Legacy) => "-legacy",
        };
        Self {
            program: format!("{stem}{backend}-{action}"),
            arguments: String::new(),
            input: String::new(),
        }
    }

    fn ip(family: Family, arguments: &str) -> Self {
        let flag = match family {
            Family::V4 => "-4",
            Family::V6 => "-6",
        };
        Self {
            program: "ip".to_owned(),
            arguments: format!("{flag} {arguments}"),
            input: String::new(),
        }
    }

    pub(super) fn check_program(&self) -> Result<()> {
        self.path().map(drop)
    }

    /// Returns what the program printed.
    pub(super) fn run(&self) -> Result<String> {
        let Self {
            program, arguments, ..
        } = self;
        let mut command = Command::new(self.path()?);
        command.args(arguments.split_whitespace());
        let (succeeded, output, errors) = converse(&mut command, &self.input)
            .with_context(|| format!("cannot run `{program}`"))?;
        if succeeded {
            return Ok(output);
        }
        let advice = match program.as_str() {
            "ip" => "",
            _ if errors.contains("xtables.lock") => "\nmake /run writable, or set XTABLES_LOCKFILE",
            _ if errors.contains("Permission denied") || errors.contains("not permitted") => {
                "\nrun as user 0 with the capabilities NET_ADMIN and NET_RAW"
            }
            _ if program.starts_with("ip6") => {
                "\nif the node's kernel has no IPv6 NAT and its pods no IPv6, give --ipv4-only"
            }
            _ => {
                "\nif the node's kernel lacks this kind of iptables, choose the other with --backend"
            }
        };
        let command = format!("{program} {arguments}");
        bail!("`{}` failed: {}{advice}", command.trim(), errors.trim())
    }

    /// An image's `PATH` often leaves out the folders where these programs live.
    fn path(&self) -> Result<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = env::split_paths(&path).filter(|folder| folder.is_absolute());
        let usual = ["/usr/sbin", "/sbin"].map(PathBuf::from);
        let mut candidates = folders.chain(usual).map(|dir| dir.join(&self.program));
        candidates.find(|path| path.is_file()).with_context(|| {
            let package = match self.program.as_str() {
                "ip" => "iproute2",
                _ => "iptables",
            };
            format!(
                "cannot find `{}` on PATH or in /usr/sbin; install {package}",
                self.program
            )
        })
    }
}

/// Whether the program succeeded, and its two outputs.
fn converse(command: &mut Command, input: &str) -> io::Result<(bool, String, String)> {
    let pipe = Stdio::piped;
    let mut child = command
        .stdin(pipe())
        .stdout(pipe())
        .stderr(pipe())
        .spawn()?;
    let stdin = child.stdin.take();
    let output = thread::scope(|scope| {
        // A program that stops reading says why itself.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        child.wait_with_output()
    })?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let succeeded = output.status.success();
    Ok((succeeded, text(&output.stdout), text(&output.stderr)))
}

/// As a shell would run it.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.program, self.arguments)?;
        match self.input.as_str() {
            "" => writeln!(f),
            input => writeln!(f, " <<'EOF'\n{input}EOF"),
        }
    }
}
