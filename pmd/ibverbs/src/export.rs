//! Exports functions under rdma-core's names and symbol versions.
//!
//! rustc cannot give a symbol a version, so each name is a jump that the assembler labels.

/// Exports names by version. `@@` marks a name's default version, and `@` any other.
///
/// `module::{a, b}` exports each function under its own name. `unsupported::function => [a b]`
/// exports one of [`unsupported`] under each of the names, and passes it the name.
macro_rules! export {
    ($($version:literal { $($entries:tt)* })*) => {
        $($crate::export::export!(@entries $version $($entries)*);)*
    };
    (@entries $version:literal) => {};
    (@entries $version:literal $module:ident::{$($name:ident),* $(,)?} $($rest:tt)*) => {
        $($crate::export::export!(@one $version $name $module::$name);)*
        $crate::export::export!(@entries $version $($rest)*);
    };
    (@entries $version:literal $module:ident::$stub:ident => [$($name:ident)*] $($rest:tt)*) => {
        $($crate::export::export!(@one $version $name $module::$stub, concat!(
            ".pushsection .rodata; 2: .asciz \"", stringify!($name), "\"; .popsection\n",
            "lea rdi, [rip + 2b]",
        ));)*
        $crate::export::export!(@entries $version $($rest)*);
    };
    (@one $version:literal $name:ident $function:path $(, $prologue:expr)?) => {
        std::arch::global_asm!(
            concat!(".globl \"", stringify!($name), $version, "\""),
            concat!(".type \"", stringify!($name), $version, "\", @function"),
            concat!("\"", stringify!($name), $version, "\":"),
            $($prologue,)?
            "jmp {}",
            sym $function,
        );
    };
}
pub(crate) use export;

/// What stands behind a name that is not implemented, by how that call reports failure. The
/// caller's own arguments do not matter, since in C the caller removes them.
pub(crate) mod unsupported {
    use std::ffi::CStr;

    use libc::{c_char, c_int, c_void};

    use crate::call::{self, Result, fail};

    /// A name that `export!` passes.
    #[repr(transparent)]
    pub(crate) struct Name(*const c_char);

    impl Name {
        fn text(&self) -> &str {
            // SAFETY: only `export!` makes one, of a constant C string.
            unsafe { CStr::from_ptr(self.0) }
                .to_str()
                .unwrap_or_default()
        }
    }

    fn refuse<T>() -> Result<T> {
        fail!(EOPNOTSUPP, "this library lacks it; see docs/ibverbs.md")
    }

    pub(crate) extern "C" fn pointer(name: Name) -> *mut c_void {
        call::pointer(name.text(), refuse)
    }

    pub(crate) extern "C" fn code(name: Name) -> c_int {
        call::code(name.text(), refuse)
    }

    /// A whole register of ones, so that it also serves calls that return `ssize_t`.
    pub(crate) extern "C" fn minus_one(name: Name) -> isize {
        call::or(name.text(), -1, refuse)
    }

    /// For calls that cannot fail, or that only other vendors' libraries make as they load.
    pub(crate) extern "C" fn nothing() -> c_int {
        0
    }
}
