//! Runs studies that compare data planes, and writes the report.
//!
//! A [`study`] says what to measure, a [`place`] where, a [`plane`] through what, and a [`load`]
//! with what traffic. The [`runner`] puts them together, and a [`report`] shows the [`results`].

mod bench;
mod cli;
mod cluster;
mod command_line;
mod doctor;
mod environment;
mod gate;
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
mod state;
mod study;
mod tools;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use culvert_yaml::Diagnostics;

use crate::bench::Bench;
use crate::cli::Command;
use crate::cluster::{Cluster, Kubectl};
use crate::environment::Environment;
use crate::gate::Missed;
use crate::output::Output;
use crate::place::Machine;
use crate::process::machine::CpuSnapshot;
use crate::process::{interrupt, reaper};
use crate::progress::{print, say};
use crate::results::Results;
use crate::runner::Backend;
use crate::state::State;
use crate::study::Source;
use crate::tools::Tool;

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(arguments) => run(&arguments),
        Command::Report { dirs, out } => match (&dirs[..], out) {
            ([dir], None) => rebuild(dir),
            (dirs, out) => join(dirs, out.as_deref()),
        },
        Command::Load(load) => load.run(),
        Command::Cleanup { context, run, all } => Kubectl::new(&context)
            .and_then(|kubectl| cluster::clean_up(&kubectl, run.as_deref(), all))
            .map(|text| print(&text)),
        Command::Agent(agent) => agent.run(),
        Command::Doctor(programs) => {
            (programs.tools().and_then(|tools| doctor::examine(&tools))).map(|text| print(&text))
        }
        Command::Reaper => reaper::serve(),
    };
    match (outcome, interrupt::check()) {
        (Ok(()), _) => ExitCode::SUCCESS,
        (Err(_), Err(interrupted)) => {
            say("Interrupted.");
            interrupted.exit_status().into()
        }
        (Err(error), Ok(())) if error.is::<Missed>() => {
            say(&error.to_string());
            Missed::EXIT_STATUS.into()
        }
        (Err(error), Ok(())) => {
            say(&match error.downcast_ref::<Diagnostics>() {
                Some(mistakes) => mistakes.to_string(),
                None => format!("error: {error:#}"),
            });
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &cli::Run) -> Result<()> {
    let tools = arguments.programs.tools()?;
    // A mistake in the study is reported before any cluster is asked.
    arguments
        .plan(&tools, Some(cluster::ClusterInfo::default()))?
        .study()?;
    let mut plan = arguments.plan(&tools, arguments.cluster.cluster_info()?)?;
    let mut study = plan.study()?;
    study.check_links()?;
    arguments.gate.check(&study)?;
    match &plan.cluster {
        Some(_) if plan.source == Source::Efficiency => bail!(
            "`efficiency` holds Culvert to its targets on one machine; in a cluster, run `encryption`"
        ),
        Some(cluster_info) if arguments.cluster.common.dry_run => {
            return cluster::dry_run(&arguments.cluster, cluster_info, &study)
                .map(|text| print(&text));
        }
        Some(_) => {}
        None => {
            study.place.check().and(tools.find_all(&Tool::ESSENTIAL))?;
            study.check_inputs(&tools)?;
        }
    }
    interrupt::listen()?;
    let open = if arguments.resume {
        Output::reopen
    } else {
        Output::open
    };
    let bench = Bench::new(tools, open(&arguments.out(&study))?)?;
    let output = &bench.output;
    if let Some(previous) = &output.previous {
        say(&format!("Moved earlier results to {}", previous.display()));
    }

    let earlier = arguments.resume.then(|| State::read(output)).transpose()?;
    if let Some(state) = &earlier {
        plan.revision = state.plan.revision;
        study = plan.study()?;
    }

    let backend: Box<dyn Backend> = match &plan.cluster {
        Some(cluster_info) => Box::new(Cluster::open(
            &bench,
            &arguments.cluster,
            cluster_info,
            &study,
        )?),
        None => Box::new(Machine::new(&bench, &study)),
    };
    let mut environment = Environment::observe(arguments.seed.unwrap_or_else(rand::random));
    backend.describe(&study, &mut environment)?;
    let mut results = if let Some(state) = earlier {
        state.check_resumable(&plan, &study, &environment)?;
        let mut results = state.into_results(&study, output)?;
        results.environment.programs = environment.programs;
        results.environment.command = environment.command;
        say(&format!("Resuming after {} runs", results.runs.len()));
        results
    } else {
        Results::new(&study, environment)
    };

    // This is what stays in the folder if meshbench is killed.
    results.stopped = Some("it was killed before its last run".to_owned());
    let (cpu_snapshot, earlier_runs) = (CpuSnapshot::now(), results.runs.len());
    let outcome = runner::run(&*backend, output, &mut results, |results| {
        State::save(output, &plan, results)
    });
    if results.runs.len() > earlier_runs && plan.cluster.is_none() {
        let share = cpu_snapshot
            .and_then(|cpu_snapshot| CpuSnapshot::now()?.other_work_since(cpu_snapshot));
        let worst = &mut results.environment.other_work;
        *worst = share.into_iter().chain(*worst).reduce(f64::max);
    }
    results.stopped = outcome
        .as_ref()
        .err()
        .map(|error| match interrupt::check() {
            Ok(()) => format!("{error:#}"),
            Err(interrupted) => interrupted.to_string(),
        });

    let saved = State::save(output, &plan, &results);
    let published = publish(output, &results);
    outcome.and(saved).and(published)?;
    let faults = results.faults();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    ensure!(
        !results.runs.is_empty(),
        "nothing could be run; see the reasons above"
    );
    Ok(arguments.gate.judge(&results)?)
}

fn rebuild(dir: &Path) -> Result<()> {
    let output = Output::reopen(dir)?;
    let state = State::read(&output)?;
    let study = state.plan.study()?;
    publish(&output, &state.into_results(&study, &output)?)
}

fn join(dirs: &[PathBuf], out: Option<&Path>) -> Result<()> {
    let Some(out) = out else {
        bail!("give --out, the folder for the joined report");
    };
    let (mut saved, mut studies) = (Vec::new(), Vec::new());
    for dir in dirs {
        let output = Output::reopen(dir)?;
        let state = State::read(&output)?;
        studies.push(state.plan.study()?);
        saved.push((output, state));
    }
    let (mut joined, mut _locks) = (report::Joined(Vec::new()), Vec::new());
    for ((dir, study), (output, state)) in dirs.iter().zip(&studies).zip(saved) {
        joined
            .0
            .push((short_name(dir, dirs), state.into_results(study, &output)?));
        // While they are held, --out cannot be one of them.
        _locks.push(output);
    }
    let output = Output::open(out)?;
    print(&format!("\n{}", joined.text()));
    output.save(output::MARKDOWN, &joined.markdown())?;
    let page = output.save(output::REPORT, &joined.html())?;
    print(&format!("Report: {}\n", page.display()));
    Ok(())
}

/// As few of the last names of `dir` as tell it from the others of `all`.
fn short_name(dir: &Path, all: &[PathBuf]) -> String {
    let names = Vec::from_iter(dir.components());
    let mut ends = (0..names.len())
        .rev()
        .map(|start| PathBuf::from_iter(&names[start..]));
    let clear = ends.find(|end| all.iter().filter(|it| it.ends_with(end)).count() == 1);
    clear.as_deref().unwrap_or(dir).display().to_string()
}

/// Prints first, so that the figures are not lost if the files cannot be written.
fn publish(output: &Output, results: &Results) -> Result<()> {
    if !results.runs.is_empty() || results.stopped.is_none() {
        print(&format!("\n{}", report::text(results)));
    }
    if let Some(text) = &results.study.file {
        output.save(output::STUDY, text)?;
    }
    output.save(output::SUMMARY, &report::json(results))?;
    output.save(output::CSV, &report::csv(results))?;
    output.save(output::MARKDOWN, &report::markdown(results))?;
    let page = output.save(output::REPORT, &report::html(results))?;
    print(&format!("Report: {}\n", page.display()));
    Ok(())
}
