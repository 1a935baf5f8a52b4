//! The function's driver and reservations.

use std::mem;

use bnxt_hsi::hwrm::*;
use bnxt_hsi::layout::U16;
use bnxt_hsi::regs::Chip;

use super::{Outcome, Refusal, Session, done, require};
use crate::ethernet::Ethernet;
use crate::profile::{self, MAX_RINGS, MAX_VNICS, MSIX_VECTORS};
use crate::role::Role;

const KIB: usize = 1024;

/// How many of each thing the driver may create.
#[derive(Clone, Copy, Default)]
pub(super) struct Reservations {
    pub vectors: u16,
    pub completion_rings: u16,
    pub tx_rings: u16,
    pub rx_rings: u16,
    pub vnics: u16,
    pub rss_contexts: u16,
    pub stat_contexts: u16,
}

impl Reservations {
    /// A virtual function's vectors are set by the physical one.
    pub fn initial(role: Role) -> Self {
        let vectors = if role.is_virtual() {
            role.msix_vectors()
        } else {
            0
        };
        Self {
            vectors,
            ..Self::default()
        }
    }

    pub fn most(role: Role) -> Self {
        let (rings, vnics) = (role.share16(MAX_RINGS), role.share16(MAX_VNICS));
        Self {
            vectors: role.share16(MSIX_VECTORS),
            completion_rings: rings,
            tx_rings: rings,
            rx_rings: rings,
            vnics,
            rss_contexts: vnics,
            stat_contexts: rings,
        }
    }

    /// All but the vectors.
    fn counts(&mut self) -> [&mut u16; 6] {
        [
            &mut self.completion_rings,
            &mut self.tx_rings,
            &mut self.rx_rings,
            &mut self.vnics,
            &mut self.rss_contexts,
            &mut self.stat_contexts,
        ]
    }
}

/// Checks that one more can be created when `used` exist.
pub(super) fn check_reserved(what: &str, used: usize, reserved: u16) -> Outcome<()> {
    require!(
        used < reserved.into(),
        Order,
        "the function has reserved only {reserved} {what}"
    );
    Ok(())
}

impl Session<'_> {
    pub(super) fn reset_function(&mut self, _request: &FuncResetRequest) -> Outcome {
        self.release_everything();
        self.host.memory.violations.state_was_lost = false;
        done()
    }

    pub(super) fn unregister(&mut self, _request: &FuncDrvUnrgtrRequest) -> Outcome {
        self.release_everything();
        done()
    }

    fn release_everything(&mut self) {
        self.host.reset();
        *self.ethernet = Ethernet::new(self.host.role);
        self.engine.reset();
        self.firmware.forget_driver();
    }

    pub(super) fn register(
        &mut self,
        request: &FuncDrvRgtrRequest,
    ) -> Outcome<FuncDrvRgtrResponse> {
        if request.enables.get() & FuncDrvRgtrRequest::ENABLES_ASYNC_EVENT_FWD != 0 {
            self.firmware.events.wanted = request.async_event_fwd.map(u32::from);
        }
        self.firmware.is_registered = true;
        // A driver that registers after a reboot has nothing from before it.
        (self.firmware.has_rebooted, self.firmware.has_faltered) = (false, false);
        let flags = FuncDrvRgtrResponse::FLAGS_IF_CHANGE_SUPPORTED.into();
        Ok(FuncDrvRgtrResponse {
            flags,
            ..Default::default()
        })
    }

    pub(super) fn change_interface(
        &mut self,
        request: &FuncDrvIfChangeRequest,
    ) -> Outcome<FuncDrvIfChangeResponse> {
        let mut reply = FuncDrvIfChangeResponse::default();
        let goes_up = request.flags.get() & FuncDrvIfChangeRequest::FLAGS_UP != 0;
        if goes_up && mem::take(&mut self.firmware.has_rebooted) {
            reply
                .flags
                .set(FuncDrvIfChangeResponse::FLAGS_HOT_FW_RESET_DONE);
        }
        Ok(reply)
    }

    pub(super) fn configuration(&mut self, request: &FuncQcfgRequest) -> Outcome<FuncQcfgResponse> {
        self.check_function(request.fid.get())?;
        let (reserved, role, chip) = (self.firmware.reserved, self.host.role, self.host.chip);
        let mut flags = FuncQcfgResponse::FLAGS_ENABLE_RDMA_SRIOV;
        if role.is_virtual() && self.firmware.administration.is_trusted {
            flags |= FuncQcfgResponse::FLAGS_TRUSTED_VF;
        }
        // No driver reads it there, as the offset is fixed.
        let is_unreported = role.is_virtual() && chip == Chip::P5;
        let first_page = if is_unreported {
            0
        } else {
            role.first_doorbell_page(chip)
        };
        let in_kib = |bytes: usize| ((bytes / KIB) as u16).into();
        Ok(FuncQcfgResponse {
            fid: role.function_id().into(),
            vlan: self.host.imposed_vlan.unwrap_or(0).into(),
            flags: flags.into(),
            registered_vfs: self.firmware.registered_vfs.into(),
            port_id: profile::PORT_ID.into(),
            mac_address: self.host.mac,
            alloc_msix: reserved.vectors.into(),
            alloc_cmpl_rings: reserved.completion_rings.into(),
            alloc_tx_rings: reserved.tx_rings.into(),
            alloc_rx_rings: reserved.rx_rings.into(),
            alloc_vnics: reserved.vnics.into(),
            alloc_rsscos_ctx: reserved.rss_contexts.into(),
            alloc_stat_ctx: reserved.stat_contexts.into(),
            alloc_l2_ctx: role.share16(profile::MAX_FILTERS).into(),
            alloc_mcast_filters: profile::MAX_MULTICAST_ADDRESSES.into(),
            max_mtu_configured: self.host.mtu.into(),
            port_partition_type: FuncQcfgResponse::PORT_PARTITION_TYPE_SPF,
            port_pf_cnt: 1,
            legacy_l2_db_size_kb: in_kib(first_page),
            l2_doorbell_bar_size_kb: in_kib(profile::L2_DOORBELL_SPACE),
            always_1: 1,
            ..FuncQcfgResponse::default()
        })
    }

    pub(super) fn configure(&mut self, request: &FuncCfgRequest) -> Outcome {
        type Request = FuncCfgRequest;
        const ASSET_TESTS: u32 = Request::FLAGS_TX_ASSETS_TEST
            | Request::FLAGS_RX_ASSETS_TEST
            | Request::FLAGS_CMPL_ASSETS_TEST
            | Request::FLAGS_RSSCOS_CTX_ASSETS_TEST
            | Request::FLAGS_STAT_CTX_ASSETS_TEST
            | Request::FLAGS_VNIC_ASSETS_TEST
            | Request::FLAGS_NQ_ASSETS_TEST;

        self.check_function(request.fid.get())?;
        let enables = |bit: u32| request.enables.get() & bit != 0;
        let ask = |bit: u32, count: U16| enables(bit).then_some(count.get());
        let wanted = [
            ask(Request::ENABLES_NUM_CMPL_RINGS, request.num_cmpl_rings),
            ask(Request::ENABLES_NUM_TX_RINGS, request.num_tx_rings),
            ask(Request::ENABLES_NUM_RX_RINGS, request.num_rx_rings),
            ask(Request::ENABLES_NUM_VNICS, request.num_vnics),
            ask(Request::ENABLES_NUM_RSSCOS_CTXS, request.num_rsscos_ctxs),
            ask(Request::ENABLES_NUM_STAT_CTXS, request.num_stat_ctxs),
        ];
        let vectors = ask(Request::ENABLES_NUM_MSIX, request.num_msix);
        self.reserve(vectors, wanted, request.flags.get() & ASSET_TESTS != 0)?;
        if enables(Request::ENABLES_ASYNC_EVENT_CR) {
            self.send_events_to(request.async_event_cr.get())?;
        }
        done()
    }

    /// Reserves all of `wanted`, which is in the order of [`Reservations::counts`], or nothing.
    pub(super) fn reserve(
        &mut self,
        vectors: Option<u16>,
        wanted: [Option<u16>; 6],
        is_test: bool,
    ) -> Outcome<()> {
        const TOO_MANY: Refusal = Refusal::plain(status::RESOURCE_ALLOC_ERROR);
        let (mut granted, mut most) = (self.firmware.reserved, Reservations::most(self.host.role));
        if let Some(vectors) = vectors {
            // DPDK asks every P7 for 512, whatever it has, and reads what it got.
            if vectors > most.vectors && (is_test || self.host.chip != Chip::P7) {
                return Err(TOO_MANY);
            }
            granted.vectors = vectors.min(most.vectors);
        }
        for ((count, most), wanted) in granted.counts().into_iter().zip(most.counts()).zip(wanted) {
            *count = wanted.unwrap_or(*count);
            if count > most {
                return Err(TOO_MANY);
            }
        }
        if !is_test {
            self.firmware.reserved = granted;
        }
        Ok(())
    }

    pub(super) fn send_events_to(&mut self, queue: u16) -> Outcome<()> {
        require!(
            self.host.is_nq(queue),
            Command,
            "there is no notification queue {queue}"
        );
        let firmware = &mut *self.firmware;
        let role = if firmware.is_master() {
            AsyncEvent::RECOVERY_MASTER_FUNC
        } else {
            0
        };
        firmware.events.queue = Some(queue);
        firmware.events.raise(
            AsyncEvent::ERROR_RECOVERY,
            AsyncEvent::RECOVERY_ENABLED | role,
        );
        Ok(())
    }

    pub(super) fn end_doorbell_recovery(
        &mut self,
        request: &FuncDbrRecoveryCompletedRequest,
    ) -> Outcome {
        let (epoch, last) = (request.epoch.get(), self.firmware.events.doorbell_epoch);
        require!(
            (1..=last).contains(&epoch),
            Command,
            "names epoch {epoch}, and the last was {last}"
        );
        done()
    }
}
