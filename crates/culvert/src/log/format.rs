//! An event as one line, in ztunnel's two formats.
//!
//! Every value is escaped here and cut to a bound, so no caller can forget to: text from a peer can
//! neither end the line, pose as another field, nor drive a terminal.

use std::fmt::{self, Write};

use jiff::Timestamp;
use tracing::field::{Field, Visit};
use tracing::span::Attributes;
use tracing::{Event, Level};

/// The most bytes of one value that are logged.
const MAX_VALUE: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    /// `time level scope message`, separated by tabs, then `key=value` pairs. Spans follow the scope,
    /// as `:name{key=value}`.
    Plain,
    /// One object, in which each span is an object under its name.
    Json,
}

impl Format {
    pub(super) fn from_name(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "plain" | "text" => Some(Self::Plain),
            "json" => Some(Self::Json),
            _ => None,
        }
    }

    /// The text that stands for a span in each line that is logged inside it.
    pub(super) fn span(self, span: &Attributes<'_>) -> String {
        let mut fields = Fields::new(self, 0);
        span.record(&mut fields);
        // The first field comes with a separator, as it would after a message.
        let (name, fields) = (span.metadata().name(), fields.rest.get(1..).unwrap_or(""));
        match self {
            Self::Plain => format!(":{name}{{{fields}}}"),
            Self::Json => format!(",\"{name}\":{{{fields}}}"),
        }
    }

    /// `spans` is the [text](Self::span) of the spans around `event`, outermost first.
    pub(super) fn line(self, event: &Event<'_>, spans: &str, time: Timestamp) -> String {
        let mut fields = Fields::new(self, 512);
        event.record(&mut fields);
        let Fields { message, rest, .. } = fields;
        let scope = event.metadata().target();
        let level = match *event.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warn",
            Level::INFO => "info",
            Level::DEBUG => "debug",
            Level::TRACE => "trace",
        };
        match self {
            Self::Plain => format!("{time:.6}\t{level}\t{scope}{spans}\t{message}{rest}\n"),
            Self::Json => {
                format!(
                    "{{\"level\":\"{level}\",\"time\":\"{time:.6}\",\"scope\":\"{scope}\",\"message\":\"{message}\"{rest}{spans}}}\n"
                )
            }
        }
    }
}

struct Fields {
    format: Format,
    message: String,
    rest: String,
    /// Scratch space for the value at hand.
    value: String,
}

impl Fields {
    fn new(format: Format, capacity: usize) -> Self {
        Self {
            format,
            message: String::new(),
            rest: String::with_capacity(capacity),
            value: String::new(),
        }
    }

    fn key(&mut self, field: &Field) {
        let (before, after) = match self.format {
            Format::Plain if self.rest.is_empty() => ("\t", "="),
            Format::Plain => (" ", "="),
            Format::Json => (",\"", "\":"),
        };
        self.rest.extend([before, field.name(), after]);
    }

    fn literal(&mut self, field: &Field, value: impl fmt::Display) {
        self.key(field);
        let _ = write!(self.rest, "{value}");
    }

    /// ztunnel's plain format quotes strings, but not addresses and other displayed values.
    fn text(&mut self, field: &Field, value: fmt::Arguments<'_>, is_string: bool) {
        self.value.clear();
        if Bounded(&mut self.value).write_fmt(value).is_err() {
            self.value.push_str("...");
        }
        if field.name() == "message" {
            return escape(&self.value, &mut self.message);
        }
        self.key(field);
        let is_word = |byte: u8| byte.is_ascii_graphic() && !b"\"\\=".contains(&byte);
        if self.format == Format::Plain
            && !is_string
            && !self.value.is_empty()
            && self.value.bytes().all(is_word)
        {
            return self.rest.push_str(&self.value);
        }
        self.rest.push('"');
        escape(&self.value, &mut self.rest);
        self.rest.push('"');
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.text(field, format_args!("{value}"), true);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.text(field, format_args!("{value:?}"), false);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.literal(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.literal(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.literal(field, value);
    }
}

/// JSON's escapes, extended to every character that does not print.
fn escape(text: &str, out: &mut String) {
    for character in text.chars() {
        match character {
            '"' => out.push_str("\\\""),
            '\\' => out.push_str("\\\\"),
            '\n' => out.push_str("\\n"),
            ' '..='~' => out.push(character),
            _ if character.escape_debug().len() == 1 => out.push(character),
            _ => {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04x}");
                }
            }
        }
    }
}

/// Fails once it is full.
struct Bounded<'a>(&'a mut String);

impl Write for Bounded<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let fits = text.floor_char_boundary(MAX_VALUE.saturating_sub(self.0.len()));
        self.0.push_str(&text[..fits]);
        if fits == text.len() {
            Ok(())
        } else {
            Err(fmt::Error)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use tracing::{Subscriber, warn};
    use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

    use super::*;

    fn logged(format: Format, text: &str) -> String {
        struct Capture(Format, Sender<String>);
        impl<S: Subscriber> Layer<S> for Capture {
            fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
                self.1
                    .send(self.0.line(event, "", Timestamp::UNIX_EPOCH))
                    .unwrap();
            }
        }
        let (sender, lines) = channel();
        tracing::subscriber::with_default(
            tracing_subscriber::registry().with(Capture(format, sender)),
            || {
                warn!(target: "access", string = text, shown = %text, count = 3, absent = None::<u8>, "{text}");
            },
        );
        lines.recv().unwrap()
    }

    #[test]
    fn plain_lines_look_like_ztunnels() {
        assert_eq!(
            logged(Format::Plain, "10.0.0.1:80"),
            "1970-01-01T00:00:00.000000Z\twarn\taccess\t10.0.0.1:80\tstring=\"10.0.0.1:80\" shown=10.0.0.1:80 count=3\n"
        );
        assert!(logged(Format::Plain, "a admin=true").contains(" shown=\"a admin=true\" "));
    }

    #[test]
    fn text_cannot_leave_its_field() {
        let hostile = "\" x=\\\r\n\t\0\x1b[2J\x7f\u{85}\u{9b}\u{2028}\u{202e}\u{e0001}caf\u{e9}";
        for format in [Format::Plain, Format::Json] {
            let line = logged(format, hostile);
            let odd: String = line
                .chars()
                .filter(|character| !matches!(character, ' '..='~' | '\u{e9}'))
                .collect();
            assert_eq!(
                odd,
                if format == Format::Plain {
                    "\t\t\t\t\n"
                } else {
                    "\n"
                }
            );
        }
        let parsed: serde_json::Value =
            serde_json::from_str(&logged(Format::Json, hostile)).unwrap();
        assert_eq!(
            [&parsed["message"], &parsed["string"], &parsed["shown"]],
            [hostile; 3]
        );
        assert_eq!(parsed["count"], 3);
    }

    #[test]
    fn a_long_value_is_cut_between_characters() {
        let parsed: serde_json::Value =
            serde_json::from_str(&logged(Format::Json, &"\u{20ac}".repeat(9000))).unwrap();
        assert_eq!(parsed["shown"], "\u{20ac}".repeat(MAX_VALUE / 3) + "...");
    }
}
