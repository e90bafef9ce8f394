//! MongoDB: each call stores the payload in the worker's document, and checks the copy that comes back.

pub mod bson;

use std::future::poll_fn;
use std::rc::Rc;

use bytes::Bytes;
use tokio::io::AsyncReadExt;

use self::bson::{BINARY, BOOLEAN, DOCUMENT, DOUBLE, INT64, STRING};
use self::bson::{document, field, key, string, write_length};
use super::dial::Stream;
use super::{Cause, Dialer, Failure, Outcome, Reply};

/// Leaves room in a document, which holds 16 MiB.
pub(super) const MAX_PAYLOAD: usize = 15 << 20;
/// What a reply may hold beside the payload.
const REPLY_OVERHEAD: usize = 64 << 10;
const OP_MSG: u32 = 2013;
/// A message's four header fields, its flags, and the kind of its one section.
const PREFIX: usize = 21;

pub(crate) struct Client {
    dialer: Rc<Dialer>,
    payload: Bytes,
    worker: usize,
    calls: u64,
    buffer: Vec<u8>,
    stream: Option<Stream>,
}

impl Client {
    pub(super) fn new(dialer: Rc<Dialer>, payload: &Bytes, worker: usize) -> Self {
        Self {
            dialer,
            payload: payload.clone(),
            worker,
            calls: 0,
            buffer: Vec::new(),
            stream: None,
        }
    }

    pub(super) async fn call(&mut self) -> Result<Reply, Failure> {
        let mut stream = self.dialer.reuse(self.stream.take()).await?;
        self.calls += 1;
        request(&mut self.buffer, self.worker, self.calls, &self.payload);
        let mut sent = 0;
        poll_fn(|cx| stream.poll_send(cx, &self.buffer, &mut sent)).await?;
        self.dialer.usage.borrow_mut().sent += sent as u64;

        let length = stream.io.read_u32_le().await? as usize;
        if !(PREFIX..=self.payload.len() + REPLY_OVERHEAD).contains(&length) {
            return Err(malformed());
        }
        self.buffer.resize(length, 0);
        let rest = stream.io.read_exact(&mut self.buffer[4..]).await;
        rest.map_err(|_| Failure::ended(true))?;
        self.dialer.usage.borrow_mut().received += length as u64;
        check(&self.buffer[PREFIX..], &self.payload)?;
        self.stream = Some(stream);
        Ok(Outcome::Carried.into())
    }
}

/// The call's number is stored too, since MongoDB skips a write that changes nothing.
fn request(out: &mut Vec<u8>, worker: usize, call: u64, payload: &[u8]) {
    out.clear();
    out.extend(
        [0, call as u32, 0, OP_MSG, 0]
            .map(u32::to_le_bytes)
            .as_flattened(),
    );
    out.push(0);
    document(out, |out| {
        string(out, "findAndModify", "calls");
        document(key(out, DOCUMENT, "query"), |out| {
            key(out, INT64, "_id").extend((worker as u64).to_le_bytes());
        });
        document(key(out, DOCUMENT, "update"), |out| {
            key(out, INT64, "call").extend(call.to_le_bytes());
            key(out, BINARY, "payload").extend((payload.len() as u32).to_le_bytes());
            out.push(0);
            out.extend(payload);
        });
        key(out, BOOLEAN, "upsert").push(1);
        key(out, BOOLEAN, "new").push(1);
        string(out, "$db", "loadgen");
    });
    write_length(out, 0);
}

fn check(reply: &[u8], payload: &[u8]) -> Result<(), Failure> {
    if field(reply, DOUBLE, "ok").ok_or_else(malformed)? != 1_f64.to_le_bytes() {
        let reason = field(reply, STRING, "errmsg").and_then(|text| text.get(4..text.len() - 1));
        let reason = String::from_utf8_lossy(reason.unwrap_or_default());
        return Err(Failure::new(
            Cause::Protocol,
            format!("MongoDB refused the write: {reason}"),
        ));
    }
    let stored = field(reply, DOCUMENT, "value").and_then(|value| field(value, BINARY, "payload"));
    match stored.and_then(|binary| binary.get(5..)) == Some(payload) {
        true => Ok(()),
        false => Err(Failure::new(
            Cause::Mismatch,
            "the document came back without the payload",
        )),
    }
}

fn malformed() -> Failure {
    Failure::new(Cause::Protocol, "the reply is not MongoDB's")
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &[u8] = b"\x2a\0\0\0\x03value\0\x15\0\0\0\x05payload\0\x02\0\0\0\0hi\0\
        \x01ok\0\0\0\0\0\0\0\xf0\x3f\0";

    #[test]
    fn only_a_reply_with_the_payload_is_a_success() {
        let cause = |reply, payload| check(reply, payload).err().map(|failure| failure.cause);
        assert_eq!(cause(STORED, b"hi"), None);
        assert_eq!(cause(STORED, b"ho"), Some(Cause::Mismatch));
        for length in 0..STORED.len() - 1 {
            assert_eq!(cause(&STORED[..length], b"hi"), Some(Cause::Protocol));
        }
        let refusal = b"\x20\0\0\0\x01ok\0\0\0\0\0\0\0\0\0\x02errmsg\0\x03\0\0\0no\0\0";
        let failure = check(refusal, b"hi").unwrap_err();
        assert!(failure.to_string().ends_with("refused the write: no"));
    }
}
