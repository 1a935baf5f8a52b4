//! What the driver knows of a QP or a failed request, as dumps and traces have it.

use bnxt_diag::{CompletionStatus, Direction, Failure, Field, Hub, QpRecord, QueueRecord};
use bnxt_driver::qp::{Failed, QpReport, WcStatus};
use bnxt_driver::queues::{Opcode, Snapshot, Value};
use bnxt_driver::{QpKind, QpState};

/// The same status, with its name, cause and remedy.
#[inline]
pub fn status(status: WcStatus) -> CompletionStatus {
    CompletionStatus::from_code(status as u8)
}

/// A failed request, for a probe.
pub fn failure(failed: &Failed) -> Failure {
    Failure {
        direction: match failed.opcode {
            Opcode::Receive => Direction::Receive,
            _ => Direction::Send,
        },
        cq: failed.cq.0,
        completion: failed.consumed,
        qpn: failed.qpn.0,
        status: status(failed.status),
        vendor_status: failed.vendor_status,
    }
}

/// Puts a QP that has ended in the dump, if the dump's level keeps such QPs.
pub fn dump(hub: &Hub, report: &QpReport, core: Option<usize>) {
    if hub.dump_level().keeps_qp(report.evidence.status.is_error()) {
        hub.record_qp(QpRecord { core, ..qp(report) });
    }
}

fn qp(report: &QpReport) -> QpRecord {
    let QpReport { info, evidence } = report;
    let state = if evidence.status.is_error() {
        QpState::Error
    } else {
        evidence.state
    };
    let mut queues = Vec::new();
    if let Some((sends, receives, completions)) = &evidence.queues {
        let receive_name = if info.srq.is_some() { "srq" } else { "rq" };
        queues.push(queue("sq", sends));
        queues.extend(
            receives
                .as_ref()
                .map(|receives| queue(receive_name, receives)),
        );
        queues.push(queue("cq", completions));
    }
    QpRecord {
        qpn: info.qpn.0,
        dest_qpn: info.peer.map_or(0, |(_, qpn)| qpn),
        peer: info.peer.map(|(address, _)| address),
        handle: info.handle,
        mtu: info.mtu.into(),
        qp_type: match info.kind {
            QpKind::Connected { .. } => "rc",
            QpKind::Datagram { .. } => "ud",
            QpKind::Gsi => "gsi",
        }
        .into(),
        wqe_mode: info.wqe_mode.name().into(),
        state: state.name().into(),
        send_cq: info.send_cq.0,
        recv_cq: info.receive_cq.0,
        status: status(evidence.status),
        vendor_status: evidence.vendor_status,
        detail: report.detail(),
        flushed: evidence.flushed,
        wqe: evidence
            .wqe
            .map_or_else(Vec::new, |wqe| fields(wqe.decode())),
        cqe: (evidence.cqe.or(evidence.terminal)).map_or_else(Vec::new, |cqe| fields(cqe.decode())),
        queues,
        ..QpRecord::default()
    }
}

/// A decoded WQE or CQE.
fn fields((kind, decoded): (&str, Vec<(String, Value)>)) -> Vec<Field> {
    let decoded = decoded.into_iter().map(|(name, value)| match value {
        Value::Number(number) => Field::number(name, number),
        Value::Bytes(bytes) => Field::bytes(name, &bytes),
    });
    [Field::text("kind", kind)]
        .into_iter()
        .chain(decoded)
        .collect()
}

/// The entries of a ring.
fn queue(name: &str, snapshot: &Snapshot) -> QueueRecord {
    QueueRecord {
        name: name.into(),
        level: snapshot.level,
        stride: snapshot.stride,
        depth: snapshot.size,
        producer: snapshot.producer,
        consumer: snapshot.consumer,
        first: snapshot.first,
        entries: snapshot.entries().to_vec(),
    }
}
