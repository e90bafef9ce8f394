//! Reads a head that may arrive in pieces.

use culvert_codec::codec;
use culvert_proto::h1::{Malformed, is_worth_parsing};
use culvert_proto::head::Head;

use crate::pool;

pub(crate) type Parse = fn(&[u8], &mut Head) -> Result<Option<usize>, Malformed>;

/// Remembers how much of a head has been seen. The bytes stay with the driver until it is whole.
#[derive(Clone, Default)]
pub(crate) struct HeadReader {
    seen: usize,
}

impl HeadReader {
    /// Drops the blank lines with which some peers follow a body. Returns whether there were any.
    #[inline]
    pub(crate) fn skip_blank_lines(&mut self, input: &mut &[u8]) -> bool {
        let before = input.len();
        while let [b'\n', rest @ ..] | [b'\r', b'\n', rest @ ..] = *input {
            (*input, self.seen) = (rest, 0);
        }
        input.len() < before
    }

    /// Takes a head from `input` if all of it is there. It comes from the pool.
    #[inline]
    pub(crate) fn read(
        &mut self,
        parse: Parse,
        input: &mut &[u8],
    ) -> Result<Option<Head>, Malformed> {
        if input.len() > self.seen && is_worth_parsing(input, self.seen) {
            let mut head = pool::head();
            if let Some(length) = parse(input, &mut head)? {
                (*input, self.seen) = (&input[length..], 0);
                return Ok(Some(head));
            }
            pool::recycle_head(head);
        }
        self.seen = input.len();
        Ok(None)
    }
}

codec! { struct HeadReader { seen } }
