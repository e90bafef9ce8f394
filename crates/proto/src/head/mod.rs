//! The head of an HTTP message, or its trailers, in any version.

mod fields;
mod saved;
pub(crate) mod syntax;
#[cfg(test)]
mod tests;

use std::fmt;

use http::{Request, Version};

pub use self::fields::Field;
use self::syntax::{target_len, token_len};

/// A request head, a response head or a set of trailers: one buffer, and a table of offsets into it.
///
/// It holds only text that HTTP allows, so no part of it can be read as another once it is written.
/// An edit appends to the buffer. Clearing it or cloning into it keeps its memory.
#[derive(Default)]
pub struct Head {
    /// The version of HTTP that it came in.
    pub version: Version,
    /// A response's status, and otherwise 0.
    pub status: u16,
    pub(crate) bytes: Vec<u8>,
    pub(crate) entries: Vec<Entry>,
    pub(crate) start: StartLine,
    /// A bit for the hash of each name, which answers most searches for an absent field.
    name_hashes: u128,
    /// Whether two names have had the same bit.
    may_repeat: bool,
}

/// Text that no message may hold in that place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    /// It is not a token.
    #[error("an invalid method")]
    Method,
    /// A part of it has white space or a control character.
    #[error("an invalid request target")]
    Target,
    /// It is not a token.
    #[error("an invalid field name")]
    Name,
    /// It has a control character.
    #[error("an invalid field value")]
    Value,
    /// The buffer would pass 4 GiB.
    #[error("a head that is too large")]
    TooLarge,
}

/// HTTP/1's first line, or HTTP/2's pseudo-headers.
#[derive(Clone, Copy, Default)]
pub(crate) struct StartLine {
    pub(crate) method: Span,
    pub(crate) target: Span,
    pub(crate) scheme: Option<Span>,
    pub(crate) authority: Option<Span>,
    pub(crate) reason: Span,
    protocol: Option<Span>,
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    name: Span,
    pub(crate) value: Span,
    is_sensitive: bool,
}

/// A part of a head's buffer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    pub(crate) start: u32,
    pub(crate) end: u32,
}

impl Head {
    /// A request's method.
    #[inline]
    pub fn method(&self) -> &[u8] {
        self.start.method.read(&self.bytes)
    }

    /// A request's path and query.
    #[inline]
    pub fn target(&self) -> &[u8] {
        self.start.target.read(&self.bytes)
    }

    /// The target up to its query.
    pub fn path(&self) -> &[u8] {
        let target = self.target();
        &target[..self.query_mark().unwrap_or(target.len())]
    }

    /// What follows the target's first `?`.
    pub fn query(&self) -> Option<&[u8]> {
        Some(&self.target()[self.query_mark()? + 1..])
    }

    /// `:scheme`, or the scheme of a target in absolute form.
    #[inline]
    pub fn scheme(&self) -> Option<&[u8]> {
        Some(self.start.scheme?.read(&self.bytes))
    }

    /// `:authority`, or the authority of a target in absolute form.
    #[inline]
    pub fn authority(&self) -> Option<&[u8]> {
        Some(self.start.authority?.read(&self.bytes))
    }

    /// `:protocol`, which an extended CONNECT has.
    #[inline]
    pub fn protocol(&self) -> Option<&[u8]> {
        Some(self.start.protocol?.read(&self.bytes))
    }

    /// The host and port that a request is for: its authority, or else its `Host`.
    pub fn host(&self) -> Option<&[u8]> {
        self.authority().or_else(|| self.get("host"))
    }

    /// The reason phrase of an HTTP/1 response.
    #[inline]
    pub fn reason(&self) -> &[u8] {
        self.start.reason.read(&self.bytes)
    }

    /// Replaces [`Self::method`].
    pub fn set_method(&mut self, method: &[u8]) -> Result<(), Invalid> {
        if method.is_empty() || token_len(method) < method.len() {
            return Err(Invalid::Method);
        }
        self.start.method = self.store(method)?;
        Ok(())
    }

    /// Replaces [`Self::target`].
    pub fn set_target(&mut self, target: &[u8]) -> Result<(), Invalid> {
        self.start.target = self.store_word(target)?;
        Ok(())
    }

    /// Replaces [`Self::scheme`].
    pub fn set_scheme(&mut self, scheme: &[u8]) -> Result<(), Invalid> {
        self.start.scheme = Some(self.store_word(scheme)?);
        Ok(())
    }

    /// Replaces [`Self::authority`].
    pub fn set_authority(&mut self, authority: &[u8]) -> Result<(), Invalid> {
        self.start.authority = Some(self.store_word(authority)?);
        Ok(())
    }

    /// Replaces [`Self::protocol`].
    pub fn set_protocol(&mut self, protocol: &[u8]) -> Result<(), Invalid> {
        self.start.protocol = Some(self.store_word(protocol)?);
        Ok(())
    }

    /// The bytes of memory that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.bytes.capacity() + self.entries.capacity() * size_of::<Entry>()
    }

    /// Makes it as new.
    #[inline]
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.entries.clear();
        (self.version, self.status) = (Version::default(), 0);
        (self.start, self.name_hashes, self.may_repeat) = Default::default();
    }

    pub(crate) fn store(&mut self, text: &[u8]) -> Result<Span, Invalid> {
        let end = u32::try_from(self.bytes.len() + text.len()).map_err(|_| Invalid::TooLarge)?;
        let start = self.bytes.len() as u32;
        self.bytes.extend_from_slice(text);
        Ok(Span { start, end })
    }

    fn store_word(&mut self, text: &[u8]) -> Result<Span, Invalid> {
        if target_len(text) < text.len() {
            return Err(Invalid::Target);
        }
        self.store(text)
    }

    fn query_mark(&self) -> Option<usize> {
        self.target().iter().position(|&byte| byte == b'?')
    }

    /// The parts of the first line, each under the name of its pseudo-header.
    fn start_line(&self) -> [(&'static str, Option<&[u8]>); 6] {
        [
            (":method", Some(self.method())),
            (":scheme", self.scheme()),
            (":authority", self.authority()),
            (":path", Some(self.target())),
            (":protocol", self.protocol()),
            ("reason", Some(self.reason())),
        ]
    }
}

impl Clone for Head {
    fn clone(&self) -> Self {
        Self {
            bytes: self.bytes.clone(),
            entries: self.entries.clone(),
            ..*self
        }
    }

    fn clone_from(&mut self, source: &Self) {
        self.bytes.clone_from(&source.bytes);
        self.entries.clone_from(&source.entries);
        (self.version, self.status) = (source.version, source.status);
        self.start = source.start;
        (self.name_hashes, self.may_repeat) = (source.name_hashes, source.may_repeat);
    }
}

/// Compares what two heads say, however their buffers are laid out.
impl PartialEq for Head {
    fn eq(&self, other: &Self) -> bool {
        (self.version, self.status) == (other.version, other.status)
            && self.start_line() == other.start_line()
            && self.fields().eq(other.fields())
    }
}

impl Eq for Head {}

/// Shows every value, tokens included, so it is not for logs.
impl fmt::Debug for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} ", self.version, self.status)?;
        let start = self.start_line().into_iter();
        let start = start.filter_map(|(name, text)| Some((name.as_bytes(), text?)));
        let all = start.chain(self.fields().map(|field| (field.name, field.value)));
        let text = String::from_utf8_lossy;
        f.debug_map()
            .entries(all.map(|(name, value)| (text(name), text(value))))
            .finish()
    }
}

/// The `http` crate allows nothing that a [`Head`] does not, so nothing is lost.
impl From<Request<()>> for Head {
    fn from(request: Request<()>) -> Self {
        let (mut head, uri) = (Self::default(), request.uri());
        let mut word = |text: &str| head.store_word(text.as_bytes()).ok();
        let start = StartLine {
            method: word(request.method().as_str()).unwrap_or_default(),
            scheme: uri.scheme_str().and_then(&mut word),
            authority: uri.authority().and_then(|it| word(it.as_str())),
            target: (uri.path_and_query())
                .and_then(|it| word(&it.to_string()))
                .unwrap_or_default(),
            ..StartLine::default()
        };
        (head.start, head.version) = (start, request.version());
        for (name, value) in request.headers() {
            let _ = match value.is_sensitive() {
                true => head.append_sensitive(name.as_ref(), value.as_bytes()),
                false => head.append(name.as_ref(), value.as_bytes()),
            };
        }
        head
    }
}

impl Span {
    #[inline]
    pub(crate) fn read(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.start as usize..self.end as usize]
    }

    #[inline]
    fn len(self) -> usize {
        (self.end - self.start) as usize
    }
}
