//! Passes one body on, in framing of our own.

use culvert_codec::codec;
use culvert_proto::h1::{self, Framing, Malformed};
use culvert_proto::head::Head;

use super::reader::HeadReader;
use crate::{limits, pool};

/// The fields that frame, route or authorize a message, and so are not passed on in its trailers.
const HEAD_ONLY: [&str; 12] = [
    "authorization",
    "cache-control",
    "content-encoding",
    "content-length",
    "content-range",
    "content-type",
    "host",
    "max-forwards",
    "set-cookie",
    "te",
    "trailer",
    "transfer-encoding",
];

pub(crate) fn remove_head_only(trailers: &mut Head) {
    trailers.retain(|field| !HEAD_ONLY.iter().any(|name| field.is(name)));
}

#[derive(Clone)]
pub(crate) struct Body {
    framing: Framing,
    /// Whether it goes out in chunks.
    is_chunked: bool,
    /// The bytes of framing since the last data. Extensions are among them, and are dropped.
    overhead: usize,
    trailers: HeadReader,
}

impl Body {
    /// A body that arrives with one framing and leaves with the other.
    pub(crate) fn new(arriving: Framing, leaving: Framing) -> Self {
        Self {
            framing: arriving,
            is_chunked: leaving == Framing::SizeStart,
            overhead: 0,
            trailers: HeadReader::default(),
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.framing == Framing::Done
    }

    pub(crate) fn ends_at_close(&self) -> bool {
        self.framing == Framing::UntilClose
    }

    /// Makes `head` say how a body that has not begun will be sent.
    pub(crate) fn declare(&self, head: &mut Head) -> Result<(), Malformed> {
        self.framing.declare(head)?;
        match Framing::of_request(head)? == self.framing {
            true => Ok(()),
            false => Err(Malformed::Length),
        }
    }

    /// Drops the body from `input`, if all of it is there.
    pub(crate) fn skip(&mut self, input: &mut &[u8]) {
        let mut framing = self.framing;
        if let (Ok(length), Framing::Done) = (framing.advance(input), framing) {
            (*input, self.framing) = (&input[length..], framing);
        }
    }

    /// Moves all that it can of the body from `input` to `out`.
    pub(crate) fn relay(
        &mut self,
        input: &mut &[u8],
        out: &mut Vec<u8>,
        on_trailers: impl FnOnce(&mut Head),
    ) -> Result<(), Malformed> {
        while !input.is_empty() && !self.is_done() {
            if self.framing == Framing::TrailerStart {
                return self.relay_trailers(input, out, on_trailers);
            }
            let before = input.len();
            let data = self.framing.decode(input)?;
            self.overhead += before - input.len() - data.len();
            if self.overhead > limits::CHUNK_LINE_BYTES {
                return Err(Malformed::Chunk);
            }
            if !data.is_empty() {
                self.overhead = 0;
            }
            match self.is_chunked {
                true => h1::encode_chunk(data, out),
                false => out.extend_from_slice(data),
            }
        }
        Ok(())
    }

    fn relay_trailers(
        &mut self,
        input: &mut &[u8],
        out: &mut Vec<u8>,
        on_trailers: impl FnOnce(&mut Head),
    ) -> Result<(), Malformed> {
        let bytes = *input;
        let Some(mut trailers) = self.trailers.read(h1::parse_trailers, input)? else {
            return Ok(());
        };
        // A proxy in front of us might end the body elsewhere if a line had no CR.
        self.framing.advance(&bytes[..bytes.len() - input.len()])?;
        remove_head_only(&mut trailers);
        on_trailers(&mut trailers);
        if self.is_chunked {
            h1::encode_last_chunk(&trailers, out);
        }
        pool::recycle_head(trailers);
        Ok(())
    }
}

codec! {
    struct Body { framing, is_chunked, overhead, trailers } check |it| {
        it.overhead <= u32::MAX as usize
    }
}
