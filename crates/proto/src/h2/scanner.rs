//! Follows the frames of an HTTP/2 connection whose bytes something else interprets.

use culvert_codec::codec;

use super::frame::{HEAD_LEN, Head, PREFACE};

/// As much of one frame as has arrived at once.
pub(crate) struct FramePart<'a> {
    /// The head of the frame.
    pub(crate) head: Head,
    /// The bytes of its payload that have just arrived.
    pub(crate) payload: &'a [u8],
    /// Whether this is the first that is seen of the frame.
    pub(crate) is_first: bool,
    /// Whether they end the frame.
    pub(crate) is_last: bool,
}

/// Finds where frames begin and end, and checks nothing. The default is for what a server sends.
#[derive(Clone, Debug, Default)]
pub(crate) struct FrameScanner {
    /// What is left of the client's preface.
    skipped: usize,
    head: [u8; HEAD_LEN],
    /// How much of the current frame has passed, its head included.
    passed: usize,
}

impl FrameScanner {
    /// Makes a scanner for what a client sends, which starts with the preface.
    pub(crate) fn of_client() -> Self {
        Self {
            skipped: PREFACE.len(),
            ..Self::default()
        }
    }

    /// Takes the next part of a frame off `bytes`. `None` leaves them empty.
    pub(crate) fn next_part<'a>(&mut self, bytes: &mut &'a [u8]) -> Option<FramePart<'a>> {
        self.skipped -= take(bytes, self.skipped).len();
        if bytes.is_empty() {
            return None;
        }
        let is_first = self.passed < HEAD_LEN;
        if is_first {
            let part = take(bytes, HEAD_LEN - self.passed);
            self.head[self.passed..][..part.len()].copy_from_slice(part);
            self.passed += part.len();
            if self.passed < HEAD_LEN {
                return None;
            }
        }
        let head = Head::decode(self.head);
        let left = HEAD_LEN + head.len - self.passed;
        let payload = take(bytes, left);
        let is_last = payload.len() == left;
        self.passed = if is_last {
            0
        } else {
            self.passed + payload.len()
        };
        Some(FramePart {
            head,
            payload,
            is_first,
            is_last,
        })
    }
}

/// Splits up to `most` bytes off the front.
pub(crate) fn take<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    let front;
    (front, *bytes) = bytes.split_at(most.min(bytes.len()));
    front
}

codec! {
    struct FrameScanner { skipped, head, passed } check |it| {
        it.skipped <= PREFACE.len() && it.passed <= HEAD_LEN + Head::decode(it.head).len
    }
}
