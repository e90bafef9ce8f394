//! vegeta's text format, of which a list of URLs is the simplest case.

use anyhow::{Context, bail, ensure};

use super::spec::{Body, SETTINGS, Spec, is_url};
use crate::input;

const NOT_A_REQUEST: &str =
    "expected a URL that starts with http://, https:// or /, or a method and such a URL";

pub(super) fn parse(
    text: &str,
    mut add: impl FnMut(Spec) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut reader = Reader::default();
    for (number, line) in input::lines(text) {
        let ended = reader.take(number, line);
        (ended.with_context(|| format!("line {number}"))?).map_or(Ok(()), &mut add)?;
    }
    if let Some(next) = reader.next {
        bail!(
            "{}: no request follows; a setting stands above its request",
            next.place
        );
    }
    reader.current.map_or(Ok(()), add)
}

#[derive(Default)]
struct Reader {
    /// The target that may still get headers and a body.
    current: Option<Spec>,
    /// The settings that wait for their request.
    next: Option<Spec>,
}

impl Reader {
    /// Returns the target that `line` has ended.
    fn take(&mut self, number: usize, line: &str) -> anyhow::Result<Option<Spec>> {
        let place = || format!("line {number}");
        if line.is_empty() {
            ensure!(
                self.current.is_none() || self.next.is_none(),
                "a setting stands above its request, not below it"
            );
            return Ok(self.current.take());
        }
        if let Some(comment) = line.strip_prefix('#') {
            if let Some((setting, value)) = setting(comment)? {
                let next = self.next.get_or_insert_default();
                next.place = place();
                next.set(setting, value)?;
            }
            return Ok(None);
        }
        if let Some((method, url)) = request(line)? {
            return Ok(self.current.replace(Spec {
                place: place(),
                method,
                url,
                ..self.next.take().unwrap_or_default()
            }));
        }
        let current = self.current.as_mut().context(NOT_A_REQUEST)?;
        ensure!(
            self.next.is_none(),
            "a setting such as `# @name` stands above its request, not among its headers"
        );
        if let Some(path) = line.strip_prefix('@') {
            current.body = Some(Body::File(path.trim().to_owned()));
            return Ok(self.current.take());
        }
        ensure!(
            !line.starts_with(['{', '[']),
            "a body goes in a file of its own; write `@file` here"
        );
        // In a list of URLs, `host:8080/a` has lost its scheme and is no header.
        let separator = if current.method.is_empty() { ": " } else { ":" };
        let header = line.split_once(separator).filter(|(_, value)| {
            let rest = value.trim_start_matches(|c: char| c.is_ascii_digit());
            let is_port = rest.len() < value.len() && rest.starts_with('/');
            let is_url = value.starts_with("//") || (is_port && !line.contains(": "));
            !is_url
        });
        let (name, value) = header.with_context(|| {
            format!("{NOT_A_REQUEST}; or else `Header: value`, or `@file` for the body")
        })?;
        current.add_header(name, value)?;
        Ok(None)
    }
}

/// `@name value`. Any other comment is left alone, since `# @body.json` is a body that was turned off.
fn setting(comment: &str) -> anyhow::Result<Option<(&'static str, &str)>> {
    let Some(rest) = comment.trim_start().strip_prefix('@') else {
        return Ok(None);
    };
    let is_separator = |c: char| c.is_whitespace() || c == ':' || c == '=';
    let (word, value) = rest.split_once(is_separator).unwrap_or((rest, ""));
    let word = word.to_ascii_lowercase().replace('_', "-");
    if let Some(known) = SETTINGS.into_iter().find(|known| *known == word) {
        return Ok(Some((known, value.trim_start())));
    }
    let is_near = |known: &&str| strsim::damerau_levenshtein(known, &word) <= 2;
    ensure!(
        value.is_empty() || !(SETTINGS.iter().any(is_near) || word.starts_with("expect")),
        "@{word} is not a setting; there are @{}",
        SETTINGS.join(", @")
    );
    Ok(None)
}

/// The method, which may be empty, and the URL; `None` if `line` is no request.
fn request(line: &str) -> anyhow::Result<Option<(String, String)>> {
    // A spreadsheet puts quotes around a cell that holds a comma.
    let quoted = line
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    let line = quoted.map_or(line.to_owned(), |inside| inside.replace("\"\"", "\""));
    let (method, url) = match line.split_once(char::is_whitespace) {
        _ if is_url(&line) => ("", &*line),
        Some((word, rest)) if word.bytes().all(|byte| byte.is_ascii_alphabetic()) => {
            (word, rest.trim_start())
        }
        _ => return Ok(None),
    };
    if !is_url(url) {
        return Ok(None);
    }
    let url = url.split_once(" #").map_or(url, |(url, _)| url).trim_end();
    let url = url.strip_suffix(" HTTP/1.1").unwrap_or(url);
    let mut depth = 0;
    let has_number = url
        .rsplit_once(char::is_whitespace)
        .is_some_and(|it| it.1.parse::<f64>().is_ok());
    for c in url.chars().filter(|_| method.is_empty() || has_number) {
        depth += i32::from(c == '{') - i32::from(c == '}');
        ensure!(
            depth > 0 || !c.is_whitespace(),
            "something follows the URL; write a space in it as %20, and a weight as `# @weight 3` above it"
        );
    }
    Ok(Some((method.to_ascii_uppercase(), url.to_owned())))
}
