//! The routes that make the server act: the REST API, the run form and the URL fetchers.
//!
//! Every one of them is behind the [`Guard`].

mod fetch;
mod form;
mod pages;
mod params;
mod runs;

use std::sync::Arc;

use anyhow::{Context, ensure};
use culvert_results::page::{Html, Tone};
use culvert_results::report;
use http::StatusCode;
use serde_json::{Value, json};

use self::form::Form;
use self::pages::Links;
use self::params::Params;
pub(super) use self::runs::Runs;
use self::runs::{Ended, Run, Started, Submitted};
use super::data_dir::DataDir;
use super::guard::Guard;
use super::http::{
    HttpError, JSON, Request, Response, page, read_body, reply, see_other, with_status,
};
use crate::cli::Flags;

/// Room for the largest payload that a run is likely to be given.
const MAX_PARAMS: usize = 4 << 20;
const NOT_SAVED: &str = "the result was not saved";

pub(super) struct Control {
    flags: Flags,
    guard: Arc<Guard>,
    runs: Arc<Runs>,
    saved: Arc<DataDir>,
    /// Held while a form is taken, so that the second of a double click finds the first's run.
    submitting: tokio::sync::Mutex<()>,
}

impl Control {
    pub(super) fn new(
        flags: &Flags,
        guard: Arc<Guard>,
        runs: Arc<Runs>,
        saved: Arc<DataDir>,
    ) -> Self {
        Self {
            flags: flags.clone(),
            guard,
            runs,
            saved,
            submitting: Default::default(),
        }
    }

    /// Answers for `route`, which is the request's path after `-ui-path`.
    pub(super) async fn answer(
        &self,
        route: &str,
        mut request: Request,
    ) -> Result<Response, HttpError> {
        let mut params = Params::from_query(request.query());
        let allowed = self.guard.check(&request).await;
        self.guard.remove_token(&mut request.head.headers);
        if let Some(call) = route.strip_prefix("rest/") {
            if let Err(HttpError(status, reason)) = allowed {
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
            && ["load", "stop", "signin", "run"]
                .iter()
                .all(|key| params.get(key).is_none())
        {
            return Ok(pages::form(&self.runs, None, &request, allowed.err()));
        }
        allowed?;
        let (url, is_fetch2) = match (route, route.strip_prefix("fetch/")) {
            // After a redirect, a browser holds back a password from a link until it is asked again.
            ("", _) if params.get("signin").is_some() => {
                return Ok(pages::form(&self.runs, None, &request, None));
            }
            ("", _) => {
                params.add_form(&read_body(&mut request.body, MAX_PARAMS).await?);
                return match (params.get("run"), params.get("nonce")) {
                    (Some(key), _) => self.run_page(key, &params, &request),
                    (None, Some(_)) => self.submit_form(params, &request).await,
                    (None, None) => self.submit(&params, &request).await,
                };
            }
            ("fetch2/" | "fetch2", _) => (
                params
                    .get("url")
                    .ok_or_else(|| HttpError::bad_request("missing url query argument"))?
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
            (_, None) => return Err(HttpError::not_found("no such page")),
        };
        let fetched = fetch::fetch(&url, &params, is_fetch2, &request, &self.flags.tls).await;
        fetched.map_err(|error| HttpError::bad_request(format!("{error:#}")))
    }

    async fn start(
        &self,
        params: &Params,
        request: &Request,
        form: Option<Arc<Submitted>>,
    ) -> anyhow::Result<Started> {
        let id = self.runs.next_id();
        let (flags, target) = params.to_flags(&self.flags, id, &request.peer.to_string())?;
        let (runs, saved) = (Arc::clone(&self.runs), Arc::clone(&self.saved));
        let started =
            tokio::task::spawn_blocking(move || runs.start(id, &flags, &target, saved, form))
                .await??;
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
            .map_err(|error| anyhow::anyhow!(error.1))?;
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
        let is_async = params.is_on("async")?;
        let started = self.start(&params, &request, None).await?;
        if is_async {
            return Ok(self.receipt("started", started.id, &[started.result_id], &request));
        }
        Ok(result_reply(&started.ended().await?))
    }

    async fn rest_stop(&self, params: &Params, request: &Request) -> anyhow::Result<Response> {
        params.allow_only(&["runid", "wait"])?;
        let id = run_id(params)?;
        let wait = params
            .get("wait")
            .is_some_and(|text| !["off", "false"].contains(&&*text.to_lowercase()));
        let mut told = self.stop(id, wait).await;
        for run in told.iter_mut().filter(|_| wait) {
            match run.saving() {
                Some(Ok(())) => {}
                Some(Err(why)) => {
                    let url = self.result_url(&run.result_id, request);
                    let why = format!("{why}; until the server stops, the result is at {url}");
                    return Ok(rest_error(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        NOT_SAVED,
                        &why,
                    ));
                }
                None => run.result_id.clear(),
            }
        }
        let told = Vec::from_iter(told.into_iter().map(|run| run.result_id));
        let message = if wait && !told.is_empty() {
            "stopped"
        } else {
            "stopping"
        };
        Ok(self.receipt(message, id.unwrap_or(0), &told, request))
    }

    /// Returns the runs that this call stopped.
    async fn stop(&self, id: Option<u64>, wait: bool) -> Vec<Run> {
        let told = self.runs.stop(id);
        if wait {
            for run in self.runs.active(id).into_values() {
                run.ended.cancelled().await;
            }
        }
        told
    }

    fn rest_status(&self, params: &Params) -> anyhow::Result<Response> {
        params.allow_only(&["runid"])?;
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
            [result_id] if !result_id.is_empty() => {
                (&**result_id, self.result_url(result_id, request))
            }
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

    fn result_url(&self, result_id: &str, request: &Request) -> String {
        format!("{}{result_id}.json", self.saved.data_url(request))
    }

    /// Starts the run of our own form, and sends the browser to its page.
    async fn submit_form(&self, sent: Params, request: &Request) -> Result<Response, HttpError> {
        let _turn = self.submitting.lock().await;
        if let Some(submitted) = pages::already_started(&self.runs, &sent).and_then(|run| run.form)
        {
            return see_other(&format!("./?run={}", submitted.key));
        }
        let mut form = Form::filled(&sent);
        if let Some(params) = form.check() {
            let submitted = Submitted::new(sent);
            match self.start(&params, request, Some(submitted.clone())).await {
                Ok(_) => return see_other(&format!("./?run={}", submitted.key)),
                Err(error) => form.refuse(&format!("{error:#}")),
            }
        }
        let page = pages::form(&self.runs, Some(form), request, None);
        Ok(with_status(StatusCode::BAD_REQUEST, page))
    }

    /// Answers for a run's page, after stopping the run if that is asked for.
    fn run_page(
        &self,
        key: &str,
        params: &Params,
        request: &Request,
    ) -> Result<Response, HttpError> {
        if params.get("stop").is_some() {
            let running = self
                .runs
                .active(None)
                .into_iter()
                .find(|(_, run)| run.has_key(key));
            running
                .into_iter()
                .for_each(|(id, _)| drop(self.runs.stop(Some(id))));
            let key = String::from_iter(form_urlencoded::byte_serialize(key.as_bytes()));
            return see_other(&format!("./?run={key}"));
        }
        Ok(pages::run(
            &self.runs,
            key,
            params.get("again").is_some(),
            request,
        ))
    }

    /// Takes what Fortio's form sends, as scripts do, and answers when the run has ended.
    async fn submit(&self, params: &Params, request: &Request) -> Result<Response, HttpError> {
        if params.get("stop").is_some() {
            let told = self
                .stop(run_id(params).map_err(HttpError::bad_request)?, true)
                .await;
            return match told.iter().find(|run| matches!(run.saving(), Some(Err(_)))) {
                Some(run) => Err(HttpError::internal(format!(
                    "The result was not saved. Until the server stops, it is at {}",
                    self.result_url(&run.result_id, request)
                ))),
                None => see_other("./"),
            };
        }
        let outcome = async {
            let forms = (params.is_on("json")?, params.is_on("save")?);
            anyhow::Ok((
                forms,
                self.start(params, request, None).await?.ended().await?,
            ))
        };
        let ((as_json, is_saved), ended) = (outcome.await)
            .map_err(|error| HttpError::bad_request(format!("The run failed: {error:#}")))?;
        if as_json {
            return Ok(result_reply(&ended));
        }
        let results = std::slice::from_ref(&*ended.result);
        let mut document = report::page(results);
        document.push(Html::render(&Links::default()));
        let status = match ended.saving {
            Ok(()) if is_saved => {
                return see_other(&format!("browse?url={}.json", ended.result.id));
            }
            Ok(()) => StatusCode::OK,
            Err(why) => {
                document.push(Html::notice(Tone::Bad, "The result was not saved:", &why));
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        report::append(&mut document, results);
        Ok(with_status(status, page(&document)))
    }
}

/// The result. If it was not saved or missed a threshold, the keys of an error come before its own.
fn result_reply(Ended { result, saving }: &Ended) -> Response {
    let missed = result.thresholds.iter().filter(|rule| !rule.passed);
    let mut missed = Vec::from_iter(missed.map(|rule| &*rule.rule));
    if result
        .search
        .as_ref()
        .is_some_and(|search| search.highest_rate.is_none())
    {
        missed.push("the search held no rate");
    }
    let json = result.to_json();
    let (status, message, exception) = match saving {
        Err(why) => (StatusCode::INTERNAL_SERVER_ERROR, NOT_SAVED, why.clone()),
        Ok(()) if missed.is_empty() => return reply(JSON, json),
        Ok(()) => (
            StatusCode::UNPROCESSABLE_ENTITY,
            "thresholds were missed",
            missed.join(", "),
        ),
    };
    let (message, exception) = (json!(message), json!(exception));
    let error = format!(r#"{{"error":true,"message":{message},"exception":{exception},"#);
    with_status(status, reply(JSON, json.replacen('{', &error, 1)))
}

/// `None` stands for every run. Text that is not a number is an error, so that a typo cannot stop
/// them all.
fn run_id(params: &Params) -> anyhow::Result<Option<u64>> {
    let id = params
        .get("runid")
        .map(str::parse::<i64>)
        .transpose()
        .context("runid is not a number")?;
    Ok(id.filter(|id| *id > 0).map(i64::unsigned_abs))
}

async fn rest_dns(params: &Params) -> anyhow::Result<Response> {
    params.allow_only(&["name"])?;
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
    let response = json_reply(&[
        ("error", json!(true)),
        ("message", json!(message)),
        ("exception", json!(exception)),
    ]);
    with_status(status, response)
}
