//! Creating the Ethernet path's rings, VNIC and filters.

use std::collections::VecDeque;

use bnxt_dma::{CACHE_LINE, DmaBuf, PAGE_SIZE};
use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::hwrm::{
    CfaL2FilterAllocRequest as Filter, CfaL2SetRxMaskRequest as RxMask, FuncCfgRequest,
    FuncVfCfgRequest, RingAllocRequest, SELF_ID, VnicAllocRequest, VnicCfgRequest,
    VnicQcapsResponse, VnicRssCfgRequest as Rss, VnicRssCosLbCtxAllocRequest,
};
use bnxt_hsi::layout::U16;
use bnxt_hsi::regs::Chip;
use bnxt_vfio::DoorbellRegister;

use super::{Ethernet, RX_BUFFERS, TX_BUFFERS};
use crate::Error;
use crate::firmware::{Firmware, Held};
use crate::ring::{COMPLETIONS, DESCRIPTORS, Dialect, Ring};

/// Two addresses, a VLAN tag and the EtherType.
const HEADER_SIZE: u16 = 18;
const CRC_SIZE: usize = 4;
/// With more groups than Linux ever lists, all multicast frames are taken.
const MAX_GROUPS: usize = 16;

/// What the Ethernet path is built from.
pub(crate) struct Settings<'a> {
    pub(crate) chip: Chip,
    pub(crate) mac: [u8; 6],
    /// Whether frames arrive without the tag that a virtual function's PF imposes.
    pub(crate) strips_vlan: bool,
    pub(crate) mtu: u16,
    pub(crate) vector: u16,
    pub(crate) cos_queue: u8,
    pub(crate) vnic_flags: u32,
    pub(crate) doorbell: &'a DoorbellRegister,
}

impl Ethernet {
    /// `counters` is the buffer of the statistics context `counters_id`.
    pub(crate) fn open(
        firmware: &mut Firmware,
        settings: &Settings,
        (counters_id, counters): (u32, DmaBuf),
    ) -> Result<Self, Error> {
        let max_frame = usize::from(settings.mtu) + usize::from(HEADER_SIZE);
        let buffer_size = (max_frame + CRC_SIZE).next_multiple_of(CACHE_LINE);
        let (dialect, quiet) = match settings.chip {
            Chip::P5 => (Dialect::EthernetP5, Kind::Nq),
            Chip::P7 => (Dialect::EthernetP7, Kind::NqMask),
        };
        let doorbell = (settings.doorbell, dialect);

        let nq = Ring::create_nq(
            firmware,
            Held::EthernetNq,
            doorbell,
            COMPLETIONS,
            settings.vector,
        )?;
        nq.notify(quiet);
        send_events_to(firmware, &nq)?;
        let completion_ring = |firmware: &mut Firmware| {
            let request = RingAllocRequest {
                enables: RingAllocRequest::ENABLES_NQ_RING_ID_VALID.into(),
                nq_ring_id: nq.id().into(),
                ..Default::default()
            };
            Ring::create(
                firmware,
                Held::CompletionRing,
                doorbell,
                COMPLETIONS,
                request,
            )
            .inspect(|ring| ring.notify(Kind::Cq))
        };
        let counted = RingAllocRequest {
            stat_ctx_id: counters_id.into(),
            ..Default::default()
        };

        let tx_completions = completion_ring(firmware)?;
        let request = RingAllocRequest {
            cmpl_ring_id: tx_completions.id().into(),
            queue_id: u16::from(settings.cos_queue).into(),
            ..counted
        };
        let tx = Ring::create(firmware, Held::TxRing, doorbell, DESCRIPTORS, request)?;
        let request = RingAllocRequest {
            enables: RingAllocRequest::ENABLES_RX_BUF_SIZE_VALID.into(),
            rx_buf_size: (buffer_size as u16).into(),
            ..counted
        };
        let rx = Ring::create(firmware, Held::RxRing, doorbell, DESCRIPTORS, request)?;
        let rx_completions = completion_ring(firmware)?;

        let buffers = |count: u32| {
            firmware
                .dma
                .alloc(count as usize * buffer_size, "Ethernet frames")
        };
        let mut ethernet = Self {
            tx_buffers: buffers(TX_BUFFERS)?,
            rx_buffers: buffers(RX_BUFFERS)?,
            multicast: firmware.dma.alloc(PAGE_SIZE, "the multicast filter")?,
            rss: firmware
                .dma
                .alloc(PAGE_SIZE, "the table of receive rings")?,
            vnic: firmware
                .call(VnicAllocRequest {
                    flags: VnicAllocRequest::FLAGS_DEFAULT.into(),
                    ..Default::default()
                })?
                .vnic_id
                .get(),
            nq,
            tx,
            tx_completions,
            rx,
            rx_completions,
            is_armed: false,
            toggle: 0,
            buffer_size,
            max_frame,
            sent: 0,
            completed: 0,
            posted: VecDeque::new(),
            frame: Vec::new(),
            counters,
            errors: 0,
        };
        firmware.hold(Held::Vnic(ethernet.vnic));
        (0..RX_BUFFERS).for_each(|buffer| ethernet.post_receive(buffer));
        ethernet.rx.notify(Kind::Srq);
        ethernet.spread_over_one_ring(firmware, settings.chip)?;
        ethernet.steer(firmware, settings)?;
        ethernet.nq.notify(Kind::NqArm);
        Ok(ethernet)
    }

    /// Every entry of the table names the one ring, so the hash and its key of zeros decide nothing.
    fn spread_over_one_ring(&self, firmware: &mut Firmware, chip: Chip) -> Result<(), Error> {
        const HASH_TYPES: u32 = Rss::HASH_TYPE_IPV4
            | Rss::HASH_TYPE_TCP_IPV4
            | Rss::HASH_TYPE_UDP_IPV4
            | Rss::HASH_TYPE_IPV6
            | Rss::HASH_TYPE_TCP_IPV6
            | Rss::HASH_TYPE_UDP_IPV6;
        let context = firmware
            .call(VnicRssCosLbCtxAllocRequest::default())?
            .rss_cos_lb_ctx_id;
        firmware.hold(Held::RssContext(context.get()));
        let table = [[self.rx.id(), self.rx_completions.id()].map(U16::new); Rss::TABLE_ENTRIES];
        self.rss.write(0, &table);
        let request = Rss {
            hash_type: HASH_TYPES.into(),
            vnic_id: (self.vnic as u16).into(),
            hash_mode_flags: Rss::HASH_MODE_FLAGS_DEFAULT,
            ring_grp_tbl_addr: self.rss.iova().into(),
            hash_key_tbl_addr: (self.rss.iova() + size_of_val(&table) as u64).into(),
            rss_ctx_idx: context,
            flags: if chip == Chip::P7 {
                Rss::FLAGS_IPSEC_HASH_TYPE_CFG_SUPPORT
            } else {
                0
            },
            ..Default::default()
        };
        firmware.call(request).map(drop)
    }

    fn steer(&self, firmware: &mut Firmware, settings: &Settings) -> Result<(), Error> {
        let roce_mode =
            match settings.vnic_flags & VnicQcapsResponse::FLAGS_ROCE_MIRRORING_CAPABLE_VNIC_CAP {
                0 => VnicCfgRequest::FLAGS_ROCE_DUAL_VNIC_MODE,
                _ => VnicCfgRequest::FLAGS_ROCE_MIRRORING_CAPABLE_VNIC_MODE,
            };
        let vlan_mode = match settings.strips_vlan {
            true => VnicCfgRequest::FLAGS_VLAN_STRIP_MODE,
            false => 0,
        };
        firmware.call(VnicCfgRequest {
            flags: (roce_mode | vlan_mode).into(),
            enables: (VnicCfgRequest::ENABLES_DEFAULT_RX_RING_ID
                | VnicCfgRequest::ENABLES_DEFAULT_CMPL_RING_ID)
                .into(),
            vnic_id: (self.vnic as u16).into(),
            mru: (self.max_frame as u16).into(),
            default_rx_ring_id: self.rx.id().into(),
            default_cmpl_ring_id: self.rx_completions.id().into(),
            ..Default::default()
        })?;
        let filter = firmware.call(Filter {
            flags: (Filter::FLAGS_PATH_RX | Filter::FLAGS_OUTERMOST).into(),
            enables: (Filter::ENABLES_L2_ADDR
                | Filter::ENABLES_L2_ADDR_MASK
                | Filter::ENABLES_DST_ID)
                .into(),
            l2_addr: settings.mac,
            l2_addr_mask: [u8::MAX; 6],
            dst_id: (self.vnic as u16).into(),
            ..Default::default()
        })?;
        firmware.hold(Held::MacFilter(filter.l2_filter_id.get()));
        self.set_multicast(firmware, &[])
    }

    /// Takes broadcasts and these groups; or all groups, if firmware cannot filter for these.
    pub(crate) fn set_multicast(
        &self,
        firmware: &mut Firmware,
        groups: &[[u8; 6]],
    ) -> Result<(), Error> {
        let taking = |mask: u32| RxMask {
            vnic_id: self.vnic.into(),
            mask: (RxMask::MASK_BCAST | mask).into(),
            ..Default::default()
        };
        if groups.is_empty() {
            return firmware.call(taking(0)).map(drop);
        }
        if groups.len() <= MAX_GROUPS {
            self.multicast.write(0, groups);
            let listed = firmware.call(RxMask {
                mc_tbl_addr: self.multicast.iova().into(),
                num_mc_entries: (groups.len() as u32).into(),
                ..taking(RxMask::MASK_MCAST)
            });
            if firmware.optional(listed)?.is_some() {
                return Ok(());
            }
        }
        firmware.call(taking(RxMask::MASK_ALL_MCAST)).map(drop)
    }
}

fn send_events_to(firmware: &mut Firmware, nq: &Ring) -> Result<(), Error> {
    let async_event_cr = nq.id().into();
    let reply = if firmware.is_virtual {
        firmware.call(FuncVfCfgRequest {
            enables: FuncVfCfgRequest::ENABLES_ASYNC_EVENT_CR.into(),
            async_event_cr,
            ..Default::default()
        })
    } else {
        firmware.call(FuncCfgRequest {
            fid: SELF_ID.into(),
            enables: FuncCfgRequest::ENABLES_ASYNC_EVENT_CR.into(),
            async_event_cr,
            ..Default::default()
        })
    };
    reply.map(drop)
}
