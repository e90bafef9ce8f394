//! Two node proxies under a long mixed load, and what a connection costs when there are many.
//!
//! It runs the real binary against a scripted control plane, in network namespaces, and so needs root.

mod applications;
mod changes;
mod cost;
mod endurance;
mod faults;
mod fixture;
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod load;
mod upgrades;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};

/// Descriptors of this process that are not the ends of held connections.
const SPARE_DESCRIPTORS: usize = 2000;

/// Held connections all go from one address to one port, and an address has only so many ports.
const MOST_CONNECTIONS: usize = 20_000;

/// Soak two node proxies, and compare the cost of a connection at two scales
#[derive(Parser)]
#[command(
    bin_name = "cargo xtask soak",
    after_help = "Example:\n  cargo xtask soak --only endurance --minutes 5"
)]
struct Args {
    /// Run one of the two parts
    #[arg(long)]
    only: Option<Part>,
    /// The length of the mixed load. Flatness is judged from 20 minutes on
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=7 * 24 * 60))]
    minutes: u64,
    /// Connections to keep open [default: as many as the descriptor limit allows, up to 20,000]
    #[arg(long)]
    connections: Option<usize>,
    /// `cargo bench` passes it
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Cost,
    Endurance,
}

fn main() -> ExitCode {
    let args = Args::parse();
    // This process holds both ends of each.
    let descriptors = harness::usage::raise_descriptor_limit();
    let most = (descriptors.saturating_sub(SPARE_DESCRIPTORS) / 2).min(MOST_CONNECTIONS);
    let connections = args.connections.unwrap_or(most);
    if !(100..=most).contains(&connections) {
        eprintln!(
            "error: the soak needs at least 100 connections, and a limit of {descriptors} descriptors \
             allows {most}; see `ulimit -Hn` and --connections"
        );
        return ExitCode::FAILURE;
    }

    let mut held = true;
    if args.only != Some(Part::Endurance) {
        held &= cost::compare(connections);
    }
    if args.only != Some(Part::Cost) {
        held &= endurance::run(connections, Duration::from_secs(60 * args.minutes));
    }
    if held {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
