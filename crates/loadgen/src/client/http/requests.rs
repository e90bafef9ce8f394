//! The requests of an HTTP run, from its URL or its `-targets`, and which one each call sends.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use culvert_results::{Endpoint, redact};

use super::request::{Prepared, Request};
use crate::cli::Flags;
use crate::client::{Url, proxy};
use crate::input;
use crate::mix::{self, Body, Checks, Cursor, Data, Order, Placeholders, Row, Spec};

/// Each worker may have a connection to each.
const MAX_ORIGINS: usize = 1000;
/// The most checks that a result lists.
const MAX_DESCRIBED: usize = 1000;

pub(crate) struct Requests {
    pub(super) entries: Vec<Entry>,
    order: Order,
    data: Option<Data>,
    /// A URL at each scheme, host and port.
    pub(crate) origins: Vec<Url>,
    /// Those of `-targets`, without figures.
    pub(crate) endpoints: Vec<Endpoint>,
    /// In words.
    pub(crate) checks: Vec<String>,
}

pub(super) struct Entry {
    pub(super) prepared: Prepared,
    pub(super) checks: Arc<Checks>,
    pub(super) endpoint: u16,
    /// Its position in [`Requests::origins`].
    pub(super) origin: usize,
    cursor: Cursor,
}

impl Requests {
    /// With `-targets`, `url` is where the paths in that file lead, and may be empty.
    pub(super) fn new(flags: &Flags, url: &str, payload: &Bytes) -> anyhow::Result<Self> {
        let is_mix = !flags.mix.targets.is_empty();
        let specs = match is_mix {
            true => read_targets(flags, url)?,
            false => {
                let mut spec = Spec::default();
                (spec.url, spec.place) = (url.to_owned(), "the request".to_owned());
                vec![spec]
            }
        };
        ensure!(
            payload.is_empty() || specs.iter().any(|spec| spec.body.is_none()),
            "the payload has no effect, since every target has a body of its own or is from a HAR file"
        );
        let mut builder = Builder {
            flags,
            payload,
            placeholders: flags.placeholders(),
            checks: Arc::new(flags.mix.checks()?),
            bodies: HashMap::new(),
            origins: Vec::new(),
            size: 0,
        };
        let entries = specs.iter().map(|spec| match is_mix {
            true => builder.entry(spec).with_context(|| spec.place.clone()),
            false => builder.entry(spec),
        });
        let mut entries = entries.collect::<anyhow::Result<Vec<_>>>()?;

        let mut endpoints = Vec::new();
        let mut checks = BTreeSet::from_iter(builder.checks.describe());
        if is_mix {
            let methods =
                Vec::from_iter(entries.iter().map(|it| it.prepared.request.method.as_str()));
            let numbers;
            (endpoints, numbers) = mix::group(&specs, &methods, builder.origins.len() == 1);
            for ((entry, spec), number) in entries.iter_mut().zip(&specs).zip(numbers) {
                entry.endpoint = number;
                let name = &endpoints[usize::from(number)].name;
                checks.extend(
                    spec.checks
                        .describe()
                        .map(|check| format!("{check} for {name}")),
                );
            }
        }
        Ok(Self {
            entries,
            order: Order::new(&Vec::from_iter(specs.iter().map(Spec::weight))),
            data: flags.mix.read_data(&builder.placeholders)?,
            origins: builder.origins,
            endpoints,
            checks: checks.into_iter().take(MAX_DESCRIBED).collect(),
        })
    }

    #[inline]
    pub(super) fn next(&self) -> (&Entry, Row<'_>) {
        let index = self.order.next();
        let entry = &self.entries[index];
        let row = self
            .data
            .as_ref()
            .map(|data| data.next(&entry.cursor, index));
        (entry, row.unwrap_or_default())
    }
}

/// The targets, each with a whole URL, and with a place that names the file.
fn read_targets(flags: &Flags, base: &str) -> anyhow::Result<Vec<Spec>> {
    let path = &match &*flags.mix.targets {
        "-" | "stdin" => "/dev/stdin".to_owned(),
        path => path.to_owned(),
    };
    let specs = mix::parse_targets(&input::text(path)?, &flags.mix.har_hosts);
    let mut specs = specs.with_context(|| path.clone())?;
    ensure!(
        base.is_empty() || specs.iter().any(|spec| spec.url.starts_with('/')),
        "the URL after the flags has no effect, since every target in {path} has a host of its own"
    );
    ensure!(
        flags.http.method.is_empty() || specs.iter().any(|spec| spec.method.is_empty()),
        "-X has no effect, since every target in {path} has a method of its own"
    );
    ensure!(
        !base.contains(['?', '#']),
        "with -targets, the URL after the flags has no query"
    );
    let scheme = if Url::lacks_scheme(base) {
        "http://"
    } else {
        ""
    };
    for spec in &mut specs {
        spec.place = format!("{path}: {}", spec.place);
        if spec.url.starts_with('/') {
            ensure!(
                !base.is_empty(),
                "{}: this is only a path; give the URL that it belongs to after the flags",
                spec.place
            );
            spec.url = [scheme, base.trim_end_matches('/'), &spec.url].concat();
        }
    }
    Ok(specs)
}

struct Builder<'a> {
    flags: &'a Flags,
    payload: &'a Bytes,
    placeholders: Placeholders,
    /// Those of the flags.
    checks: Arc<Checks>,
    /// The files read so far.
    bodies: HashMap<String, Bytes>,
    origins: Vec<Url>,
    size: u64,
}

impl Builder<'_> {
    fn entry(&mut self, spec: &Spec) -> anyhow::Result<Entry> {
        let body = match &spec.body {
            None => self.payload.clone(),
            Some(Body::Inline(bytes)) => bytes.clone(),
            Some(Body::File(path)) => self.read_body(path)?,
        };
        let mut request = Request::new(self.flags, spec, &body, &mut self.placeholders)
            .with_context(|| format!("bad target {:?}", redact::url(&spec.url)))?;
        let checks = match spec.checks.is_empty() {
            true => self.checks.clone(),
            false => Arc::new(self.checks.and(&spec.checks)?),
        };
        if self.placeholders.has_data {
            (checks.describe())
                .try_for_each(|it| self.placeholders.refuse_columns("a check", &it))?;
        }
        let is_stream = self.flags.stream.sse;
        ensure!(
            !(is_stream && checks.parse_body()),
            "a stream of events is not JSON, so expect-json cannot hold; use -expect-body or -sse-last"
        );
        if is_stream {
            request.headers.set_if_absent("accept", "text/event-stream");
        }
        if checks.read_body() || is_stream {
            request.accept_only_readable();
        }
        let known = self
            .origins
            .iter()
            .position(|it| it.same_origin(&request.url));
        let origin = known.unwrap_or(self.origins.len());
        ensure!(
            origin < MAX_ORIGINS,
            "the targets can have {MAX_ORIGINS} different hosts and ports"
        );
        self.origins
            .extend(known.is_none().then(|| request.url.clone()));
        let proxy = proxy::choose(self.flags, &request.url)?;
        let prepared = request.prepare(proxy)?;
        self.size += prepared.size() as u64;
        ensure!(
            self.size < 2 * input::MAX_FILE,
            "the requests take over 2 GiB in all; write a {{column}} for what differs, and use -data"
        );
        Ok(Entry {
            prepared,
            checks,
            endpoint: 0,
            origin,
            cursor: Cursor::default(),
        })
    }

    /// As in vegeta, the path is from the working directory. Failing that, it is from the target file.
    fn read_body(&mut self, path: &str) -> anyhow::Result<Bytes> {
        if let Some(bytes) = self.bodies.get(path) {
            return Ok(bytes.clone());
        }
        let beside = std::path::Path::new(&self.flags.mix.targets).with_file_name(path);
        let found = match !std::fs::exists(path).unwrap_or(true) && beside.exists() {
            true => beside.to_string_lossy(),
            false => path.into(),
        };
        let bytes = Bytes::from(input::bytes(&found)?);
        self.bodies.insert(path.to_owned(), bytes.clone());
        Ok(bytes)
    }
}
