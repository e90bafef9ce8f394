//! What is done with a reply of either HTTP version: count it, unzip it, check it, print it.

use std::io::{self, Write};

use culvert_results::Timing;
use flate2::write::GzDecoder;
use httparse::Header;

use super::Setup;
use super::events::EventReader;
use super::parser::Events;
use crate::client::meter::Ending;
use crate::client::{Cause, Failure, Marks, Outcome, Reply};
use crate::clock;
use crate::mix::{Checks, Inspector, Miss};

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

/// What a client keeps from one reply to the next. It outlives a call that is given up.
#[derive(Default)]
pub(super) struct Reading {
    pub(super) print: Option<Print>,
    pub(super) marks: Marks,
    inspector: Inspector,
    pub(super) events: Option<Box<EventReader>>,
}

pub(super) struct Receiver<'a> {
    setup: &'a Setup,
    checks: &'a Checks,
    reading: &'a mut Reading,
    status: u16,
    location: Option<String>,
    head_size: usize,
    /// For HTTP/1: every byte of the reply.
    pub(super) wire_size: u64,
    /// The bytes of the body, unzipped.
    length: u64,
    gunzip: Option<Box<GzDecoder<Vec<u8>>>>,
}

impl<'a> Receiver<'a> {
    #[inline]
    pub(super) fn new(setup: &'a Setup, checks: &'a Checks, reading: &'a mut Reading) -> Self {
        (reading.marks.received, reading.marks.first_byte) = (0, None);
        Self {
            setup,
            checks,
            reading,
            status: 0,
            location: None,
            head_size: 0,
            wire_size: 0,
            length: 0,
            gunzip: None,
        }
    }

    /// Notes that the reply has begun. One that ends in the same read needs no time of its own.
    #[inline]
    pub(super) fn mark_first_byte(&mut self) {
        self.reading.marks.first_byte.get_or_insert_with(clock::now);
    }

    /// Takes the final status. `header` looks up a header by its name in lower case.
    pub(super) fn begin<'h>(&mut self, status: u16, header: impl Fn(&str) -> Option<&'h [u8]>) {
        self.status = status;
        if self.setup.follow.is_some() && matches!(status, 301..=303 | 307 | 308) {
            self.location = header("location").map(|text| String::from_utf8_lossy(text).into());
        }
        if self.checks.read_body() {
            self.reading.inspector.reset();
        }
        if let Some(events) = &mut self.reading.events {
            // Events may come in the same read as the head, and must not seem to precede it.
            let first_byte = *self.reading.marks.first_byte.get_or_insert_with(clock::now);
            events.begin();
            if matches!(status, 200..=299) {
                events.meter.first(Timing::FirstByte, first_byte);
            }
        }
        if (self.setup.gunzip || self.checks.read_body())
            && header("content-encoding").is_some_and(|name| name.eq_ignore_ascii_case(b"gzip"))
        {
            self.gunzip = Some(Box::new(GzDecoder::new(Vec::new())));
        }
    }

    fn is_success(&self) -> bool {
        Outcome::Http(self.status).is_success()
    }

    /// With `-L`: the status and the location of a redirect. The next reply may then be taken.
    #[inline]
    pub(super) fn redirect(&mut self) -> Option<(u16, String)> {
        let location = self.location.take()?;
        (self.reading.marks.received, self.reading.marks.first_byte) = (0, None);
        (self.length, self.gunzip) = (0, None);
        Some((self.status, location))
    }

    /// The reader of events, unless the reply is an error or a redirect, which have none.
    #[inline]
    fn events(&mut self) -> Option<&mut EventReader> {
        (self.reading.events.as_deref_mut()).filter(|_| matches!(self.status, 200..=299))
    }

    /// As [`Self::finish`], for a stream.
    pub(super) fn finish_stream(mut self, ending: Ending) -> Result<Reply, Failure> {
        if self.status == 0 {
            return Err(Failure::new(
                Cause::Timeout,
                "the stream's time was up before its reply began",
            ));
        }
        if ending == Ending::ByClient {
            self.gunzip = None;
            self.wire_size = self.head_size as u64 + self.reading.marks.received;
        }
        // An unexpected status is the better cause.
        if self.checks.allow(self.status) != Some(false) {
            self.events().map_or(Ok(()), |events| events.end(ending))?;
        }
        self.finish()
    }

    #[inline]
    pub(super) fn finish(mut self) -> Result<Reply, Failure> {
        // A reply without a body, as to HEAD, may still name an encoding.
        if let Some(gunzip) = self
            .gunzip
            .take()
            .filter(|_| self.reading.marks.received > 0)
        {
            self.take(&gunzip.finish().map_err(bad_gzip)?)?;
        }
        let (size, head_size) = match self.setup.standard {
            true => (self.length, 0),
            false => (self.wire_size, self.head_size as u32),
        };
        Ok(Reply {
            outcome: self.judge(),
            size,
            head_size,
        })
    }

    #[inline]
    fn judge(&mut self) -> Outcome {
        let (checks, status) = (self.checks, self.status);
        let miss = match checks.allow(status) {
            None if !checks.read_body() || !self.is_success() => return Outcome::Http(status),
            Some(false) => Some(Miss::Status),
            _ if !checks.read_body() => None,
            _ => {
                // Parsing is the generator's work, and no part of the target's time.
                self.reading.marks.ended = checks.parse_body().then(clock::now);
                self.reading.inspector.miss(checks)
            }
        };
        Outcome::Checked(status, miss)
    }

    /// Takes the next bytes of the unzipped body.
    #[inline]
    fn take(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.length += bytes.len() as u64;
        if self.location.is_some() {
            return Ok(());
        }
        if self.reading.print.is_some() {
            print(bytes);
        }
        if self.checks.read_body() {
            self.reading.inspector.take(self.checks, bytes);
        }
        self.events().map_or(Ok(()), |events| events.take(bytes))
    }

    fn unzip(&mut self, gunzip: &mut GzDecoder<Vec<u8>>, mut bytes: &[u8]) -> Result<(), Failure> {
        while !bytes.is_empty() {
            match gunzip
                .write(bytes)
                .and_then(|taken| gunzip.flush().map(|()| taken))
            {
                Ok(0) => return Err(bad_gzip("bytes follow its end")),
                Ok(taken) => bytes = &bytes[taken..],
                Err(error) => return Err(bad_gzip(error)),
            }
            self.take(gunzip.get_ref())?;
            gunzip.get_mut().clear();
        }
        // A stream may go on for ever, and what one piece can unzip to is bounded.
        match self.length > MAX_UNZIPPED && self.reading.events.is_none() {
            true => Err(bad_gzip("it is larger than 256 MiB")),
            false => Ok(()),
        }
    }
}

impl Events for Receiver<'_> {
    fn head(&mut self, status: u16, headers: &[Header<'_>], raw: &[u8]) {
        self.head_size = raw.len();
        self.begin(status, |name| {
            let found = headers.iter().find(|h| h.name.eq_ignore_ascii_case(name));
            found.map(|header| header.value)
        });
        match self.reading.print {
            None | Some(Print::NoHead) => {}
            Some(Print::HeadToStderr) if self.is_success() => drop(io::stderr().write_all(raw)),
            Some(_) => print(raw),
        }
    }

    #[inline]
    fn body(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.reading.marks.received += bytes.len() as u64;
        let Some(mut gunzip) = self.gunzip.take() else {
            return self.take(bytes);
        };
        self.unzip(&mut gunzip, bytes)?;
        self.gunzip = Some(gunzip);
        Ok(())
    }
}

/// As in Fortio, the reply's status decides how `curl` ends, whoever reads its output.
fn print(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    let _ = stdout.write_all(bytes).and_then(|()| stdout.flush());
}

fn bad_gzip(why: impl std::fmt::Display) -> Failure {
    Failure::new(Cause::Protocol, format!("cannot unzip the body: {why}"))
}
