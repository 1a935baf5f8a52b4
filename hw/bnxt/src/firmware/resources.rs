//! What firmware holds for the driver, and how each thing is given back.

use std::mem::discriminant;

use bnxt_hsi::hwrm::{
    CfaL2FilterFreeRequest, FuncDrvIfChangeRequest, FuncDrvUnrgtrRequest, PortPhyCfgRequest,
    RingAllocRequest, RingFreeRequest, StatCtxFreeRequest, VnicFreeRequest,
    VnicRssCosLbCtxFreeRequest,
};
use bnxt_hsi::rcfw::{
    DeallocateKey, DeinitializeFw, DeleteGid, DestroyAh, DestroyCq, DestroyCqReply, DestroyQp,
    DestroySrq, ModifyRoceCc, key_kind,
};

use super::{Firmware, State};
use crate::{AhId, CqId, Error, Failure, MemoryKey, Qpn, SrqId};

/// The step of teardown.
pub(crate) const CLOSING: &str = "closing the device";

/// Something to undo. Teardown goes in the order of these variants, which is Linux's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Held {
    CongestionControl,
    Qp(Qpn),
    Srq(SrqId),
    Cq(CqId),
    Mr(MemoryKey),
    Ah(AhId),
    Gid(u16),
    RoceNq(u16),
    RoceFirmware,
    RoceCounters(u32),
    Creq(u16),
    MacFilter(u64),
    Vnic(u32),
    RssContext(u16),
    TxRing(u16),
    RxRing(u16),
    CompletionRing(u16),
    EthernetNq(u16),
    EthernetCounters(u32),
    PhyLoopback,
    Link,
    InterfaceUp,
    Registration,
}

impl Held {
    /// Of a variant that stands for a ring.
    pub(crate) fn ring_type(self) -> u8 {
        match self {
            Self::TxRing(_) => RingAllocRequest::RING_TYPE_TX,
            Self::RxRing(_) => RingAllocRequest::RING_TYPE_RX,
            Self::CompletionRing(_) => RingAllocRequest::RING_TYPE_L2_CMPL,
            _ => RingAllocRequest::RING_TYPE_NQ,
        }
    }
}

impl Firmware {
    pub(crate) fn hold(&mut self, object: Held) {
        self.resources.insert(object);
    }

    pub(crate) fn holds(&self, object: Held) -> bool {
        self.resources.contains(&object)
    }

    /// Fails if `limit` objects are held already, of the kind whose lowest possible one is `first`.
    pub(crate) fn check_room(
        &self,
        objects: &'static str,
        first: Held,
        limit: u32,
    ) -> Result<(), Error> {
        let alike = self
            .resources
            .range(first..)
            .take_while(|held| discriminant(*held) == discriminant(&first));
        if alike.count() < limit as usize {
            Ok(())
        } else {
            Err(Error::Exhausted {
                step: self.step,
                objects,
                limit,
            })
        }
    }

    pub(crate) fn no_such(&self, object: Held) -> Error {
        self.unsupported(
            format!("{object:?} does not exist"),
            "Use only what this device has created and not yet destroyed",
        )
    }

    /// Destroys an object. After `Ok` the card no longer touches its memory.
    pub(crate) fn release(&mut self, object: Held) -> Result<(), Error> {
        self.release_by(object, |firmware| firmware.undo(object))
    }

    /// As [`release`](Self::release). Returns how often the CQ has notified, if firmware lives to tell.
    pub(crate) fn destroy_cq(&mut self, cq: CqId) -> Result<Option<u16>, Error> {
        let mut total = None;
        self.release_by(Held::Cq(cq), |firmware| {
            let reply: DestroyCqReply = zerocopy::transmute!(firmware.command(DestroyCq {
                cq_id: cq.0.into(),
                ..Default::default()
            })?);
            total = Some(reply.total_nq_events.get());
            Ok(())
        })?;
        Ok(total)
    }

    fn release_by(
        &mut self,
        object: Held,
        undo: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.holds(object) {
            return Err(self.no_such(object));
        }
        let result = undo(self);
        self.stopped(result)?;
        self.resources.remove(&object);
        self.forget_events(object);
        Ok(())
    }

    /// Destroys an object whose set-up failed with `error`, or else gives the device up: either
    /// way, its memory is free again.
    pub(crate) fn unwind(&mut self, object: Held, error: Error) -> Error {
        if self.release(object).is_err() {
            self.fail(Failure::Inconsistent);
        }
        match self.check_alive() {
            Err(runaway @ Error::Runaway { .. }) => runaway,
            _ => error,
        }
    }

    fn undo(&mut self, object: Held) -> Result<(), Error> {
        /// Sends a message that has just these fields set.
        macro_rules! send {
            ($channel:ident, $message:ident { $($field:ident: $value:expr),* }) => {
                self.$channel($message { $($field: $value.into(),)* ..Default::default() }).map(drop)
            };
        }
        match object {
            Held::CongestionControl => self.set_congestion_control(false),
            Held::Qp(qpn) => send!(command, DestroyQp { qp_id: qpn.0 }),
            Held::Srq(srq) => send!(command, DestroySrq { srq_id: srq.0 }),
            Held::Cq(cq) => send!(command, DestroyCq { cq_id: cq.0 }),
            Held::Mr(key) => send!(
                command,
                DeallocateKey {
                    kind: key_kind::MR,
                    key: key.0
                }
            ),
            Held::Ah(ah) => send!(command, DestroyAh { ah_id: ah.0 }),
            Held::Gid(index) => send!(command, DeleteGid { gid_index: index }),
            Held::RoceFirmware => send!(command, DeinitializeFw {}),
            Held::RoceCounters(id) | Held::EthernetCounters(id) => {
                send!(call, StatCtxFreeRequest { stat_ctx_id: id })
            }
            Held::MacFilter(id) => send!(call, CfaL2FilterFreeRequest { l2_filter_id: id }),
            Held::Vnic(id) => send!(call, VnicFreeRequest { vnic_id: id }),
            Held::RssContext(id) => send!(
                call,
                VnicRssCosLbCtxFreeRequest {
                    rss_cos_lb_ctx_id: id
                }
            ),
            Held::RoceNq(id)
            | Held::Creq(id)
            | Held::EthernetNq(id)
            | Held::TxRing(id)
            | Held::RxRing(id)
            | Held::CompletionRing(id) => {
                send!(
                    call,
                    RingFreeRequest {
                        ring_type: object.ring_type(),
                        ring_id: id
                    }
                )
            }
            Held::PhyLoopback => send!(
                call,
                PortPhyCfgRequest {
                    enables: PortPhyCfgRequest::ENABLES_LPBK
                }
            ),
            Held::Link => send!(
                call,
                PortPhyCfgRequest {
                    flags: PortPhyCfgRequest::FLAGS_FORCE_LINK_DWN
                }
            ),
            Held::InterfaceUp => send!(call, FuncDrvIfChangeRequest {}),
            Held::Registration => send!(call, FuncDrvUnrgtrRequest {}),
        }
    }

    /// Packets must be ECN-capable for switches to mark them, which is what slows senders down.
    pub(crate) fn set_congestion_control(&mut self, enabled: bool) -> Result<(), Error> {
        let command = ModifyRoceCc {
            modify_mask: (ModifyRoceCc::MASK_ENABLE_CC | ModifyRoceCc::MASK_TOS_ECN).into(),
            enable_cc: enabled.into(),
            tos: if enabled {
                ModifyRoceCc::TOS_ECN_CAPABLE
            } else {
                0
            },
            ..ModifyRoceCc::framed()
        };
        let result = self.command(command);
        self.optional(result).map(drop)
    }

    /// Gives everything back, stops DMA and resets the function. Returns the first thing that went
    /// wrong with a device that was alive; that a device is dead or gone is no error here.
    pub(crate) fn shut_down(&mut self) -> Result<(), Error> {
        if self.state == State::Closed {
            return Ok(());
        }
        self.begin(CLOSING);
        let mut result = Ok(());
        while let Some(object) = self.resources.pop_first() {
            let undone = self.undo(object);
            if let Err(error @ Error::Timeout { command, .. }) = &undone {
                self.note(error.to_string());
                // The reset does the rest, and sooner.
                self.fail(Failure::Stalled(command));
            }
            result = result.and(self.stopped(undone));
        }
        let disconnected = self.disconnect();
        self.state = State::Closed;
        if self.is_unreachable() {
            Ok(())
        } else {
            result.and(disconnected)
        }
    }

    fn disconnect(&mut self) -> Result<(), Error> {
        // A reset of the function, ours or the kernel's, must not meet one of the whole chip; nor
        // must the next owner meet the old firmware, and lose it half-way through.
        while self.advance_recovery() {
            self.relax();
        }
        if self.is_unreachable() {
            return Ok(());
        }
        let quiet = self.pci(|function| function.enable_msix(0).map(drop));
        let stopped = self.pci(|function| function.set_bus_master(false));
        self.reset_pci();
        quiet.and(stopped)
    }
}

impl Drop for Firmware {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            self.note(error.to_string());
        }
    }
}
