//! `culvert policy check --requests`: one line of JSON for each request of a file.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use culvert_policy::cases::{self, Expected, Id, Request};
use culvert_policy::{Decision, Engine, RuleRef, Scratch, Verdict};
use culvert_yaml::{Diagnostics, File};
use serde::Serialize;

use super::stdio::{count, note, print, read_file};
use crate::config::ExposedPorts;
use crate::explain::filter;

#[derive(clap::Args)]
#[command(next_help_heading = "A file of requests")]
#[group(id = "batch", conflicts_with = "single")]
pub(super) struct Args {
    /// Requests, one JSON object on each line; - is standard input
    #[arg(long, value_name = "FILE")]
    pub requests: Option<PathBuf>,
    /// The `id` and `decision` that each request must get, one JSON object on each line
    #[arg(long = "decisions", value_name = "FILE", requires = "requests")]
    expected: Option<PathBuf>,
}

impl Args {
    pub(super) fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        self.requests.iter().chain(&self.expected)
    }
}

#[derive(Serialize)]
struct Output<'a> {
    id: &'a Id,
    decision: Decision,
    #[serde(skip_serializing_if = "Option::is_none")]
    expected: Option<Decision>,
    reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<RuleOutput<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    audit: Option<RuleOutput<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dry_run: Option<DryRunOutput<'a>>,
}

#[derive(Serialize)]
struct RuleOutput<'a> {
    policy: String,
    index: usize,
    file: Option<&'a str>,
    line: Option<u32>,
}

#[derive(Serialize)]
struct DryRunOutput<'a> {
    decision: Decision,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<RuleOutput<'a>>,
}

/// Returns whether every decision that was expected was given.
pub(super) fn run(
    path: &Path,
    args: &Args,
    (engine, exposed): (&Engine, &ExposedPorts),
    now: SystemTime,
) -> anyhow::Result<bool> {
    let file = read_file(path)?;
    let mut requests = cases::read_lines::<Request>(&file)?;
    if requests.is_empty() {
        return Err(file
            .error("there is no request here; write one JSON object on each line")
            .into());
    }
    for (line, request) in &requests {
        let checked = exposed.check(request.destination.port, request.source.principal.is_none());
        checked.map_err(|why| file.error_at(*line, 1, why))?;
    }
    if let Some(path) = &args.expected {
        attach_expected(&file, &mut requests, &read_file(path)?)?;
    }

    let mut scratch = Scratch::new();
    let outputs: Vec<_> = requests
        .iter()
        .map(|(_, request)| check(request, engine, now, &mut scratch))
        .collect();
    print(|out| {
        outputs.iter().try_for_each(|output| {
            serde_json::to_writer(&mut *out, output)?;
            writeln!(out)
        })
    })?;

    let (mut tested, mut failed) = (0, 0);
    for (
        (line, _),
        Output {
            id,
            decision,
            expected,
            reason,
            ..
        },
    ) in requests.iter().zip(&outputs)
    {
        tested += usize::from(expected.is_some());
        if let Some(expected) = expected.filter(|expected| expected != decision) {
            failed += 1;
            note(format_args!(
                "{}:{line}: {id}: expected {expected}, got {decision}: {reason}",
                file.name
            ));
        }
    }
    if tested > 0 {
        note(format_args!(
            "{}: {} as expected, {failed} not",
            count(tested, "decision"),
            tested - failed
        ));
    }
    Ok(failed == 0)
}

/// The two files must have the same ids, or a test could pass by being left out.
fn attach_expected(
    file: &File,
    requests: &mut [(usize, Request)],
    expected: &File,
) -> Result<(), Diagnostics> {
    let mut decisions = HashMap::new();
    for (line, Expected { id, decision }) in cases::read_lines(expected)? {
        if let Some((first, _)) = decisions.get(&id) {
            return Err(expected.error_at(
                line,
                1,
                format!("id {id} is also on line {first}; rename one"),
            ));
        }
        decisions.insert(id, (line, decision));
    }
    for (line, Request { id, expect, .. }) in requests {
        let problem = match decisions.remove(id) {
            None => "needs a line of its own",
            Some((_, decision)) if *expect.get_or_insert(decision) != decision => {
                "has another decision"
            }
            Some(_) => continue,
        };
        return Err(file.error_at(*line, 1, format!("id {id} {problem} in {}", expected.name)));
    }
    match decisions.iter().min_by_key(|(_, (line, _))| *line) {
        Some((id, (line, _))) => Err(expected.error_at(
            *line,
            1,
            format!(
                "{} has no request with id {id}; add it, or remove this",
                file.name
            ),
        )),
        None => Ok(()),
    }
}

fn check<'a>(
    request: &'a Request,
    engine: &'a Engine,
    now: SystemTime,
    scratch: &mut Scratch,
) -> Output<'a> {
    let connection = request.connection();
    let verdict = match request.http.as_ref().map(cases::Http::to_head) {
        None => Ok(engine.check_tcp(&connection, scratch)),
        Some(Ok(mut head)) => filter(engine, request, &mut head)
            .map(|()| engine.check_http(&connection, &mut head, now, scratch)),
        Some(Err(problem)) => engine.check_peer(&connection).ok_or(problem),
    };
    let given = verdict.as_ref().ok().copied();
    Output {
        id: &request.id,
        decision: given
            .as_ref()
            .map_or(Decision::BadRequest, Verdict::decision),
        expected: request.expect,
        reason: verdict.map_or_else(|problem| problem, |verdict| verdict.to_string()),
        rule: given.and_then(|verdict| verdict.rule()).map(rule_output),
        audit: given.and_then(|verdict| verdict.audit).map(rule_output),
        dry_run: given
            .and_then(|verdict| verdict.dry_run)
            .map(|dry_run| DryRunOutput {
                decision: dry_run.decision,
                rule: dry_run.rule.map(rule_output),
            }),
    }
}

fn rule_output(rule: RuleRef<'_>) -> RuleOutput<'_> {
    let (file, line) = rule.location().unzip();
    RuleOutput {
        policy: format!("{}/{}", rule.namespace(), rule.name()),
        index: rule.index(),
        file,
        line,
    }
}
