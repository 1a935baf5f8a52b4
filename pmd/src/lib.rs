//! A kernel-bypass poll-mode driver for Broadcom RoCE cards, with IP and RDMA verbs on top.
//!
//! It has not yet run on a physical card. Devices named `sim` are software NICs with the card's
//! interface, and need no hardware.
//!
//! A [`Nic`] is an open device, with a control thread that talks to its firmware. It has a [`Port`]
//! for each polling thread, which that thread turns into a [`Core`]: queues and buffer pools that no
//! other thread shares. A [`Packet`] is one of those buffers, and a [`Batch`] moves many at once.
//!
//! | To | Use |
//! |---|---|
//! | Open a device | [`Nic::builder`], with an [`Ipoib`] link if you want IP |
//! | Get its cores | [`Nic::run`] for pinned threads, or [`Nic::ports`] for your own |
//! | Move IP packets without a copy | [`Core::poll`], [`Core::recv`], [`Core::send`] |
//! | Use UDP | [`Core::bind_udp`], or [`Core::send_udp`] and [`Core::recv_udp`] for every port |
//! | Use TCP | The module `smoltcp`, behind the feature of that name |
//! | Sleep while idle | [`Core::wait`], or [`Core::prepare_wait`] with `epoll` or tokio |
//! | Use RDMA | [`verbs`] |
//! | Let `pmd-ctl` see the program | [`NicBuilder::control_socket`] |
//! | Read L3 occupancy | [`cache`] |
//!
//! ```no_run
//! use pmd::{Ipoib, Nic};
//!
//! let link = Ipoib::new("198.51.100.1/24".parse()?).peer("192.0.2.2".parse()?);
//! let nic = Nic::builder("3b:00.0", "192.0.2.1/24".parse()?).ipoib(link).cpus([2]).open()?;
//! nic.run(|core| {
//!     while core.running() {
//!         core.poll()?;
//!         while let Some(datagram) = core.recv_udp() {
//!             println!("{} bytes from {}", datagram.payload().len(), datagram.source());
//!         }
//!     }
//!     Ok(())
//! })?;
//! nic.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod activity;
mod affinity;
mod batch;
mod builder;
pub mod cache;
mod cidr;
mod control;
mod core;
mod error;
mod event;
#[doc(hidden)]
pub mod internal;
mod ipoib;
#[cfg(doctest)]
mod must_not_compile;
mod nic;
mod packet;
mod poller;
mod pools;
#[cfg(feature = "smoltcp")]
pub mod smoltcp;
mod stopper;
pub mod verbs;
mod wait;

pub use batch::Batch;
pub use builder::NicBuilder;
pub use cidr::Cidr;
pub use error::{Error, ErrorKind, Result};
pub use event::Event;
pub use ipoib::{Ipoib, Mode, UdpDatagram, UdpSocket};
pub use nic::Nic;
pub use packet::Packet;
pub use stopper::Stopper;
pub use wait::Waiting;

pub use crate::core::{Core, Port};

/// Keeps the manual's programs working.
#[cfg(all(doctest, feature = "sim"))]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/library.md")]
struct Manual;
