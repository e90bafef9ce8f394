//! The pages from which a person starts, follows, stops and repeats a run.
//!
//! They have no script. A run's page has the browser load it again every second, until the run ends.

use std::time::{Duration, Instant};

use askama::Template;
use culvert_results::format::{self, Unit};
use culvert_results::page::{Html, Page, Tile, Tone};
use culvert_results::report;
use http::header::REFRESH;
use http::{HeaderValue, StatusCode};

use super::form::{Form, in_form_words};
use super::params::Params;
use super::runs::{Ended, Run, Runs};
use crate::load::Status;
use crate::server::http::{HttpError, Request, Response, page, with_status};

/// A form that is sent again this soon is a double click, even if its run has ended.
const DOUBLE_CLICK: Duration = Duration::from_secs(3);

/// The run that the same form with the same values has just started.
pub(super) fn already_started(runs: &Runs, sent: &Params) -> Option<Run> {
    runs.find(|run| {
        run.form.as_ref().is_some_and(|form| form.values == *sent)
            && (run.outcome.get().is_none() || Instant::now() < run.started + DOUBLE_CLICK)
    })
}

/// The form, under the runs in progress. `refusal` is why this caller may not start one.
pub(super) fn form(
    runs: &Runs,
    form: Option<Form>,
    request: &Request,
    refusal: Option<HttpError>,
) -> Response {
    let mut document = Page::new(report::PROGRAM, "Run a load test", "");
    let needs_token = matches!(refusal, Some(HttpError(StatusCode::UNAUTHORIZED, _)));
    let mut running = Vec::new();
    match refusal {
        Some(_) if needs_token => {}
        Some(HttpError(_, reason)) => {
            document.push(Html::notice(
                Tone::Warning,
                "A run would be refused:",
                &reason,
            ));
        }
        None => running.extend(runs.active(None)),
    }
    let target = || format!("{}://{}/echo?size=1024", request.scheme(), request.host());
    document.push(Html::render(&Overview {
        needs_token,
        running,
    }));
    page(document.push(Html::render(&form.unwrap_or_else(|| Form::new(&target())))))
}

/// The page of the run that has `key`. With `again`, it is the form that started it.
pub(super) fn run(runs: &Runs, key: &str, again: bool, request: &Request) -> Response {
    let Some(run) = runs.find(|run| run.has_key(key)) else {
        let mut document = Page::new(report::PROGRAM, "That run has ended", "");
        document.push(Html::render(&Links::default())).push(Html::paragraph(
            "The server has restarted, or has had many runs since. If the run was saved, it is among the saved results.",
        ));
        return with_status(StatusCode::GONE, page(&document));
    };
    // The values may be secret, and only the browser that sent them has this key.
    let values = run
        .form
        .as_ref()
        .filter(|it| it.key == key)
        .map(|it| &it.values);
    let mut links = Links {
        again: values.map(|_| key),
        file: None,
    };
    match (run.outcome.get(), values) {
        (_, Some(values)) if again => form(runs, Some(Form::filled(values)), request, None),
        (None, _) => in_progress(&run, key),
        (Some(Err(why)), Some(values)) if !run.is_stopping() => {
            let mut filled = Form::filled(values);
            filled.refuse(why);
            form(runs, Some(filled), request, None)
        }
        (Some(Err(why)), _) => {
            let mut document = Page::new(report::PROGRAM, "The run has no result", &run.target);
            let why = format!("Nothing was measured: {}.", in_form_words(why));
            page(
                document
                    .push(Html::render(&links))
                    .push(Html::paragraph(&why)),
            )
        }
        (Some(Ok(Ended { result, saving })), _) => {
            let results = std::slice::from_ref(&**result);
            let mut document = report::page(results);
            links.file = (run.is_to_be_saved).then_some(&*result.id);
            document.push(Html::render(&links));
            match saving {
                Err(why) => document.push(Html::notice(
                    Tone::Bad,
                    "The result was not saved:",
                    &in_form_words(why),
                )),
                Ok(()) if run.is_to_be_saved => &mut document,
                Ok(()) => document.push(Html::paragraph(
                    "This result is not saved. The server keeps it for a while.",
                )),
            };
            report::append(&mut document, results);
            page(&document)
        }
    }
}

fn in_progress(run: &Run, key: &str) -> Response {
    let status = run.live.status();
    let title = match status {
        _ if run.is_stopping() => "Stopping",
        None => "Starting",
        Some(_) => "Running",
    };
    let mut document = Page::new(report::PROGRAM, title, &run.target);
    document
        .push(Html::render(&Links::default()))
        .push(Html::render(&Controls {
            key,
            is_stopping: run.is_stopping(),
            share: status.as_ref().and_then(|it| Some(it.elapsed / it.length?)),
        }));
    if let Some(status) = &status {
        document.push(tiles(status));
        for verdict in status.verdict.iter().filter(|verdict| !verdict.valid) {
            document.push(Html::notice(
                Tone::Warning,
                "So far:",
                &in_form_words(&verdict.explanation),
            ));
        }
    }
    let mut response = page(&document);
    response
        .headers_mut()
        .insert(REFRESH, HeaderValue::from_static("1"));
    response
}

fn tiles(status: &Status) -> Html {
    let length = status
        .length
        .map(|length| format!("of {}", format::elapsed(length)));
    let rate = Unit::PerSecond.format(status.calls as f64 / status.elapsed);
    let latency =
        |label, seconds| Tile::new(label, Unit::Seconds.format(seconds), "from the schedule");
    Html::tiles([
        Tile::new(
            "Elapsed",
            format::elapsed(status.elapsed.floor()),
            length.unwrap_or_default(),
        ),
        Tile::new("Calls", format::count(status.calls), rate),
        Tile::new(
            "Errors",
            format::count(status.errors),
            format!("and {} dropped", format::count(status.dropped)),
        ),
        latency("Median latency", status.median),
        latency("99th percentile", status.p99),
    ])
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    needs_token: bool,
    running: Vec<(u64, Run)>,
}

#[derive(Default, Template)]
#[template(path = "links.html")]
pub(super) struct Links<'a> {
    /// The key under which the run can be repeated.
    again: Option<&'a str>,
    /// The result's `ID`, if it has a file.
    file: Option<&'a str>,
}

#[derive(Template)]
#[template(path = "controls.html")]
struct Controls<'a> {
    key: &'a str,
    is_stopping: bool,
    /// How much of its time has passed.
    share: Option<f64>,
}
