//! A head in the hand-over's format: what it says, and not how its buffer is laid out.

use culvert_codec::{Codec, DecodeError, Reader, Writer};

use super::syntax::value_len;
use super::{Head, Invalid};

type Setter = fn(&mut Head, &[u8]) -> Result<(), Invalid>;

/// In the order of [`Head::start_line`].
const SETTERS: [Setter; 6] = [
    // Only a request has one.
    |head, method| match method {
        [] => Ok(()),
        _ => head.set_method(method),
    },
    Head::set_scheme,
    Head::set_authority,
    Head::set_target,
    Head::set_protocol,
    |head, reason| {
        head.start.reason = head.store(reason)?;
        (value_len(reason) == reason.len())
            .then_some(())
            .ok_or(Invalid::Value)
    },
];

/// Every part is checked as it would be in an edit.
impl Codec for Head {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        (self.version, self.status).encode(out);
        for (_, text) in self.start_line() {
            text.is_some().encode(out);
            text.inspect(|text| out.put_with_length(text));
        }
        self.len().encode(out);
        for field in self.fields() {
            field.is_sensitive.encode(out);
            out.put_with_length(field.name);
            out.put_with_length(field.value);
        }
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let (mut head, invalid) = (Self::default(), |_| DecodeError::invalid::<Self>());
        (head.version, head.status) = Codec::decode(input)?;
        if !matches!(head.status, 0 | 100..1000) {
            return Err(DecodeError::invalid::<Self>());
        }
        for set in SETTERS {
            if bool::decode(input)? {
                set(&mut head, input.take_with_length()?).map_err(invalid)?;
            }
        }
        for _ in 0..usize::decode(input)? {
            let append = match bool::decode(input)? {
                true => Self::append_sensitive,
                false => Self::append,
            };
            let (name, value) = (input.take_with_length()?, input.take_with_length()?);
            append(&mut head, name, value).map_err(invalid)?;
        }
        Ok(head)
    }
}
