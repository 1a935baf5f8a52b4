//! Exports functions under rdma-core's names and symbol versions.
//!
//! rustc cannot give a symbol a version, so each name is a jump that the assembler labels.

/// Exports names by version. `@@` marks a name's default version, and `@` any other.
///
/// `module::{a, b}` exports each function under its own name. `function => [a b]` exports one
/// function under each of the names.
macro_rules! export {
    ($($version:literal { $($entries:tt)* })*) => {
        $($crate::export::export!(@entries $version $($entries)*);)*
    };
    (@entries $version:literal) => {};
    (@entries $version:literal $module:ident::{$($name:ident),* $(,)?} $($rest:tt)*) => {
        $($crate::export::export!(@one $version $name $module::$name);)*
        $crate::export::export!(@entries $version $($rest)*);
    };
    (@entries $version:literal $function:path => [$($name:ident)*] $($rest:tt)*) => {
        $($crate::export::export!(@one $version $name $function);)*
        $crate::export::export!(@entries $version $($rest)*);
    };
    (@one $version:literal $name:ident $function:path) => {
        std::arch::global_asm!(
            concat!(".globl \"", stringify!($name), $version, "\""),
            concat!(".type \"", stringify!($name), $version, "\", @function"),
            concat!("\"", stringify!($name), $version, "\": jmp {}"),
            sym $function,
        );
    };
}
pub(crate) use export;

/// What stands behind a name that is not implemented, by how that call reports failure. They take
/// any arguments, since in C the caller removes them.
pub(crate) mod unsupported {
    use libc::{c_int, c_void};

    use crate::call::{self, Result, fail};

    const CALL: &str = "a call that this library lacks";

    fn refuse<T>() -> Result<T> {
        fail!(EOPNOTSUPP, "docs/ibverbs.md lists them")
    }

    pub(crate) extern "C" fn pointer() -> *mut c_void {
        call::pointer(CALL, refuse)
    }

    pub(crate) extern "C" fn code() -> c_int {
        call::code(CALL, refuse)
    }

    /// A whole register of ones, so that it also serves calls that return `ssize_t`.
    pub(crate) extern "C" fn minus_one() -> isize {
        call::or(CALL, -1, refuse)
    }

    /// For calls that cannot fail, or that only other vendors' libraries make as they load.
    pub(crate) extern "C" fn nothing() -> c_int {
        0
    }
}
