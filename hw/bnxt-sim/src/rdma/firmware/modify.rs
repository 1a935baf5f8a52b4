//! `MODIFY_QP`: the state machine of a queue pair.

use bnxt_hsi::rcfw::modify::*;
use bnxt_hsi::rcfw::qp_state::{ERR, INIT, RESET, RTR, RTS, SQD};
use bnxt_hsi::rcfw::{
    CreateAh, DEFAULT_PKEY, MAX_READ_DEPTH, ModifyQp, QpAttributes, READ_QUEUE_ENTRY_SIZE,
    irrq_slots, orrq_slots, status,
};
use bnxt_hsi::wqe::QPN_MASK;
use bnxt_roce::rc::{Mtu, Requester, RequesterConfig, Responder, ResponderConfig};
use bnxt_roce::{Psn, ud};

use super::paths::checked_path;
use super::{Outcome, Refusal, done, require};
use crate::host::Host;
use crate::rdma::failure::Cause;
use crate::rdma::path::{DSCP_SHIFT, ECN_MASK, PRIORITY_SHIFT, Route};
use crate::rdma::qp::{Connection, Identity, Qp, Service};
use crate::rdma::receive_queue::Source;
use crate::rdma::{Engine, Shared};

const ADDRESS: u32 = DGID | FLOW_LABEL | SGID_INDEX | HOP_LIMIT | TRAFFIC_CLASS | DEST_MAC;
/// What the step to RTR sets on an RC QP, and the step to RTS must not repeat.
const RESPONDER: u32 =
    ADDRESS | PATH_MTU | RQ_PSN | MIN_RNR_TIMER | MAX_DEST_RD_ATOMIC | DEST_QP_ID;
const REQUESTER: u32 = TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_RD_ATOMIC;
const RESIZE: u32 = SQ_SIZE | RQ_SIZE | SQ_SGE | RQ_SGE | MAX_INLINE_DATA;
/// Retry counts have three bits, and timer codes five.
const MAX_RETRIES: u8 = 7;
const MAX_TIMER_CODE: u8 = 31;

impl Engine {
    pub(super) fn modify_qp(&mut self, host: &mut Host, command: &ModifyQp) -> Outcome {
        let qp = self
            .qps
            .get_mut(command.qp_id.get())
            .ok_or_else(|| Refusal::unknown("QP", command.qp_id))?;
        let (mask, from) = (command.modify_mask.get(), qp.state());
        let to = if mask & STATE != 0 {
            command.state()
        } else {
            from
        };
        check_transition(qp.identity.is_rc, from, to, mask)?;
        let mut attributes = QpAttributes {
            state: to,
            ..updated(qp.attributes, command)?
        };
        match (from, to) {
            (_, ERR) => qp.fail(host, &mut self.shared, Cause::Command),
            (_, RESET) => attributes = reset(qp),
            (INIT, RTR) => {
                qp.service = open(
                    host,
                    &self.shared,
                    &qp.identity,
                    &attributes,
                    command.network(),
                )?
            }
            (RTR, RTS) => start_sending(host, qp, &attributes, Psn::new(attributes.sq_psn.get()))?,
            (SQD, SQD) => retune(host, &self.shared, qp, &attributes, command)?,
            _ => {}
        }
        qp.attributes = attributes;
        if to == RTS && qp.sq.has_request() {
            self.schedule.wake(qp);
        }
        match &mut qp.service {
            Service::Datagram { endpoint, .. } => endpoint.qkey = attributes.qkey.get(),
            Service::Connected(connection) => {
                connection.responder.set_rnr_timer(attributes.min_rnr_timer)
            }
            Service::Closed => {}
        }
        done(command.qp_id)
    }
}

fn check_transition(is_rc: bool, from: u8, to: u8, mask: u32) -> Result<(), Refusal> {
    let (needed, forbidden) = match (from, to, is_rc) {
        _ if mask & RESIZE != 0 => return Err(Refusal::NOT_IMPLEMENTED),
        (_, RESET | ERR, _) | (INIT, INIT, _) | (RTR, RTR, _) => (0, 0),
        // The QP may have failed without the driver's having heard yet.
        (ERR, ..) => return Err(Refusal::blameless(status::INVALID_COMMAND)),
        (RESET, INIT, true) => (PKEY | ACCESS, 0),
        (RESET, INIT, false) => (PKEY | QKEY, 0),
        (INIT, RTR, true) => (RESPONDER, SRC_MAC),
        (INIT, RTR, false) => (PATH_MTU | SGID_INDEX, SRC_MAC),
        (RTR, RTS, true) => (REQUESTER, RESPONDER | PKEY),
        (RTR, RTS, false) => (SQ_PSN, RESPONDER | PKEY),
        (SQD, SQD, _) if mask & (SQ_PSN | RQ_PSN | MAX_DEST_RD_ATOMIC) == 0 => (0, 0),
        (RTS | SQD, RTS | SQD, _)
            if mask & (ADDRESS | REQUESTER | RQ_PSN | MAX_DEST_RD_ATOMIC) != 0 =>
        {
            return Err(Refusal::NOT_IMPLEMENTED);
        }
        (RTS | SQD, RTS | SQD, _) => (0, 0),
        _ => {
            return Err(Refusal::out_of_order(format!(
                "a QP cannot go from state {from} to {to}"
            )));
        }
    };
    require!(
        needed & !mask == 0,
        "from state {from} to {to}, the mask lacks {:#x}",
        needed & !mask
    );
    require!(
        forbidden & mask == 0,
        "from state {from} to {to}, the mask may not have {:#x}",
        forbidden & mask
    );
    Ok(())
}

/// `attributes`, with those that the command's mask selects replaced.
fn updated(mut attributes: QpAttributes, command: &ModifyQp) -> Result<QpAttributes, Refusal> {
    let mask = command.modify_mask.get();
    macro_rules! take {
        ($($bit:ident: $field:ident),*) => {$(
            if mask & $bit != 0 {
                attributes.$field = command.$field;
            }
        )*};
    }
    take!(
        ACCESS: access, PKEY: pkey, QKEY: qkey, DGID: dgid, FLOW_LABEL: flow_label,
        SGID_INDEX: sgid_index, HOP_LIMIT: hop_limit, TRAFFIC_CLASS: traffic_class,
        DEST_MAC: dest_mac, TIMEOUT: timeout, RETRY_CNT: retry_cnt, RNR_RETRY: rnr_retry,
        RQ_PSN: rq_psn, MAX_RD_ATOMIC: max_rd_atomic, MIN_RNR_TIMER: min_rnr_timer, SQ_PSN: sq_psn,
        MAX_DEST_RD_ATOMIC: max_dest_rd_atomic, DEST_QP_ID: dest_qp_id, VLAN_ID: vlan,
        TOS_DSCP: tos
    );
    // The field holds only the DSCP. Linux 6.12 sends the whole class, and loses its top bits.
    if mask & (TRAFFIC_CLASS | TOS_DSCP) == TRAFFIC_CLASS {
        attributes.tos = command.traffic_class << DSCP_SHIFT;
    }
    if mask & PATH_MTU != 0 {
        attributes.path_mtu_dest_vlan_id =
            (u16::from(command.path_mtu_code()) << QpAttributes::PATH_MTU_AT).into();
    }
    require!(
        mask & PKEY == 0 || command.pkey == DEFAULT_PKEY,
        "the P_Key is {:#x}",
        command.pkey
    );
    let QpAttributes {
        timeout,
        min_rnr_timer,
        retry_cnt,
        rnr_retry,
        ..
    } = attributes;
    require!(
        timeout.max(min_rnr_timer) <= MAX_TIMER_CODE && retry_cnt.max(rnr_retry) <= MAX_RETRIES,
        "timer codes {timeout} and {min_rnr_timer} or retry counts {retry_cnt} and {rnr_retry} are too large"
    );
    Ok(attributes)
}

/// Empties the QP, and returns the attributes that it was created with.
fn reset(qp: &mut Qp) -> QpAttributes {
    qp.service = Service::Closed;
    qp.sq.reset();
    qp.receiver.is_holding = false;
    if let Source::Own(queue) = &mut qp.receiver.source {
        queue.ring.reset();
    }
    let old = qp.attributes;
    QpAttributes {
        sq_size: old.sq_size,
        rq_size: old.rq_size,
        sq_sge: old.sq_sge,
        rq_sge: old.rq_sge,
        src_mac: old.src_mac,
        ..QpAttributes::default()
    }
}

/// Gives a connection that has drained a new path or new retry settings.
fn retune(
    host: &mut Host,
    shared: &Shared,
    qp: &mut Qp,
    attributes: &QpAttributes,
    command: &ModifyQp,
) -> Result<(), Refusal> {
    let Service::Connected(connection) = &mut qp.service else {
        return Ok(());
    };
    if command.modify_mask.get() & (ADDRESS | REQUESTER) == 0 {
        return Ok(());
    }
    let drained = connection
        .requester
        .as_ref()
        .filter(|requester| requester.is_idle());
    let next_psn = drained
        .ok_or(Refusal::blameless(status::INVALID_COMMAND))?
        .next_psn();
    connection.path = checked_path(
        host,
        shared,
        route(&qp.identity, attributes),
        command.network(),
    )?;
    start_sending(host, qp, attributes, next_psn)
}

fn route(owner: &Identity, attributes: &QpAttributes) -> Route {
    Route {
        gid_index: attributes.sgid_index.get(),
        destination: attributes.dgid.into(),
        destination_mac: attributes.dest_mac,
        traffic_class: attributes.tos & !ECN_MASK,
        priority: (attributes.vlan.get() >> PRIORITY_SHIFT) as u8,
        hop_limit: attributes.hop_limit,
        flow_label: attributes.flow_label.get() & CreateAh::FLOW_LABEL_MASK,
        entropy: owner
            .number
            .wrapping_mul(attributes.dest_qp_id.get() & QPN_MASK),
    }
}

fn open(
    host: &mut Host,
    shared: &Shared,
    owner: &Identity,
    attributes: &QpAttributes,
    network: u8,
) -> Result<Service, Refusal> {
    let code = attributes.path_mtu_dest_vlan_id.get() >> QpAttributes::PATH_MTU_AT;
    let mtu = ModifyQp::PATH_MTUS
        .get(usize::from(code))
        .and_then(|bytes| Mtu::new((*bytes).into()));
    let mtu = mtu.ok_or_else(|| Refusal::unknown("path MTU code", code))?;
    if !owner.is_rc {
        return Ok(Service::Datagram {
            endpoint: ud::Endpoint {
                qpn: owner.number,
                ..ud::Endpoint::default()
            },
            mtu,
        });
    }
    let responder = Responder::new(ResponderConfig {
        dest_qpn: attributes.dest_qp_id.get() & QPN_MASK,
        first_psn: Psn::new(attributes.rq_psn.get()),
        mtu,
        rnr_timer: attributes.min_rnr_timer,
        read_depth: read_depth(
            host,
            owner.irrq,
            attributes.max_dest_rd_atomic,
            irrq_slots,
            "the IRRQ",
        )?,
    });
    let path = checked_path(host, shared, route(owner, attributes), network)?;
    Ok(Service::Connected(Box::new(Connection {
        path,
        mtu,
        responder,
        requester: None,
    })))
}

fn start_sending(
    host: &mut Host,
    qp: &mut Qp,
    attributes: &QpAttributes,
    first_psn: Psn,
) -> Result<(), Refusal> {
    match &mut qp.service {
        Service::Datagram { endpoint, .. } => endpoint.psn = first_psn,
        Service::Connected(connection) => {
            connection.requester = Some(Requester::new(RequesterConfig {
                dest_qpn: attributes.dest_qp_id.get() & QPN_MASK,
                first_psn,
                mtu: connection.mtu,
                timeout: attributes.timeout,
                retries: attributes.retry_cnt,
                rnr_retries: attributes.rnr_retry,
                read_depth: read_depth(
                    host,
                    qp.identity.orrq,
                    attributes.max_rd_atomic,
                    orrq_slots,
                    "the ORRQ",
                )?,
            }));
        }
        Service::Closed => {}
    }
    Ok(())
}

/// The command counts slots of a queue at `address`, not reads. Firmware needs room for one read.
fn read_depth(
    host: &mut Host,
    address: u64,
    slots: u8,
    slots_for: fn(u8) -> u8,
    what: &'static str,
) -> Result<u8, Refusal> {
    let depth = (1..=MAX_READ_DEPTH).find(|depth| slots_for(*depth) == slots);
    let depth =
        depth.ok_or_else(|| Refusal::invalid(format!("{what} cannot have {slots} slots")))?;
    host.memory
        .probe(address, usize::from(slots) * READ_QUEUE_ENTRY_SIZE, what)?;
    Ok(depth)
}
