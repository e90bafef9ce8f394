//! What is done with a reply of either HTTP version: count it, unzip it, print it.

use std::cell::Cell;
use std::io::{self, Write};

use flate2::write::GzDecoder;
use httparse::Header;

use super::Setup;
use super::parser::Events;
use crate::client::{Cause, Failure, Outcome, Reply};

/// A small body can unzip to a thousand times its size, which must not outlast the timeout.
const MAX_UNZIPPED: u64 = 256 << 20;

/// Where `curl` puts a reply's head. The body goes to standard output.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Print {
    NoHead,
    /// Except that of an error, which goes with its body, as in Fortio.
    HeadToStderr,
    HeadToStdout,
}

pub(super) struct Receiver<'a> {
    setup: &'a Setup,
    print: Option<Print>,
    /// The bytes of the body so far, as they came.
    received: &'a Cell<u64>,
    status: u16,
    location: Option<String>,
    head_size: usize,
    /// For HTTP/1: every byte of the reply.
    pub(super) wire_size: u64,
    body: Body,
    gunzip: Option<Box<GzDecoder<Body>>>,
}

impl<'a> Receiver<'a> {
    pub(super) fn new(setup: &'a Setup, print: Option<Print>, received: &'a Cell<u64>) -> Self {
        received.set(0);
        Self {
            setup,
            print,
            received,
            status: 0,
            location: None,
            head_size: 0,
            wire_size: 0,
            body: Body::default(),
            gunzip: None,
        }
    }

    /// Takes the final status. `header` looks up a header by its name in lower case.
    pub(super) fn begin<'h>(&mut self, status: u16, header: impl Fn(&str) -> Option<&'h [u8]>) {
        self.status = status;
        if self.setup.follow.is_some() && matches!(status, 301..=303 | 307 | 308) {
            self.location = header("location").map(|text| String::from_utf8_lossy(text).into());
        }
        self.body.print = self.print.is_some() && self.location.is_none();
        if self.setup.gunzip
            && header("content-encoding").is_some_and(|name| name.eq_ignore_ascii_case(b"gzip"))
        {
            self.gunzip = Some(Box::new(GzDecoder::new(self.body)));
        }
    }

    fn is_success(&self) -> bool {
        Outcome::Http(self.status).is_success()
    }

    /// With `-L`: the status and the location of a redirect.
    pub(super) fn redirect(&mut self) -> Option<(u16, String)> {
        Some((self.status, self.location.take()?))
    }

    pub(super) fn finish(mut self) -> Result<Reply, Failure> {
        // A reply without a body, as to HEAD, may still name an encoding.
        if let Some(gunzip) = self.gunzip.filter(|_| self.received.get() > 0) {
            self.body = gunzip.finish().map_err(bad_gzip)?;
        }
        let (size, head_size) = match self.setup.standard {
            true => (self.body.length, 0),
            false => (self.wire_size, self.head_size as u32),
        };
        Ok(Reply {
            outcome: Outcome::Http(self.status),
            size,
            head_size,
        })
    }
}

impl Events for Receiver<'_> {
    fn head(&mut self, status: u16, headers: &[Header<'_>], raw: &[u8]) {
        self.head_size = raw.len();
        self.begin(status, |name| {
            let found = headers.iter().find(|h| h.name.eq_ignore_ascii_case(name));
            found.map(|header| header.value)
        });
        match self.print {
            None | Some(Print::NoHead) => {}
            Some(Print::HeadToStderr) if self.is_success() => drop(io::stderr().write_all(raw)),
            Some(_) => print(raw),
        }
    }

    #[inline]
    fn body(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.received.update(|length| length + bytes.len() as u64);
        let Some(gunzip) = &mut self.gunzip else {
            self.body.take(bytes);
            return Ok(());
        };
        gunzip.write_all(bytes).map_err(bad_gzip)
    }
}

#[derive(Clone, Copy, Default)]
struct Body {
    length: u64,
    print: bool,
}

impl Body {
    #[inline]
    fn take(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        if self.print {
            print(bytes);
        }
    }
}

/// Takes the unzipped body.
impl Write for Body {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.length > MAX_UNZIPPED {
            return Err(io::Error::other("it is larger than 256 MiB"));
        }
        self.take(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// As in Fortio, the reply's status decides how `curl` ends, whoever reads its output.
fn print(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    let _ = stdout.write_all(bytes).and_then(|()| stdout.flush());
}

fn bad_gzip(error: io::Error) -> Failure {
    Failure::new(Cause::Protocol, format!("cannot unzip the body: {error}"))
}
