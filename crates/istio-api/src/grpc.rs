//! gRPC's message framing.
//!
//! Each message gets a buffer of its own, so nothing of a very large one outlives its decoding.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;

/// A flag for compression, then the length.
const HEADER: usize = 5;

/// Encodes `message` for the body of a request or a response.
pub fn frame(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut framed = Vec::with_capacity(HEADER + length);
    framed.put_u8(0);
    // No peer accepts a message of anywhere near this length.
    framed.put_u32(length.try_into().unwrap_or(u32::MAX));
    message
        .encode(&mut framed)
        .expect("a Vec has room for anything");
    framed.into()
}

/// Finds the messages in a body, however it is cut up.
pub struct Deframer {
    limit: usize,
    /// The length of the message being read; `None` while its header is.
    length: Option<usize>,
    partial: Vec<u8>,
}

/// A body that cannot be read further.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a message is compressed, or this is not gRPC")]
    Compressed,
    #[error("a message of {length} bytes is over the limit of {limit}")]
    TooLarge { length: usize, limit: usize },
}

impl Deframer {
    /// Accepts messages of up to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            length: None,
            partial: Vec::new(),
        }
    }

    /// Takes from `input` until a message is complete or nothing is left.
    pub fn read(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, FrameError> {
        loop {
            let missing = self.length.unwrap_or(HEADER) - self.partial.len();
            let taken = input.split_to(missing.min(input.len()));
            self.partial.extend_from_slice(&taken);
            if taken.len() < missing {
                return Ok(None);
            }
            let mut whole = Bytes::from(std::mem::take(&mut self.partial));
            if self.length.take().is_some() {
                return Ok(Some(whole));
            }
            if whole.get_u8() != 0 {
                return Err(FrameError::Compressed);
            }
            let (length, limit) = (whole.get_u32() as usize, self.limit);
            if length > limit {
                return Err(FrameError::TooLarge { length, limit });
            }
            self.partial.reserve_exact(length);
            self.length = Some(length);
        }
    }

    /// Whether a body that ended here would have been cut short.
    pub fn is_inside_message(&self) -> bool {
        self.length.is_some() || !self.partial.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_same_messages_however_the_body_is_cut() {
        let sent = ["first", "", "third"].map(String::from);
        let body = sent.each_ref().map(frame).concat();
        for size in 1..=body.len() {
            let (mut deframer, mut found) = (Deframer::new(7), Vec::new());
            for mut chunk in body.chunks(size).map(Bytes::copy_from_slice) {
                while let Some(message) = deframer.read(&mut chunk).unwrap() {
                    found.push(String::decode(message).unwrap());
                }
            }
            assert_eq!(found, sent);
            assert!(!deframer.is_inside_message());
        }
    }

    #[test]
    fn refuses_a_message_by_its_header() {
        let read = |header: &'static [u8]| Deframer::new(7).read(&mut Bytes::from_static(header));
        assert_eq!(read(&[0, 0, 0, 0, 7]), Ok(None));
        assert_eq!(read(&[1, 0, 0, 0, 7]), Err(FrameError::Compressed));
        let (length, limit) = (8, 7);
        assert_eq!(
            read(&[0, 0, 0, 0, 8]),
            Err(FrameError::TooLarge { length, limit })
        );
    }
}
