//! libibverbs and librdmacm on this driver, as one shared library. See docs/ibverbs.md.
//!
//! - `abi` declares the C types, and `export` puts functions under rdma-core's names and versions.
//! - `call` is the border that every function crosses: it turns a `Failure` or a panic into errno.
//! - `nic` lists the devices that the environment names, and opens each when it is first needed.
//! - `verbs` and `cm` are the two APIs. `cm` reaches queues only through the C functions of `verbs`.
//! - `hooks` answers the libc calls by which some programs look for a device.
//! - `EventQueue` is behind every descriptor that a program waits on.
//!
//! Every `unsafe extern` function here has one contract, which is that of its manual page: pointers
//! name what the page says, and objects come from this library and have not been destroyed.

#![allow(unsafe_code, reason = "the whole crate is a C interface")]

mod abi;
mod call;
mod cm;
mod default_wire;
mod event_queue;
mod export;
mod hooks;
mod nic;
mod object;
mod verbs;
