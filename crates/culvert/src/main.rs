//! An HBONE mTLS proxy that enforces Istio's security policies.

mod admin;
mod ca;
mod capture;
mod config;
mod controller_cli;
mod dump;
mod duration;
mod explain;
mod heap;
mod log;
mod metrics;
mod own_pod;
mod policy_cli;
mod process;
mod proxy_cli;
mod readiness;
mod upgrade;
mod zds;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use culvert_sys::WipingAllocator;

#[global_allocator]
static ALLOCATOR: WipingAllocator = WipingAllocator::SYSTEM;

/// An HBONE mTLS proxy that enforces Istio's security policies.
#[derive(Parser)]
#[command(name = "culvert", version, after_help = EXAMPLE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLE: &str = "\
Example:
  culvert ca init --ca-dir ca
  culvert ca issue --ca-dir ca --identity spiffe://cluster.local/ns/default/sa/web --out certs
  culvert proxy --config culvert.yaml --cert-dir certs";

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Proxy(proxy_cli::Args),
    /// Check, validate and generate Istio security policies
    Policy(policy_cli::Args),
    /// Install or remove the rules that send a pod's traffic through its sidecar
    Capture(capture::Args),
    /// Let each waypoint read the namespaces that it serves; the chart runs this
    Controller(controller_cli::Args),
    /// Make certificates for development and tests
    Ca(ca::Args),
    /// Print the version
    #[command(after_help = "Example:\n  culvert version")]
    Version,
}

/// With none, ztunnel runs its proxy, and so does a container's entry point or a link of that name.
/// Anywhere else, somebody wants help, and a second proxy would take the node's pods.
fn arguments() -> Vec<OsString> {
    let mut all = Vec::from_iter(std::env::args_os());
    if let [program] = &all[..]
        && (std::process::id() == 1 || Path::new(program).ends_with("ztunnel"))
    {
        all.push("proxy".into());
    }
    all
}

fn main() -> ExitCode {
    // Keeps memory, and so keys, out of a core dump. It fails only where there is no /proc.
    let _ = std::fs::write("/proc/self/coredump_filter", "0");
    let outcome = match Cli::parse_from(arguments()).command {
        Command::Proxy(args) => proxy_cli::run(args).map(|()| ExitCode::SUCCESS),
        Command::Policy(args) => Ok(policy_cli::run(args)),
        Command::Capture(args) => capture::run(args).map(|()| ExitCode::SUCCESS),
        Command::Controller(args) => controller_cli::run(args).map(|()| ExitCode::SUCCESS),
        Command::Ca(args) => ca::run(args).map(|()| ExitCode::SUCCESS),
        Command::Version => {
            let build = if culvert_identity::IS_FIPS {
                " (FIPS)"
            } else {
                ""
            };
            // A closed pipe is the reader's choice.
            let _ = writeln!(io::stdout(), "culvert {}{build}", env!("CARGO_PKG_VERSION"));
            Ok(ExitCode::SUCCESS)
        }
    };
    outcome.unwrap_or_else(|error| {
        // Diagnostics with a snippet bring their own label.
        let message = format!("{error:#}");
        let _ = writeln!(
            io::stderr(),
            "error: {}",
            message.trim_start_matches("error: ")
        );
        ExitCode::FAILURE
    })
}
