//! The routes that make the server act: the REST API, the run form and the URL fetchers.
//!
//! Every one of them is behind the [`Guard`].

mod fetch;
mod params;
mod runs;

use std::sync::Arc;

use anyhow::{Context, ensure};
use askama::Template;
use culvert_results::page::{Html, Page, Tone};
use culvert_results::report;
use http::StatusCode;
use serde_json::{Value, json};

use self::params::Params;
pub(super) use self::runs::Runs;
use self::runs::Started;
use super::guard::Guard;
use super::http::{JSON, Refusal, Request, Response, page, read_body, reply, see_other};
use super::saved::Saved;
use crate::cli::Flags;

/// Room for the largest payload that a run is likely to be given.
const MAX_PARAMS: usize = 4 << 20;

pub(super) struct Control {
    flags: Flags,
    guard: Arc<Guard>,
    runs: Arc<Runs>,
    saved: Arc<Saved>,
}

impl Control {
    pub(super) fn new(
        flags: &Flags,
        guard: Arc<Guard>,
        runs: Arc<Runs>,
        saved: Arc<Saved>,
    ) -> Self {
        Self {
            flags: flags.clone(),
            guard,
            runs,
            saved,
        }
    }

    /// Answers for `route`, which is the request's path after `-ui-path`.
    pub(super) async fn answer(
        &self,
        route: &str,
        mut request: Request,
    ) -> Result<Response, Refusal> {
        let mut params = Params::from_query(request.query());
        let allowed = self.guard.check(&request);
        if let Some(call) = route.strip_prefix("rest/") {
            if let Err(Refusal(status, reason)) = allowed {
                return Ok(rest_error(status, "forbidden", &reason));
            }
            let (step, outcome) = match call {
                "run" => (
                    "Aborting because of error",
                    self.rest_run(params, request).await,
                ),
                "stop" => ("bad request", self.rest_stop(&params, &request).await),
                "status" => ("bad request", self.rest_status(&params)),
                "dns" => ("dns failed", rest_dns(&params).await),
                _ => {
                    return Ok(rest_error(
                        StatusCode::NOT_FOUND,
                        "no such call",
                        "there are run, stop, status and dns",
                    ));
                }
            };
            return Ok(outcome.unwrap_or_else(|error| {
                rest_error(StatusCode::BAD_REQUEST, step, &format!("{error:#}"))
            }));
        }
        if route.is_empty()
            && request.head.method.is_safe()
            && params.get("load").is_none()
            && params.get("stop").is_none()
        {
            return Ok(self.form(&request, allowed.err()));
        }
        allowed?;
        let (url, copy_headers) = match (route, route.strip_prefix("fetch/")) {
            ("", _) => {
                params.add_form(&read_body(&mut request.body, MAX_PARAMS).await?);
                return self.submit(&params, &request).await;
            }
            ("fetch2/" | "fetch2", _) => (
                params
                    .get("url")
                    .ok_or_else(|| Refusal::bad_request("missing url query argument"))?
                    .to_owned(),
                true,
            ),
            (_, Some(url)) => (
                request
                    .head
                    .uri
                    .query()
                    .map_or(url.to_owned(), |query| format!("{url}?{query}")),
                false,
            ),
            (_, None) => return Err(Refusal::not_found("no such page")),
        };
        let fetched = fetch::fetch(&url, &params, copy_headers, &request, &self.flags.tls).await;
        fetched.map_err(|error| Refusal::bad_request(format!("{error:#}")))
    }

    async fn start(&self, params: &Params, request: &Request) -> anyhow::Result<Started> {
        let id = self.runs.next_id();
        let (flags, target) = params.to_flags(&self.flags, id, &request.peer.to_string())?;
        let runs = Arc::clone(&self.runs);
        let started =
            tokio::task::spawn_blocking(move || runs.start(id, &flags, &target)).await??;
        log!(
            Info,
            "Run {id} started for {}, as {}",
            request.peer,
            started.result_id
        );
        Ok(started)
    }

    async fn rest_run(&self, mut params: Params, mut request: Request) -> anyhow::Result<Response> {
        let body = read_body(&mut request.body, MAX_PARAMS)
            .await
            .map_err(|refusal| anyhow::anyhow!(refusal.1))?;
        if !body.is_empty()
            && let Err(error) = params.add_json(&body)
        {
            return Ok(rest_error(
                StatusCode::BAD_REQUEST,
                "body json deserialization error",
                &error.to_string(),
            ));
        }
        if params.get("url").is_none() {
            return Ok(rest_error(
                StatusCode::BAD_REQUEST,
                "URL is required",
                "give the target as url",
            ));
        }
        let started = self.start(&params, &request).await?;
        if params.is_on("async") {
            return Ok(self.receipt("started", started.id, &[started.result_id], &request));
        }
        Ok(reply(JSON, started.result().await?.to_json()))
    }

    async fn rest_stop(&self, params: &Params, request: &Request) -> anyhow::Result<Response> {
        let id = run_id(params)?;
        let wait = params
            .get("wait")
            .is_some_and(|text| !["off", "false"].contains(&&*text.to_lowercase()));
        let told: Vec<String> = self.stop(id, wait).await;
        let message = if wait && !told.is_empty() {
            "stopped"
        } else {
            "stopping"
        };
        Ok(self.receipt(message, id.unwrap_or(0), &told, request))
    }

    /// Returns the result IDs of the runs that this call stopped.
    async fn stop(&self, id: Option<u64>, wait: bool) -> Vec<String> {
        let told = self.runs.stop(id);
        if wait {
            for run in self.runs.active(id).into_values() {
                run.ended.cancelled().await;
            }
        }
        told.into_iter().map(|run| run.result_id).collect()
    }

    fn rest_status(&self, params: &Params) -> anyhow::Result<Response> {
        let wanted = run_id(params)?;
        let statuses: serde_json::Map<_, _> = self
            .runs
            .active(wanted)
            .into_iter()
            .map(|(id, run)| (id.to_string(), run.status(id)))
            .collect();
        let statuses = Some(statuses).filter(|statuses| wanted.is_none() || !statuses.is_empty());
        Ok(json_reply(&[("Statuses", json!(statuses))]))
    }

    /// The reply to a start or a stop. It names a result only when there is exactly one.
    fn receipt(
        &self,
        message: &str,
        id: u64,
        result_ids: &[String],
        request: &Request,
    ) -> Response {
        let (result_id, url) = match result_ids {
            [result_id] => (
                &**result_id,
                format!("{}{result_id}.json", self.saved.data_url(request)),
            ),
            _ => ("", String::new()),
        };
        json_reply(&[
            ("message", json!(message)),
            ("RunID", json!(id)),
            ("Count", json!(result_ids.len())),
            ("ResultID", json!(result_id)),
            ("ResultURL", json!(url)),
        ])
    }

    fn form(&self, request: &Request, refusal: Option<Refusal>) -> Response {
        let mut document = Page::new(report::PROGRAM, "Run a load test", "");
        let mut running = Vec::new();
        match refusal {
            Some(Refusal(_, reason)) => {
                document.push(Html::notice(
                    Tone::Warning,
                    "A run would be refused:",
                    &reason,
                ));
            }
            None => running.extend(
                self.runs
                    .active(None)
                    .into_iter()
                    .map(|(id, run)| (id, run.result_id)),
            ),
        }

        let target = format!("{}://{}/echo?size=1024", request.scheme(), request.host());
        page(document.push(Html::render(&RunForm { running, target })))
    }

    async fn submit(&self, params: &Params, request: &Request) -> Result<Response, Refusal> {
        if params.get("stop").is_some() {
            self.stop(run_id(params).map_err(Refusal::bad_request)?, true)
                .await;
            return see_other("./");
        }
        let outcome = async { self.start(params, request).await?.result().await }.await;
        let result =
            outcome.map_err(|error| Refusal::bad_request(format!("The run failed: {error:#}")))?;
        if params.is_on("json") {
            Ok(reply(JSON, result.to_json()))
        } else if params.is_on("save") {
            see_other(&format!("browse?url={}.json", result.id))
        } else {
            Ok(page(&report::html(&[result])))
        }
    }
}

#[derive(Template)]
#[template(path = "run.html")]
struct RunForm {
    running: Vec<(u64, String)>,
    target: String,
}

/// `None` stands for every run. Text that is no number is an error, lest a typo stop them all.
fn run_id(params: &Params) -> anyhow::Result<Option<u64>> {
    let id = params
        .get("runid")
        .map(str::parse::<i64>)
        .transpose()
        .context("runid is not a number")?;
    Ok(id.filter(|id| *id > 0).map(i64::unsigned_abs))
}

async fn rest_dns(params: &Params) -> anyhow::Result<Response> {
    let name = params.get("name").unwrap_or_default();
    ensure!(!name.is_empty(), "give the host as name");
    let mut addresses: Vec<_> = tokio::net::lookup_host((name.trim_matches(['[', ']']), 0))
        .await?
        .map(|found| found.ip())
        .collect();
    addresses.dedup();
    let (ipv4, ipv6): (Vec<_>, Vec<_>) =
        addresses.into_iter().partition(|address| address.is_ipv4());
    Ok(json_reply(&[
        ("Name", json!(name)),
        ("IPv4", json!(ipv4)),
        ("IPv6", json!(ipv6)),
    ]))
}

/// An object with its keys in the order given, which is Fortio's: scripts cut replies by position.
fn json_reply(members: &[(&str, Value)]) -> Response {
    let members: Vec<String> = members
        .iter()
        .map(|(key, value)| format!("\"{key}\":{value}"))
        .collect();
    reply(JSON, format!("{{{}}}", members.join(",")))
}

fn rest_error(status: StatusCode, message: &str, exception: &str) -> Response {
    let mut response = json_reply(&[
        ("error", json!(true)),
        ("message", json!(message)),
        ("exception", json!(exception)),
    ]);
    *response.status_mut() = status;
    response
}
