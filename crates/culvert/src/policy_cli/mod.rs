//! `culvert policy`: tools that work on policy files, and one that asks a running proxy.

mod batch;
mod check;
mod configured;
mod explain;
mod generate;
mod mesh_args;
mod single;
mod stdio;
mod validate;

use std::process::ExitCode;

use clap::Subcommand;
use culvert_yaml::Diagnostics;

use self::stdio::note;

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLE: &str = "\
Example:
  culvert policy validate policies/
  culvert policy check --policies policies/ --namespace foo --port 8080 --path /admin";

#[derive(Subcommand)]
enum Command {
    /// Say what the policies decide for a request, or for a file of them
    Check(Box<check::Args>),
    /// Say what a running proxy decides for a request, and why
    Explain(Box<explain::Args>),
    /// Report every error in policy files, and warn of common traps
    Validate(validate::Args),
    /// Write large policies and a token, for benchmarks
    Generate(generate::Args),
}

pub(crate) fn run(args: Args) -> ExitCode {
    let (outcome, failure) = match args.command {
        // A test that could not run must not look like a test that failed.
        Command::Check(args) => (check::run(&args), ExitCode::from(2)),
        Command::Explain(args) => (explain::run(&args), ExitCode::from(2)),
        Command::Validate(args) => (validate::run(&args), ExitCode::FAILURE),
        Command::Generate(args) => (generate::run(&args), ExitCode::FAILURE),
    };
    outcome.unwrap_or_else(|error| {
        match error.downcast_ref::<Diagnostics>() {
            Some(diagnostics) => note(diagnostics),
            None => note(format_args!("error: {error:#}")),
        }
        failure
    })
}
