//! A driver that is just large enough to make mistakes with.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use bnxt_dma::{DmaBuf, DmaSpace};
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::hwrm::*;
use bnxt_hsi::l2::{ENTRY_SIZE, VALID_BYTE};
use bnxt_hsi::regs;
use bnxt_sim::{Card, Chip, ViolationKind};
use bnxt_vfio::{Bar, PciFunction};
use zerocopy::{FromBytes, IntoBytes};

pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const RING_LENGTH: u32 = 16;
pub const BUFFER_SIZE: u16 = 256;
/// The page attribute of one 2 MiB page.
const ONE_HUGE_PAGE: u8 = 3 << PAGE_ATTRIBUTE_LEVEL_BITS;
const LOSSY_QUEUE: u16 = 4;
const REQUEST_OFFSET: usize = 2048;

pub fn on_both_chips(test: impl Fn(Bench)) {
    for chip in ["p5", "p7"] {
        test(Bench::new(&format!("chip={chip}")));
    }
}

pub struct Ring {
    pub id: u16,
    pub memory: DmaBuf,
}

impl Ring {
    /// The entry at `index`, if the card has written it on its first lap.
    pub fn entry<T: FromBytes + IntoBytes>(&self, index: usize) -> Option<T> {
        let is_valid = self.memory.load_u8(index * ENTRY_SIZE + VALID_BYTE) & 1 == 1;
        is_valid.then(|| self.memory.read(index * ENTRY_SIZE))
    }
}

pub struct Rings {
    pub stat_context: u32,
    pub nq: Ring,
    pub completions: Ring,
    pub tx: Ring,
    pub rx: Ring,
    pub vnic: u16,
}

impl Rings {
    /// The id and data of each event since bring-up.
    pub fn events(&self) -> Vec<(u16, u32)> {
        let entries = (1..).map_while(|index| self.nq.entry::<AsyncEvent>(index));
        entries
            .map(|event| (event.event_id.get(), event.event_data1.get()))
            .collect()
    }
}

pub struct Bench {
    pub card: Card,
    pub function: Box<dyn PciFunction>,
    pub registers: Bar,
    pub doorbells: Bar,
    pub doorbell_page: usize,
    /// Replies, and from [`REQUEST_OFFSET`] on, requests.
    pub mailbox: DmaBuf,
    /// Serves as every context table at once.
    pub contexts: DmaBuf,
    /// Every request that has succeeded.
    pub history: RefCell<Vec<Vec<u8>>>,
    now: Instant,
}

impl Bench {
    pub fn new(options: &str) -> Self {
        let options = format!("mac=02:00:00:00:00:01,{options}").parse().unwrap();
        Self::on(Card::new(&options).unwrap())
    }

    pub fn on(card: Card) -> Self {
        let mut function = card.function();
        function.set_bus_master(true).unwrap();
        let contexts = function
            .dma()
            .alloc_aligned(1 << 16, DmaSpace::MAX_ALIGN, "test")
            .unwrap();
        let initializer = if card.chip() == Chip::P5 { 0xff } else { 0xa5 };
        contexts.fill(0, contexts.len(), initializer);
        Self {
            registers: function.bar(regs::CONTROL_BAR).unwrap(),
            doorbells: function.bar(regs::DOORBELL_BAR).unwrap(),
            doorbell_page: regs::P5_DOORBELL_OFFSET,
            mailbox: function.dma().alloc(4096, "test").unwrap(),
            contexts,
            history: RefCell::default(),
            now: Instant::now(),
            card,
            function,
        }
    }

    pub fn alloc(&self, len: usize) -> DmaBuf {
        self.function.dma().alloc(len, "test").unwrap()
    }

    pub fn settle(&self) {
        assert!(
            (0..1000).any(|_| !self.card.step(self.now)),
            "the card never rests"
        );
    }

    pub fn pass(&mut self, milliseconds: u64) {
        for _ in 0..milliseconds / 10 {
            self.settle();
            self.now += Duration::from_millis(10);
        }
        self.settle();
    }

    /// Submits a request in the short form, with a header of our own.
    pub fn submit(&self, code: u16, request: &[u8]) {
        let header = RequestHeader {
            req_type: code.into(),
            cmpl_ring: NO_RING.into(),
            seq_id: 7.into(),
            target_id: SELF_ID.into(),
            resp_addr: self.mailbox.iova().into(),
        };
        self.mailbox.fill(0, REQUEST_OFFSET, 0);
        self.mailbox.copy_in(REQUEST_OFFSET, request);
        self.mailbox.write(REQUEST_OFFSET, &header);
        let short = ShortRequest {
            req_type: code.into(),
            signature: ShortRequest::SIGNATURE.into(),
            size: (request.len() as u16).into(),
            req_addr: (self.mailbox.iova() + REQUEST_OFFSET as u64).into(),
            ..Default::default()
        };
        self.write_window(short.as_bytes());
    }

    pub fn write_window(&self, bytes: &[u8]) {
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            self.registers
                .write32(regs::HWRM_WINDOW + 4 * index, u32::from_le_bytes(*word));
        }
        self.registers.write32(regs::HWRM_TRIGGER, 1);
    }

    /// The status of the reply, if that is complete.
    pub fn status(&self) -> Option<u16> {
        let header: ResponseHeader = self.mailbox.read(0);
        let last = usize::from(header.resp_len).checked_sub(1)?;
        (self.mailbox.load_u8(last) == RESPONSE_VALID).then_some(header.error_code.get())
    }

    pub fn try_call<C: Command>(&self, request: C) -> Option<u16> {
        self.submit(C::CODE, request.as_bytes());
        self.settle();
        self.status()
    }

    #[track_caller]
    pub fn call<C: Command>(&self, request: C) -> C::Response {
        let status = self.try_call(request);
        assert_eq!(
            status,
            Some(status::SUCCESS),
            "{}: {:?}",
            C::NAME,
            self.card.violations()
        );
        self.history
            .borrow_mut()
            .push([&C::CODE.to_le_bytes(), &request.as_bytes()[2..]].concat());
        self.mailbox.read(0)
    }

    /// The request must fail, and be the only violation so far.
    #[track_caller]
    pub fn refused<C: Command>(&self, request: C, kind: ViolationKind, words: &str) {
        assert!(
            self.try_call(request)
                .is_some_and(|status| status != status::SUCCESS)
        );
        self.assert_violation(kind, words);
    }

    #[track_caller]
    pub fn assert_violation(&self, kind: ViolationKind, words: &str) {
        let violations = self.card.violations();
        let is_it =
            matches!(&violations[..], [it] if it.kind == kind && it.message.contains(words));
        assert!(
            is_it,
            "expected one {kind:?} with `{words}`: {violations:#?}"
        );
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.card.violations(), []);
    }

    pub fn greeting() -> VerGetRequest {
        VerGetRequest {
            hwrm_intf_maj: INTERFACE_VERSION[0],
            ..Default::default()
        }
    }

    fn is_virtual(&self) -> bool {
        Chip::of_virtual_function(self.function.ids().device).is_some()
    }

    pub fn register(&mut self) {
        self.call(Self::greeting());
        self.call(FuncDrvRgtrRequest {
            enables: FuncDrvRgtrRequest::ENABLES_ASYNC_EVENT_FWD.into(),
            async_event_fwd: [u32::MAX.into(); 8],
            ..Default::default()
        });
        let function = self.call(FuncQcfgRequest {
            fid: SELF_ID.into(),
            ..Default::default()
        });
        self.doorbell_page = match self.card.chip() {
            Chip::P5 if self.is_virtual() => regs::P5_VF_DOORBELL_OFFSET,
            Chip::P5 => regs::P5_DOORBELL_OFFSET,
            Chip::P7 => usize::from(function.legacy_l2_db_size_kb) * 1024,
        };
    }

    /// The smallest backing store of version 1, which has no room for RoCE.
    pub fn backing_store_v1(&self) -> FuncBackingStoreCfgRequest {
        let sizes = self.call(FuncBackingStoreQcapsRequest::default());
        let qps = u32::from(sizes.qp_max_l2_entries) + u32::from(sizes.qp_min_qp1_entries);
        let after_last = FuncBackingStoreCfgRequest::ENABLES_TQM_RING0 << sizes.tqm_fp_rings_count;
        FuncBackingStoreCfgRequest {
            enables: (after_last - 1).into(),
            page_attributes: [ONE_HUGE_PAGE; 16],
            page_dirs: [self.contexts.iova().into(); 16],
            qp_num_entries: qps.into(),
            qp_num_l2_entries: sizes.qp_max_l2_entries,
            qp_num_qp1_entries: sizes.qp_min_qp1_entries,
            qp_entry_size: sizes.qp_entry_size,
            srq_num_entries: u32::from(sizes.srq_max_l2_entries).into(),
            srq_num_l2_entries: sizes.srq_max_l2_entries,
            srq_entry_size: sizes.srq_entry_size,
            cq_num_entries: u32::from(sizes.cq_max_l2_entries).into(),
            cq_num_l2_entries: sizes.cq_max_l2_entries,
            cq_entry_size: sizes.cq_entry_size,
            vnic_num_vnic_entries: sizes.vnic_max_vnic_entries,
            vnic_num_ring_table_entries: sizes.vnic_max_ring_table_entries,
            vnic_entry_size: sizes.vnic_entry_size,
            stat_num_entries: sizes.stat_max_entries,
            stat_entry_size: sizes.stat_entry_size,
            tqm_num_entries: [256.into(); 9],
            tqm_entry_size: sizes.tqm_entry_size,
            ..Default::default()
        }
    }

    /// The same in version 2.
    pub fn backing_store_v2(&self) -> Vec<FuncBackingStoreCfgV2Request> {
        let mut requests = Vec::new();
        for kind in context_kind::QP..=context_kind::FP_TQM_RING {
            let query = FuncBackingStoreQcapsV2Request {
                kind: kind.into(),
                ..Default::default()
            };
            let sizes = self.call(query);
            let is_tqm = kind >= context_kind::SP_TQM_RING;
            let instances = (0..8).filter(|bit| sizes.instance_bit_map.get() >> bit & 1 == 1);
            requests.extend(instances.map(|instance: u16| FuncBackingStoreCfgV2Request {
                kind: kind.into(),
                instance: instance.into(),
                page_dir: self.contexts.iova().into(),
                page_size_pbl_level: ONE_HUGE_PAGE,
                num_entries: if is_tqm {
                    256.into()
                } else {
                    sizes.min_num_entries
                },
                entry_size: sizes.entry_size,
                subtype_valid_cnt: sizes.subtype_valid_cnt,
                split_entries: sizes.split_entries,
                ..Default::default()
            }));
        }
        requests
            .last_mut()
            .unwrap()
            .flags
            .set(FuncBackingStoreCfgV2Request::FLAGS_BS_CFG_ALL_DONE);
        requests
    }

    /// Asks for so many of everything.
    pub fn vf_reservation(count: u16) -> FuncVfCfgRequest {
        type Request = FuncVfCfgRequest;
        let enables = Request::ENABLES_NUM_CMPL_RINGS
            | Request::ENABLES_NUM_TX_RINGS
            | Request::ENABLES_NUM_RX_RINGS
            | Request::ENABLES_NUM_VNICS
            | Request::ENABLES_NUM_STAT_CTXS;
        let count = count.into();
        Request {
            enables: enables.into(),
            num_cmpl_rings: count,
            num_tx_rings: count,
            num_rx_rings: count,
            num_vnics: count,
            num_stat_ctxs: count,
            ..Default::default()
        }
    }

    /// Registers, gives a backing store, and reserves two of everything.
    pub fn prepare(&mut self) {
        type Request = FuncCfgRequest;
        self.register();
        if self.is_virtual() {
            self.call(Self::vf_reservation(1));
            return;
        }
        if self.card.chip() == Chip::P5 {
            self.call(self.backing_store_v1());
        } else {
            for request in self.backing_store_v2() {
                self.call(request);
            }
        }
        let enables = Request::ENABLES_NUM_MSIX
            | Request::ENABLES_NUM_CMPL_RINGS
            | Request::ENABLES_NUM_TX_RINGS
            | Request::ENABLES_NUM_RX_RINGS
            | Request::ENABLES_NUM_VNICS
            | Request::ENABLES_NUM_STAT_CTXS;
        let two = 2.into();
        self.call(Request {
            fid: SELF_ID.into(),
            enables: enables.into(),
            num_msix: two,
            num_cmpl_rings: two,
            num_tx_rings: two,
            num_rx_rings: two,
            num_vnics: two,
            num_stat_ctxs: two,
            ..Default::default()
        });
    }

    pub fn nq_request(address: u64) -> RingAllocRequest {
        RingAllocRequest {
            ring_type: RingAllocRequest::RING_TYPE_NQ,
            page_tbl_addr: address.into(),
            length: RING_LENGTH.into(),
            int_mode: RingAllocRequest::INT_MODE_MSIX,
            ..Default::default()
        }
    }

    /// A ring of any type; `link` is the ring that it refers to.
    pub fn create_ring(&self, ring_type: u8, link: u16, stat_context: u32) -> Ring {
        type Request = RingAllocRequest;
        let memory = self.alloc(RING_LENGTH as usize * ENTRY_SIZE);
        let enables = Request::ENABLES_NQ_RING_ID_VALID
            | Request::ENABLES_RX_RING_ID_VALID
            | Request::ENABLES_RX_BUF_SIZE_VALID;
        let reply = self.call(Request {
            ring_type,
            enables: enables.into(),
            nq_ring_id: link.into(),
            cmpl_ring_id: link.into(),
            rx_ring_id: link.into(),
            stat_ctx_id: stat_context.into(),
            queue_id: LOSSY_QUEUE.into(),
            rx_buf_size: BUFFER_SIZE.into(),
            ..Self::nq_request(memory.iova())
        });
        Ring {
            id: reply.ring_id.get(),
            memory,
        }
    }

    /// A whole Ethernet path, with the link up and events on its notification queue.
    pub fn bring_up(&mut self) -> Rings {
        type Request = RingAllocRequest;
        self.prepare();
        let stat_context = self.call(StatCtxAllocRequest::default()).stat_ctx_id.get();
        let nq = self.create_ring(Request::RING_TYPE_NQ, 0, 0);
        if self.is_virtual() {
            self.call(FuncVfCfgRequest {
                enables: FuncVfCfgRequest::ENABLES_ASYNC_EVENT_CR.into(),
                async_event_cr: nq.id.into(),
                ..Default::default()
            });
        } else {
            self.call(PortPhyCfgRequest {
                flags: PortPhyCfgRequest::FLAGS_RESET_PHY.into(),
                ..Default::default()
            });
            self.call(FuncCfgRequest {
                fid: SELF_ID.into(),
                enables: FuncCfgRequest::ENABLES_ASYNC_EVENT_CR.into(),
                async_event_cr: nq.id.into(),
                ..Default::default()
            });
        }
        let completions = self.create_ring(Request::RING_TYPE_L2_CMPL, nq.id, 0);
        let tx = self.create_ring(Request::RING_TYPE_TX, completions.id, stat_context);
        let rx = self.create_ring(Request::RING_TYPE_RX, 0, stat_context);
        let vnic = self.call(VnicAllocRequest::default()).vnic_id.get() as u16;
        let both_rings = VnicCfgRequest::ENABLES_DEFAULT_RX_RING_ID
            | VnicCfgRequest::ENABLES_DEFAULT_CMPL_RING_ID;
        self.call(VnicCfgRequest {
            flags: VnicCfgRequest::FLAGS_VLAN_STRIP_MODE.into(),
            enables: both_rings.into(),
            vnic_id: vnic.into(),
            mru: 1518.into(),
            default_rx_ring_id: rx.id.into(),
            default_cmpl_ring_id: completions.id.into(),
            ..Default::default()
        });
        self.call(Self::filter(self.card.mac(), vnic));
        Rings {
            stat_context,
            nq,
            completions,
            tx,
            rx,
            vnic,
        }
    }

    pub fn filter(address: [u8; 6], vnic: u16) -> CfaL2FilterAllocRequest {
        type Request = CfaL2FilterAllocRequest;
        let needed =
            Request::ENABLES_L2_ADDR | Request::ENABLES_L2_ADDR_MASK | Request::ENABLES_DST_ID;
        Request {
            flags: Request::FLAGS_PATH_RX.into(),
            enables: needed.into(),
            l2_addr: address,
            l2_addr_mask: [0xff; 6],
            dst_id: vnic.into(),
            ..Default::default()
        }
    }

    pub fn doorbell(&self, kind: Kind, ring: &Ring, index: u32) -> Doorbell {
        let is_p7 = self.card.chip() == Chip::P7;
        Doorbell::l2(kind, ring.id.into())
            .with_index(index)
            .with_valid(is_p7)
    }

    pub fn ring(&self, doorbell: Doorbell) {
        self.doorbells
            .doorbell(self.doorbell_page)
            .unwrap()
            .ring(doorbell.0);
    }

    pub fn read_grc(&self, location: impl Into<u32>) -> u32 {
        let regs::Location::Grc(address) = regs::Location::decode(location.into()) else {
            panic!("not in the GRC");
        };
        let window = regs::GrcWindow::HEALTH;
        self.registers
            .write32(window.selector, regs::GrcWindow::page_of(address));
        self.registers.read32(window.offset_of(address))
    }
}
