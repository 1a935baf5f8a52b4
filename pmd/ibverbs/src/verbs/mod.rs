//! libibverbs.

mod names;
mod rates;
mod strings;
