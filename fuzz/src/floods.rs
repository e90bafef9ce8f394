//! The flood guard of an inspected HTTP/2 connection, beside a count of the same frames.

use std::time::Instant;

use culvert_proto::h2::{FloodGuard, PREFACE, TokenBucket, kind};

use crate::wire::pieces;

/// The guard starts with only this many tokens, so that a short input can use them up.
const TOKENS: usize = 4;

const PING: [u8; 9] = [0, 0, 0, kind::PING, 0, 0, 0, 0, 0];

/// The frames of an inspected HTTP/2 client. The clock stands still, so no token comes back.
pub fn check(input: &[u8]) {
    let outcome = follow([input]);
    assert_eq!(follow(pieces(input)), outcome, "cuts change the outcome");

    let (mut control_frames, mut heads, mut rest) = (0, 0, input);
    while let Some((&[a, b, c, kind, ..], after)) = rest.split_first_chunk::<9>() {
        match kind {
            kind::HEADERS => heads += 1,
            kind::DATA | kind::CONTINUATION => {}
            _ => control_frames += 1,
        }
        let len = u32::from_be_bytes([0, a, b, c]) as usize;
        rest = after.get(len..).unwrap_or_default();
    }
    assert_eq!(outcome.is_none(), control_frames > TOKENS, "a wrong count");
    if let Some((requests, _)) = outcome {
        assert!(requests <= heads, "a request that was never sent");
    }
}

/// The requests and the unfinished block, or `None` after a flood.
fn follow<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Option<(u32, Option<usize>)> {
    let now = Instant::now();
    let mut guard = FloodGuard::new(now);
    let opening = [PREFACE, &PING.repeat(TokenBucket::BURST as usize - TOKENS)].concat();
    guard.receive(&opening, || now).unwrap();
    for piece in pieces {
        guard.receive(piece, || now).ok()?;
    }
    Some((guard.requests(), guard.unfinished_block()))
}
