//! Every item of the Rust API that has been released, with its type. This compiles only while
//! programs that use them do.
//!
//! Never change or remove a line. Before a release, add what is new.

#![allow(dead_code, reason = "it is checked by compiling, and never run")]
#![allow(
    clippy::type_complexity,
    clippy::extra_unused_lifetimes,
    reason = "each line spells a signature out"
)]

/// Checks that each type has the traits in its brackets.
macro_rules! implements {
    ($($type:ty: [$($traits:tt)*];)*) => {
        $(const _: fn() = || {
            fn check<T: $($traits)*>() {}
            check::<$type>();
        };)*
    };
}

mod cache;
mod root;
#[cfg(feature = "smoltcp")]
mod tcp;
mod traits;
mod verbs;

/// Stands for a value of any type.
fn any<T>() -> T {
    unreachable!("nothing here is run")
}
