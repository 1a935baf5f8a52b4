//! Metrics in Prometheus's text format, and a listener that serves them.

mod http;
mod text;

pub use http::{HttpServer, parse_address};
pub use text::render;

#[cfg(test)]
mod tests;
