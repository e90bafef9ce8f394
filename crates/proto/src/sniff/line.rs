//! Recognises the makings of an HTTP request in a stream of bytes, more leniently than a server.

use culvert_codec::codec;

/// Something that an HTTP server could act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Match {
    /// A word, then the start of a path or URL. HTTP/0.9 needs no more.
    Target,
    /// `HTTP/` and a digit, in any case and anywhere.
    Version,
    /// A word and a colon at the start of a line.
    Header,
    /// The end of a line that was not blank.
    End,
}

/// Follows one line after another, a byte at a time and with no buffer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LineMatcher {
    state: State,
    /// The last eight bytes in lower case, the newest lowest.
    recent: u64,
    /// The line's first word in the same form.
    word: u64,
    /// That word has a small letter or a digit, as no registered method does.
    is_plain_word: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Blank,
    Word,
    Gap,
    Scheme,
    SchemeColon,
    Text,
    /// The line cannot be a request line.
    Other,
}

/// The length that precedes `http/1.1` in the ALPN list of a TLS ClientHello.
const ALPN_LENGTH: u8 = 8;

impl LineMatcher {
    pub(super) fn push(&mut self, byte: u8) -> Option<Match> {
        let lower = u64::from(byte.to_ascii_lowercase());
        self.recent = self.recent << 8 | lower;
        let space = matches!(byte, b' ' | b'\t' | 0x0b | 0x0c | b'\r');
        let is_plain = byte.is_ascii_lowercase() || byte.is_ascii_digit();
        let (state, found) = match self.state {
            State::Blank if space || byte == b'\n' => (State::Blank, None),
            _ if byte == b'\n' => (State::Blank, Some(Match::End)),
            State::Blank => {
                (self.word, self.is_plain_word) = (lower, is_plain);
                (
                    if is_token(byte) {
                        State::Word
                    } else {
                        State::Other
                    },
                    None,
                )
            }
            State::Word if is_token(byte) => {
                self.word = self.word << 8 | lower;
                self.is_plain_word |= is_plain;
                (State::Word, None)
            }
            State::Word | State::Gap if space => (State::Gap, None),
            State::Word if byte == b':' => (State::Other, Some(Match::Header)),
            State::Word | State::Other => (State::Other, None),
            State::Gap | State::SchemeColon if byte == b'/' => (State::Text, Some(Match::Target)),
            State::Gap | State::Scheme if byte.is_ascii_alphabetic() => (State::Scheme, None),
            State::Scheme if byte == b':' => (State::SchemeColon, None),
            _ if byte.is_ascii_control() && !space => (State::Other, None),
            _ => (State::Text, None),
        };
        self.state = state;
        match self.recent.to_be_bytes() {
            [_, before, b'h', b't', b't', b'p', b'/', b'0'..=b'9']
                if before != ALPN_LENGTH && !before.is_ascii_alphanumeric() =>
            {
                Some(Match::Version)
            }
            _ => found,
        }
    }

    /// Whether the line so far could be a request line.
    pub(super) fn is_plausible(&self) -> bool {
        self.state != State::Other
    }

    /// Whether the line so far is an everyday method or a word in capitals, and then more text.
    pub(super) fn resembles_request(&self) -> bool {
        matches!(self.state, State::Scheme | State::SchemeColon | State::Text)
            && (!self.is_plain_word || self.has_common_method())
    }

    /// Whether the first word of this line, or of the one just ended, is an everyday method.
    pub(super) fn has_common_method(&self) -> bool {
        let word = self.word.to_be_bytes();
        let word = &word[self.word.leading_zeros() as usize / 8..];
        matches!(
            word,
            b"get" | b"head" | b"post" | b"put" | b"patch" | b"delete" | b"options"
        )
    }
}

fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

codec! { struct LineMatcher { state, recent, word, is_plain_word } }

codec! { enum State { Blank, Word, Gap, Scheme, SchemeColon, Text, Other } }
