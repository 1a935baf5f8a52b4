//! The dump record of a QP, made off the polling core.

use std::net::IpAddr;

use bnxt_diag::{CompletionStatus, QpRecord};
use bnxt_driver::queues::WqeMode;
use bnxt_driver::{CqId, Qpn};
use bnxt_fabric::record::{fields, queue};

use super::QueueHandle;
use super::qp::QpState;

/// What the keeper knows of a QP.
#[derive(Debug)]
pub(super) struct Profile {
    pub qpn: Qpn,
    pub srq: Option<QueueHandle>,
    /// The peer's address and QP, once it is ready to receive.
    pub peer: Option<(IpAddr, u32)>,
    pub mtu: u16,
    /// Its state until it stopped, as verbs names it.
    pub state: &'static str,
    /// Once it has been stopped: whether the card confirmed that.
    pub stopped: Option<bool>,
    /// What firmware said was wrong.
    pub fault: Option<(CompletionStatus, String)>,
}

impl Profile {
    /// The QP's first error: what a CQE said, or else what firmware said.
    pub(super) fn status(&self, state: &QpState) -> CompletionStatus {
        let evidence = &state.end.evidence;
        match &self.fault {
            Some((status, _)) if evidence.cqe.is_none() => *status,
            _ => evidence.status,
        }
    }

    pub(super) fn record(
        &self,
        handle: QueueHandle,
        state: &QpState,
        cq: CqId,
        mode: WqeMode,
    ) -> QpRecord {
        let evidence = &state.end.evidence;
        let firmware_detail = self.fault.as_ref().map(|(_, detail)| detail.as_str());
        let mut record = QpRecord {
            qpn: self.qpn.0,
            dest_qpn: self.peer.map_or(0, |(_, qpn)| qpn),
            peer: self.peer.map(|(address, _)| address),
            handle: handle.0,
            mtu: self.mtu.into(),
            qp_type: if state.datagram { "ud" } else { "rc" }.into(),
            wqe_mode: mode.name().into(),
            state: self.state.into(),
            send_cq: cq.0,
            recv_cq: cq.0,
            status: self.status(state),
            vendor_status: evidence.vendor_status,
            detail: evidence.detail.or(firmware_detail).map(String::from),
            flushed: evidence.flushed,
            wqe: evidence
                .wqe
                .map(|wqe| fields(wqe.decode()))
                .unwrap_or_default(),
            cqe: evidence
                .cqe
                .map(|cqe| fields(cqe.decode()))
                .unwrap_or_default(),
            ..QpRecord::default()
        };
        if record.had_error() {
            record.state = "err".into();
        }
        if let Some((sends, receives, completions)) = &evidence.queues {
            let receive_name = if self.srq.is_some() { "srq" } else { "rq" };
            record.queues.push(queue("sq", sends));
            record.queues.extend(
                receives
                    .as_ref()
                    .map(|receives| queue(receive_name, receives)),
            );
            record.queues.push(queue("cq", completions));
        }
        record
    }
}
