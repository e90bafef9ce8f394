//! Server-sent events, parsed as their bytes arrive (the HTML standard, section 9.2.6).

use crate::client::{Cause, Failure};

const MAX_EVENT: usize = 16 << 20;
/// A parser keeps no larger buffer between events.
const KEPT: usize = 64 << 10;

/// One event.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    /// Its type, which is empty for a plain message.
    pub name: &'a [u8],
    /// Its `data` lines, joined by line feeds.
    pub data: &'a [u8],
}

/// Cuts a stream into events. One that the stream ends within is never given.
#[derive(Default)]
pub struct Parser {
    /// The line that has not fully arrived.
    line: Vec<u8>,
    name: Vec<u8>,
    /// Each line so far, and a line feed.
    data: Vec<u8>,
    has_had_line: bool,
    /// Whether the last byte was a carriage return, to which a line feed would belong.
    is_after_return: bool,
}

impl Parser {
    /// Takes the next bytes, and gives `take` each event that they end. Unlike a browser, it gives
    /// one that has only a type too.
    pub fn push(
        &mut self,
        mut bytes: &[u8],
        mut take: impl FnMut(Event<'_>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        while let Some(&first) = bytes.first() {
            if std::mem::take(&mut self.is_after_return) && first == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let end = memchr::memchr2(b'\r', b'\n', bytes);
            self.line
                .extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
            if self.line.len() + self.data.len() > MAX_EVENT {
                return Err(Failure::new(
                    Cause::Protocol,
                    "an event is larger than 16 MiB",
                ));
            }
            let Some(end) = end else { break };
            self.is_after_return = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
            self.end_line(&mut take)?;
        }
        Ok(())
    }

    fn end_line(
        &mut self,
        take: impl FnOnce(Event<'_>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut line = &self.line[..];
        if !std::mem::replace(&mut self.has_had_line, true) {
            line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        }
        let (field, value) = line.split_at(memchr::memchr(b':', line).unwrap_or(line.len()));
        let value = value
            .strip_prefix(b": ")
            .or(value.get(1..))
            .unwrap_or_default();
        match field {
            b"data" => self.data.extend(value.iter().chain(b"\n")),
            b"event" => value.clone_into(&mut self.name),
            // No such field is defined, but some servers report an error in it.
            b"error" => {
                field.clone_into(&mut self.name);
                self.data.extend(value.iter().chain(b"\n"));
            }
            _ if line.is_empty() && !(self.name.is_empty() && self.data.is_empty()) => {
                let data = self.data.strip_suffix(b"\n").unwrap_or_default();
                take(Event {
                    name: &self.name,
                    data,
                })?;
                for buffer in [&mut self.name, &mut self.data, &mut self.line] {
                    buffer.clear();
                    buffer.shrink_to(KEPT);
                }
            }
            _ => {}
        }
        self.line.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_survive_any_cut_and_any_line_end() {
        let stream =
            "\u{feff}data: a\r\ndata:  b\r\n\r\n: beat\n\nid: 1\revent:x\r\rdata\n\ndata: cut\n";
        for size in 1..=stream.len() {
            let (mut parser, mut events) = (Parser::default(), Vec::new());
            for piece in stream.as_bytes().chunks(size) {
                let take = |Event { name, data }: Event<'_>| {
                    events.push(format!("{}|{}", name.escape_ascii(), data.escape_ascii()));
                    Ok(())
                };
                parser.push(piece, take).unwrap();
            }
            assert_eq!(events, [r"|a\n b", "x|", "|"]);
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let failure = Parser::default().push(&vec![b'a'; MAX_EVENT + 1], |_| Ok(()));
        assert_eq!(failure.unwrap_err().cause, Cause::Protocol);
    }
}
