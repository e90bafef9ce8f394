//! The commands that work on result files (`report`, `merge`, `compare` and `export`), and `nc`.

mod files;
mod flags;
mod formats;
mod nc;

use std::path::PathBuf;

use culvert_results::compare::{Comparison, Gate, Limits, Side, TooClose};
use culvert_results::page::{Html, Page, Tone};
use culvert_results::{RunResult, format, merge, report};

pub(crate) use self::files::result_files;
use self::files::{BadFile, Inputs, Output};
pub(crate) use self::flags::ToolFlags;
pub(crate) use self::formats::Format;
pub(crate) use self::nc::nc;
use crate::cli::{self, Command, Fatal, Flags};
use crate::server;

/// With files or `-html`, writes a report. With neither, serves the data directory as Fortio does.
pub(crate) fn report(flags: &Flags, args: &[String]) -> Result<(), Fatal> {
    match (args, Format::requested(flags).next()) {
        ([], None) => server::run(Command::Report, flags, args),
        (_, None) => Err(Fatal::usage(
            "say where the report goes, as in -html report.html",
        )),
        ([], Some(_)) => export(flags, std::slice::from_ref(&flags.output.data_dir)),
        _ => export(flags, args),
    }
}

pub(crate) fn export(flags: &Flags, args: &[String]) -> Result<(), Fatal> {
    if Format::requested(flags).next().is_none() {
        return Err(Fatal::usage(
            "say what to write, with -csv, -timeline-csv, -hdr-log or -html",
        ));
    }
    let Inputs {
        paths,
        results,
        left_out,
    } = Inputs::read(args, BadFile::LeaveOut)?;
    for (format, flag, _) in Format::requested(flags)
        .filter(|(format, ..)| !matches!(format, Format::Html | Format::Csv | Format::EndpointsCsv))
    {
        if let Some((path, _)) = paths
            .iter()
            .zip(&results)
            .find(|(_, result)| result.timeline.is_empty())
        {
            let problem = format!(
                "{}: no timeline for {flag}, as in all of Fortio's files; use -csv",
                path.display()
            );
            return Err(Fatal::new(1, problem));
        }
        if format != Format::TimelineCsv && results.len() > 1 {
            return Err(Fatal::usage(format!(
                "{flag} takes one result; to join several, use `merge` with {flag}"
            )));
        }
    }
    if !flags.tools.endpoints_csv.is_empty() && results.iter().all(|it| it.endpoints.is_empty()) {
        let problem =
            "no result has endpoints for -endpoints-csv, as a run of -targets has; use -csv";
        return Err(Fatal::new(1, problem));
    }
    let outputs = Format::requested(flags).map(|(format, flag, path)| match format {
        Format::Html => (flag, path, report::html_without(&results, &left_out)),
        _ => (flag, path, format.render(&results)),
    });
    files::write(&Vec::from_iter(outputs), &paths)
}

pub(crate) fn merge(flags: &Flags, args: &[String]) -> Result<(), Fatal> {
    let Inputs { paths, results, .. } = Inputs::read(args, BadFile::Refuse)?;
    let percentiles = match &*flags.output.percentiles {
        cli::DEFAULT_PERCENTILES => Vec::new(),
        _ => flags.output.percentile_list()?,
    };
    let merged = merge::merge(&results, &flags.output.labels, &percentiles).map_err(|error| {
        Fatal::new(
            1,
            format!("cannot merge {}: {error}", paths[error.index].display()),
        )
    })?;
    if !merge::overlap(&results.iter().collect::<Vec<_>>()) {
        log!(
            Warning,
            "The runs were not all going at once, by their own clocks; the rate is over the time that any was"
        );
    }
    if let count @ 1.. = merged.endpoints.len()
        && results.iter().any(|part| part.endpoints.len() != count)
    {
        log!(
            Warning,
            "The runs called {count} different endpoints; the result and its report have a row for each"
        );
    }
    if results.iter().any(|part| part.checks != results[0].checks) {
        log!(
            Warning,
            "The runs had different checks; the result lists those that any of them had"
        );
    }
    let whole = std::slice::from_ref(&merged);
    let outputs =
        Format::requested(flags).map(|(format, flag, path)| (flag, path, format.render(whole)));
    let mut outputs: Vec<Output> = outputs.collect();
    match &*flags.output.json {
        "" if outputs.is_empty() => outputs.push(("-json", "-", merged.to_json())),
        "" => {}
        path => outputs.push(("-json", path, merged.to_json())),
    }
    files::write(&outputs, &paths)?;
    log!(
        Info,
        "Merged {} runs: {} calls, {} of them failed",
        results.len(),
        format::count(merged.calls()),
        format::count(merged.errors())
    );
    Ok(())
}

pub(crate) fn compare(flags: &Flags, args: &[String]) -> Result<(), Fatal> {
    if args.len() < 2 {
        return Err(Fatal::usage(
            "give a baseline and at least one result to compare with it",
        ));
    }
    let gate = Limits::join(&flags.tools.max_regression).map(|limits| Gate {
        limits,
        may_differ: flags.tools.allow_different.clone(),
        too_close: flags.tools.too_close,
    });
    let tools = &flags.tools;
    let for_a_gate = [
        ("-allow-different", !tools.allow_different.is_empty()),
        ("-too-close", tools.too_close != TooClose::default()),
        ("-junit", !tools.junit.is_empty()),
    ];
    if let Some((flag, _)) = for_a_gate.iter().find(|it| it.1 && gate.is_none()) {
        return Err(Fatal::flag(format!("{flag} needs -max-regression")));
    }
    let (mut sides, mut paths) = (Vec::new(), Vec::<PathBuf>::new());
    for arg in args {
        let inputs = Inputs::read(std::slice::from_ref(arg), BadFile::Refuse)?;
        paths.extend(inputs.paths);
        sides.push(Side {
            name: arg.clone(),
            runs: inputs.results,
        });
    }
    let comparison = Comparison::new(&sides, gate.as_ref());
    let failure = comparison.failure();

    let results: Vec<RunResult> = sides.into_iter().flat_map(|side| side.runs).collect();
    let mut outputs = Vec::new();
    for (format, flag, path) in Format::requested(flags) {
        outputs.push(match format {
            Format::Html => (
                flag,
                path,
                comparison_page(
                    &args[0],
                    &comparison,
                    gate.is_some() && failure.is_none() && comparison.close_calls.is_empty(),
                    &results,
                ),
            ),
            Format::Csv => (flag, path, format.render(&results)),
            _ => {
                return Err(Fatal::usage(format!(
                    "`compare` does not write {flag}; use `export`"
                )));
            }
        });
    }
    outputs.extend(
        (!tools.markdown.is_empty())
            .then(|| ("-markdown", &*tools.markdown, comparison.to_markdown())),
    );
    outputs.extend(
        (!tools.junit.is_empty()).then(|| ("-junit", &*tools.junit, comparison.to_junit())),
    );
    files::write(&outputs, &paths)?;
    if outputs.iter().any(|(_, path, _)| *path == "-") {
        crate::log::plain(&comparison.to_string());
    } else {
        cli::print(&comparison.to_string())?;
    }
    failure.map_or(Ok(()), |why| Err(Fatal::new(Fatal::CHECK_FAILED, why)))
}

fn comparison_page(
    baseline: &str,
    comparison: &Comparison,
    within_limits: bool,
    results: &[RunResult],
) -> String {
    let mut page = Page::new(
        report::PROGRAM,
        "Load tests compared",
        format!("The baseline is {baseline}"),
    );
    if within_limits {
        page.push(Html::notice(
            Tone::Good,
            "No regression.",
            "Every figure is within its limit.",
        ));
    }
    report::append(page.push(comparison).section("Each run"), results);
    page.to_string()
}
