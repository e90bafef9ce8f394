//! `culvert policy check` for people: one request, given by flags, and the reasons for its verdict.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::time::SystemTime;

use anyhow::{Context, anyhow};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use culvert_policy::cases::{Destination, Http, Id, Request, Source};
use culvert_policy::{Decision, Engine, Explanation, Head};

use super::stdio::{note, print};

/// Unless `--all` is given, this many missed rules are shown, and this many conditions of each.
const SHOWN: usize = 20;
/// Addresses set aside for documentation, which no real policy should name.
const SOURCE: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const DESTINATION: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

#[derive(clap::Args)]
#[command(
    next_help_heading = "One request (TCP, unless one of --method, --host, --path, --header and --token is given)"
)]
#[group(id = "single")]
pub(super) struct Args {
    /// The application's port
    #[arg(long, required_unless_present = "requests")]
    port: Option<u16>,
    /// The caller's mesh identity, such as cluster.local/ns/shop/sa/web [default: plaintext]
    #[arg(long, value_name = "IDENTITY")]
    principal: Option<String>,
    /// The caller's address
    #[arg(long, value_name = "IP", default_value_t = SOURCE)]
    source_ip: IpAddr,
    /// The workload's address
    #[arg(long, value_name = "IP", default_value_t = DESTINATION)]
    destination_ip: IpAddr,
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
    let request = Request {
        id: Id::Number(0),
        source: Source {
            ip: args.source_ip,
            principal: args.principal.clone(),
        },
        destination: Destination {
            ip: args.destination_ip,
            port: args.port.context("give --port or --requests")?,
        },
        sni: args.sni.clone(),
        http: args.http(),
        expect: args.expect,
    };
    let head = request.http.as_ref().map(Http::to_head).transpose();
    let mut head = head.map_err(|problem| anyhow!("{problem}, so a server would answer 400"))?;
    let explanation = engine.explain(&request.connection(), head.as_mut(), now);
    let decision = explanation.verdict.decision();
    print(|out| {
        report(
            out,
            explanation,
            head.as_ref(),
            if args.all { usize::MAX } else { SHOWN },
        )
    })?;

    let unmet = request.expect.filter(|expected| *expected != decision);
    if let Some(expected) = unmet {
        note(format_args!("expected {expected}, got {decision}"));
    }
    Ok(unmet.is_none())
}

impl Args {
    fn http(&self) -> Option<Http> {
        let mut headers = self.headers.clone();
        headers.extend(
            self.token
                .iter()
                .map(|token| ("authorization".into(), format!("Bearer {}", token.trim()))),
        );
        let is_http = !headers.is_empty()
            || [&self.method, &self.host, &self.path]
                .iter()
                .any(|flag| flag.is_some());
        let host_header = headers
            .iter()
            .position(|(name, _)| name.eq_ignore_ascii_case("host"));
        let host = self
            .host
            .clone()
            .or_else(|| Some(headers.remove(host_header?).1));
        is_http.then(|| Http {
            method: self.method.as_deref().unwrap_or("GET").into(),
            host: host.unwrap_or("localhost".into()),
            path: self.path.as_deref().unwrap_or("/").into(),
            headers,
        })
    }
}

fn report(
    out: &mut dyn Write,
    explanation: Explanation<'_>,
    request: Option<&Head>,
    shown: usize,
) -> io::Result<()> {
    let Explanation {
        verdict,
        mut misses,
    } = explanation;
    writeln!(out, "{}: {verdict}", verdict.decision())?;
    match request {
        Some(request) if verdict.is_allowed() => writeln!(
            out,
            "the application receives: {} {}",
            String::from_utf8_lossy(request.method()),
            String::from_utf8_lossy(request.target())
        )?,
        Some(_) => {}
        None => writeln!(out, "judged as TCP; give --path to judge an HTTP request")?,
    }
    if let Some(rule) = verdict.audit {
        writeln!(out, "audit: {rule}")?;
    }
    if let Some(dry_run) = verdict.dry_run {
        writeln!(out, "dry run: {dry_run}")?;
    }
    if misses.len() > shown {
        misses.sort_by_key(|miss| miss.unmet.len());
    }
    for miss in misses.iter().take(shown) {
        writeln!(out, "\n{}", miss.rule)?;
        for unmet in miss.unmet.iter().take(shown) {
            writeln!(out, "  line {}: {}", unmet.line, unmet.message)?;
        }
        if miss.unmet.len() > shown {
            writeln!(
                out,
                "  and {} more; --all shows them",
                miss.unmet.len() - shown
            )?;
        }
    }
    if misses.len() > shown {
        writeln!(
            out,
            "\nand {} more rules; --all shows them",
            misses.len() - shown
        )?;
    }
    Ok(())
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
