//! The host's side of a QP, filled in as Linux does: static on P5 and variable on P7.

use std::net::Ipv6Addr;

use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::rcfw::modify::*;
use bnxt_hsi::rcfw::*;
use bnxt_hsi::regs::Chip;
use bnxt_hsi::wqe::{self, MsnSearch, PsnSearch, Sge, flags, kind};
use zerocopy::{Immutable, IntoBytes};

use super::node::{Node, PAGING, PD};
use crate::rdma::position::Position;
use crate::wire::Mac;

pub const QKEY: u32 = 0x0b1b;
pub const MTU: u32 = 1024;
/// So that every longer test wraps it.
pub const FIRST_PSN: u32 = 0xff_fff0;
pub const RQ_SIZE: u32 = 40;
const STATIC_SQ_SIZE: u32 = 24;
const VARIABLE_SQ_SIZE: u32 = 256;
const RECEIVE_STRIDE: u64 = 128;

pub fn sge(address: u64, length: u32) -> Sge {
    Sge {
        address: address.into(),
        lkey: RESERVED_LKEY.into(),
        length: length.into(),
    }
}

/// The header of a signalled request for `entries`.
pub fn request(wqe_type: u8, entries: &[Sge]) -> wqe::Rdma {
    let length = entries
        .iter()
        .map(|entry| entry.length.get())
        .sum::<u32>()
        .into();
    wqe::Rdma {
        wqe_type,
        flags: flags::SIGNAL,
        wqe_size: 2 + entries.len() as u8,
        length,
        ..Default::default()
    }
}

/// A receive queue, shared or not.
#[derive(Clone, Copy)]
pub struct Receives {
    pub kind: Kind,
    pub id: u32,
    pub address: u64,
    pub producer: Position,
}

impl Receives {
    pub fn shared(node: &mut Node) -> Self {
        let address = node.page();
        let id = node.run(CreateSrq {
            pg_size_lvl: u16::from(PAGING.to_queue_field().unwrap()).into(),
            nq_id: (node.nq.id as u16).into(),
            srq_size: (RQ_SIZE as u16).into(),
            pd_id: PD.into(),
            pbl: address.into(),
            ..Default::default()
        });
        Self {
            kind: Kind::Srq,
            id,
            address,
            producer: Position::default(),
        }
    }

    pub fn post(&mut self, node: &mut Node, tag: u32, entries: &[Sge]) {
        let header = wqe::Receive {
            wqe_type: kind::RECEIVE,
            wqe_size: 2 + entries.len() as u8,
            tag: tag.into(),
            ..Default::default()
        };
        node.write(
            self.address + u64::from(self.producer.index) * RECEIVE_STRIDE,
            &[header.as_bytes(), entries.as_bytes()].concat(),
        );
        self.producer.advance(1, RQ_SIZE);
        node.ring(self.kind, self.id, self.producer);
    }
}

pub struct QueuePair {
    pub number: u32,
    pub rq: Receives,
    /// The first PSN that the next request's table entry will give.
    pub psn: u32,
    pub producer: Position,
    pub size: u32,
    address: u64,
    msn: u64,
    is_rc: bool,
}

impl QueuePair {
    pub fn command(node: &mut Node, kind: u8) -> CreateQp {
        let is_variable = node.host.chip == Chip::P7;
        let paging = PAGING.to_qp_field().unwrap();
        let (sq, rq) = (node.page(), node.page());
        CreateQp {
            handle: sq.into(),
            qp_flags: (qp_flags::RESERVED_LKEY_ENABLE
                | if is_variable {
                    qp_flags::VARIABLE_WQE
                } else {
                    0
                })
            .into(),
            kind,
            sq_pg_size_lvl: paging,
            rq_pg_size_lvl: paging,
            sq_size: if is_variable {
                VARIABLE_SQ_SIZE
            } else {
                STATIC_SQ_SIZE
            }
            .into(),
            rq_size: RQ_SIZE.into(),
            sq_fwo_sge: 6.into(),
            rq_fwo_sge: 6.into(),
            send_cq_id: node.cq.id.into(),
            recv_cq_id: node.cq.id.into(),
            pd_id: PD.into(),
            sq_pbl: sq.into(),
            rq_pbl: rq.into(),
            irrq_addr: (rq + 0x8000).into(),
            orrq_addr: (rq + 0xc000).into(),
            ..Default::default()
        }
    }

    /// A QP in INIT.
    pub fn new(node: &mut Node, kind: u8, srq: Option<&Receives>) -> Self {
        let mut command = Self::command(node, kind);
        if let Some(srq) = srq {
            command.qp_flags |= qp_flags::SRQ_USED;
            command.srq_id = srq.id.into();
        }
        let qp = Self::create(node, command);
        node.run(qp.transition(node, qp_state::INIT));
        qp
    }

    /// A QP in RESET.
    pub fn create(node: &mut Node, command: CreateQp) -> Self {
        let number = node.run(command);
        Self {
            number,
            rq: Receives {
                kind: Kind::Rq,
                id: number,
                address: command.rq_pbl.get(),
                producer: Position::default(),
            },
            psn: FIRST_PSN,
            producer: Position::default(),
            size: command.sq_size.get(),
            address: command.sq_pbl.get(),
            msn: 0,
            is_rc: command.kind == qp_kind::RC,
        }
    }

    /// The command that takes it to `state`.
    pub fn transition(&self, node: &Node, state: u8) -> ModifyQp {
        let address = DGID | FLOW_LABEL | SGID_INDEX | HOP_LIMIT | TRAFFIC_CLASS | DEST_MAC;
        let mask = match (state, self.is_rc) {
            (qp_state::INIT, _) => PKEY | ACCESS | QKEY,
            (qp_state::RTR, true) => {
                address | PATH_MTU | RQ_PSN | MIN_RNR_TIMER | MAX_DEST_RD_ATOMIC | DEST_QP_ID
            }
            (qp_state::RTR, false) => PATH_MTU | SGID_INDEX,
            (qp_state::RTS, _) => SQ_PSN | TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_RD_ATOMIC,
            _ => 0,
        };
        let mut command = ModifyQp {
            modify_mask: (STATE | mask).into(),
            qp_id: self.number.into(),
            access: 0xf,
            pkey: DEFAULT_PKEY.into(),
            qkey: QKEY.into(),
            sgid_index: node.gid_index.into(),
            hop_limit: 64,
            timeout: 14,
            retry_cnt: 7,
            rnr_retry: 2,
            min_rnr_timer: 12,
            rq_psn: FIRST_PSN.into(),
            sq_psn: FIRST_PSN.into(),
            max_rd_atomic: orrq_slots(2),
            max_dest_rd_atomic: irrq_slots(2),
            ..Default::default()
        };
        command.set_network_and_state(node.network(), state);
        command.set_path_mtu_code(2);
        command
    }

    /// Takes it to RTS. A datagram QP ignores the peer.
    pub fn connect(&self, node: &mut Node, gid: Ipv6Addr, dest_mac: Mac, dest_qpn: u32) {
        node.run(ModifyQp {
            dgid: gid.octets(),
            dest_mac,
            dest_qp_id: dest_qpn.into(),
            ..self.transition(node, qp_state::RTR)
        });
        node.run(self.transition(node, qp_state::RTS));
    }

    pub fn datagram(node: &mut Node) -> Self {
        let qp = Self::new(node, qp_kind::UD, None);
        qp.connect(node, node.gid, node.host.mac, 0);
        qp
    }

    /// Two connected QPs, of which the second may use an SRQ.
    pub fn connected(a: &mut Node, b: &mut Node, srq: Option<&Receives>) -> [Self; 2] {
        let qps = [
            Self::new(a, qp_kind::RC, None),
            Self::new(b, qp_kind::RC, srq),
        ];
        qps[0].connect(a, b.gid, b.host.mac, qps[1].number);
        qps[1].connect(b, a.gid, a.host.mac, qps[0].number);
        qps
    }

    pub fn send(&mut self, node: &mut Node, entries: &[Sge]) {
        let header = request(kind::SEND, entries);
        self.post(node, header, entries.as_bytes(), Some(header.length.get()));
    }

    /// Posts a request that puts a message of `length` bytes, if any, on the wire.
    pub fn post(
        &mut self,
        node: &mut Node,
        header: impl IntoBytes + Immutable,
        body: &[u8],
        length: Option<u32>,
    ) {
        let (is_variable, index) = (node.host.chip == Chip::P7, self.producer.index);
        let (stride, bytes) = (
            if is_variable { 1 } else { 8 },
            [header.as_bytes(), body].concat(),
        );
        for (slot, bytes) in (index * stride..).zip(bytes.chunks(16)) {
            node.write(
                self.address + u64::from(slot % (self.size * stride)) * 16,
                bytes,
            );
        }
        if let Some(length) = length.filter(|_| self.is_rc) {
            let (table, first) = (self.address + u64::from(self.size * stride) * 16, self.psn);
            self.psn += length.div_ceil(MTU).max(1);
            if is_variable {
                node.write(
                    table + self.msn * 8,
                    MsnSearch::new(first, self.psn, index as u16).as_bytes(),
                );
                self.msn = (self.msn + 1) % u64::from(self.size / 2);
            } else {
                node.write(
                    table + u64::from(index) * 16,
                    PsnSearch::new(bytes[0], first, self.psn, 8 * index as u16).as_bytes(),
                );
            }
        }
        self.producer.advance(
            if is_variable {
                bytes.len().div_ceil(16) as u32
            } else {
                1
            },
            self.size,
        );
        node.ring(Kind::Sq, self.number, self.producer);
    }

    pub fn attributes(&self, node: &mut Node) -> QpAttributes {
        node.query(QueryQp {
            qp_id: self.number.into(),
            ..Default::default()
        })
    }

    pub fn state(&self, node: &mut Node) -> u8 {
        self.attributes(node).state
    }
}
