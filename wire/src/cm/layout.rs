//! Turns one table of field positions into a message's struct, reader and writer.

use super::{CommId, Mad, RejectReason, ServiceId, SidrStatus, Subject};
use crate::{Gid, PKey, Psn, QKey, Qpn};

/// A value stored in `width` bits, `at` bits from the start of a MAD.
pub(super) trait Field: Sized {
    fn read(mad: &Mad, at: usize, width: usize) -> Self;
    /// The bits must still be zero.
    fn write(&self, mad: &mut Mad, at: usize, width: usize);
}

impl Field for u64 {
    fn read(mad: &Mad, at: usize, width: usize) -> u64 {
        let end = at + width;
        let window = mad[at / 8..end.div_ceil(8)].iter().fold(0, |window, &byte| window << 8 | u64::from(byte));
        window >> (end.next_multiple_of(8) - end) & u64::MAX >> (64 - width)
    }

    fn write(&self, mad: &mut Mad, at: usize, width: usize) {
        let end = at + width;
        let window = (self & u64::MAX >> (64 - width)) << (end.next_multiple_of(8) - end);
        for (byte, bits) in mad[at / 8..end.div_ceil(8)].iter_mut().rev().zip(window.to_le_bytes()) {
            *byte |= bits;
        }
    }
}

impl<const N: usize> Field for [u8; N] {
    fn read(mad: &Mad, at: usize, _: usize) -> Self {
        std::array::from_fn(|index| mad[at / 8 + index])
    }

    fn write(&self, mad: &mut Mad, at: usize, width: usize) {
        mad[at / 8..(at + width) / 8].copy_from_slice(self);
    }
}

/// Stores each type as another field type, given the conversion each way.
macro_rules! stored_as {
    ($($type:ty as $stored:ty: $load:expr, $store:expr;)*) => {$(
        impl Field for $type {
            fn read(mad: &Mad, at: usize, width: usize) -> Self {
                $load(<$stored>::read(mad, at, width))
            }

            fn write(&self, mad: &mut Mad, at: usize, width: usize) {
                let stored: $stored = $store(*self);
                stored.write(mad, at, width);
            }
        }
    )*};
}

stored_as! {
    bool as u64: |bits| bits != 0, u64::from;
    u8 as u64: |bits| bits as u8, u64::from;
    u16 as u64: |bits| bits as u16, u64::from;
    u32 as u64: |bits| bits as u32, u64::from;
    Psn as u32: Psn::new, Psn::get;
    Qpn as u32: Qpn::new, Qpn::get;
    QKey as u32: QKey, |key: QKey| key.0;
    PKey as u16: PKey, |key: PKey| key.0;
    Gid as [u8; 16]: Gid, |gid: Gid| gid.0;
    CommId as u32: CommId, |id: CommId| id.0;
    ServiceId as u64: ServiceId, |id: ServiceId| id.0;
    Subject as u8: Subject, |subject: Subject| subject.0;
    RejectReason as u16: RejectReason, |reason: RejectReason| reason.0;
    SidrStatus as u8: SidrStatus, |status: SidrStatus| status.0;
}

/// Declares every message. A field's position is `(byte of the MAD, bit within it from the top, width in bits)`.
/// Bits that no field names are ignored when read and zero when written.
macro_rules! messages {
    ($(
        $(#[$doc:meta])*
        $name:ident = $attribute:literal {
            $($(#[$field_doc:meta])* $field:ident: $type:ty = ($byte:literal, $bit:literal, $width:expr),)*
        }
    )*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub struct $name {
                /// An answer repeats that of the message it answers.
                pub transaction: u64,
                $($(#[$field_doc])* pub $field: $type,)*
            }

            impl $name {
                fn read(mad: &Mad) -> Self {
                    Self {
                        transaction: mad::transaction(mad),
                        $($field: Field::read(mad, $byte * 8 + $bit, $width),)*
                    }
                }

                fn to_bytes(self) -> Mad {
                    let mut mad = mad::blank($attribute, self.transaction);
                    $(self.$field.write(&mut mad, $byte * 8 + $bit, $width);)*
                    mad
                }
            }

            /// All zero.
            impl Default for $name {
                fn default() -> Self {
                    Self::read(&[0; MAD_LEN])
                }
            }

            impl From<$name> for Message {
                fn from(message: $name) -> Message {
                    Message::$name(message)
                }
            }

            impl Serialize for $name {
                fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                    serializer.serialize_bytes(&self.to_bytes())
                }
            }

            impl<'de> Deserialize<'de> for $name {
                fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    let bytes = Vec::<u8>::deserialize(deserializer)?;
                    Ok(Self::read(bytes.as_slice().try_into().map_err(D::Error::custom)?))
                }
            }
        )*

        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Message {
            $($name($name),)*
        }

        impl Message {
            pub fn parse(mad: &Mad) -> Result<Message, NotCm> {
                match mad::cm_attribute(mad)? {
                    $($attribute => Ok($name::read(mad).into()),)*
                    other => Err(NotCm::Attribute(other)),
                }
            }

            pub fn to_bytes(&self) -> Mad {
                match self {
                    $(Message::$name(message) => message.to_bytes(),)*
                }
            }
        }
    };
}

pub(super) use messages;
