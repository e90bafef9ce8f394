//! Values that hold others.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use smallvec::SmallVec;
use zeroize::Zeroizing;

use crate::wiped::Wiped;
use crate::wire::{Codec, DecodeError, Reader, Writer};

impl<T: Codec> Codec for Option<T> {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        self.is_some().encode(out);
        self.iter().for_each(|value| value.encode(out));
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        bool::decode(input)?.then(|| T::decode(input)).transpose()
    }
}

impl<A: Codec, B: Codec> Codec for (A, B) {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        self.0.encode(out);
        self.1.encode(out);
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok((A::decode(input)?, B::decode(input)?))
    }
}

impl<const N: usize> Codec for [u8; N] {
    fn encode(&self, out: &mut Writer) {
        out.put(self);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        input.take_array()
    }
}

impl<T: Codec> Codec for Vec<T> {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        self.len().encode(out);
        T::encode_all(self, out);
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        T::decode_all(input.count()?, input)
    }
}

impl<T: Codec> Codec for VecDeque<T> {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        let (front, back) = self.as_slices();
        self.len().encode(out);
        T::encode_all(front, out);
        T::encode_all(back, out);
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Vec::decode(input).map(Self::from)
    }
}

impl<A: smallvec::Array<Item: Codec>> Codec for SmallVec<A> {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        self.len().encode(out);
        Codec::encode_all(self, out);
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Vec::decode(input).map(Self::from_vec)
    }
}

impl<K: Codec + Ord + Hash, V: Codec, S: BuildHasher + Default> Codec for HashMap<K, V, S> {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        let mut entries = Vec::from_iter(self);
        entries.sort_unstable_by_key(|(key, _)| *key);
        entries.len().encode(out);
        for (key, value) in entries {
            key.encode(out);
            value.encode(out);
        }
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let entries = Vec::<(K, V)>::decode(input)?;
        match entries.is_sorted_by(|a, b| a.0 < b.0) {
            true => Ok(Self::from_iter(entries)),
            false => Err(DecodeError::invalid::<Self>()),
        }
    }
}

impl Codec for Wiped {
    fn encode(&self, out: &mut Writer) {
        out.put_with_length(self);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Vec::decode(input).map(Self)
    }
}

impl Codec for Zeroizing<Vec<u8>> {
    fn encode(&self, out: &mut Writer) {
        out.put_with_length(self);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Vec::decode(input).map(Self::new)
    }
}

macro_rules! pointers {
    ($($pointer:ident),*) => {$(
        impl<T: Codec> Codec for $pointer<T> {
            #[cold]
            fn encode(&self, out: &mut Writer) {
                T::encode(self, out);
            }

            #[cold]
            fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
                T::decode(input).map(Self::new)
            }
        }
    )*};
}

pointers!(Box, Arc);

macro_rules! texts {
    ($($type:ty),*) => {$(
        impl Codec for $type {
            fn encode(&self, out: &mut Writer) {
                out.put_with_length(self.as_bytes());
            }

            fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
                let text = str::from_utf8(input.take_with_length()?);
                text.map(Self::from).map_err(|_| DecodeError::invalid::<Self>())
            }
        }
    )*};
}

texts!(String, Box<str>, Arc<str>);

impl Codec for Cow<'static, [u8]> {
    fn encode(&self, out: &mut Writer) {
        out.put_with_length(self);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Vec::decode(input).map(Self::Owned)
    }
}
