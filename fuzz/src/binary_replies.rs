//! loadgen's readers of gRPC messages and of MongoDB's documents.

use bytes::Bytes;
use culvert_loadgen::{Deframer, Status, bson, frame};

use crate::wire::pieces;

/// Reads the bytes as a gRPC stream, and as a document.
pub fn check(input: &[u8]) {
    let whole = messages([input]);
    assert_eq!(messages(pieces(input)), whole, "cuts change the reading");
    if let (found, Ok(true)) = &whole {
        let framed = Vec::from_iter(found.iter().map(|it| frame(it, false)));
        assert_eq!(messages(framed.iter().map(|it| &it[..])), whole);
        if let Some((_, short)) = input.split_last() {
            assert_eq!(messages([short]).1, Ok(false), "a cut stream is whole");
        }
    }

    for (kind, name) in [
        (bson::DOUBLE, "ok"),
        (bson::STRING, "errmsg"),
        (bson::DOCUMENT, "value"),
        (bson::BINARY, "payload"),
    ] {
        let found = bson::field(input, kind, name);
        let in_half = bson::field(&input[..input.len() / 2], kind, name);
        assert!(
            in_half.is_none() || in_half == found,
            "a cut changes {name}"
        );
        if let Some(value) = found {
            let mut again = Vec::new();
            bson::document(&mut again, |out| bson::key(out, kind, name).extend(value));
            assert_eq!(bson::field(&again, kind, name), found);
        }
    }
}

/// The messages, and whether the stream ends between two.
fn messages<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Bytes>, Result<bool, Status>) {
    let (mut deframer, mut found) = (Deframer::default(), Vec::new());
    for piece in pieces {
        deframer.push(piece);
        while let Some(next) = deframer.next_message().transpose() {
            match next {
                Ok(message) => found.push(message),
                Err(status) => return (found, Err(status)),
            }
        }
    }
    (found, Ok(deframer.is_empty()))
}
