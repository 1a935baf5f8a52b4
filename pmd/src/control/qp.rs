//! A QP of the control thread, without which the device cannot be used.

use bnxt_diag::Hub;
use bnxt_driver::queues::WqeMode;
use bnxt_driver::{DatagramPort, Device, PdId, QpKind};

use crate::{Error, ErrorKind, Result};

/// What such a QP is for.
pub(crate) struct Role {
    pub kind: QpKind,
    pub depth: u32,
    pub max_payload: usize,
    /// How a message calls it.
    pub name: &'static str,
    /// What its failure means to the user.
    pub consequence: &'static str,
}

pub(crate) struct ControlQp {
    pub port: DatagramPort,
    pub role: Role,
    pub mtu: u16,
    pub wqe_mode: WqeMode,
    /// Once its failure has been recorded.
    error: Option<Error>,
}

impl ControlQp {
    pub(crate) fn open(device: &mut Device, pd: PdId, role: Role) -> Result<Self> {
        Ok(Self {
            port: DatagramPort::open(device, pd, role.kind, role.depth, role.max_payload)?,
            role,
            mtu: device.info().path_mtu,
            wqe_mode: device.format().wqe_mode,
            error: None,
        })
    }

    /// Fails if the QP has, and the first time puts it in the dump. Call it after receiving, since
    /// firmware's event may come ahead of the CQE.
    pub(crate) fn check(&mut self, hub: &Hub) -> Result<()> {
        if self.error.is_none()
            && let Some(failure) = self.port.failure()
        {
            let record = self.record(&failure);
            let (
                Role {
                    name, consequence, ..
                },
                status,
            ) = (&self.role, record.status.name());
            let message = format!(
                "{name} has failed with {status} ({failure}), so {consequence}. \
                 Reopen the device, and see `pmd-ctl dump qp-errors`"
            );
            hub.record_qp(record);
            self.error = Some(Error::new(ErrorKind::DeviceLost, message));
        }
        self.error.clone().map_or(Ok(()), Err)
    }
}
