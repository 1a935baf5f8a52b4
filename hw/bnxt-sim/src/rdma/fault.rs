//! Faults that tests inject into the RDMA engine.

use std::mem::offset_of;

use bnxt_hsi::cqe::{self, ReceiveRc, Request};
use bnxt_hsi::rcfw::{FuncEvent, entry_kind};
use zerocopy::transmute;

use super::Engine;
use super::cq::Entry;
use super::failure::Cause;
use super::qp::GSI_QPN;
use crate::host::Host;

/// No driver knows this kind.
const UNKNOWN_KIND: u8 = 0x9 << 1;

/// What is wrong with a completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CqeDamage {
    /// Its QP handle is this value.
    Handle(u64),
    /// Its QP handle is that of the QP that was last destroyed.
    DestroyedQp,
    /// Its send index or receive tag is out of range.
    Index,
    /// Its length is out of range. It waits for a receive.
    Length,
    /// Its type is unknown.
    Kind,
    /// These bits are flipped, but for the toggle.
    Flip([u8; cqe::SIZE]),
}

/// A fault of the RDMA engine. Those with a `qpn` hit that QP's next completion or, without one,
/// the next of any QP but QP1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are described above")]
pub enum RdmaFault {
    /// The completion is damaged.
    CorruptCqe { qpn: Option<u32>, damage: CqeDamage },
    /// A damaged copy comes before the true completion.
    ExtraCqe { qpn: Option<u32>, damage: CqeDamage },
    /// The completion finds its CQ full.
    CqOverrun { qpn: Option<u32> },
    /// The QP with this number fails at once.
    QpError(u32),
    /// Firmware reports this [`func_error`](bnxt_hsi::rcfw::func_error), and the card goes on.
    FunctionError(u8),
}

/// The faults that wait for a completion.
#[derive(Default)]
pub(super) struct PlannedFaults {
    faults: Vec<RdmaFault>,
    pub last_destroyed_handle: u64,
}

impl PlannedFaults {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.faults.is_empty()
    }

    /// What to write in place of `entry`, or `None` for an overrun.
    pub fn apply(&mut self, from: u32, entry: Entry) -> Option<Vec<Entry>> {
        let hits = |qpn: Option<u32>| qpn.map_or(from != GSI_QPN, |qpn| qpn == from);
        let due = self
            .faults
            .iter()
            .enumerate()
            .find_map(|(index, fault)| match *fault {
                RdmaFault::CorruptCqe { qpn, damage } if hits(qpn) => {
                    Some((index, Some(vec![self.damage(entry, damage)?])))
                }
                RdmaFault::ExtraCqe { qpn, damage } if hits(qpn) => {
                    Some((index, Some(vec![self.damage(entry, damage)?, entry])))
                }
                RdmaFault::CqOverrun { qpn } if hits(qpn) => Some((index, None)),
                _ => None,
            });
        let Some((index, entries)) = due else {
            return Some(vec![entry]);
        };
        self.faults.remove(index);
        entries
    }

    /// `None` if this kind of entry cannot suffer that damage.
    fn damage(&self, mut entry: Entry, damage: CqeDamage) -> Option<Entry> {
        let is_receive = matches!(
            entry[cqe::TYPE_TOGGLE_OFFSET],
            cqe::kind::RECEIVE_RC | cqe::kind::RECEIVE_UD
        );
        let handle_at = if is_receive {
            offset_of!(ReceiveRc, qp_handle)
        } else {
            offset_of!(Request, qp_handle)
        };
        let (at, bytes): (usize, &[u8]) = match damage {
            CqeDamage::Handle(handle) => (handle_at, &handle.to_le_bytes()),
            CqeDamage::DestroyedQp => (handle_at, &self.last_destroyed_handle.to_le_bytes()),
            CqeDamage::Index if is_receive => (offset_of!(ReceiveRc, tag), &[0xfe, 0xff, 0x0f]),
            CqeDamage::Index => (offset_of!(Request, sq_consumer), &[0xfe, 0xff]),
            CqeDamage::Length if is_receive => (offset_of!(ReceiveRc, length), &[0xff; 4]),
            CqeDamage::Length => return None,
            CqeDamage::Flip(mut bits) => {
                bits[cqe::TYPE_TOGGLE_OFFSET] &= !cqe::TOGGLE;
                return Some(std::array::from_fn(|at| entry[at] ^ bits[at]));
            }
            CqeDamage::Kind => (cqe::TYPE_TOGGLE_OFFSET, &[UNKNOWN_KIND]),
        };
        entry[at..at + bytes.len()].copy_from_slice(bytes);
        Some(entry)
    }
}

impl Engine {
    pub fn inject(&mut self, host: &mut Host, fault: RdmaFault) {
        match fault {
            RdmaFault::QpError(number) => {
                if let Some(qp) = self.qps.get_mut(number) {
                    qp.fail(host, &mut self.shared, Cause::Injected);
                }
            }
            RdmaFault::FunctionError(event) if self.is_initialized => {
                let kind = entry_kind::FUNC_EVENT;
                host.notify(
                    self.shared.creq,
                    transmute!(FuncEvent {
                        kind,
                        event,
                        ..FuncEvent::default()
                    }),
                );
            }
            RdmaFault::FunctionError(_) => {}
            _ => self.shared.cqs.planned.faults.push(fault),
        }
    }
}
