//! Runs studies that compare data planes, and writes the report.
//!
//! A [`study`] says what to measure, a [`place`] where, a [`plane`] through what, and a [`load`]
//! with what traffic. The [`runner`] puts them together, and a [`report`] shows the [`results`].

mod bench;
mod cli;
mod environment;
mod http;
mod load;
mod output;
mod place;
mod plane;
mod process;
mod progress;
mod proof;
mod report;
mod results;
mod runner;
mod study;
mod tools;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::bench::Bench;
use crate::cli::Command;
use crate::environment::{Environment, Ticks};
use crate::output::Output;
use crate::process::{interrupt, reaper};
use crate::progress::say;
use crate::results::Results;
use crate::tools::Tool;

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(arguments) => run(&arguments),
        Command::Reaper => reaper::serve(),
    };
    match (outcome, interrupt::check()) {
        (Ok(()), _) => ExitCode::SUCCESS,
        (Err(_), Err(interrupted)) => {
            say("Interrupted.");
            interrupted.exit_status().into()
        }
        (Err(error), Ok(())) => {
            say(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &cli::Run) -> Result<()> {
    let (study, tools) = (arguments.study()?, arguments.tools()?);
    tools.find(Tool::Culvert)?;
    tools.find(Tool::Loadgen)?;
    study.place.check()?;
    interrupt::listen()?;
    let bench = Bench::new(tools, Output::open(&arguments.out())?)?;
    if let Some(previous) = &bench.output.previous {
        say(&format!("Moved earlier results to {}", previous.display()));
    }

    let seed = arguments.seed.unwrap_or_else(rand::random);
    let mut results = Results::new(&study, Environment::observe(seed));
    let ticks = Ticks::now();
    let outcome = runner::run(&bench, &mut results);
    results.environment.other_work = ticks.and_then(|ticks| Ticks::now()?.other_work_since(ticks));
    results.stopped = outcome
        .as_ref()
        .err()
        .map(|error| match interrupt::check() {
            Ok(()) => format!("{error:#}"),
            Err(interrupted) => interrupted.to_string(),
        });

    // First, so that the figures are not lost if the files cannot be written.
    if !results.runs.is_empty() || outcome.is_ok() {
        let _ = write!(io::stdout(), "\n{}", report::text(&results));
    }
    let saved = (bench.output.save(output::SUMMARY, &report::json(&results)))
        .and_then(|_| bench.output.save(output::REPORT, &report::html(&results)));
    if let Ok(path) = &saved {
        let _ = writeln!(io::stdout(), "Report: {}", path.display());
    }
    outcome.and(saved)?;
    let faults = results.faults();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    ensure!(
        !results.runs.is_empty(),
        "nothing could be run; see the reasons above"
    );
    Ok(())
}
