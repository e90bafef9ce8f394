//! Finds frames in a run of bytes that may be cut anywhere.
//!
//! The payload of DATA is passed on in place as it arrives. Other frames are small, and are held
//! until they are whole.

use std::borrow::Cow;
use std::mem;

use culvert_codec::codec;

use super::Violation;
use super::frame::{HEAD_LEN, Head, MAX_FRAME_SIZE, PREFACE, StreamId, flag, kind};

#[derive(Debug, PartialEq)]
pub(super) enum Piece<'a> {
    /// A whole frame other than DATA.
    Frame(Head, Cow<'a, [u8]>),
    /// The start of a DATA frame. `padding` of its length will not be seen.
    DataStart { head: Head, padding: usize },
    /// Some of that frame's payload. Empty only if all of it is.
    Data {
        head: Head,
        bytes: &'a [u8],
        is_last: bool,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Deframer {
    state: State,
    /// The part of a head or payload that came before the current input.
    partial: Vec<u8>,
    max_data_len: usize,
    max_other_len: usize,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Preface {
        matched: usize,
    },
    Head,
    Payload(Head),
    PadLength(Head),
    Data {
        head: Head,
        left: usize,
        padding: usize,
    },
    Padding {
        left: usize,
    },
}

impl Deframer {
    pub(super) fn new(expect_preface: bool, max_data_len: usize, max_other_len: usize) -> Self {
        let state = if expect_preface {
            State::Preface { matched: 0 }
        } else {
            State::Head
        };
        Self {
            state,
            partial: Vec::new(),
            max_data_len,
            max_other_len,
        }
    }

    /// Takes the next piece off `input`. `None` means that all of `input` has been taken.
    pub(super) fn next<'a>(
        &mut self,
        input: &mut &'a [u8],
    ) -> Result<Option<Piece<'a>>, Violation> {
        loop {
            match self.state {
                State::Preface { matched } => {
                    let bytes = take(input, PREFACE.len() - matched);
                    if !PREFACE[matched..].starts_with(bytes) {
                        return Err(Violation::Preface);
                    }
                    if matched + bytes.len() < PREFACE.len() {
                        self.state = State::Preface {
                            matched: matched + bytes.len(),
                        };
                        return Ok(None);
                    }
                    self.state = State::Head;
                }

                State::Head => {
                    let whole = self.whole(input, HEAD_LEN);
                    let Some(head) = whole.and_then(|bytes| bytes.first_chunk().copied()) else {
                        return Ok(None);
                    };
                    let head = Head::decode(head);
                    self.check_len(head)?;
                    match (head.kind, head.has(flag::PADDED)) {
                        (kind::DATA, false) => return Ok(Some(self.start_data(head, 0))),
                        (kind::DATA, true) => self.state = State::PadLength(head),
                        _ => self.state = State::Payload(head),
                    }
                }

                State::Payload(head) => {
                    let Some(payload) = self.whole(input, head.len) else {
                        return Ok(None);
                    };
                    self.state = State::Head;
                    return Ok(Some(Piece::Frame(head, payload)));
                }

                State::PadLength(head) => {
                    let Some(&len) = input.split_off_first() else {
                        return Ok(None);
                    };
                    let padding = 1 + usize::from(len);
                    if padding > head.len {
                        return Err(Violation::Padding);
                    }
                    return Ok(Some(self.start_data(head, padding)));
                }

                State::Data { left: 1.., .. } if input.is_empty() => return Ok(None),
                State::Data {
                    head,
                    left,
                    padding,
                } => {
                    let bytes = take(input, left);
                    let left = left - bytes.len();
                    self.state = match left {
                        0 => State::Padding {
                            left: padding.saturating_sub(1),
                        },
                        _ => State::Data {
                            head,
                            left,
                            padding,
                        },
                    };
                    return Ok(Some(Piece::Data {
                        head,
                        bytes,
                        is_last: left == 0,
                    }));
                }

                State::Padding { left } => match left - take(input, left).len() {
                    0 => self.state = State::Head,
                    left => {
                        self.state = State::Padding { left };
                        return Ok(None);
                    }
                },
            }
        }
    }

    /// What has yet to come of the DATA frame under way.
    pub(super) fn data_left(&self) -> usize {
        match self.state {
            State::Data { left, .. } => left,
            _ => 0,
        }
    }

    /// The stream of that frame.
    pub(super) fn data_stream(&self) -> Option<StreamId> {
        match self.state {
            State::Data { head, .. } => Some(head.stream),
            _ => None,
        }
    }

    /// The length of the frame that is being held until it is whole, if one is.
    pub(super) fn awaited(&self) -> Option<usize> {
        match self.state {
            State::Payload(head) => Some(head.len),
            _ => None,
        }
    }

    /// The type of that frame.
    pub(super) fn awaited_kind(&self) -> Option<u8> {
        match self.state {
            State::Payload(head) => Some(head.kind),
            _ => None,
        }
    }

    /// The memory that holds what has arrived of it.
    pub(super) fn held_bytes(&self) -> usize {
        self.partial.capacity()
    }

    fn check_len(&self, head: Head) -> Result<(), Violation> {
        match head.kind {
            _ if head.len > self.max_data_len => Err(Violation::FrameSize),
            kind::DATA if head.len == 0 && head.has(flag::PADDED) => Err(Violation::FrameSize),
            kind::DATA => Ok(()),
            _ if head.len <= self.max_other_len => Ok(()),
            kind::HEADERS | kind::CONTINUATION => Err(Violation::HeadersTooLarge),
            _ => Err(Violation::FrameSize),
        }
    }

    fn start_data(&mut self, head: Head, padding: usize) -> Piece<'static> {
        self.state = State::Data {
            head,
            left: head.len - padding,
            padding,
        };
        Piece::DataStart { head, padding }
    }

    /// The next `len` bytes, once all have arrived.
    fn whole<'a>(&mut self, input: &mut &'a [u8], len: usize) -> Option<Cow<'a, [u8]>> {
        let bytes = take(input, len - self.partial.len());
        if bytes.len() == len {
            return Some(Cow::Borrowed(bytes));
        }
        self.partial.extend_from_slice(bytes);
        (self.partial.len() == len).then(|| Cow::Owned(mem::take(&mut self.partial)))
    }
}

/// A payload that must be exactly `N` bytes long.
pub(super) fn exact<const N: usize>(payload: &[u8]) -> Result<[u8; N], Violation> {
    payload.try_into().map_err(|_| Violation::FrameSize)
}

/// Takes up to `len` bytes off `input`.
fn take<'a>(input: &mut &'a [u8], len: usize) -> &'a [u8] {
    let (taken, rest) = input.split_at(len.min(input.len()));
    *input = rest;
    taken
}

codec! {
    struct Deframer { state, partial, max_data_len, max_other_len } check |it| {
        let held = it.partial.len();
        it.max_data_len.max(it.max_other_len) <= MAX_FRAME_SIZE as usize
            && match it.state {
                State::Head => held < HEAD_LEN,
                State::Payload(head) => held < head.len.max(1) && it.check_len(head).is_ok(),
                _ if held > 0 => false,
                State::Preface { matched } => matched < PREFACE.len(),
                State::PadLength(head) => it.check_len(head).is_ok(),
                State::Data { head, left, padding } => {
                    left.saturating_add(padding) <= head.len && it.check_len(head).is_ok()
                }
                State::Padding { left } => left <= u8::MAX.into(),
            }
    }
}

codec! {
    enum State {
        Preface { matched }, Head, Payload(head), PadLength(head), Data { head, left, padding },
        Padding { left },
    }
}
