//! Big-endian fields at any bit position, and the macro that builds messages from them.

/// A value that lies `bit` bits into a message, counted from the most significant, and is `width`
/// bits wide. Positions come from the message tables, never from input.
pub(super) trait Field: Sized {
    const ZERO: Self;
    fn read(bytes: &[u8], bit: usize, width: usize) -> Self;
    /// The field's bits in `bytes` must still be zero. Bits beyond `width` are cut off.
    fn write(&self, bytes: &mut [u8], bit: usize, width: usize);
}

/// The bytes that a field touches, and the bits that follow it in the last of them.
fn span(bit: usize, width: usize) -> (std::ops::Range<usize>, usize) {
    let end = (bit + width).div_ceil(8);
    (bit / 8..end, end * 8 - bit - width)
}

macro_rules! integer_fields {
    ($($integer:ty),*) => {$(
        impl Field for $integer {
            const ZERO: Self = 0;

            fn read(bytes: &[u8], bit: usize, width: usize) -> Self {
                let (range, trailing) = span(bit, width);
                let all = bytes[range].iter().fold(0, |all, &byte| all << 8 | u128::from(byte));
                (all >> trailing & ((1 << width) - 1)) as Self
            }

            fn write(&self, bytes: &mut [u8], bit: usize, width: usize) {
                let (range, trailing) = span(bit, width);
                let all = (u128::from(*self) & ((1 << width) - 1)) << trailing;
                for (byte, part) in bytes[range].iter_mut().rev().zip(all.to_le_bytes()) {
                    *byte |= part;
                }
            }
        }
    )*};
}
integer_fields!(u8, u16, u32, u64);

impl Field for bool {
    const ZERO: Self = false;

    fn read(bytes: &[u8], bit: usize, width: usize) -> Self {
        u8::read(bytes, bit, width) != 0
    }

    fn write(&self, bytes: &mut [u8], bit: usize, width: usize) {
        u8::from(*self).write(bytes, bit, width);
    }
}

impl<const N: usize> Field for [u8; N] {
    const ZERO: Self = [0; N];

    fn read(bytes: &[u8], bit: usize, _: usize) -> Self {
        std::array::from_fn(|index| bytes[bit / 8 + index])
    }

    fn write(&self, bytes: &mut [u8], bit: usize, _: usize) {
        bytes[bit / 8..][..N].copy_from_slice(self);
    }
}

/// Declares structures whose fields read `name: type = byte` for a whole value, or
/// `name: type = byte, first bit, width`. Reserved bits are ignored on receipt and sent as zeros.
macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident {
        $($field:ident: $type:ty = $byte:literal $(, $bit:literal, $width:literal)?;)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self::ZERO
            }
        }

        impl Field for $name {
            const ZERO: Self = Self { $($field: Field::ZERO,)* };

            fn read(bytes: &[u8], start: usize, _: usize) -> Self {
                Self {$(
                    $field: Field::read(
                        &bytes[start / 8 + $byte..],
                        structures!(@first $($bit,)? 0),
                        structures!(@first $($width,)? 8 * size_of::<$type>()),
                    ),
                )*}
            }

            fn write(&self, bytes: &mut [u8], start: usize, _: usize) {
                $(self.$field.write(
                    &mut bytes[start / 8 + $byte..],
                    structures!(@first $($bit,)? 0),
                    structures!(@first $($width,)? 8 * size_of::<$type>()),
                );)*
            }
        }
    )*};
    (@first $first:expr $(, $rest:expr)?) => { $first };
}
pub(super) use structures;
