//! Creating and destroying queue pairs.

use std::sync::Arc;

use bnxt_dma::{DmaBuf, PAGE_SIZE};
use bnxt_hsi::rcfw::{
    CreateQp, FuncAttributes, ModifyQp, Paging, READ_QUEUE_ENTRY_SIZE, irrq_slots, network,
    orrq_slots, qp_flags, qp_kind,
};
use bnxt_hsi::wqe::{HEADER_SLOTS, STATIC_SLOTS};

use super::{Device, bits};
use crate::error::at_most;
use crate::firmware::Held;
use crate::qp::SendProgress;
use crate::queues::{STATIC_RESERVE, WqeMode};
use crate::{Error, QpKind, QpSpec, QpState, Qpn, Receive, SrqId, Transition};

/// The most slots that Linux lets a send queue of variable WQEs have.
const MAX_VARIABLE_SLOTS: u32 = 65_536;

pub(super) struct Record {
    pub(super) spec: QpSpec,
    /// The latest change that firmware has made.
    pub(super) current: Transition,
    /// No mask bit selects it, so every transition repeats it.
    pub(super) network: u8,
    /// How far the sends of a datagram QP have got.
    pub(super) datagrams: Option<Arc<SendProgress>>,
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
    /// Has firmware create a QP on the given rings, in the reset state.
    pub fn create_qp(&mut self, spec: &QpSpec) -> Result<Qpn, Error> {
        self.firmware.begin("creating a QP");
        self.check_qp(spec)?;
        let mut command = self.describe_qp(spec)?;
        let mut read_queues = None;
        if let QpKind::Connected { .. } = spec.kind {
            let size = |slots: u8| {
                (usize::from(slots) * READ_QUEUE_ENTRY_SIZE).next_multiple_of(PAGE_SIZE)
            };
            // Firmware has only ever seen each aligned to its size. The incoming one is the larger.
            let incoming = size(irrq_slots(self.limits.read_depth_in));
            let outgoing = size(orrq_slots(self.limits.read_depth_out));
            let memory = self.dma().alloc_aligned(
                incoming + outgoing,
                incoming.next_power_of_two(),
                "a QP's reads in flight",
            )?;
            command.irrq_addr = memory.iova().into();
            command.orrq_addr = (memory.iova() + incoming as u64).into();
            read_queues = Some(memory);
        }
        let qpn = match self.firmware.command(command) {
            Ok(reply) => Qpn(reply.xid.get()),
            Err(error) => {
                return Err(error.releasing(|| read_queues.into_iter().for_each(DmaBuf::release)));
            }
        };
        self.firmware.hold(Held::Qp(qpn));
        let record = Record {
            spec: *spec,
            current: Transition {
                state: QpState::Reset,
                mtu: self.info.path_mtu,
                peer: None,
                send_psn: None,
            },
            network: network::ROCE_V1,
            datagrams: None,
            read_queues,
        };
        self.qps.insert(qpn, record);
        Ok(qpn)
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
                limits.receive_depth + 1,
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
                spec.reserved_lkey,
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

    /// Destroys a QP. Its rings are then free.
    pub fn destroy_qp(&mut self, qpn: Qpn) -> Result<(), Error> {
        self.firmware.begin("destroying a QP");
        self.firmware.release(Held::Qp(qpn))?;
        self.forget_qp(qpn);
        Ok(())
    }

    /// Destroys a QP whose set-up failed with `error`, or else gives the device up.
    pub(crate) fn unwind_qp(&mut self, qpn: Qpn, error: Error) -> Error {
        let error = self.firmware.unwind(Held::Qp(qpn), error);
        error.releasing(|| self.forget_qp(qpn))
    }

    fn forget_qp(&mut self, qpn: Qpn) {
        let read_queues = self.qps.remove(&qpn).and_then(|record| record.read_queues);
        read_queues.into_iter().for_each(DmaBuf::release);
    }

    pub(super) fn qp_record(&self, qpn: Qpn) -> Result<&Record, Error> {
        self.qps
            .get(&qpn)
            .ok_or_else(|| self.firmware.no_such(Held::Qp(qpn)))
    }
}

impl Record {
    /// The mask does not select the sizes, but firmware has only ever seen them filled in.
    pub(super) fn describe_sizes(&self, mode: WqeMode, command: &mut ModifyQp) {
        let send_unit = match mode {
            WqeMode::Static => STATIC_SLOTS as u32,
            WqeMode::Variable => 1,
        };
        command.sq_size = (self.spec.send.size * send_unit).into();
        command.sq_sge = u16::from(self.spec.send.sges).into();
        command.max_inline_data = self.spec.inline.into();
        if let Receive::Own(queue) = self.spec.receive {
            command.rq_size = (queue.size * (HEADER_SLOTS as u32 + u32::from(queue.sges))).into();
            command.rq_sge = u16::from(queue.sges).into();
        }
    }
}
