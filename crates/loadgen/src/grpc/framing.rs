//! Messages on a stream: a compression flag, a 32-bit length, then the bytes.

use std::io::{Read, Write};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use prost::Message;

use super::Status;

const PREFIX: usize = 5;
/// The default limit of gRPC's own libraries. It holds before and after decompression.
const MAX_MESSAGE: usize = 4 << 20;

/// Encodes and frames `message`, uncompressed.
pub(crate) fn encode(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut framed = prefix(false, length);
    message
        .encode(&mut framed)
        .expect("a vector grows as needed");
    framed.into()
}

/// Frames an encoded message, compressing it if asked to.
pub fn frame(message: &[u8], gzip: bool) -> Bytes {
    let compressed = gzip.then(|| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder
            .write_all(message)
            .and_then(|()| encoder.finish())
            .expect("a vector grows as needed")
    });
    let message = compressed.as_deref().unwrap_or(message);
    let mut framed = prefix(gzip, message.len());
    framed.extend_from_slice(message);
    framed.into()
}

fn prefix(compressed: bool, length: usize) -> Vec<u8> {
    let mut framed = Vec::with_capacity(PREFIX + length);
    framed.put_u8(compressed.into());
    framed.put_u32(length as u32);
    framed
}

/// Cuts a stream's bytes into messages. Drain it after each push, and it holds at most one.
#[derive(Debug, Default)]
pub struct Deframer {
    buffer: BytesMut,
}

impl Deframer {
    /// Takes the next bytes of the stream.
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next whole message, if there is one. A compressed message is taken to be gzip.
    pub fn next_message(&mut self) -> Result<Option<Bytes>, Status> {
        let Some(&[flag, a, b, c, d]) = self.buffer.first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if flag > 1 {
            return Err(Status::new(Status::INTERNAL, "not a gRPC message"));
        }
        if length > MAX_MESSAGE {
            return Err(too_large());
        }
        if self.buffer.len() < PREFIX + length {
            return Ok(None);
        }
        self.buffer.advance(PREFIX);
        let message = self.buffer.split_to(length).freeze();
        if flag == 0 {
            Ok(Some(message))
        } else {
            decompress(&message).map(Some)
        }
    }

    /// Whether the bytes so far end between two messages.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }
}

fn decompress(message: &[u8]) -> Result<Bytes, Status> {
    let mut plain = Vec::new();
    match GzDecoder::new(message)
        .take(MAX_MESSAGE as u64 + 1)
        .read_to_end(&mut plain)
    {
        Ok(length) if length > MAX_MESSAGE => Err(too_large()),
        Ok(_) => Ok(plain.into()),
        Err(error) => Err(Status::new(
            Status::INTERNAL,
            format!("bad gzip message: {error}"),
        )),
    }
}

fn too_large() -> Status {
    Status::new(Status::RESOURCE_EXHAUSTED, "a message is larger than 4 MiB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_any_split() {
        let stream = [
            frame(b"one", false),
            frame(b"", false),
            frame(b"three", true),
        ]
        .concat();
        for size in 1..=stream.len() {
            let (mut deframer, mut messages) = (Deframer::default(), Vec::new());
            for chunk in stream.chunks(size) {
                deframer.push(chunk);
                messages.extend(std::iter::from_fn(|| deframer.next_message().unwrap()));
            }
            assert_eq!(messages, ["one", "", "three"]);
            assert!(deframer.is_empty());
        }
    }

    #[test]
    fn oversize_messages_are_refused_even_when_compressed() {
        for stream in [
            vec![0, 0, 0x40, 0, 1].into(),
            frame(&vec![0; MAX_MESSAGE + 1], true),
        ] {
            let mut deframer = Deframer::default();
            deframer.push(&stream);
            assert_eq!(deframer.next_message(), Err(too_large()));
        }
    }
}
