//! loadgen's reader of server-sent events.

use culvert_loadgen::sse::Parser;

use crate::wire::pieces;

/// Reads the bytes as a stream of events.
pub fn check(input: &[u8]) {
    let whole = events([input]);
    assert_eq!(events(pieces(input)), whole, "cuts change the reading");
    let half = events([&input[..input.len() / 2]]);
    assert!(
        whole.starts_with(&half),
        "a cut stream has an event of its own"
    );

    let mut again = Vec::new();
    for (name, data) in &whole {
        again.extend([b"event: ", &name[..], b"\r\n"].concat());
        for line in data.split(|&byte| byte == b'\n') {
            again.extend([b"data: ", line, b"\r"].concat());
        }
        again.push(b'\r');
    }
    assert_eq!(events([&again[..]]), whole);
}

/// The type and the data of each.
fn events<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<(Vec<u8>, Vec<u8>)> {
    let (mut parser, mut found) = (Parser::default(), Vec::new());
    for piece in pieces {
        let taken = parser.push(piece, |event| {
            found.push((event.name.to_vec(), event.data.to_vec()));
            Ok(())
        });
        taken.expect("only size is refused");
    }
    found
}
