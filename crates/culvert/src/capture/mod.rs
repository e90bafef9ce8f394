//! `culvert capture`: the firewall rules that send a pod's traffic through its sidecar.

mod flags;
mod lists;
mod rules;
mod system;

use std::io::{self, Write};

use anyhow::{Result, bail};
use clap::Subcommand;

use self::flags::{Capture, DNS_PORT};
use self::rules::Family;
use self::system::{Backend, Step};

const EXAMPLE: &str = "\
Example:
  culvert capture install --proxy-uid 1337 --exclude-outbound-ports 5432 --print
  culvert capture remove";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Redirect this network namespace's TCP traffic to the proxy, replacing any earlier rules
    #[command(after_help = "\
A LIST is separated by commas, and ports may be ranges like 8000-8100. An --include list may also
be `*` or `none`. An exclusion outranks an inclusion.

Example:
  culvert capture install --proxy-uid 1337 --dns --exclude-outbound-cidrs 10.20.0.0/16")]
    Install {
        #[command(flatten)]
        capture: Box<Capture>,
        #[command(flatten)]
        method: Method,
    },
    /// Remove the rules that `install` made, and no others
    #[command(after_help = "Example:\n  culvert capture remove")]
    Remove(Method),
}

#[derive(clap::Args)]
struct Method {
    /// Print the commands as a shell script, and change nothing
    #[arg(long)]
    print: bool,
    /// Leave IPv6 as it is, so that IPv6 callers meet no policy
    #[arg(long)]
    ipv4_only: bool,
    /// Which iptables to use [default: the one that `iptables-restore` is]
    #[arg(long, value_name = "KIND")]
    backend: Option<Backend>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (capture, method) = match args.command {
        Command::Install { capture, method } => (Some(*capture), method),
        Command::Remove(method) => (None, method),
    };
    if let Some(capture) = &capture
        && capture.dns
        && lists::all(&capture.exclude_outbound_ports).any(|ports| ports.contains(DNS_PORT))
    {
        bail!(
            "--dns captures port 53, which --exclude-outbound-ports leaves out; drop one of them"
        );
    }
    let families = match method.ipv4_only {
        true => &[Family::V4][..],
        false => &[Family::V4, Family::V6],
    };
    let report = match method.print {
        true => script(capture.as_ref(), families, method.backend),
        false => apply(capture.as_ref(), families, method.backend)?,
    };
    // A closed pipe is the reader's choice.
    let _ = io::stdout().write_all(report.as_bytes());
    Ok(())
}

/// What [`apply`] runs in a namespace that has no rules, or for a removal one that has them all.
fn script(capture: Option<&Capture>, families: &[Family], backend: Option<Backend>) -> String {
    let found = match capture {
        Some(_) => rules::InstalledRules::default(),
        None => rules::InstalledRules::everything(),
    };
    let steps = families
        .iter()
        .flat_map(|&family| system::steps(capture, family, backend, &found));
    steps.map(|step| step.to_string()).collect()
}

/// Installs `capture`, or without one removes what there is.
fn apply(
    capture: Option<&Capture>,
    families: &[Family],
    backend: Option<Backend>,
) -> Result<String> {
    system::check_privilege()?;
    // Both families are looked at before either is changed, so that a missing program or a
    // conflict leaves everything as it was.
    let (mut steps, mut names) = (Vec::new(), Vec::new());
    for &family in families.iter().filter(|family| system::has(**family)) {
        let found = system::survey(family, backend)?;
        if found.has_istio && capture.is_some() {
            bail!(
                "Istio already captures this pod's traffic; label the pod \
                 istio.io/dataplane-mode=none and sidecar.istio.io/inject=false"
            );
        }
        steps.extend(system::steps(capture, family, backend, &found));
        names.push(family.name());
    }
    steps.iter().try_for_each(Step::check_program)?;
    steps.iter().try_for_each(|step| step.run().map(drop))?;
    let names = names.join(" and ");
    Ok(match capture {
        Some(_) => format!("installed the capture rules for {names}\n"),
        None if steps.is_empty() => format!("there are no capture rules for {names}\n"),
        None => format!("removed the capture rules for {names}\n"),
    })
}
