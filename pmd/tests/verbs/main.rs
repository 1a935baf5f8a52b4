//! The public verbs, between two software NICs of each generation.

#![cfg(feature = "sim")]

mod allocation;
#[path = "../allocator/mod.rs"]
mod allocator;
mod connections;
mod datagrams;
mod defaults;
mod failures;
mod gather;
mod hostile;
mod lifetimes;
mod limits;
mod listen;
mod messages;
mod misuse;
mod one_sided;
mod order;
mod own_memory;
mod pair;
mod resources;
mod shared_queues;
mod wire_faults;
