//! One connection or request, and the reasons for its verdict. `culvert policy check` asks policy
//! files about it, and `culvert policy explain` a running proxy.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr};

use culvert_policy::cases::{Destination, Http, Id, Request, Source};
use culvert_policy::{CustomRefusal, Decision, Engine, Explanation, Reason};
use culvert_proto::head::Head;
use serde::{Deserialize, Serialize};

/// Unless all are asked for, this many missed rules are shown, and this many conditions of each.
const SHOWN: usize = 20;
/// Addresses set aside for documentation, which no real policy should name.
const SOURCE: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const DESTINATION: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

/// The body of `POST /explain`. It is TCP unless it has a method, a host, a path or a header.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Question {
    /// `NAMESPACE/NAME`, which a proxy of one workload does not need.
    pub(crate) pod: Option<String>,
    pub(crate) port: u16,
    pub(crate) principal: Option<String>,
    pub(crate) source_ip: Option<IpAddr>,
    pub(crate) destination_ip: Option<IpAddr>,
    pub(crate) sni: Option<String>,
    pub(crate) method: Option<String>,
    pub(crate) host: Option<String>,
    pub(crate) path: Option<String>,
    #[serde(default)]
    pub(crate) headers: Vec<(String, String)>,
    #[serde(default)]
    pub(crate) all: bool,
    #[serde(default)]
    pub(crate) provider_allows: bool,
}

/// Does to `head`, which is that of `request`, what the proxy does before it asks policy. An error says
/// why it gets 400.
pub(crate) fn filter(engine: &Engine, request: &Request, head: &mut Head) -> Result<(), String> {
    let is_admitted = engine.check_peer(&request.connection()).is_none();
    match is_admitted && engine.inspects(request.destination.port) {
        true => culvert_http::filter_before_policy(head, engine),
        false => Ok(()),
    }
}

impl Question {
    /// With the defaults filled in.
    pub(crate) fn request(&self) -> Request {
        Request {
            id: Id::Number(0),
            source: Source {
                ip: self.source_ip.unwrap_or(SOURCE),
                principal: self.principal.clone(),
            },
            destination: Destination {
                ip: self.destination_ip.unwrap_or(DESTINATION),
                port: self.port,
            },
            sni: self.sni.clone(),
            http: self.http(),
            expect: None,
        }
    }

    /// The head of its request, if it is one.
    pub(crate) fn head(&self) -> Result<Option<Head>, String> {
        let head = self.http().as_ref().map(Http::to_head).transpose();
        head.map_err(|problem| format!("{problem}, so a server would answer 400"))
    }

    fn http(&self) -> Option<Http> {
        let mut headers = self.headers.clone();
        let parts = [&self.method, &self.host, &self.path];
        let is_http = !headers.is_empty() || parts.iter().any(|part| part.is_some());
        let mut names = headers.iter().map(|(name, _)| name);
        let host_header = names.position(|name| name.eq_ignore_ascii_case("host"));
        let host = (self.host.clone()).or_else(|| Some(headers.remove(host_header?).1));
        is_http.then(|| Http {
            method: self.method.as_deref().unwrap_or("GET").into(),
            host: host.unwrap_or("localhost".into()),
            path: self.path.as_deref().unwrap_or("/").into(),
            headers,
        })
    }
}

/// The answer to `POST /explain`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report {
    pub(crate) decision: Decision,
    pub(crate) reason: String,
    /// The method and target that the application receives.
    pub(crate) forwarded: Option<String>,
    pub(crate) notes: Vec<String>,
    audit: Option<String>,
    dry_run: Option<String>,
    misses: Vec<Miss>,
    more_misses: usize,
}

/// An ALLOW rule that did not match.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Miss {
    rule: String,
    unmet: Vec<String>,
    more_unmet: usize,
}

impl Report {
    /// `head` is the request as policy has left it.
    pub(crate) fn new(explanation: Explanation<'_>, head: Option<&Head>, shows_all: bool) -> Self {
        let Explanation {
            verdict,
            mut misses,
        } = explanation;
        let shown = if shows_all { usize::MAX } else { SHOWN };
        if misses.len() > shown {
            misses.sort_by_key(|miss| miss.unmet.len());
        }
        let describe = |miss: &culvert_policy::Miss<'_>| Miss {
            rule: miss.rule.to_string(),
            unmet: Vec::from_iter(miss.unmet.iter().take(shown).map(|it| match it.line {
                0 => it.message.clone(),
                line => format!("line {line}: {}", it.message),
            })),
            more_unmet: miss.unmet.len().saturating_sub(shown),
        };
        let text = String::from_utf8_lossy;
        let is_unasked = matches!(verdict.reason, Reason::Custom(_, CustomRefusal::Unasked));
        let hint =
            "a proxy would ask the provider; --provider-allows gives the verdict if it allows";
        Self {
            decision: verdict.decision(),
            reason: verdict.to_string(),
            forwarded: (head.filter(|_| verdict.is_allowed()))
                .map(|head| format!("{} {}", text(head.method()), text(head.target()))),
            notes: Vec::from_iter(is_unasked.then(|| hint.to_owned())),
            audit: verdict.audit.map(|rule| rule.to_string()),
            dry_run: verdict.dry_run.map(|outcome| outcome.to_string()),
            misses: misses.iter().take(shown).map(describe).collect(),
            more_misses: misses.len().saturating_sub(shown),
        }
    }

    /// For a request that [`filter`] refuses.
    pub(crate) fn bad_request(reason: String) -> Self {
        Self {
            decision: Decision::BadRequest,
            reason,
            forwarded: None,
            notes: Vec::new(),
            audit: None,
            dry_run: None,
            misses: Vec::new(),
            more_misses: 0,
        }
    }

    /// Writes it for people.
    pub(crate) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}: {}", self.decision, self.reason)?;
        if let Some(request) = &self.forwarded {
            writeln!(out, "the application receives: {request}")?;
        }
        for note in &self.notes {
            writeln!(out, "{note}")?;
        }
        if let Some(rule) = &self.audit {
            writeln!(out, "audit: {rule}")?;
        }
        if let Some(outcome) = &self.dry_run {
            writeln!(out, "dry run: {outcome}")?;
        }
        for miss in &self.misses {
            writeln!(out, "\n{}", miss.rule)?;
            for unmet in &miss.unmet {
                writeln!(out, "  {unmet}")?;
            }
            if miss.more_unmet > 0 {
                writeln!(out, "  and {} more; --all shows them", miss.more_unmet)?;
            }
        }
        if self.more_misses > 0 {
            let more = self.more_misses;
            writeln!(out, "\nand {more} more rules; --all shows them")?;
        }
        Ok(())
    }
}
