//! Queue pairs and their transitions.

use bnxt_dma::{DmaBuf, PAGE_SIZE};
use bnxt_hsi::rcfw::{
    CreateQp, DEFAULT_PKEY, FuncAttributes, ModifyQp, Paging, READ_QUEUE_ENTRY_SIZE, irrq_slots,
    modify, network, orrq_slots, qp_access, qp_flags, qp_kind, qp_state,
};
use bnxt_hsi::wqe::{HEADER_SLOTS, PSN_MASK, QPN_MASK, STATIC_SLOTS};

use super::{Device, bits};
use crate::error::at_most;
use crate::firmware::Held;
use crate::queues::{STATIC_RESERVE, WqeMode};
use crate::{Error, GSI_QKEY, QpKind, QpSpec, Qpn, Receive, ReceiveSettings, SendSettings, SrqId};

/// Timeouts are given as codes of five bits.
const MAX_TIMER_CODE: u8 = 31;
const MAX_RETRIES: u8 = 7;
/// The most slots that Linux lets a send queue of variable WQEs have.
const MAX_VARIABLE_SLOTS: u32 = 65_536;

pub(super) struct Record {
    spec: QpSpec,
    wqe_mode: WqeMode,
    /// No mask bit selects it, so every transition repeats it.
    network: u8,
    /// An RC QP's ORRQ and IRRQ.
    read_queues: Option<DmaBuf>,
}

impl Record {
    pub(super) fn srq(&self) -> Option<SrqId> {
        match self.spec.receive {
            Receive::Shared(srq) => Some(srq),
            Receive::Own(_) => None,
        }
    }
}

impl Device {
    /// Creates a QP that receives can be posted to. A datagram QP is at once ready for traffic; a
    /// connected one needs [`start_receiving`](Self::start_receiving) and then
    /// [`start_sending`](Self::start_sending).
    pub fn create_qp(&mut self, spec: &QpSpec) -> Result<Qpn, Error> {
        self.firmware.begin("creating a QP");
        self.check_qp(spec)?;
        let mut command = self.describe_qp(spec)?;
        let mut read_queues = None;
        if let QpKind::Connected { .. } = spec.kind {
            let size = |slots: u8| {
                (usize::from(slots) * READ_QUEUE_ENTRY_SIZE).next_multiple_of(PAGE_SIZE)
            };
            let outgoing = size(orrq_slots(self.limits.read_depth_out));
            let memory = self.dma().alloc(
                outgoing + size(irrq_slots(self.limits.read_depth_in)),
                "a QP's reads in flight",
            )?;
            command.orrq_addr = memory.iova().into();
            command.irrq_addr = (memory.iova() + outgoing as u64).into();
            read_queues = Some(memory);
        }
        let mut record = Record {
            spec: *spec,
            wqe_mode: self.format.wqe_mode,
            network: network::ROCE_V1,
            read_queues,
        };
        let created = self.firmware.command(command).and_then(|reply| {
            let qpn = Qpn(reply.xid.get());
            self.firmware.hold(Held::Qp(qpn));
            self.initialize(qpn, &record)
                .map(|()| qpn)
                .map_err(|error| self.firmware.unwind(Held::Qp(qpn), error))
        });
        match &created {
            Ok(qpn) => drop(self.qps.insert(*qpn, record)),
            Err(error) if error.frees_memory() => record
                .read_queues
                .take()
                .into_iter()
                .for_each(DmaBuf::release),
            Err(_) => {}
        }
        created
    }

    fn check_qp(&self, spec: &QpSpec) -> Result<(), Error> {
        let (step, limits) = (self.firmware.step, &self.limits);
        let largest_send_queue = match self.format.wqe_mode {
            WqeMode::Static => limits.queue_depth + STATIC_RESERVE + 1,
            WqeMode::Variable => MAX_VARIABLE_SLOTS,
        };
        at_most(
            step,
            "the size of the send queue",
            spec.send.size,
            largest_send_queue,
        )?;
        at_most(
            step,
            "the number of SGEs in a send",
            spec.send.sges.into(),
            limits.sges,
        )?;
        at_most(step, "the inline size", spec.inline, limits.inline)?;
        if let Receive::Own(queue) = spec.receive {
            at_most(
                step,
                "the size of the receive queue",
                queue.size,
                limits.queue_depth + 1,
            )?;
            at_most(
                step,
                "the number of SGEs in a receive",
                queue.sges.into(),
                limits.sges,
            )?;
        }
        let has_gsi = self.qps.contains_key(&Qpn::GSI);
        match spec.kind {
            QpKind::Gsi if has_gsi => Err(Error::Exhausted {
                step,
                objects: "management QPs",
                limit: 1,
            }),
            QpKind::Gsi => Ok(()),
            _ if self.qps.len() - usize::from(has_gsi) >= limits.qps as usize => {
                Err(Error::Exhausted {
                    step,
                    objects: "QPs",
                    limit: limits.qps,
                })
            }
            _ => Ok(()),
        }
    }

    fn describe_qp(&self, spec: &QpSpec) -> Result<CreateQp, Error> {
        let flags = [
            (
                true,
                qp_flags::RESERVED_LKEY_ENABLE | qp_flags::FAST_REGISTER,
            ),
            (
                matches!(spec.receive, Receive::Shared(_)),
                qp_flags::SRQ_USED,
            ),
            (
                self.format.wqe_mode == WqeMode::Variable,
                qp_flags::VARIABLE_WQE,
            ),
            (
                self.attributes.dev_cap_flags.get() & FuncAttributes::CAP_EXT_STATS != 0,
                qp_flags::EXT_STATS,
            ),
        ];
        let mut command = CreateQp {
            handle: spec.handle.into(),
            qp_flags: bits(&flags).into(),
            kind: match spec.kind {
                QpKind::Connected { .. } => qp_kind::RC,
                QpKind::Datagram { .. } => qp_kind::UD,
                QpKind::Gsi => qp_kind::GSI,
            },
            dpi: spec.doorbell_page.into(),
            pd_id: spec.pd.0.into(),
            send_cq_id: spec.send_cq.0.into(),
            recv_cq_id: spec.receive_cq.0.into(),
            sq_pg_size_lvl: self.paging(spec.send.ring, Paging::to_qp_field)?,
            sq_size: spec.send.size.into(),
            sq_fwo_sge: u16::from(spec.send.sges).into(),
            sq_pbl: spec.send.ring.iova.into(),
            ..Default::default()
        };
        match spec.receive {
            Receive::Shared(srq) => command.srq_id = srq.0.into(),
            Receive::Own(queue) => {
                command.rq_pg_size_lvl = self.paging(queue.ring, Paging::to_qp_field)?;
                command.rq_size = queue.size.into();
                command.rq_fwo_sge = u16::from(queue.sges).into();
                command.rq_pbl = queue.ring.iova.into();
            }
        }
        Ok(command)
    }

    fn initialize(&mut self, qpn: Qpn, record: &Record) -> Result<(), Error> {
        let init = ModifyQp {
            pkey: DEFAULT_PKEY.into(),
            ..Default::default()
        };
        let qkey = match record.spec.kind {
            QpKind::Connected { access } => {
                let access = bits(&[
                    (true, qp_access::LOCAL_WRITE),
                    (access.read, qp_access::REMOTE_READ),
                    (access.write, qp_access::REMOTE_WRITE),
                    (access.atomic, qp_access::REMOTE_ATOMIC),
                ]);
                let command = record.transition(
                    qpn,
                    qp_state::INIT,
                    modify::PKEY | modify::ACCESS,
                    ModifyQp { access, ..init },
                );
                return self.firmware.command(command).map(drop);
            }
            QpKind::Datagram { qkey } => qkey,
            QpKind::Gsi => GSI_QKEY,
        };
        let mut ready = ModifyQp {
            sgid_index: self.gids[0].index.into(),
            ..Default::default()
        };
        ready.set_path_mtu_code(self.mtu_code(self.info.path_mtu)?);
        for (state, mask, command) in [
            (
                qp_state::INIT,
                modify::PKEY | modify::QKEY,
                ModifyQp {
                    qkey: qkey.into(),
                    ..init
                },
            ),
            (qp_state::RTR, modify::PATH_MTU | modify::SGID_INDEX, ready),
            (qp_state::RTS, modify::SQ_PSN, ModifyQp::default()),
        ] {
            self.firmware
                .command(record.transition(qpn, state, mask, command))?;
        }
        Ok(())
    }

    fn mtu_code(&self, mtu: u16) -> Result<u8, Error> {
        at_most(self.firmware.step, "the path MTU", mtu, self.info.path_mtu)?;
        match ModifyQp::PATH_MTUS.iter().position(|&known| known == mtu) {
            Some(code) => Ok(code as u8),
            None => Err(self.firmware.unsupported(
                format!("{mtu} is not a path MTU"),
                "Use 256, 512, 1024, 2048 or 4096",
            )),
        }
    }

    /// Takes an RC QP to RTR.
    pub fn start_receiving(&mut self, qpn: Qpn, settings: &ReceiveSettings) -> Result<(), Error> {
        const ROUTE: u32 = modify::DGID
            | modify::FLOW_LABEL
            | modify::SGID_INDEX
            | modify::HOP_LIMIT
            | modify::TRAFFIC_CLASS
            | modify::DEST_MAC
            | modify::VLAN_ID;
        const MASK: u32 = ROUTE
            | modify::PATH_MTU
            | modify::DEST_QP_ID
            | modify::RQ_PSN
            | modify::MAX_DEST_RD_ATOMIC
            | modify::MIN_RNR_TIMER;
        let step = self.firmware.begin("connecting a QP");
        at_most(step, "the peer's QP number", settings.peer_qpn, QPN_MASK)?;
        at_most(
            step,
            "the peer's read depth",
            settings.read_depth,
            self.limits.read_depth_in,
        )?;
        at_most(step, "the RNR timer", settings.rnr_timer, MAX_TIMER_CODE)?;
        let (route, path) = (&settings.route, self.path(&settings.route)?);
        let mut command = ModifyQp {
            dgid: path.dgid,
            flow_label: route.flow_label.into(),
            sgid_index: route.source.index.into(),
            hop_limit: route.hop_limit,
            traffic_class: path.traffic_class,
            dest_mac: route.next_hop,
            dest_qp_id: settings.peer_qpn.into(),
            rq_psn: (settings.psn & PSN_MASK).into(),
            // Firmware wants room for one read, even if there will be none.
            max_dest_rd_atomic: irrq_slots(settings.read_depth.max(1)),
            min_rnr_timer: settings.rnr_timer,
            ..Default::default()
        };
        command.set_path_mtu_code(self.mtu_code(settings.mtu)?);
        if let Some(record) = self.qps.get_mut(&qpn) {
            record.network = path.network;
        }
        self.modify(qpn, qp_state::RTR, MASK, command)
    }

    /// Takes an RC QP to RTS.
    pub fn start_sending(&mut self, qpn: Qpn, settings: &SendSettings) -> Result<(), Error> {
        const MASK: u32 = modify::SQ_PSN
            | modify::TIMEOUT
            | modify::RETRY_CNT
            | modify::RNR_RETRY
            | modify::MAX_RD_ATOMIC;
        let step = self.firmware.begin("connecting a QP");
        at_most(
            step,
            "the read depth",
            settings.read_depth,
            self.limits.read_depth_out,
        )?;
        at_most(
            step,
            "the ACK timeout",
            settings.ack_timeout,
            MAX_TIMER_CODE,
        )?;
        at_most(step, "the number of retries", settings.retries, MAX_RETRIES)?;
        at_most(
            step,
            "the number of RNR retries",
            settings.rnr_retries,
            MAX_RETRIES,
        )?;
        let command = ModifyQp {
            sq_psn: (settings.psn & PSN_MASK).into(),
            timeout: settings.ack_timeout,
            retry_cnt: settings.retries,
            rnr_retry: settings.rnr_retries,
            max_rd_atomic: orrq_slots(settings.read_depth.max(1)),
            ..Default::default()
        };
        self.modify(qpn, qp_state::RTS, MASK, command)
    }

    /// Takes a QP to the error state. The buffers of its requests are then free.
    pub fn stop_qp(&mut self, qpn: Qpn) -> Result<(), Error> {
        self.firmware.begin("stopping a QP");
        let result = self.modify(qpn, qp_state::ERR, 0, ModifyQp::default());
        self.firmware.stopped(result)
    }

    /// Destroys a QP. Its rings are then free.
    pub fn destroy_qp(&mut self, qpn: Qpn) -> Result<(), Error> {
        self.firmware.begin("destroying a QP");
        self.firmware.release(Held::Qp(qpn))?;
        if let Some(Record {
            read_queues: Some(memory),
            ..
        }) = self.qps.remove(&qpn)
        {
            memory.release();
        }
        Ok(())
    }

    fn modify(&mut self, qpn: Qpn, state: u8, mask: u32, command: ModifyQp) -> Result<(), Error> {
        let record = self
            .qps
            .get(&qpn)
            .ok_or_else(|| self.firmware.no_such(Held::Qp(qpn)))?;
        self.firmware
            .command(record.transition(qpn, state, mask, command))
            .map(drop)
    }
}

impl Record {
    fn transition(&self, qpn: Qpn, state: u8, mask: u32, mut command: ModifyQp) -> ModifyQp {
        command.qp_id = qpn.0.into();
        command.modify_mask = (modify::STATE | mask).into();
        command.set_network_and_state(self.network, state);
        // The mask does not select the sizes, but firmware has only ever seen them filled in.
        let send_unit = if self.wqe_mode == WqeMode::Static {
            STATIC_SLOTS as u32
        } else {
            1
        };
        command.sq_size = (self.spec.send.size * send_unit).into();
        command.sq_sge = u16::from(self.spec.send.sges).into();
        command.max_inline_data = self.spec.inline.into();
        if let Receive::Own(queue) = self.spec.receive {
            command.rq_size = (queue.size * (HEADER_SLOTS as u32 + u32::from(queue.sges))).into();
            command.rq_sge = u16::from(queue.sges).into();
        }
        command
    }
}
