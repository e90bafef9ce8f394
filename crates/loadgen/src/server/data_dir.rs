//! The data directory over HTTP: `browse`, which charts saved results, and `data/`, their files.
//!
//! Anybody who can reach the port may use these. The directory is by default the working one, so
//! nothing is served from it but files that parse as results.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use askama::Template;
use culvert_results::page::{Html, Page, Tone};
use culvert_results::{RunResult, report};
use http::header::ALLOW;
use http::{HeaderValue, Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio::sync::Semaphore;

use super::http::{
    Handler, HttpError, JSON, MAX_BODY, Query, Request, Response, TEXT, page, reply, see_other,
};
use super::index::{Index, Summary};
use crate::cli::Flags;
use crate::tools::result_files;

/// The most runs on one page.
const MAX_SHOWN: usize = 50;
/// As many as can end at once.
const MAX_UNSAVED: usize = 64;
/// Reading and charting take memory and a thread, so requests for them queue.
static READERS: Semaphore = Semaphore::const_new(2);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub(super) struct DataDir {
    directory: PathBuf,
    base_url: String,
    /// The path under which `browse` and `data/` lie, with a slash at both ends.
    root: String,
    /// Whether a run form is at `root`.
    has_form: bool,
    index: Mutex<Index>,
    /// The latest results that the directory did not take, by the name that each would have had.
    unsaved: Mutex<VecDeque<(String, String)>>,
}

impl DataDir {
    pub(super) fn new(flags: &Flags, root: &str, has_form: bool) -> Arc<Self> {
        Arc::new(Self {
            directory: flags.output.data_dir.clone().into(),
            base_url: flags
                .server
                .base_url
                .trim()
                .trim_end_matches('/')
                .to_owned(),
            root: root.to_owned(),
            has_form,
            index: Mutex::default(),
            unsaved: Mutex::default(),
        })
    }

    /// Serves from memory a result that could not be saved.
    pub(super) fn keep(&self, id: &str, json: String) {
        let mut unsaved = lock(&self.unsaved);
        unsaved.truncate(MAX_UNSAVED - 1);
        unsaved.push_front((format!("{id}.json"), json));
    }

    /// The URL of `data/`, as the sender of `request` reaches it.
    pub(super) fn data_url(&self, request: &Request) -> String {
        if !self.base_url.is_empty() {
            return format!("{}{}data/", self.base_url, self.root);
        }
        let scheme = request
            .header("x-forwarded-proto")
            .unwrap_or(request.scheme());
        let host = request.header("x-forwarded-host").unwrap_or(request.host());
        format!("{scheme}://{host}{}data/", self.root)
    }

    /// Answers for `route`, which is the request's path after the root.
    pub(super) async fn answer(
        self: &Arc<Self>,
        route: &str,
        request: &Request,
    ) -> Result<Response, HttpError> {
        if !matches!(request.head.method, Method::GET | Method::HEAD) {
            let mut response = Response::from(HttpError(
                StatusCode::METHOD_NOT_ALLOWED,
                "saved results are read-only".into(),
            ));
            response
                .headers_mut()
                .insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return Ok(response);
        }
        let (saved, route, query, url) = (
            Arc::clone(self),
            route.to_owned(),
            request.query().0.to_owned(),
            self.data_url(request),
        );
        let turn = READERS.acquire().await.map_err(HttpError::internal)?;
        let work = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            saved.route(&route, Query(&query), &url)
        });
        work.await.map_err(HttpError::internal)?
    }

    fn route(&self, route: &str, query: Query<'_>, data_url: &str) -> Result<Response, HttpError> {
        match (route, route.strip_prefix("data/")) {
            ("" | "browse", _) => self.browse(query),
            ("data", _) => see_other("data/"),
            (_, Some("" | "index.html")) => self.links(),
            (_, Some("index.tsv")) => self.index(data_url),
            (_, Some(name)) => Ok(reply(
                JSON,
                self.read(&percent_decode_str(name).decode_utf8_lossy())?.0,
            )),
            (_, None) => Err(HttpError::not_found(format!(
                "no such page; saved results are at {}browse",
                self.root
            ))),
        }
    }

    /// The files' names, newest first, since a name starts with its run's time. Other names follow.
    fn names(&self) -> Result<Vec<String>, HttpError> {
        let paths = result_files(&self.directory).map_err(|error| {
            log!(
                Error,
                "Cannot list -data-dir {}: {error}",
                self.directory.display()
            );
            HttpError(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("cannot list the data directory: {error}"),
            )
        })?;
        let names = paths
            .iter()
            .rev()
            .filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        let mut names = Vec::from_iter(names);
        names.sort_by_key(|name| !name.starts_with(|c: char| c.is_ascii_digit()));
        Ok(names)
    }

    fn read(&self, name: &str) -> Result<(Vec<u8>, RunResult), HttpError> {
        let missing = || HttpError::not_found(format!("{name}: no such result"));
        let mut bytes = Vec::new();
        match locate(&self.directory, name) {
            Some(path) => {
                File::open(path)
                    .and_then(|file| file.take(MAX_BODY as u64).read_to_end(&mut bytes))
                    .map_err(|_| missing())?;
            }
            None => {
                let unsaved = lock(&self.unsaved);
                let kept = unsaved.iter().find(|(kept, _)| kept == name);
                bytes.extend(kept.ok_or_else(missing)?.1.as_bytes());
            }
        }
        match RunResult::from_json(&bytes) {
            Ok(result) => Ok((bytes, result)),
            // The parser's message can quote the file, so it stays in the log.
            Err(error) => {
                log!(Warning, "Not serving {name}: {error}");
                Err(HttpError::not_found(format!(
                    "{name}: not a result that loadgen can read; the server's log says why"
                )))
            }
        }
    }

    /// Those of `names` that are results.
    fn summaries(&self, names: Vec<String>) -> Vec<(String, Summary)> {
        let files = names.into_iter().filter_map(|name| {
            let file = self.directory.join(&name).metadata().ok()?;
            Some((name, file))
        });
        lock(&self.index).update(files, |name| self.read(name).ok())
    }

    /// The list that `fortio -sync` and Google's Storage Transfer Service read.
    fn index(&self, data_url: &str) -> Result<Response, HttpError> {
        let mut index = "TsvHttpData-1.0\n".to_owned();
        for (
            name,
            Summary {
                length, checksum, ..
            },
        ) in self.summaries(self.names()?)
        {
            let name = utf8_percent_encode(&name, ESCAPED);
            index += &format!("{data_url}{name}\t{length}\t{checksum}\n");
        }
        Ok(reply(TEXT, index))
    }

    fn links(&self) -> Result<Response, HttpError> {
        let links = self
            .names()?
            .into_iter()
            .map(|name| (utf8_percent_encode(&name, ESCAPED).to_string(), name));
        Ok(page(
            Page::new(report::PROGRAM, "Result files", "")
                .push(Html::render(&Links(links.collect()))),
        ))
    }

    /// `url` and `sel` name files to show. Failing those, `s` shows all that have each of its words
    /// in their name, labels or target.
    fn browse(&self, query: Query<'_>) -> Result<Response, HttpError> {
        let mut document = Page::new(report::PROGRAM, "Saved results", "");
        let search = query.get("s").unwrap_or_default();
        // Results that could not be saved are still in memory.
        let mut names = self.names().unwrap_or_else(|HttpError(_, why)| {
            document.push(Html::notice(Tone::Bad, "Saved results are missing:", &why));
            Vec::from_iter(lock(&self.unsaved).iter().map(|(name, _)| name.clone()))
        });
        if !search.is_empty() {
            let wanted = search.to_lowercase();
            let found = self.summaries(names).into_iter().filter(|(name, summary)| {
                let name = name.to_lowercase();
                wanted
                    .split_whitespace()
                    .all(|word| name.contains(word) || summary.words.contains(word))
            });
            names = found.map(|(name, _)| name).collect();
        }
        let with_extension = |name: std::borrow::Cow<'_, str>| {
            format!("{}.json", name.strip_suffix(".json").unwrap_or(&name))
        };
        let mut chosen: Vec<String> = query
            .all("url")
            .chain(query.all("sel"))
            .map(with_extension)
            .collect();
        if chosen.is_empty() && search.is_empty() {
            // Only a file that loadgen did not name is likely to be something else.
            let mut budget = 0..MAX_SHOWN;
            let mut has_newest = false;
            names.retain(|name| {
                let is_trusted = has_newest && name.starts_with(|c: char| c.is_ascii_digit());
                let is_kept = is_trusted || budget.next().is_none() || self.read(name).is_ok();
                has_newest |= is_kept;
                is_kept
            });
            chosen.extend(names.first().cloned());
        } else if chosen.is_empty() {
            chosen.clone_from(&names);
        }
        chosen.sort();
        chosen.dedup();

        let left_out = chosen
            .drain(..chosen.len().saturating_sub(MAX_SHOWN))
            .count();
        document.push(Html::render(&Chooser {
            names: &names,
            chosen: &chosen,
            search: &search,
            has_form: self.has_form,
        }));
        if left_out > 0 {
            document.push(Html::notice(
                Tone::Warning,
                "Too many results.",
                &format!("The oldest {left_out} are left out."),
            ));
        }
        let mut results = Vec::new();
        for name in &chosen {
            match self.read(name) {
                Ok((_, result)) => results.push(result),
                Err(HttpError(_, reason)) => {
                    document.push(Html::notice(Tone::Bad, "Cannot show", &reason));
                }
            }
        }
        if let ([name], [_]) = (&chosen[..], &results[..]) {
            document.section(name);
        }
        report::append(&mut document, &results);
        Ok(page(&document))
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The file that `name` stands for, if it lies in `directory` once links are followed.
fn locate(directory: &Path, name: &str) -> Option<PathBuf> {
    if name.contains(['/', '\0']) || name.starts_with('.') || !name.ends_with(".json") {
        return None;
    }
    let directory = directory.canonicalize().ok()?;
    directory
        .join(name)
        .canonicalize()
        .ok()
        .filter(|path| path.starts_with(&directory) && path.is_file())
}

/// The `report` command's server.
impl Handler for Arc<DataDir> {
    async fn handle(&self, request: Request) -> Result<Response, HttpError> {
        match request.head.uri.path() {
            path if path.starts_with("/fortio") => see_other("/"),
            path => {
                self.answer(path.strip_prefix('/').unwrap_or(path), &request)
                    .await
            }
        }
    }
}

#[derive(Template)]
#[template(path = "chooser.html")]
struct Chooser<'a> {
    names: &'a [String],
    chosen: &'a [String],
    search: &'a str,
    has_form: bool,
}

#[derive(Template)]
#[template(
    ext = "html",
    source = r#"<ul>{% for (link, name) in self.0 %}<li><a href="{{ link }}">{{ name }}</a></li>{% endfor %}</ul>"#
)]
struct Links(Vec<(String, String)>);
