//! What a virtual function may not do, and what it may do only if the physical one's driver agrees.

use bnxt_hsi::hwrm::*;
use bnxt_hsi::layout::U16;
use bnxt_hsi::regs::Chip;

use super::{Outcome, Refusal, Session, done, require};
use crate::wire::Mac;
use crate::{Options, PfDriver};

/// What neither Linux nor DPDK sends on an ordinary virtual function.
const PHYSICAL_ONLY: [u16; 13] = [
    FuncCfgRequest::CODE,
    FuncBackingStoreQcapsRequest::CODE,
    FuncBackingStoreCfgRequest::CODE,
    FuncBackingStoreQcapsV2Request::CODE,
    FuncBackingStoreCfgV2Request::CODE,
    PortPhyCfgRequest::CODE,
    PortQstatsRequest::CODE,
    PortQstatsExtRequest::CODE,
    QueuePri2cosCfgRequest::CODE,
    QueuePfcenableCfgRequest::CODE,
    QueueCos2bwCfgRequest::CODE,
    QueueDscp2priCfgRequest::CODE,
    FwSetStructuredDataRequest::CODE,
];
const DENIED: Refusal = Refusal::plain(status::RESOURCE_ACCESS_DENIED);

/// Whether firmware tells a virtual function of the link without asking the physical one's driver.
pub(super) fn administers_link(chip: Chip) -> bool {
    chip == Chip::P7
}

/// What the physical function's driver keeps about a virtual one. It outlasts the latter's resets.
pub(crate) struct Administration {
    /// The address that it has given.
    pub mac: Option<Mac>,
    /// The address that it last agreed to.
    approved: Option<Mac>,
    approves: bool,
    pub is_trusted: bool,
}

impl Administration {
    pub fn new(options: &Options) -> Self {
        Self {
            mac: options.mac,
            approved: None,
            approves: options.approves_macs,
            is_trusted: options.trusts_vfs,
        }
    }

    fn allows(&self, address: Mac, only: Option<Mac>) -> bool {
        let is_unicast = address[0] & 1 == 0 && address != Mac::default();
        is_unicast && (self.is_trusted || only.is_none_or(|only| only == address))
    }
}

impl Session<'_> {
    pub(super) fn check_privilege(&self, code: u16) -> Outcome<()> {
        let Some(parent) = self.host.parent else {
            require!(
                code != FuncVfCfgRequest::CODE,
                Privilege,
                "is only for virtual functions"
            );
            return Ok(());
        };
        require!(
            !PHYSICAL_ONLY.contains(&code),
            Privilege,
            "is only for physical functions"
        );
        let is_relayed = match code {
            FuncVfCfgRequest::CODE | CfaL2FilterAllocRequest::CODE => true,
            PortPhyQcfgRequest::CODE => !administers_link(self.host.chip),
            _ => false,
        };
        if is_relayed && parent.driver != PfDriver::Up {
            return Err(Refusal::plain(status::PF_UNAVAILABLE));
        }
        Ok(())
    }

    pub(super) fn configure_vf(&mut self, request: &FuncVfCfgRequest) -> Outcome {
        type Request = FuncVfCfgRequest;
        let enables = |bit: u32| request.enables.get() & bit != 0;
        if enables(Request::ENABLES_DFLT_MAC_ADDR) {
            let (admin, mac) = (&mut self.firmware.administration, request.dflt_mac_addr);
            if !admin.approves || !admin.allows(mac, admin.mac) {
                return Err(DENIED);
            }
            (admin.approved, self.host.mac) = (Some(mac), mac);
        }
        let ask = |bit: u32, count: U16| enables(bit).then_some(count.get());
        let wanted = [
            ask(Request::ENABLES_NUM_CMPL_RINGS, request.num_cmpl_rings),
            ask(Request::ENABLES_NUM_TX_RINGS, request.num_tx_rings),
            ask(Request::ENABLES_NUM_RX_RINGS, request.num_rx_rings),
            ask(Request::ENABLES_NUM_VNICS, request.num_vnics),
            ask(Request::ENABLES_NUM_RSSCOS_CTXS, request.num_rsscos_ctxs),
            ask(Request::ENABLES_NUM_STAT_CTXS, request.num_stat_ctxs),
        ];
        self.reserve(
            None,
            wanted,
            request.flags.get() & Request::FLAGS_ASSETS_TESTS != 0,
        )?;
        if enables(Request::ENABLES_ASYNC_EVENT_CR) {
            self.send_events_to(request.async_event_cr.get())?;
        }
        done()
    }

    pub(super) fn check_filter_address(&self, address: Mac) -> Outcome<()> {
        let admin = &self.firmware.administration;
        if self.host.role.is_virtual() && !admin.allows(address, admin.mac.or(admin.approved)) {
            return Err(DENIED);
        }
        Ok(())
    }

    pub(super) fn check_promiscuity(&self) -> Outcome<()> {
        let is_confined = self.host.imposed_vlan.is_some();
        require!(
            !self.host.role.is_virtual() || self.firmware.administration.is_trusted || is_confined,
            Privilege,
            "makes a virtual function promiscuous that is neither trusted nor in a VLAN"
        );
        Ok(())
    }
}
