//! A QP of the control thread, without which the device cannot be used.

use bnxt_diag::Hub;
use bnxt_driver::{DatagramPort, Device, PdId, QpKind};

use crate::{Error, ErrorKind, Result, record};

/// What such a QP is for.
pub struct Role {
    /// QP1, or a datagram QP.
    pub kind: QpKind,
    /// Of each of its queues.
    pub depth: u32,
    /// The longest datagram that it sends.
    pub max_payload: usize,
    /// How a message calls it.
    pub name: &'static str,
    /// What its failure means to the user.
    pub consequence: &'static str,
}

/// A datagram QP whose failure goes into the dump.
pub struct ControlQp {
    /// Its queues.
    pub port: DatagramPort,
    role: Role,
    /// Once its failure has been recorded.
    error: Option<Error>,
}

impl ControlQp {
    /// Makes it, ready to send and receive.
    pub fn open(device: &mut Device, pd: PdId, role: Role) -> Result<Self> {
        Ok(Self {
            port: DatagramPort::open(device, pd, role.kind, role.depth, role.max_payload)?,
            role,
            error: None,
        })
    }

    /// Fails if the QP has, and the first time puts it in the dump. Call it after receiving, since
    /// firmware's event may come ahead of the CQE.
    pub fn check(&mut self, hub: &Hub) -> Result<()> {
        if self.error.is_none()
            && let Some(failure) = self.port.failure()
        {
            let Role {
                name, consequence, ..
            } = self.role;
            let status = record::status(failure.evidence.status).name();
            let message = format!(
                "{name} has failed with {status} ({failure}), so {consequence}. \
                 Reopen the device, and see `pmd-ctl dump qp-errors`"
            );
            record::dump(hub, &failure, None);
            self.error = Some(Error::new(ErrorKind::DeviceLost, message));
        }
        self.error.clone().map_or(Ok(()), Err)
    }
}
