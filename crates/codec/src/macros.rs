//! Implements [`Codec`](crate::Codec) from a list of fields.

/// Implements [`Codec`](crate::Codec) for a struct or an enum.
///
/// Fields after `skip` are not written, and get their defaults. A decoded value for which `check`
/// is false is refused. `then` fills in the skipped fields that follow from the others.
///
/// ```
/// struct Window { size: u32, used: u32, is_logged: bool }
/// culvert_codec::codec! { struct Window { size, used } skip { is_logged } check |it| it.used <= it.size }
///
/// enum Stage { Idle, Sending(Window), Closed { code: u32 } }
/// culvert_codec::codec! { enum Stage { Idle, Sending(window), Closed { code } } }
/// ```
///
/// The names are part of the format. The code is marked as cold, which keeps it off the pages that
/// a proxy has resident.
#[macro_export]
macro_rules! codec {
    (struct $type:ty { $($field:ident),* $(,)? }
        $(skip { $($skipped:ident),* $(,)? })? $(then($then:expr))? $(check $check:expr)?) => {
        impl $crate::Codec for $type {
            #[cold]
            fn encode(&self, out: &mut $crate::Writer) {
                let Self { $($field,)* $($($skipped: _,)*)? } = self;
                out.put(&$crate::codec!(@tag $($field)*));
                $($crate::Codec::encode($field, out);)*
            }

            #[cold]
            fn decode(input: &mut $crate::Reader<'_>) -> Result<Self, $crate::DecodeError> {
                if input.take_array()? != $crate::codec!(@tag $($field)*) {
                    return Err($crate::DecodeError::Unknown(::std::any::type_name::<Self>()));
                }
                let value = Self {
                    $($field: $crate::Codec::decode(input)?,)*
                    $($($skipped: Default::default(),)*)?
                };
                $($crate::codec!(@check value $check);)?
                $(let mut value = value; $then(&mut value);)?
                Ok(value)
            }
        }
    };
    (enum $type:ty { $($variant:ident $(($($item:ident),*))? $({ $($field:ident),* })?),* $(,)? }
        $(check $check:expr)?) => {
        impl $crate::Codec for $type {
            #[cold]
            fn encode(&self, out: &mut $crate::Writer) {
                match self {
                    $(Self::$variant $(($($item),*))? $({ $($field),* })? => {
                        out.put(&$crate::codec!(@tag $variant $($($item)*)? $($($field)*)?));
                        $($($crate::Codec::encode($item, out);)*)?
                        $($($crate::Codec::encode($field, out);)*)?
                    })*
                }
            }

            #[cold]
            fn decode(input: &mut $crate::Reader<'_>) -> Result<Self, $crate::DecodeError> {
                let value = match input.take_array()? {
                    $(tag if tag == $crate::codec!(@tag $variant $($($item)*)? $($($field)*)?) => {
                        $($(let $item = $crate::Codec::decode(input)?;)*)?
                        $($(let $field = $crate::Codec::decode(input)?;)*)?
                        Self::$variant $(($($item),*))? $({ $($field),* })?
                    })*
                    _ => return Err($crate::DecodeError::Unknown(::std::any::type_name::<Self>())),
                };
                $($crate::codec!(@check value $check);)?
                Ok(value)
            }
        }
    };
    (@tag $($name:ident)*) => {
        const { $crate::tag(concat!($(stringify!($name), " "),*)) }
    };
    (@check $value:ident $check:expr) => {
        let is_valid: fn(&Self) -> bool = $check;
        if !is_valid(&$value) {
            return Err($crate::DecodeError::invalid::<Self>());
        }
    };
}

/// The 32-bit FNV-1a hash of `names`.
pub const fn tag(names: &str) -> [u8; 4] {
    let (mut hash, mut rest) = (0x811c_9dc5_u32, names.as_bytes());
    while let [byte, tail @ ..] = rest {
        (hash, rest) = ((hash ^ *byte as u32).wrapping_mul(0x0100_0193), tail);
    }
    hash.to_be_bytes()
}
