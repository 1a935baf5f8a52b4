//! Declares a little-endian structure once, for both access and decoding.

pub use zerocopy::little_endian::{U16, U32, U64};

/// The value of one decoded field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// An integer, in host order.
    Number(u64),
    /// An array, as it lies in memory.
    Bytes(Vec<u8>),
}

/// Something that can list its fields by name, for logs and dumps.
pub trait Decode {
    /// Appends each field to `out`, with `path` before its name.
    fn decode_into(&self, path: &str, out: &mut Vec<(String, Value)>);

    /// Every field but padding, in layout order.
    fn decode(&self) -> Vec<(String, Value)> {
        let mut out = Vec::new();
        self.decode_into("", &mut out);
        out
    }
}

macro_rules! decode_as_number {
    ($($integer:ty),*) => {$(
        impl Decode for $integer {
            fn decode_into(&self, path: &str, out: &mut Vec<(String, Value)>) {
                out.push((path.to_owned(), Value::Number((*self).into())));
            }
        }
    )*};
}
decode_as_number!(u8, U16, U32, U64);

impl<T: zerocopy::IntoBytes + zerocopy::Immutable, const N: usize> Decode for [T; N] {
    fn decode_into(&self, path: &str, out: &mut Vec<(String, Value)>) {
        let bytes = zerocopy::IntoBytes::as_bytes(self).to_vec();
        out.push((path.to_owned(), Value::Bytes(bytes)));
    }
}

#[doc(hidden)]
pub fn decode_field(field: &dyn Decode, path: &str, name: &str, out: &mut Vec<(String, Value)>) {
    if name.starts_with('_') {
        return;
    }
    let separator = if path.is_empty() { "" } else { "." };
    field.decode_into(&format!("{path}{separator}{name}"), out);
}

/// Declares structures with public fields, no implicit padding and a checked size.
///
/// The default value is all zeros. A field whose name starts with `_` is padding.
///
/// ```
/// use bnxt_hsi::layout::{Decode, U16, Value};
///
/// bnxt_hsi::layout! {
///     /// An example.
///     pub struct Pair: 4 { kind: u8, _pad: u8, length: U16 }
/// }
/// let pair = Pair { length: 9.into(), ..Pair::default() };
/// assert_eq!(pair.decode()[1], ("length".into(), Value::Number(9)));
/// ```
#[macro_export]
macro_rules! layout {
    ($(
        $(#[$meta:meta])*
        $visibility:vis struct $name:ident: $size:literal {
            $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)?
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        #[allow(missing_docs, reason = "most fields are explained by their names")]
        $visibility struct $name {
            $($(#[$field_meta])* pub $field: $type),*
        }

        const _: () = assert!(size_of::<$name>() == $size && align_of::<$name>() == 1);

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        impl $crate::layout::Decode for $name {
            fn decode_into(&self, path: &str, out: &mut Vec<(String, $crate::layout::Value)>) {
                $($crate::layout::decode_field(&self.$field, path, stringify!($field), out);)*
            }
        }
    )*};
}
