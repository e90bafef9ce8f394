//! `culvert policy check` and `explain` for people: one request, given by flags, and the reasons for
//! its verdict.

use std::net::IpAddr;
use std::time::SystemTime;

use anyhow::Context;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use culvert_policy::{Decision, Engine};

use super::stdio::{note, print};
use crate::explain::{Question, Report, filter};

#[derive(clap::Args)]
#[command(
    next_help_heading = "One request (TCP, unless one of --method, --host, --path, --header and --token is given)"
)]
#[group(id = "single")]
pub(super) struct Args {
    /// The application's port
    #[arg(long)]
    pub(super) port: Option<u16>,
    /// The caller's mesh identity, such as cluster.local/ns/shop/sa/web [default: plaintext]
    #[arg(long, value_name = "IDENTITY")]
    pub(super) principal: Option<String>,
    /// The caller's address [default: 192.0.2.1]
    #[arg(long, value_name = "IP")]
    source_ip: Option<IpAddr>,
    /// The workload's address [default: its own if a proxy knows it, and else 192.0.2.2]
    #[arg(long, value_name = "IP")]
    destination_ip: Option<IpAddr>,
    /// The TLS server name
    #[arg(long, value_name = "NAME")]
    sni: Option<String>,
    /// The HTTP method [default: GET]
    #[arg(long, short = 'X')]
    method: Option<String>,
    /// The Host header [default: localhost]
    #[arg(long)]
    host: Option<String>,
    /// The path and query, as the client sends them [default: /]
    #[arg(long)]
    path: Option<String>,
    /// A request header. May be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE", value_parser = header)]
    headers: Vec<(String, String)>,
    /// A JWT, sent as `Authorization: Bearer`
    #[arg(long, value_name = "JWT")]
    token: Option<String>,
    /// Exit with 1 unless this is the decision
    #[arg(long, value_name = "DECISION", value_parser = decision())]
    expect: Option<Decision>,
    /// Show every rule that missed, not only the closest twenty
    #[arg(long)]
    all: bool,
}

/// Returns whether the decision is the expected one, if one is.
pub(super) fn run(args: &Args, engine: &Engine, now: SystemTime) -> anyhow::Result<bool> {
    let question = args.question()?;
    let mut head = question.head().map_err(anyhow::Error::msg)?;
    let request = question.request();
    if let Some(Err(why)) = head.as_mut().map(|head| filter(engine, &request, head)) {
        return conclude(args, &question, Report::bad_request(why));
    }
    let explanation = engine.explain(&request.connection(), head.as_mut(), now);
    let report = Report::new(explanation, head.as_ref(), args.all);
    conclude(args, &question, report)
}

/// Prints `report`, and returns whether its decision is the expected one, if one is.
pub(super) fn conclude(
    args: &Args,
    question: &Question,
    mut report: Report,
) -> anyhow::Result<bool> {
    if question.request().http.is_none() {
        let hint = "judged as TCP; give --path to judge an HTTP request";
        report.notes.push(hint.into());
    }
    print(|out| report.write(out))?;

    let decision = report.decision;
    let unmet = args.expect.filter(|expected| *expected != decision);
    if let Some(expected) = unmet {
        note(format_args!("expected {expected}, got {decision}"));
    }
    Ok(unmet.is_none())
}

impl Args {
    pub(super) fn question(&self) -> anyhow::Result<Question> {
        let bearer = |token: &String| ("authorization".into(), format!("Bearer {}", token.trim()));
        let headers = self.headers.iter().cloned();
        Ok(Question {
            pod: None,
            port: self.port.context("give --port or --requests")?,
            principal: self.principal.clone(),
            source_ip: self.source_ip,
            destination_ip: self.destination_ip,
            sni: self.sni.clone(),
            method: self.method.clone(),
            host: self.host.clone(),
            path: self.path.clone(),
            headers: headers.chain(self.token.iter().map(bearer)).collect(),
            all: self.all,
            provider_allows: false,
        })
    }
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once(':').ok_or("write it like 'x-team: blue'")?;
    Ok((name.into(), value.trim().into()))
}

fn decision() -> impl TypedValueParser<Value = Decision> {
    PossibleValuesParser::new(Decision::ALL.map(Decision::as_str)).try_map(|name| {
        Decision::ALL
            .into_iter()
            .find(|decision| decision.as_str() == name)
            .ok_or("not a decision")
    })
}
