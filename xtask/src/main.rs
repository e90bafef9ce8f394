//! Chores that need the checkout.

mod arch;
mod bench;
mod cluster;
mod cycles;
mod debian;
mod dependencies;
mod dist;
mod e2e;
mod guest;
mod images;
mod lint;
mod programs;
mod shell;
mod soak;
mod sysroot;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// Chores that need the checkout.
#[derive(Parser)]
#[command(bin_name = "cargo xtask", after_help = "Example:\n  cargo xtask bench")]
enum Task {
    Bench(bench::Bench),
    Images(images::Images),
    Cluster(cluster::Cluster),
    ClusterBench(cluster::ClusterBench),
    Guest(guest::Guest),
    Soak(soak::Soak),
    Dist(dist::Dist),
    Cycles(cycles::Cycles),
    /// Run rustfmt, the check for import cycles, clippy with warnings denied, cargo-deny, shellcheck and `helm lint`
    #[command(after_help = "Example:\n  cargo xtask lint")]
    Lint,
    /// Run the tests that need root or another program
    #[command(after_help = "Example:\n  cargo xtask e2e capture")]
    E2e {
        /// Arguments for the test binaries, such as part of a test's name
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Bench(bench) => bench.run(),
        Task::Images(images) => images.run(),
        Task::Cluster(cluster) => cluster.run(),
        Task::ClusterBench(bench) => bench.run(),
        Task::Guest(guest) => guest.run(),
        Task::Soak(soak) => soak.run(),
        Task::Dist(dist) => dist.run(),
        Task::Cycles(cycles) => cycles.run(),
        Task::Lint => lint::run(),
        Task::E2e { args } => e2e::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
