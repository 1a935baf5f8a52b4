//! QP1, which carries the connection manager's datagrams.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Instant;

use bnxt_diag::{DropReason, Probe};
use bnxt_driver::{Device, PdId, QpKind};
use bnxt_ibcm::mad::MadBytes;
use bnxt_ibcm::{GSI_QKEY, GSI_QPN, Manager};

use crate::{ControlQp, PathState, Result, Role, TURN_BUDGET};

const QP1: Role = Role {
    kind: QpKind::Gsi,
    // Deep enough for the burst of a few hundred peers that start together.
    depth: 512,
    max_payload: size_of::<MadBytes>(),
    name: "QP1",
    consequence: "no connection can be made",
};
/// The most datagrams that wait for a path or for room in the send queue.
const MAX_WAITING: usize = 2048;

pub(crate) struct Management {
    pub qp: ControlQp,
    waiting: VecDeque<(IpAddr, MadBytes)>,
}

impl Management {
    pub(crate) fn open(device: &mut Device, pd: PdId) -> Result<Self> {
        Ok(Self {
            qp: ControlQp::open(device, pd, QP1)?,
            waiting: VecDeque::new(),
        })
    }

    pub(crate) fn receive(&mut self, cm: &mut Manager, probe: &Probe, now: Instant) -> bool {
        let before = cm.counters();
        let mut busy = false;
        for _ in 0..TURN_BUDGET {
            let Some(datagram) = self.qp.port.receive() else {
                break;
            };
            cm.receive(datagram.source, datagram.payload, now);
            busy = true;
        }
        // A message that is only late, such as the answer to a repeated request, is no loss.
        let after = cm.counters();
        probe.dropped(DropReason::BadMad, after.malformed - before.malformed);
        probe.dropped(
            DropReason::PendingFull,
            after.overloaded - before.overloaded,
        );
        busy
    }

    pub(crate) fn transmit(
        &mut self,
        cm: &mut Manager,
        probe: &Probe,
        mut path_to: impl FnMut(IpAddr) -> PathState,
    ) -> bool {
        while let Some(datagram) = cm.poll_transmit() {
            if self.waiting.len() == MAX_WAITING {
                // The oldest has the least chance: its peer is silent, or it has been repeated.
                self.waiting.pop_front();
                probe.dropped(DropReason::PendingFull, 1);
            }
            self.waiting.push_back(datagram);
        }
        let before = self.waiting.len();
        let mut has_room = true;
        self.waiting.retain(|(peer, mad)| {
            !has_room
                || match path_to(*peer) {
                    PathState::Pending => true,
                    PathState::Ready(path) => {
                        has_room = self.qp.port.send(path.ah(), GSI_QPN, GSI_QKEY, mad);
                        !has_room
                    }
                    PathState::Failed(_) => {
                        probe.dropped(DropReason::Unresolved, 1);
                        false
                    }
                }
        });
        self.waiting.len() < before
    }

    pub(crate) fn close(self, device: &mut Device) -> Result<()> {
        Ok(self.qp.port.close(device)?)
    }
}
