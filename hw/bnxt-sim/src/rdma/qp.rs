//! A queue pair's state.

use std::time::Instant;

use bnxt_hsi::rcfw::{QpAttributes, qp_state};
use bnxt_roce::rc::{Mtu, Requester, Responder};
use bnxt_roce::ud;

use super::keys::Claim;
use super::path::Path;
use super::receive_queue::Receiver;
use super::schedule::Booking;
use super::send_queue::{SendQueue, Work};
use crate::host::Table;
use crate::profile;
use crate::role::Role;

pub(super) const GSI_QPN: u32 = 1;

/// What never changes about a QP.
#[derive(Clone, Copy, Debug)]
pub(super) struct Identity {
    pub number: u32,
    pub handle: u64,
    pub is_rc: bool,
    pub pd: u32,
    pub dpi: u32,
    pub has_reserved_lkey: bool,
    /// An application may be posting on it, and its mistakes are not the driver's.
    pub is_exposed: bool,
    /// Where the host keeps the card's records of outgoing and incoming reads.
    pub orrq: u64,
    pub irrq: u64,
}

impl Identity {
    #[inline(always)]
    pub fn claim(&self, rights: u8) -> Claim {
        Claim {
            pd: self.pd,
            has_reserved_lkey: self.has_reserved_lkey,
            rights,
        }
    }
}

/// What a QP has from RTR on.
pub(super) enum Service {
    Closed,
    Datagram { endpoint: ud::Endpoint, mtu: Mtu },
    Connected(Box<Connection>),
}

pub(super) struct Connection {
    pub path: Path,
    pub mtu: Mtu,
    pub responder: Responder,
    /// There is one in RTS and SQD.
    pub requester: Option<Requester<Work>>,
}

pub(super) struct Qp {
    pub identity: Identity,
    /// As `MODIFY_QP` has set them, with the current state.
    pub attributes: QpAttributes,
    pub service: Service,
    pub sq: SendQueue,
    pub receiver: Receiver,
    pub booking: Booking,
}

impl Qp {
    #[inline]
    pub fn state(&self) -> u8 {
        self.attributes.state
    }

    #[inline]
    pub fn is_receiving(&self) -> bool {
        (qp_state::RTR..=qp_state::SQD).contains(&self.state())
    }

    pub fn uses_cq(&self, cq: u32) -> bool {
        self.sq.cq == cq || self.receiver.cq == cq
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        match &self.service {
            Service::Connected(connection) => connection.requester.as_ref()?.deadline(),
            Service::Closed | Service::Datagram { .. } => None,
        }
    }
}

/// All QPs by number.
pub(super) struct Qps {
    pub gsi: Option<Qp>,
    pub others: Table<Qp>,
}

impl Qps {
    pub fn new(role: Role) -> Self {
        Self {
            gsi: None,
            others: role.table(profile::FIRST_QPN, profile::MAX_QPS),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut Qp> {
        if number == GSI_QPN {
            self.gsi.as_mut()
        } else {
            self.others.get_mut(number)
        }
    }

    pub fn remove(&mut self, number: u32) -> Option<Qp> {
        if number == GSI_QPN {
            self.gsi.take()
        } else {
            self.others.remove(number)
        }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Qp> {
        self.gsi.iter_mut().chain(self.others.iter_mut())
    }
}
