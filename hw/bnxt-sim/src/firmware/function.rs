//! The function's driver and reservations.

use std::mem;

use bnxt_hsi::hwrm::*;

use super::identity::check_function;
use super::{Outcome, Refusal, Session, done, require};
use crate::ethernet::Ethernet;
use crate::profile::{self, MAX_RINGS, MAX_VNICS, MSIX_VECTORS};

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

/// Checks that one more can be created when `used` exist.
pub(super) fn check_reserved(what: &str, used: usize, reserved: u16) -> Outcome<()> {
    require!(
        used < reserved.into(),
        Order,
        "FUNC_CFG has reserved only {reserved} {what}"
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
        *self.ethernet = Ethernet::default();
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
        self.firmware.has_rebooted = false;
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
        check_function(request.fid.get())?;
        let reserved = self.firmware.reserved;
        let in_kib = |bytes: usize| ((bytes / KIB) as u16).into();
        Ok(FuncQcfgResponse {
            fid: profile::FUNCTION_ID.into(),
            port_id: profile::PORT_ID.into(),
            mac_address: self.host.mac,
            alloc_msix: reserved.vectors.into(),
            alloc_cmpl_rings: reserved.completion_rings.into(),
            alloc_tx_rings: reserved.tx_rings.into(),
            alloc_rx_rings: reserved.rx_rings.into(),
            alloc_vnics: reserved.vnics.into(),
            alloc_rsscos_ctx: reserved.rss_contexts.into(),
            alloc_stat_ctx: reserved.stat_contexts.into(),
            alloc_l2_ctx: profile::MAX_FILTERS.into(),
            alloc_mcast_filters: profile::MAX_MULTICAST_ADDRESSES.into(),
            max_mtu_configured: self.host.mtu.into(),
            port_partition_type: FuncQcfgResponse::PORT_PARTITION_TYPE_SPF,
            port_pf_cnt: 1,
            legacy_l2_db_size_kb: in_kib(profile::first_doorbell_page(self.host.chip)),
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

        check_function(request.fid.get())?;
        let enables = |bit: u32| request.enables.get() & bit != 0;
        let amount = |bit, wanted: bnxt_hsi::layout::U16, held, limit| match wanted.get() {
            _ if !enables(bit) => Ok(held),
            wanted if wanted <= limit => Ok(wanted),
            _ => Err(Refusal::plain(status::RESOURCE_ALLOC_ERROR)),
        };
        let held = self.firmware.reserved;
        let wanted = Reservations {
            vectors: amount(
                Request::ENABLES_NUM_MSIX,
                request.num_msix,
                held.vectors,
                MSIX_VECTORS,
            )?,
            completion_rings: amount(
                Request::ENABLES_NUM_CMPL_RINGS,
                request.num_cmpl_rings,
                held.completion_rings,
                MAX_RINGS,
            )?,
            tx_rings: amount(
                Request::ENABLES_NUM_TX_RINGS,
                request.num_tx_rings,
                held.tx_rings,
                MAX_RINGS,
            )?,
            rx_rings: amount(
                Request::ENABLES_NUM_RX_RINGS,
                request.num_rx_rings,
                held.rx_rings,
                MAX_RINGS,
            )?,
            vnics: amount(
                Request::ENABLES_NUM_VNICS,
                request.num_vnics,
                held.vnics,
                MAX_VNICS,
            )?,
            rss_contexts: amount(
                Request::ENABLES_NUM_RSSCOS_CTXS,
                request.num_rsscos_ctxs,
                held.rss_contexts,
                MAX_VNICS,
            )?,
            stat_contexts: amount(
                Request::ENABLES_NUM_STAT_CTXS,
                request.num_stat_ctxs,
                held.stat_contexts,
                MAX_RINGS,
            )?,
        };
        if request.flags.get() & ASSET_TESTS == 0 {
            self.firmware.reserved = wanted;
        }
        if enables(Request::ENABLES_ASYNC_EVENT_CR) {
            let queue = request.async_event_cr.get();
            require!(
                self.host.is_nq(queue),
                Command,
                "there is no notification queue {queue}"
            );
            self.firmware.events.queue = Some(queue);
            self.firmware
                .events
                .raise(AsyncEvent::ERROR_RECOVERY, AsyncEvent::RECOVERY_ENABLED);
        }
        done()
    }
}
