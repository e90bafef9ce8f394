//! The run form: its fields, what each may hold, and the parameters that they stand for.
//!
//! The REST API gives 0 and negative numbers Fortio's meanings. A person who types one has made a
//! mistake, so the form refuses them.

use askama::Template;

use super::params::Params;
use crate::cli::value;
use crate::client::Url;
use crate::load::Rules;
use crate::mix::Statuses;

const MAX_CONNECTIONS: u32 = 100_000;

const PROTOCOLS: &[(&str, &str)] = &[
    ("http", "As the target says"),
    ("sse", "Server-sent events"),
    ("health", "gRPC health check"),
    ("ping", "gRPC ping"),
];
const PACINGS: &[(&str, &str)] = &[
    ("even", "Even"),
    ("poisson", "Random"),
    ("closed", "Fixed connections"),
    ("max", "As fast as possible"),
];

enum Kind {
    Line,
    Lines,
    Choice(&'static [(&'static str, &'static str)]),
    Switch,
}

struct Field {
    name: &'static str,
    label: &'static str,
    kind: Kind,
    is_wide: bool,
    hint: &'static str,
    value: String,
    message: String,
}

impl Field {
    fn has(&self, value: &str) -> bool {
        self.value == value
    }
}

/// Each field's name, label, first value, and what it shows while it is empty.
const FIELDS: [(&str, &str, &str, &str); 19] = [
    (
        "url",
        "Target: a URL with http, https, ws, wss, tcp or udp, or host:port for gRPC",
        "",
        "",
    ),
    ("labels", "Labels", "", ""),
    ("qps", "Calls a second", "1000", ""),
    ("pacing", "Pacing", "even", ""),
    ("c", "Connections", "8", ""),
    ("t", "Duration", "3s", ""),
    ("n", "Or exactly this many calls", "", ""),
    ("protocol", "Protocol", "http", ""),
    ("X", "Method", "", "GET"),
    ("timeout", "Timeout of a call", "", "3s"),
    ("expect-status", "Expected statuses", "", "2xx"),
    ("expect-body", "Expected text in the reply", "", ""),
    ("threshold", "Thresholds", "", "p99<20ms"),
    ("p", "Percentiles", "", "50,75,90,99,99.9"),
    ("H", "Headers, one on each line", "", "Name: value"),
    ("payload", "Payload", "", ""),
    ("h2", "HTTP/2", "", ""),
    ("https-insecure", "Skip certificate checks", "", ""),
    ("save", "Save the result", "on", ""),
];

#[derive(Template)]
#[template(path = "form.html")]
pub(super) struct Form {
    /// Sent back with the values, so that a second press of Start is known for one.
    nonce: String,
    fields: Vec<Field>,
}

impl Form {
    /// With its first values, and `target`.
    pub(super) fn new(target: &str) -> Self {
        Self::with(|name, first| if name == "url" { target } else { first }.to_owned())
    }

    /// As it was sent.
    pub(super) fn filled(params: &Params) -> Self {
        // A browser sends every line break as CRLF, whatever was typed.
        Self::with(|name, _| params.get(name).unwrap_or_default().replace("\r\n", "\n"))
    }

    fn with(value: impl Fn(&str, &str) -> String) -> Self {
        let field = |(name, label, first, hint)| Field {
            name,
            label,
            kind: match name {
                "pacing" => Kind::Choice(PACINGS),
                "protocol" => Kind::Choice(PROTOCOLS),
                "H" | "payload" => Kind::Lines,
                "h2" | "https-insecure" | "save" => Kind::Switch,
                _ => Kind::Line,
            },
            is_wide: matches!(name, "url" | "labels" | "H" | "payload"),
            hint,
            value: value(name, first),
            message: String::new(),
        };
        Self {
            nonce: format!("{:032x}", rand::random::<u128>()),
            fields: FIELDS.map(field).into(),
        }
    }

    fn get(&self, name: &str) -> &str {
        let field = self.fields.iter().find(|field| field.name == name);
        field.map_or("", |field| field.value.trim())
    }

    fn first_mistake(&self) -> Option<&'static str> {
        self.fields
            .iter()
            .find(|it| !it.message.is_empty())
            .map(|it| it.name)
    }

    fn is_first_mistake(&self, field: &Field) -> bool {
        self.first_mistake() == Some(field.name)
    }

    /// Shows why the run could not be made: at the field whose flag `why` starts with, or else at the target.
    pub(super) fn refuse(&mut self, why: &str) {
        let about = |field: &Field| why.strip_prefix(&format!("-{} ", field.name));
        let index = self
            .fields
            .iter()
            .position(|it| about(it).is_some())
            .unwrap_or(0);
        let field = &mut self.fields[index];
        let subject = if field.name == "threshold" {
            "The rule"
        } else {
            "This"
        };
        let why = about(field).map_or(why.to_owned(), |rest| format!("{subject} {rest}"));
        field.message = in_form_words(why.lines().next().unwrap_or_default());
    }

    /// The parameters of the run. `None` if a field has a mistake, which it then shows.
    pub(super) fn check(&mut self) -> Option<Params> {
        let messages = Vec::from_iter(
            self.fields
                .iter()
                .map(|it| self.mistake(it.name, it.value.trim())),
        );
        for (field, message) in self.fields.iter_mut().zip(messages) {
            field.message = message.unwrap_or_default();
        }
        if self.first_mistake().is_some() {
            return None;
        }
        let mut params = Params::default();
        for Field { name, value, .. } in &self.fields {
            match (*name, value.trim()) {
                ("qps", _) if self.get("pacing") == "max" => params.push("qps", "-1"),
                ("t", _) if !self.get("n").is_empty() => params.push("t", "on"),
                ("pacing", "closed") => params.push("uniform", "on"),
                ("pacing", arrivals @ ("even" | "poisson")) => params.push("arrivals", arrivals),
                ("protocol", "sse") => params.push("sse", "on"),
                ("protocol", call @ ("health" | "ping")) => {
                    params.push("runner", "grpc");
                    params.push("ping", if call == "ping" { "on" } else { "off" });
                }
                ("pacing" | "protocol", _) => {}
                ("H", lines) => lines.lines().for_each(|line| params.push("H", line.trim())),
                ("payload", _) => params.push("payload", value),
                // Go would read 010 as 8.
                ("c" | "n", number) => params.push(name, number.trim_start_matches(['+', '0'])),
                (name, value) => params.push(name, value),
            }
        }
        Some(params)
    }

    fn mistake(&self, name: &str, text: &str) -> Option<String> {
        let unless = |is_right: bool, message: &str| (!is_right).then(|| message.to_owned());
        let is_time = || value::long_duration(text).is_ok_and(|time| !time.is_zero());
        let is_grpc = matches!(self.get("protocol"), "health" | "ping");
        let is_http = !is_grpc && Url::is_http(self.get("url"));
        match name {
            "url" if text.is_empty() => unless(false, "Give the target to call."),
            "url" => {
                let url = if is_grpc {
                    Url::parse_grpc(text)
                } else {
                    Url::parse(text)
                };
                url.err().map(|why| format!("This is not a target: {why}."))
            }
            "qps" if self.get("pacing") == "max" => None,
            "qps" => unless(
                value::float(text).is_ok_and(|rate| rate > 0.0),
                "Give a number above 0, or choose the pacing “As fast as possible”.",
            ),
            "c" => unless(
                text.parse()
                    .is_ok_and(|count| (1..=MAX_CONNECTIONS).contains(&count)),
                "Give a whole number from 1 to 100,000.",
            ),
            "t" if text.is_empty() && !self.get("n").is_empty() => None,
            "t" => unless(
                is_time(),
                "Give a time above 0 with its unit, such as 10s or 2m.",
            ),
            "pacing" => unless(PACINGS.iter().any(|it| it.0 == text), "Choose a pacing."),
            "protocol" => unless(
                PROTOCOLS.iter().any(|it| it.0 == text),
                "Choose a protocol.",
            ),
            _ if text.is_empty() => None,
            "n" => unless(
                text.parse().is_ok_and(|count: i64| count > 0),
                "Give a whole number above 0, or leave it empty.",
            ),
            "timeout" => unless(
                is_time(),
                "Give a time above 0 with its unit, such as 500ms.",
            ),
            "X" | "h2" | "expect-status" if !is_http => {
                unless(false, "This is only for HTTP targets.")
            }
            "payload" if self.get("protocol") == "health" => {
                unless(false, "A health check has no payload.")
            }
            "X" => unless(
                text.parse::<http::Method>().is_ok(),
                "Give a method such as GET or POST.",
            ),
            "expect-status" => unless(
                text.parse::<Statuses>().is_ok(),
                "Give statuses such as 200,404 or 2xx.",
            ),
            "threshold" => unless(
                text.parse::<Rules>().is_ok(),
                "Give rules such as p99<20ms,errors<1%.",
            ),
            "p" => unless(
                value::percentiles(text).is_ok(),
                "Give numbers between 0 and 100, such as 50,99.",
            ),
            "H" => (1..).zip(text.lines()).find_map(|(number, line)| {
                let is_right = line.trim().is_empty() || value::header(line).is_ok();
                unless(
                    is_right,
                    &format!("Line {number} is not of the form “Name: value”."),
                )
            }),
            _ => None,
        }
    }
}

/// Advice for the command line, as it is put to somebody who has only the form.
pub(super) fn in_form_words(advice: &str) -> String {
    let words = [
        (
            "Use -arrivals even, a lower -c or",
            "Choose even pacing, fewer connections or",
        ),
        (
            "raise -timeout, or for UDP -udp-timeout",
            "raise the timeout",
        ),
        ("raise -stream-idle-timeout", "use the command line"),
        (
            "; if that is no echo, describe it in -expect-body or -expect-json",
            "; give its expected text",
        ),
        (", and the address in -resolve", ""),
        ("aise -max-in-flight", "aise the connections"),
        ("aise -c", "aise the connections"),
        ("lower -c", "lower the connections"),
        ("needs -k or -hbone", "needs “Skip certificate checks”"),
        (" -k ", " “Skip certificate checks” "),
        (" -data-dir", " the server's data folder"),
        (" -cacert", " the server's -cacert"),
        (
            "with -sse, or on a gRPC method that streams",
            "with server-sent events",
        ),
    ];
    (words.iter()).fold(advice.to_owned(), |text, (flag, words)| {
        text.replace(flag, words)
    })
}
