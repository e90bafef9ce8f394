//! The program: it parses the command line, and runs the command.

use std::process::ExitCode;

use crate::cli::{self, Command, Fatal, Invocation};
use crate::{VERSION, curl, grpcping, load, server, tools};

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    match cli::parse(std::env::args_os()).and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(fatal) => fatal.report(),
    }
}

fn run(invocation: Invocation) -> Result<(), Fatal> {
    let Invocation {
        command,
        flags,
        args,
    } = invocation;

    match command {
        Command::Load if !flags.load.curl => load::command(&flags, &args),
        Command::Load | Command::Curl => curl::command(flags, &args),
        Command::Grpcping => grpcping::command(flags, &args),
        Command::Server
        | Command::TcpEcho
        | Command::UdpEcho
        | Command::Redirect
        | Command::Proxies => server::run(command, &flags, &args),
        Command::Report => tools::report(&flags, &args),
        Command::Merge => tools::merge(&flags, &args),
        Command::Compare => tools::compare(&flags, &args),
        Command::Export => tools::export(&flags, &args),
        Command::Nc => tools::nc(&flags, &args),
        Command::Help => cli::print(&cli::help(args.first().map(String::as_str))?),
        Command::Version => cli::print(&format!("{VERSION}\n")),
    }
}
