//! `-sse`: reading a reply as events, and judging whether it was whole.

use std::rc::Rc;

use culvert_results::redact;

use super::sse::Parser;
use super::tokens::Meaning;
use crate::client::meter::{Ending, Meter};
use crate::client::{Cause, Failure};
use crate::clock;

pub(super) struct EventReader {
    pub(super) meter: Rc<Meter>,
    /// `-sse-last`, or empty.
    last: String,
    parser: Parser,
    has_finished: bool,
    is_at_last: bool,
}

impl EventReader {
    pub(super) fn new(meter: Rc<Meter>, last: String) -> Self {
        Self {
            meter,
            last,
            parser: Parser::default(),
            has_finished: false,
            is_at_last: false,
        }
    }

    /// Starts on a reply whose head has just come.
    pub(super) fn begin(&mut self) {
        (self.parser, self.has_finished, self.is_at_last) = Default::default();
        self.meter.active.set(clock::now());
        self.meter
            .is_finite
            .update(|known| known || !self.last.is_empty());
    }

    pub(super) fn take(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let (now, meter, last) = (clock::now(), &*self.meter, self.last.as_bytes());
        meter.active.set(now);
        self.parser.push(bytes, |event| {
            if meter.has_enough() {
                return Ok(());
            }
            let meaning = Meaning::of(event, meter.marks.get().is_of_tokens);
            if meaning.is_error {
                let said = match redact::holds_secret(event.data) {
                    true => redact::REDACTED.into(),
                    false => String::from_utf8_lossy(event.data),
                };
                return Err(Failure::new(
                    Cause::ErrorEvent,
                    format!("the stream sent an error: {said}"),
                ));
            }
            let is_marker = !last.is_empty() && (event.name == last || event.data == last);
            let is_last =
                is_marker || (!last.is_empty() && memchr::memmem::find(event.data, last).is_some());
            self.is_at_last = is_last || (self.is_at_last && !meaning.has_content);
            self.has_finished |= meaning.is_finish;
            meter
                .is_finite
                .update(|known| known || meaning.is_of_tokens);
            if meaning.is_of_tokens && !meter.marks.get().is_of_tokens {
                meter.begin_tokens();
            }
            meter.marks.update(|mut marks| {
                marks.input_tokens = meaning.input_tokens.or(marks.input_tokens);
                marks.output_tokens = meaning.output_tokens.or(marks.output_tokens);
                marks
            });
            if meaning.has_content && !is_marker {
                meter.event(now);
            }
            Ok(())
        })
    }

    pub(super) fn end(&self, ending: Ending) -> Result<(), Failure> {
        let marks = self.meter.marks.get();
        let (cause, detail) = match ending {
            _ if marks.events == 0 => (
                Cause::NoEvents,
                "the reply had no event with content; a model's server needs \"stream\": true in the request",
            ),
            Ending::ByClient => return Ok(()),
            _ if !self.last.is_empty() && !self.is_at_last => (
                Cause::Truncated,
                "the stream did not end with the event of -sse-last",
            ),
            _ if self.last.is_empty() && marks.is_of_tokens && !self.has_finished => (
                Cause::Truncated,
                "the stream ended with neither a finish_reason nor [DONE]",
            ),
            Ending::ByServer => return Ok(()),
        };
        Err(Failure::new(cause, detail))
    }
}
