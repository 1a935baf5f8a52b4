//! Managers that talk to each other on virtual time.

mod exchanges;
mod faults;
mod keepalive;
mod network;
mod properties;
