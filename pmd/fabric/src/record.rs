//! The parts of a QP's dump record.

use bnxt_diag::{Class, CompletionStatus, Field, QpRecord, QueueRecord};
use bnxt_driver::queues::{Completion, Snapshot};
use bnxt_driver::{PortFailure, QpKind};
use bnxt_hsi::layout::Value;

use crate::{ControlQp, status};

impl ControlQp {
    /// The first error is what a CQE said, or else what firmware said.
    pub(crate) fn record(&self, failure: &PortFailure) -> QpRecord {
        let reported = match failure.cqe.map(|cqe| cqe.parse()) {
            Some(Completion::Sent { status, .. }) => Some((status::of_send(status), status)),
            Some(Completion::Received(receipt)) => {
                Some((status::of_receive(receipt.status), receipt.status))
            }
            _ => None,
        };
        let of_fault = failure
            .fault
            .map_or(CompletionStatus::GeneralErr, status::of_fault);
        let (status, vendor_status) = reported
            .filter(|(status, _)| status.class() == Class::Error)
            .unwrap_or((of_fault, 0));
        let [sends, receives, completions] = &failure.queues;
        QpRecord {
            qpn: self.port.qpn().0,
            handle: failure.handle,
            mtu: self.mtu.into(),
            qp_type: if matches!(self.role.kind, QpKind::Gsi) {
                "gsi"
            } else {
                "ud"
            }
            .into(),
            wqe_mode: self.wqe_mode.name().into(),
            state: "err".into(),
            send_cq: failure.cq.0,
            recv_cq: failure.cq.0,
            status,
            vendor_status,
            detail: Some(failure.to_string()),
            flushed: failure.unfinished.into(),
            wqe: failure
                .wqe
                .map(|wqe| fields(wqe.decode()))
                .unwrap_or_default(),
            cqe: failure
                .cqe
                .map(|cqe| fields(cqe.decode()))
                .unwrap_or_default(),
            queues: vec![
                queue("sq", sends),
                queue("rq", receives),
                queue("cq", completions),
            ],
            ..QpRecord::default()
        }
    }
}

/// A decoded WQE or CQE.
pub fn fields((kind, decoded): (&str, Vec<(String, Value)>)) -> Vec<Field> {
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
pub fn queue(name: &str, snapshot: &Snapshot) -> QueueRecord {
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
