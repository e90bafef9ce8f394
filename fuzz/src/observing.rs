//! The parser that finds requests for dry-run and AUDIT rules.

use culvert_proto::h1::MAX_HEAD_BYTES;
use culvert_proto::h2::PREFACE;
use culvert_proto::sniff::RequestParser;

use crate::wire::pieces;

pub(crate) fn check(input: &[u8]) {
    for input in [input, &[PREFACE, input].concat()] {
        assert_eq!(
            follow(pieces(input)),
            follow([input]),
            "cuts change the requests"
        );
    }
}

fn follow<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
    let (mut parser, mut all) = (RequestParser::default(), Vec::new());
    for piece in pieces {
        parser.push(piece, &mut |event| all.push(format!("{event:?}")));
        assert!(parser.held_bytes() <= 3 * MAX_HEAD_BYTES);
    }
    all
}
