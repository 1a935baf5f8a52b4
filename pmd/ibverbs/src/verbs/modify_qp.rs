//! `ibv_modify_qp` and `ibv_query_qp`.

use bnxt_diag::Counter;
use bnxt_driver::{Device, QpChange, QpState};
use bnxt_fabric::Services;
use libc::c_int;

use super::qp::Qp;
use super::query::{check_port, mtu_bytes, mtu_code};
use super::{Agent, ah, mr};
use crate::abi::*;
use crate::call::{self, Result, argument, ensure, fail, lock, output, within};
use crate::object::Object;

const MAX_QPN: u32 = (1 << 24) - 1;
const MAX_TIMER_CODE: u8 = 31;
const MAX_RETRIES: u8 = 7;
/// The rights to an operation that the card lacks. As in Linux, a QP may still be given them.
const FLUSH_ACCESS: u32 = 0b11 << 8;

const STATES: [(u32, QpState); 6] = [
    (IBV_QPS_RESET, QpState::Reset),
    (IBV_QPS_INIT, QpState::Init),
    (IBV_QPS_RTR, QpState::Rtr),
    (IBV_QPS_RTS, QpState::Rts),
    (IBV_QPS_SQD, QpState::Sqd),
    (IBV_QPS_ERR, QpState::Error),
];

/// Lists the bits of `attr_mask`, with the field that each selects.
macro_rules! attributes {
    ($($bit:ident: $field:ident,)*) => {
        /// The names of the bits in `mask`.
        fn names(mask: u32) -> String {
            let known = [$(($bit, stringify!($bit))),*];
            let name = |bit: u32| match known.iter().find(|(known, _)| *known == bit) {
                Some((_, name)) => (*name).to_owned(),
                None => format!("{bit:#x}"),
            };
            let bits = (0..u32::BITS).map(|at| 1 << at).filter(|bit| mask & bit != 0);
            bits.map(name).collect::<Vec<_>>().join(" | ")
        }

        /// Copies the fields that `mask` selects.
        fn copy(mask: u32, from: &ibv_qp_attr, to: &mut ibv_qp_attr) {
            $(if mask & $bit != 0 { to.$field = from.$field; })*
        }
    };
}

attributes! {
    IBV_QP_STATE: qp_state,
    IBV_QP_CUR_STATE: cur_qp_state,
    IBV_QP_EN_SQD_ASYNC_NOTIFY: en_sqd_async_notify,
    IBV_QP_ACCESS_FLAGS: qp_access_flags,
    IBV_QP_PKEY_INDEX: pkey_index,
    IBV_QP_PORT: port_num,
    IBV_QP_QKEY: qkey,
    IBV_QP_AV: ah_attr,
    IBV_QP_PATH_MTU: path_mtu,
    IBV_QP_TIMEOUT: timeout,
    IBV_QP_RETRY_CNT: retry_cnt,
    IBV_QP_RNR_RETRY: rnr_retry,
    IBV_QP_RQ_PSN: rq_psn,
    IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic,
    IBV_QP_ALT_PATH: alt_ah_attr,
    IBV_QP_MIN_RNR_TIMER: min_rnr_timer,
    IBV_QP_SQ_PSN: sq_psn,
    IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic,
    IBV_QP_PATH_MIG_STATE: path_mig_state,
    IBV_QP_CAP: cap,
    IBV_QP_DEST_QPN: dest_qp_num,
    IBV_QP_RATE_LIMIT: rate_limit,
}

fn state_code(state: QpState) -> u32 {
    let found = STATES.into_iter().find(|&(_, known)| known == state);
    found.map_or(IBV_QPS_ERR, |(code, _)| code)
}

/// The attributes that a step needs and those that it may have, unless verbs has no such step.
fn step_masks(from: QpState, to: QpState, is_datagram: bool) -> Option<(u32, u32)> {
    use QpState::*;
    let if_connected = |mask| if is_datagram { 0 } else { mask };
    let rights = if is_datagram {
        IBV_QP_QKEY
    } else {
        IBV_QP_ACCESS_FLAGS
    };
    let initial = IBV_QP_PKEY_INDEX | IBV_QP_PORT | rights;
    let receiving = IBV_QP_AV | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    let sending = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    let running =
        IBV_QP_CUR_STATE | rights | if_connected(IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (0, 0),
        (Reset, Init) => (initial, 0),
        (Init, Init) => (0, initial),
        (Init, Rtr) => (
            if_connected(receiving | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN),
            IBV_QP_PKEY_INDEX | rights,
        ),
        (Rtr, Rts) => (IBV_QP_SQ_PSN | if_connected(sending), running),
        (Rts | Sqd, Rts) => (0, running),
        (Rts, Sqd) => (0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => (
            0,
            initial | if_connected(receiving | sending | IBV_QP_PATH_MIG_STATE),
        ),
        _ => return None,
    })
}

/// Gives the state that the step leads to.
fn check_step(qp: &Qp, attr: &ibv_qp_attr, mask: u32) -> Result<QpState> {
    let lacking = mask & (IBV_QP_ALT_PATH | IBV_QP_RATE_LIMIT);
    ensure!(
        lacking == 0,
        EOPNOTSUPP,
        "attr_mask has {}, which this card lacks",
        names(lacking)
    );
    let from = Some(qp.state())
        .filter(|state| !state.has_failed())
        .unwrap_or(QpState::Error);
    let to = match STATES.into_iter().find(|&(code, _)| code == attr.qp_state) {
        _ if mask & IBV_QP_STATE == 0 => from,
        Some((_, state)) => state,
        None => {
            return fail!(
                EINVAL,
                "qp_state is {}, which a QP cannot be put in",
                attr.qp_state
            );
        }
    };
    let step = || {
        format!(
            "{} to {}",
            from.name().to_uppercase(),
            to.name().to_uppercase()
        )
    };
    let Some((needed, allowed)) = step_masks(from, to, qp.is_datagram) else {
        return fail!(
            EINVAL,
            "a QP cannot go from {}; the order is RESET, INIT, RTR, RTS",
            step()
        );
    };
    let (missing, extra) = (needed & !mask, mask & !(needed | allowed | IBV_QP_STATE));
    ensure!(
        missing == 0,
        EINVAL,
        "attr_mask lacks {}, which this QP needs from {}",
        names(missing),
        step()
    );
    ensure!(
        extra == 0,
        EINVAL,
        "attr_mask has {}, which this QP does not take from {}",
        names(extra),
        step()
    );
    Ok(to)
}

/// Checks the fields that `mask` selects, and finds the way to the peer if they name one.
fn change(qp: &Qp, attr: &ibv_qp_attr, mask: u32, to: QpState) -> Result<QpChange> {
    let nic = &qp.pd.context.nic;
    let has = |bit| mask & bit != 0;
    let small =
        |bit, field, value, most| has(bit).then(|| within(field, value, 0..=most)).transpose();
    if has(IBV_QP_PORT) {
        check_port("port_num", attr.port_num.into())?;
    }
    if has(IBV_QP_PKEY_INDEX) {
        within("pkey_index", attr.pkey_index, 0..=0)?;
    }
    ensure!(
        !has(IBV_QP_EN_SQD_ASYNC_NOTIFY) || attr.en_sqd_async_notify == 0,
        EOPNOTSUPP,
        "en_sqd_async_notify is set, but this card has no such event"
    );
    let mtu = || {
        within(
            "path_mtu, as an enum ibv_mtu that fits --mtu,",
            attr.path_mtu,
            IBV_MTU_256..=mtu_code(nic.info.path_mtu),
        )
    };
    Ok(QpChange {
        state: has(IBV_QP_STATE).then_some(to),
        access: has(IBV_QP_ACCESS_FLAGS)
            .then(|| mr::remote_access("qp_access_flags", attr.qp_access_flags & !FLUSH_ACCESS))
            .transpose()?,
        qkey: has(IBV_QP_QKEY).then_some(attr.qkey),
        mtu: has(IBV_QP_PATH_MTU).then(mtu).transpose()?.map(mtu_bytes),
        peer_qpn: has(IBV_QP_DEST_QPN)
            .then(|| within("dest_qp_num", attr.dest_qp_num, 0..=MAX_QPN))
            .transpose()?,
        receive_psn: has(IBV_QP_RQ_PSN).then_some(attr.rq_psn),
        send_psn: has(IBV_QP_SQ_PSN).then_some(attr.sq_psn),
        read_depth_in: small(
            IBV_QP_MAX_DEST_RD_ATOMIC,
            "max_dest_rd_atomic",
            attr.max_dest_rd_atomic,
            nic.limits.read_depth_in,
        )?,
        read_depth_out: small(
            IBV_QP_MAX_QP_RD_ATOMIC,
            "max_rd_atomic",
            attr.max_rd_atomic,
            nic.limits.read_depth_out,
        )?,
        rnr_timer: small(
            IBV_QP_MIN_RNR_TIMER,
            "min_rnr_timer",
            attr.min_rnr_timer,
            MAX_TIMER_CODE,
        )?,
        ack_timeout: small(IBV_QP_TIMEOUT, "timeout", attr.timeout, MAX_TIMER_CODE)?,
        retries: small(IBV_QP_RETRY_CNT, "retry_cnt", attr.retry_cnt, MAX_RETRIES)?,
        rnr_retries: small(IBV_QP_RNR_RETRY, "rnr_retry", attr.rnr_retry, MAX_RETRIES)?,
        // Last, as it may wait for the peer.
        route: has(IBV_QP_AV)
            .then(|| ah::route(nic, &attr.ah_attr))
            .transpose()?,
    })
}

fn reset(qp: &Qp, change: &QpChange, device: &mut Device) -> Result<()> {
    // Held throughout, so that nobody rings for a ring that firmware has already emptied.
    let mut held = qp.queues.family.lock();
    let transition = device.modify_qp(qp.qpn, change)?;
    let queues = held.get(&qp.queues);
    queues.qp.apply(transition);
    queues.was_reset = true;
    qp.discard_completions(&mut held);
    *lock(&qp.attr) = ibv_qp_attr::default();
    Ok(())
}

fn carry_out(
    qp: &Qp,
    change: &QpChange,
    to: QpState,
    agent: &mut Agent,
    services: &mut Services,
) -> Result<()> {
    match to {
        QpState::Error => {
            qp.let_acknowledge(services);
            agent.stop(services, qp, None);
        }
        QpState::Reset => {
            qp.end_use(agent, services);
            reset(
                qp,
                &QpChange {
                    state: Some(to),
                    ..*change
                },
                &mut services.device,
            )?;
        }
        _ => {
            let transition = services.device.modify_qp(qp.qpn, change)?;
            qp.queues.with(|queues, _| {
                queues.qp.apply(transition);
                queues.qkey = change.qkey.unwrap_or(queues.qkey);
            });
        }
    }
    qp.listing.set_state(qp.state().name());
    if let Some((route, peer_qpn)) = change.route.zip(change.peer_qpn) {
        qp.listing.set_peer(route.destination, peer_qpn);
        services.probe.add(Counter::ConnectionsOpened, 1);
    }
    Ok(())
}

pub(crate) unsafe extern "C" fn ibv_modify_qp(
    raw: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: u32,
) -> c_int {
    call::code("ibv_modify_qp", || {
        // SAFETY: the call's contract.
        let (qp, attr) = unsafe { (Qp::shared("qp", raw)?, argument("attr", attr)?) };
        let nic = &qp.pd.context.nic;
        nic.check_owned()?;
        let to = check_step(&qp, attr, mask)?;
        let change = change(&qp, attr, mask, to)?;
        nic.with(|agent, services| {
            carry_out(&qp, &change, to, agent, services)?;
            copy(mask, attr, &mut lock(&qp.attr));
            // SAFETY: only this call and the next write it, with the control thread held off.
            unsafe { (*raw).state = state_code(to) };
            Ok(())
        })
    })
}

/// Gives every attribute, whatever the mask.
pub(crate) unsafe extern "C" fn ibv_query_qp(
    raw: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    _mask: u32,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the call's contract; and see `ibv_modify_qp` on the state.
    call::code("ibv_query_qp", || unsafe {
        let qp = Qp::shared("qp", raw)?;
        let nic = &qp.pd.context.nic;
        let current = nic.with(|_, services| {
            let mut current = ibv_qp_attr {
                cap: qp.cap,
                ..*lock(&qp.attr)
            };
            let mut state = qp.state();
            if !state.has_failed() && state != QpState::Reset {
                let status = services.device.query_qp(qp.qpn)?;
                (state, current.rq_psn, current.sq_psn) =
                    (status.state, status.receive_psn, status.send_psn);
            }
            if qp.is_datagram {
                current.path_mtu = mtu_code(nic.info.path_mtu);
            }
            (current.qp_state, current.cur_qp_state, (*raw).state) = [state_code(state); 3].into();
            Ok(current)
        })?;
        let ibv_qp {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            qp_type,
            ..
        } = *raw;
        let (cap, sq_sig_all) = (qp.cap, qp.signals_all.into());
        output("attr", attr, current)?;
        output(
            "init_attr",
            init,
            ibv_qp_init_attr {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                cap,
                qp_type,
                sq_sig_all,
            },
        )
    })
}
