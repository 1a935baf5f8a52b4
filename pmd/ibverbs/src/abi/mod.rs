//! The C types and constants of `<infiniband/verbs.h>`, under their C names.
//!
//! They are declared through macros that also list them for `check`, which compares each with the
//! header. An enum is a `u32`, since a program may pass any value.

#![allow(non_camel_case_types)]

#[cfg(test)]
pub(crate) mod check;
mod constants;
mod objects;
mod values;

pub(crate) use constants::*;
pub(crate) use objects::*;
pub(crate) use values::*;

/// Declares `#[repr(C)]` structs and unions that start as zeros, and in tests lists them as
/// `LAYOUTS`. `as "text"` gives the C spelling of a type or a field where it differs. A final `grows`
/// says that later headers have more fields.
macro_rules! c_types {
    ($(
        $(#[$meta:meta])*
        $kind:ident $name:ident $(as $c_type:literal)? {
            $($field:ident $(as $c_field:literal)?: $type:ty,)*
        } $($grows:ident)?;
    )*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub(crate) $kind $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: numbers, raw pointers and optional functions may all be zero.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(super) const LAYOUTS: &[$crate::abi::check::Layout] = &[$(
            $crate::abi::check::Layout {
                c_type: [$($c_type,)? concat!(stringify!($kind), " ", stringify!($name))][0],
                size: size_of::<$name>(),
                grows: !stringify!($($grows)?).is_empty(),
                fields: &[$((
                    [$($c_field,)? stringify!($field)][0],
                    std::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                ),)*],
            },
        )*];
    };
}
pub(crate) use c_types;

/// Declares constants in groups of one type, and in tests lists them as `CONSTANTS`.
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i128)] = &[$($((stringify!($name), $name as i128),)*)*];
    };
}
pub(crate) use c_constants;
