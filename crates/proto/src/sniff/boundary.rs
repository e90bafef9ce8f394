//! Guesses whether a client of some unknown protocol is between two messages.

use culvert_codec::codec;

/// Up to here a message is taken to start anywhere, since a preamble need not end its line.
const PREAMBLE_BYTES: usize = 1024;

/// Follows a client's lines, and the values whose length a line announces.
#[derive(Clone, Debug, Default)]
pub(super) struct Boundary {
    sent: usize,
    /// What is left of an announced value.
    value_left: usize,
    line: Line,
}

/// How the line so far ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Line {
    #[default]
    Empty,
    /// Redis announces a value with `$` and its length on a line of their own.
    Dollar(usize),
    /// memcached, NATS and beanstalkd do so with a command's last word.
    Number(usize),
    Other,
}

impl Boundary {
    pub(super) fn may_start_message(&self) -> bool {
        let is_preamble = self.sent <= PREAMBLE_BYTES && !matches!(self.line, Line::Dollar(_));
        self.value_left == 0 && (self.line == Line::Empty || is_preamble)
    }

    pub(super) fn advance(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.value_left.min(bytes.len());
            self.value_left -= skipped;
            let Some(line) = bytes[skipped..]
                .split_inclusive(|&byte| byte == b'\n')
                .next()
            else {
                self.sent = self.sent.saturating_add(skipped);
                return;
            };
            bytes = &bytes[skipped + line.len()..];
            self.sent = self.sent.saturating_add(skipped + line.len());
            // No length is written with more bytes than these.
            let (start, end) = line.split_at(line.len().saturating_sub(24));
            if !start.is_empty() {
                self.line = Line::Other;
            }
            end.iter().for_each(|&byte| self.push(byte));
        }
    }

    fn push(&mut self, byte: u8) {
        let extend = |number: usize| number.checked_mul(10)?.checked_add((byte - b'0').into());
        self.line = match (self.line, byte) {
            (Line::Dollar(length), b'\n') => self.announce(length),
            (Line::Number(length), b'\n') if self.sent > PREAMBLE_BYTES => self.announce(length),
            (_, b'\n') => Line::Empty,
            (line, b'\r') => line,
            (Line::Empty, b'$') => Line::Dollar(0),
            (_, b' ') => Line::Number(0),
            (Line::Dollar(number), b'0'..=b'9') => extend(number).map_or(Line::Other, Line::Dollar),
            (Line::Number(number), b'0'..=b'9') => extend(number).map_or(Line::Other, Line::Number),
            _ => Line::Other,
        };
    }

    fn announce(&mut self, length: usize) -> Line {
        self.value_left = length;
        Line::Empty
    }
}

codec! { struct Boundary { sent, value_left, line } }

codec! { enum Line { Empty, Dollar(number), Number(number), Other } }
