//! VNICs, RSS contexts and filters.

use bnxt_hsi::hwrm::*;
use bnxt_hsi::layout::U16;
use zerocopy::IntoBytes;

use super::function::check_reserved;
use super::{Outcome, Refusal, Session, done, named, require};
use crate::ethernet::{Classes, Filter, LARGEST_HEADER, Vnic};
use crate::profile;
use crate::wire::Mac;

const MAX_MRU: u16 = profile::MAX_MTU + LARGEST_HEADER as u16;

impl Session<'_> {
    fn vnic(&mut self, id: impl Into<u32>) -> Outcome<&mut Vnic> {
        let id = id.into();
        named(self.ethernet.vnics.get_mut(id), "VNIC", id)
    }

    pub(super) fn vnic_capabilities(
        &mut self,
        _request: &VnicQcapsRequest,
    ) -> Outcome<VnicQcapsResponse> {
        let flags =
            VnicQcapsResponse::FLAGS_VLAN_STRIP_CAP | VnicQcapsResponse::FLAGS_ROCE_DUAL_VNIC_CAP;
        Ok(VnicQcapsResponse {
            mru: MAX_MRU.into(),
            flags: flags.into(),
            ..Default::default()
        })
    }

    pub(super) fn create_vnic(
        &mut self,
        _request: &VnicAllocRequest,
    ) -> Outcome<VnicAllocResponse> {
        check_reserved(
            "VNICs",
            self.ethernet.vnics.count(),
            self.firmware.reserved.vnics,
        )?;
        let id = self.ethernet.vnics.insert(Vnic::default());
        Ok(VnicAllocResponse {
            vnic_id: u32::from(id).into(),
            ..Default::default()
        })
    }

    pub(super) fn free_vnic(&mut self, request: &VnicFreeRequest) -> Outcome {
        let id = request.vnic_id.get();
        let is_used = self
            .ethernet
            .filters
            .iter()
            .any(|filter| u32::from(filter.vnic) == id);
        require!(!is_used, InUse, "a filter still steers to VNIC {id}");
        named(self.ethernet.vnics.remove(id), "VNIC", id)?;
        done()
    }

    pub(super) fn configure_vnic(&mut self, request: &VnicCfgRequest) -> Outcome {
        type Request = VnicCfgRequest;
        const RINGS: u32 =
            Request::ENABLES_DEFAULT_RX_RING_ID | Request::ENABLES_DEFAULT_CMPL_RING_ID;
        let has = |flag: u32| request.flags.get() & flag != 0;
        require!(
            request.enables.get() & RINGS == RINGS,
            Command,
            "does not name both rings"
        );
        require!(
            !has(Request::FLAGS_ROCE_MIRRORING_CAPABLE_VNIC_MODE
                | Request::FLAGS_ROCE_ONLY_VNIC_MODE),
            Command,
            "asks for a RoCE mode that VNIC_QCAPS does not offer"
        );
        let rings = (
            request.default_rx_ring_id.get(),
            request.default_cmpl_ring_id.get(),
        );
        self.check_rx_ring(rings.0)?;
        self.check_completion_ring(rings.1)?;
        // Linux gives the MRU without its enable bit.
        let mru = checked_mru(request.mru)?;
        let vnic = self.vnic(request.vnic_id)?;
        vnic.rings = Some(rings);
        vnic.mru = mru;
        vnic.strips_vlan = has(Request::FLAGS_VLAN_STRIP_MODE);
        vnic.takes_roce = has(Request::FLAGS_ROCE_DUAL_VNIC_MODE);
        done()
    }

    pub(super) fn update_vnic(&mut self, request: &VnicUpdateRequest) -> Outcome {
        let vnic = self.vnic(request.vnic_id)?;
        if request.enables.get() & VnicUpdateRequest::ENABLES_MRU_VALID != 0 {
            vnic.mru = checked_mru(request.mru)?;
        }
        done()
    }

    pub(super) fn placement(
        &mut self,
        request: &VnicPlcmodesQcfgRequest,
    ) -> Outcome<VnicPlcmodesQcfgResponse> {
        let mut reply = VnicPlcmodesQcfgResponse::default();
        if self.vnic(request.vnic_id)?.splits_frames {
            reply
                .flags
                .set(VnicPlcmodesCfgRequest::FLAGS_JUMBO_PLACEMENT);
        }
        Ok(reply)
    }

    pub(super) fn set_placement(&mut self, request: &VnicPlcmodesCfgRequest) -> Outcome {
        let is_jumbo = request.flags.get() & VnicPlcmodesCfgRequest::FLAGS_JUMBO_PLACEMENT != 0;
        self.vnic(request.vnic_id)?.splits_frames = is_jumbo;
        done()
    }

    pub(super) fn create_rss_context(
        &mut self,
        _request: &VnicRssCosLbCtxAllocRequest,
    ) -> Outcome<VnicRssCosLbCtxAllocResponse> {
        let contexts = &mut self.ethernet.rss_contexts;
        check_reserved(
            "RSS contexts",
            contexts.count(),
            self.firmware.reserved.rss_contexts,
        )?;
        let rss_cos_lb_ctx_id = contexts.insert(()).into();
        Ok(VnicRssCosLbCtxAllocResponse {
            rss_cos_lb_ctx_id,
            ..Default::default()
        })
    }

    pub(super) fn free_rss_context(&mut self, request: &VnicRssCosLbCtxFreeRequest) -> Outcome {
        let id = request.rss_cos_lb_ctx_id.get();
        let is_used = self
            .ethernet
            .vnics
            .iter()
            .any(|vnic| vnic.rss_contexts.contains(&id));
        require!(!is_used, InUse, "a VNIC still has RSS context {id}");
        named(
            self.ethernet.rss_contexts.remove(id.into()),
            "RSS context",
            id,
        )?;
        done()
    }

    /// The table and key are checked, but every frame goes to the VNIC's default ring.
    pub(super) fn configure_rss(&mut self, request: &VnicRssCfgRequest) -> Outcome {
        if request.ring_grp_tbl_addr == 0 {
            self.vnic(request.vnic_id)?.rss_contexts.clear();
            return done();
        }
        let context = request.rss_ctx_idx.get();
        named(
            self.ethernet.rss_contexts.get(context.into()),
            "RSS context",
            context,
        )?;
        let memory = &mut self.host.memory;
        memory.probe(
            request.hash_key_tbl_addr.get(),
            VnicRssCfgRequest::KEY_LENGTH,
            "an RSS key",
        )?;
        let table: [[U16; 2]; VnicRssCfgRequest::TABLE_ENTRIES] =
            memory.read_obj(request.ring_grp_tbl_addr.get(), "an RSS table")?;
        for [rx, completions] in table {
            self.check_rx_ring(rx.get())?;
            self.check_completion_ring(completions.get())?;
        }
        let contexts = &mut self.vnic(request.vnic_id)?.rss_contexts;
        if !contexts.contains(&context) {
            contexts.push(context);
        }
        done()
    }

    pub(super) fn create_filter(
        &mut self,
        request: &CfaL2FilterAllocRequest,
    ) -> Outcome<CfaL2FilterAllocResponse> {
        type Request = CfaL2FilterAllocRequest;
        const NEEDED: u32 =
            Request::ENABLES_L2_ADDR | Request::ENABLES_L2_ADDR_MASK | Request::ENABLES_DST_ID;
        let (flags, enables) = (request.flags.get(), request.enables.get());
        require!(
            flags & Request::FLAGS_PATH_RX != 0,
            Command,
            "is not for the receive path"
        );
        require!(
            enables & NEEDED == NEEDED,
            Command,
            "lacks the address, its mask or the VNIC"
        );
        self.vnic(request.dst_id)?;
        self.check_filter_address(request.l2_addr)?;
        if self.ethernet.filters.count()
            == usize::from(self.host.role.share16(profile::MAX_FILTERS))
        {
            return Err(Refusal::plain(status::RESOURCE_ALLOC_ERROR));
        }
        let traffic = flags & Request::FLAGS_TRAFFIC_MASK;
        let has_vlan = enables & Request::ENABLES_L2_IVLAN != 0;
        let id = self.ethernet.filters.insert(Filter {
            address: request.l2_addr,
            address_mask: request.l2_addr_mask,
            vlan: has_vlan.then_some((request.l2_ivlan.get(), request.l2_ivlan_mask.get())),
            classes: Classes {
                ethernet: traffic != Request::FLAGS_TRAFFIC_ROCE,
                roce: traffic != Request::FLAGS_TRAFFIC_L2,
            },
            vnic: request.dst_id.get(),
        });
        // All 64 bits count.
        let l2_filter_id = (u64::from(id) << u32::BITS).into();
        Ok(CfaL2FilterAllocResponse {
            l2_filter_id,
            ..Default::default()
        })
    }

    pub(super) fn free_filter(&mut self, request: &CfaL2FilterFreeRequest) -> Outcome {
        let id = request.l2_filter_id.get();
        let key = u32::try_from(id.rotate_right(u32::BITS)).ok();
        named(
            key.and_then(|key| self.ethernet.filters.remove(key)),
            "filter",
            id,
        )?;
        done()
    }

    pub(super) fn set_rx_mask(&mut self, request: &CfaL2SetRxMaskRequest) -> Outcome {
        if request.mask.get() & CfaL2SetRxMaskRequest::MASK_PROMISCUOUS != 0 {
            self.check_promiscuity()?;
        }
        let has_list = request.mask.get() & CfaL2SetRxMaskRequest::MASK_MCAST != 0;
        let count = if has_list {
            request.num_mc_entries.get()
        } else {
            0
        };
        if count > profile::MAX_MULTICAST_ADDRESSES {
            return Err(Refusal::plain(status::RESOURCE_ALLOC_ERROR));
        }
        let mut multicast = vec![Mac::default(); count as usize];
        let list = multicast.as_mut_bytes();
        self.host
            .memory
            .read(request.mc_tbl_addr.get(), list, "a multicast list")?;
        let vnic = self.vnic(request.vnic_id)?;
        vnic.rx_mask = request.mask.get();
        vnic.multicast = multicast;
        done()
    }
}

fn checked_mru(mru: U16) -> Outcome<u16> {
    require!(
        mru.get() <= MAX_MRU,
        Command,
        "an MRU of {mru} is above {MAX_MRU}"
    );
    Ok(mru.get())
}
