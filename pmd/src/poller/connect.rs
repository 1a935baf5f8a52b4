//! Connecting an RC QP.

use bnxt_driver::Device;
use bnxt_fabric::RcSettings;

use super::{PollerControl, QueueHandle};
use crate::Result;

impl PollerControl {
    /// Takes an RC QP through RTR to RTS.
    pub(crate) fn connect_qp(
        &mut self,
        device: &mut Device,
        qp: QueueHandle,
        settings: &RcSettings,
    ) -> Result<()> {
        self.start_receiving(device, qp, &settings.receive)?;
        self.start_sending(device, qp, &settings.send)
    }
}
