//! An open device and all that happens to it off the data path: firmware's events, the way to each
//! peer, QP1 and connection management. The Rust library and the C library both stand on it.
//!
//! | Type | Is |
//! |---|---|
//! | [`Adapter`] | A card or a software NIC with its [`Settings`], counters and control socket |
//! | [`Session`] | One opening of it, from reset to close, with the control thread |
//! | [`Client`] | What a user of the device does on that thread, such as IPoIB's control plane |
//! | [`Services`] | What clients share: the device, [`Path`]s and the connection manager |
//! | [`ControlHandle`] | The way by which other threads borrow the services and a client |
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

mod adapter;
pub mod affinity;
mod backend;
mod clock;
mod condition;
mod connect;
mod control;
mod control_qp;
mod device_name;
pub mod environment;
mod error;
mod event;
mod management;
mod observers;
mod paths;
mod publish;
pub mod record;
mod services;
mod session;
mod settings;
mod sleep;
mod warnings;

pub use adapter::Adapter;
pub use backend::Backend;
pub use bnxt_underlay::SOFTWARE_SUBNET;
pub use clock::{Clock, VirtualClock};
pub use connect::RcSettings;
pub use control::Client;
pub use control_qp::{ControlQp, Role};
pub use device_name::DeviceName;
pub use error::{Error, ErrorKind, Result};
pub use event::Event;
pub use paths::{Path, PathState, PathsId};
pub use services::{Services, eui64};
pub use session::{ControlHandle, Session};
pub use settings::{
    ControlSocket, DEFAULT_MTU, DEFAULT_QUEUE_PAIRS, DEFAULT_REGIONS, Settings, check_range,
};
pub use sleep::{Sleep, wait_readable};
pub use warnings::Warnings;

/// The most items that one turn takes from one source, so that a flood starves no other.
const TURN_BUDGET: usize = 64;
