//! `-targets`: a file in any of its formats.

use anyhow::ensure;

use super::spec::Spec;
use super::{har, json, text};

/// Each takes a kilobyte or two.
const MAX_TARGETS: usize = 250_000;

/// The targets of a file that have a weight above 0. An error starts with its place in the file.
pub fn parse(content: &str, har_hosts: &[String]) -> anyhow::Result<Vec<Spec>> {
    let mut specs = Vec::new();
    let add = |spec: Spec| {
        ensure!(
            specs.len() < MAX_TARGETS,
            "{}: a file can have {MAX_TARGETS} targets; write a {{column}} for what differs, \
             and put the values in -data",
            spec.place
        );
        specs.extend((spec.weight() > 0).then_some(spec));
        Ok(())
    };
    let start = content.trim_start();
    let is_json = start.starts_with(['{', '[']) && !start.starts_with("{env:");
    if is_json && har::is_har(content) {
        har::parse(content, har_hosts, add)?;
    } else {
        ensure!(
            har_hosts.is_empty(),
            "-har-hosts has no effect, since this is not a HAR file"
        );
        match is_json {
            true => json::parse(content, add)?,
            false => text::parse(content, add)?,
        }
    }
    ensure!(!specs.is_empty(), "it has no request to send");
    Ok(specs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(content: &str) -> String {
        let line = |it: Spec| {
            let checks = Vec::from_iter(it.checks.describe());
            let (name, weight) = (it.name.as_deref().unwrap_or("-"), it.weight());
            format!(
                "{} {} {:?} {name} {weight} {checks:?}\n",
                it.method, it.url, it.headers
            )
        };
        match parse(content, &[]) {
            Ok(specs) => specs.into_iter().map(line).collect(),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn every_format_and_spelling_gives_the_same_targets() {
        let expected =
            "GET http://a/1,2 [(\"x-a\", \"b\")] one 2500 [\"status 404\"]\nPUT /2 [] - 1000 []\n";
        for content in [
            "# @name one\n# @weight 2.5\n# @expect-status 404\nGET http://a/1,2\nX-A: b\n# @old.json\nPUT /2",
            "\r\n#@Name: one\r\n#@weight=2.5\r\n#@expect_status 404\r\n\"get\thttp://a/1,2\"\r\n X-A:b \r\n\r\nPUT /2 HTTP/1.1\r# @weight 0\r/3\r",
            r#"{"method":"GET","url":"http://a/1,2","header":{"X-A":["b"]},"name":"one","weight":2.5,"expect-status":404}
               {"method":"PUT","url":"/2","body":null}"#,
            r#"[{"Method":"get","URL":"http://a/1,2","header":{"X-A":"b"},"name":"one","weight":"2.5","expect_status":[404]},
                {"method":"PUT","url":"/2"}]"#,
        ] {
            assert_eq!(summary(content), expected, "{content}");
        }
    }

    #[test]
    fn a_mistake_names_its_line_and_quotes_no_secret() {
        for (content, expected) in [
            ("url\nhttp://a/", "line 1: expected a URL"),
            ("http://a/\nb:8080/hunter2", "line 2: expected a URL"),
            ("GET http://a/\nhtp://a/", "line 2: expected a URL"),
            (
                "GET http://a/\n\nAuthorization: hunter2",
                "line 3: expected a URL",
            ),
            (
                "GET http://a/\nBearer hunter2: x",
                "line 2: a header's name",
            ),
            (
                "POST http://a/\n{\"a\":\"hunter2\"}",
                "line 2: a body goes in a file",
            ),
            ("GET /1\nlocalhost:80/2", "line 2: expected a URL"),
            ("GET /1 3", "line 1: something follows"),
            (
                "GET /1\n# @weight 2\n\nGET /2",
                "line 3: a setting stands above",
            ),
            (
                r#"{"log":{"entries":[{"request":{"method":"POST","url":"http://a/","bodySize":5}}]}}"#,
                "entry 1: its body was not recorded",
            ),
            ("http://a/ 3", "line 1: something follows"),
            ("# @wieght 3\n/a", "line 1: @wieght is not a setting"),
            ("# @weight -1\n/a", "line 1: a weight is"),
            ("/a\n# @name a", "line 2: no request follows"),
            ("GET /a\n# @name a\nX: y", "line 3: a setting"),
            ("# nothing", "no request to send"),
            (
                "{\"url\":\"/\"}\n\n{\"url\":\"/\",\"headers\":{}}",
                "line 3: \"headers\" is not a key",
            ),
            (
                r#"{"url":"/","header":"hunter2"}"#,
                "line 1: \"header\" must be",
            ),
            (r#"{"url":"/","body":"hunter2!"}"#, "base64"),
            ("{\"url\":\"/\"}\n{\"url\" \"/\"}", "at line 2"),
        ] {
            let message = summary(content);
            assert!(
                message.contains(expected) && !message.contains("hunter2"),
                "{message}"
            );
        }
    }
}
