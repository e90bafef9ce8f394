//! The parameters of a requested run, and the `load` flags that they stand for.

use std::sync::LazyLock;

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Args, Command};
use serde_json::Value;

use crate::cli::{Flags, value};
use crate::server::http::Query;

/// Keys that are flags of the same name. None names a file: callers must not reach the disk.
const VALUES: [&str; 28] = [
    "c",
    "n",
    "p",
    "labels",
    "payload",
    "X",
    "timeout",
    "resolve",
    "connection-reuse",
    "grpc-ping-delay",
    "healthservice",
    "content-type",
    "s",
    "arrivals",
    "max-in-flight",
    "warmup",
    "qps-steps",
    "qps-search",
    "abort-on",
    "payload-size",
    "grpc-method",
    "sse-last",
    "stream-idle-timeout",
    "stream-call-count",
    "stream-call-duration",
    "stream-interval",
    "goodput",
    "abort-delay",
];
/// Likewise, where `on` is true.
const SWITCHES: [&str; 11] = [
    "jitter",
    "uniform",
    "nocatchup",
    "stdclient",
    "h2",
    "https-insecure",
    "sequential-warmup",
    "log-errors",
    "ping",
    "sse",
    "abort-on-fail",
];
/// Likewise, where each value counts.
const LISTS: [&str; 5] = [
    "H",
    "threshold",
    "expect-status",
    "expect-body",
    "expect-json",
];
/// The keys that are read in ways of their own. Fortio's form sends the last four.
const OTHERS: [&str; 14] = [
    "url",
    "qps",
    "r",
    "t",
    "runner",
    "grpc-secure",
    "save",
    "async",
    "json",
    "jsonPath",
    "load",
    "connection-reuse-range-min",
    "connection-reuse-range-max",
    "connection-reuse-range-value",
];
/// These mean nothing without `runner=grpc`.
const GRPC_SWITCHES: [&str; 2] = ["ping", "grpc-secure"];

fn is_known(key: &str) -> bool {
    [&VALUES[..], &SWITCHES, &LISTS, &OTHERS]
        .iter()
        .any(|keys| keys.contains(&key))
}

/// Whether `load` would know `key`, so that whoever sends it means it for us.
fn is_flag(key: &str) -> bool {
    static FLAGS: LazyLock<Command> = LazyLock::new(|| Flags::augment_args(Command::new("")));
    FLAGS
        .get_arguments()
        .any(|flag| flag.get_long() == Some(key))
}

/// Keys and their values, those that take priority first. Empty values are left out.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Params(Vec<(String, String)>);

impl Params {
    pub(super) fn from_query(query: Query<'_>) -> Self {
        let pairs = query.pairs().filter(|(_, value)| !value.is_empty());
        Self(
            pairs
                .map(|(key, value)| (key.into_owned(), value.into_owned()))
                .collect(),
        )
    }

    pub(super) fn push(&mut self, key: &str, value: &str) {
        self.0
            .extend((!value.is_empty()).then(|| (key.to_owned(), value.to_owned())));
    }

    /// Adds the fields of a posted form.
    pub(super) fn add_form(&mut self, body: &[u8]) {
        self.0
            .extend(Self::from_query(Query(&String::from_utf8_lossy(body))).0);
    }

    /// Adds the object at `jsonPath` in a JSON body.
    pub(super) fn add_json(&mut self, body: &[u8]) -> anyhow::Result<()> {
        let mut object = &serde_json::from_slice::<Value>(body)?;
        for step in self
            .get("jsonPath")
            .unwrap_or_default()
            .split('.')
            .filter(|step| !step.is_empty())
        {
            object = object
                .get(step)
                .with_context(|| format!("{step:?} not found in json"))?;
        }
        // The object at a path belongs to another program's message, as Flagger's `metadata` does.
        let is_shared = self.get("jsonPath").is_some();
        for (key, value) in object
            .as_object()
            .context("the parameters are not a JSON object")?
        {
            let (key, values) = match (&**key, value) {
                ("headers", Value::Array(headers)) => ("H", &headers[..]),
                ("headers", Value::String(_)) => {
                    bail!("\"headers\" must be an array of \"Name: value\" strings")
                }
                (key, _) if is_shared && !is_known(key) && !is_flag(key) => continue,
                (key, Value::Array(values)) if LISTS.contains(&key) => (key, &values[..]),
                (key, value) => (key, std::slice::from_ref(value)),
            };
            for value in values {
                let text = match value {
                    Value::String(text) => text.clone(),
                    Value::Number(number) => number.to_string(),
                    Value::Bool(true) => "on".to_owned(),
                    Value::Bool(false) => "off".to_owned(),
                    Value::Null => continue,
                    Value::Array(_) | Value::Object(_) => bail!("{key:?} must be a string"),
                };
                self.0
                    .extend((!text.is_empty()).then(|| (key.to_owned(), text)));
            }
        }
        Ok(())
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.all(key).next()
    }

    pub(super) fn all(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(move |(name, _)| name == key)
            .map(|(_, value)| value.as_str())
    }

    pub(super) fn is_on(&self, key: &str) -> anyhow::Result<bool> {
        match self.get(key) {
            Some("on") => Ok(true),
            None | Some("off") => Ok(false),
            Some(text) => {
                value::boolean(text).map_err(|_| anyhow!("{key} is {text:?}; give on or off"))
            }
        }
    }

    /// Refuses any other key, since a mistyped one would change what is done.
    pub(super) fn allow_only(&self, keys: &[&str]) -> anyhow::Result<()> {
        match self.0.iter().find(|(key, _)| !keys.contains(&&**key)) {
            Some((key, _)) => bail!(
                "{key:?} is not a parameter of this route, which takes {}",
                keys.join(", ")
            ),
            None => Ok(()),
        }
    }

    /// The flags and the target of the run. TLS files, percentiles and the data directory are the
    /// server's own.
    pub(super) fn to_flags(
        &self,
        server: &Flags,
        run_id: u64,
        caller: &str,
    ) -> anyhow::Result<(Flags, String)> {
        self.allow_only(&[&OTHERS[..], &VALUES, &SWITCHES, &LISTS].concat())?;
        let mut target = self
            .get("url")
            .map(str::trim)
            .filter(|url| !url.is_empty())
            .context("URL is required")?
            .to_owned();
        let mut words = vec![
            format!("-runid={run_id}"),
            format!("-p={}", server.output.percentiles),
        ];
        words.extend(
            VALUES
                .iter()
                .filter_map(|key| Some(format!("-{key}={}", self.trimmed(key)?))),
        );
        words.push("-log-errors=false".into());
        for key in SWITCHES {
            words.extend(self.is_on(key)?.then(|| format!("-{key}=true")));
        }
        for key in LISTS {
            words.extend(self.all(key).map(|text| format!("-{key}={text}")));
        }
        let reuse = |part| self.trimmed(&format!("connection-reuse-range-{part}"));
        let range = reuse("min")
            .zip(reuse("max"))
            .map(|(min, max)| format!("{min}:{max}"));
        let range = range.or_else(|| reuse("value").map(str::to_owned));
        words.extend(range.map(|range| format!("-connection-reuse={range}")));
        // Here zero means the default, and not what it means as a flag.
        for key in ["qps", "r"] {
            words.extend(
                self.trimmed(key)
                    .filter(|text| value::float(text) != Ok(0.0))
                    .map(|text| format!("-{key}={text}")),
            );
        }
        match self.trimmed("t") {
            _ if self.all("t").any(|text| text == "on") => words.push("-t=0".into()),
            Some(text) if !value::long_duration(text).is_ok_and(|time| time.is_zero()) => {
                words.push(format!("-t={text}"))
            }
            _ => {}
        }
        match self.get("runner") {
            Some("grpc") => {
                words.push("-grpc".into());
                if self.is_on("grpc-secure")? && !target.starts_with("https://") {
                    target = format!("https://{}", target.trim_start_matches("http://"));
                }
            }
            None | Some("http" | "tcp" | "udp") => {
                for key in GRPC_SWITCHES {
                    ensure!(!self.is_on(key)?, "{key} needs runner=grpc");
                }
                words.push("-allow-initial-errors".into());
            }
            Some(other) => bail!("unknown runner {other:?}; use http or grpc"),
        }

        let mut flags = Flags::parse(words, &target).map_err(|fatal| anyhow!(fatal.message))?;
        if !flags.grpc.grpc {
            (flags.request.headers).push(("X-On-Behalf-Of".into(), caller.into()));
        }
        let insecure = flags.tls.insecure || server.tls.insecure;
        flags.tls = server.tls.clone();
        flags.tls.insecure = insecure;
        flags.load.gomaxprocs = server.load.gomaxprocs;
        flags.output.data_dir.clone_from(&server.output.data_dir);
        flags.output.auto_save = self.is_on("save")?;
        Ok((flags, target))
    }

    fn trimmed(&self, key: &str) -> Option<&str> {
        self.get(key)
            .map(|text| if key == "payload" { text } else { text.trim() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(query: &str, json: &str) -> anyhow::Result<(Flags, String)> {
        let mut params = Params::from_query(Query(query));
        params.add_json(json.as_bytes())?;
        params.to_flags(&Flags::parse(["-p=50"], "").unwrap(), 1, "caller")
    }

    #[test]
    fn the_query_wins_over_the_body() {
        let json = r#"{"metadata": {"url": "a", "c": "2", "n": 7, "jitter": "on", "headers": ["A: b"], "other": {}}}"#;
        let (flags, target) = flags("jsonPath=.metadata&c=3&n=&H=C:d", json).unwrap();
        assert_eq!(
            (
                &*target,
                flags.load.connections,
                flags.load.exactly,
                flags.load.jitter
            ),
            ("a", 3, 7, true)
        );
        assert_eq!(flags.request.headers.len(), 3);
        assert_eq!(flags.output.percentiles, "50");
    }

    #[test]
    fn zero_is_the_default_and_only_on_is_endless() {
        let load = |query| flags(query, r#"{"url": "a"}"#).unwrap().0.load;
        assert_eq!((load("qps=0").qps, load("qps=-1").qps), (8.0, -1.0));
        assert_eq!(
            (
                load("t=0s").duration.as_secs(),
                load("t=on").duration.as_secs()
            ),
            (5, 0)
        );
    }

    #[test]
    fn no_parameter_names_a_file() {
        for key in [
            "payload-file",
            "cacert",
            "unix-socket",
            "html",
            "access-log-file",
        ] {
            assert!(flags(&format!("url=a&{key}=x"), "{}").is_err(), "{key}");
            let body = format!(r#"{{"m": {{"url": "a", "{key}": "x"}}}}"#);
            assert!(flags("jsonPath=m", &body).is_err(), "{key}");
        }
        let (flags, _) = flags("url=a&json=on&labels=+-json%3Dx", "{}").unwrap();
        assert_eq!(flags.output.json, "");
    }
}
