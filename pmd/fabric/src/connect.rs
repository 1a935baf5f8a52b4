//! What an RC QP is told on its way through RTR to RTS.

use bnxt_driver::{ReceiveSettings, Route, SendSettings};
use bnxt_ibcm::QpSettings;

/// The settings of both steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RcSettings {
    /// For the step to RTR.
    pub receive: ReceiveSettings,
    /// For the step to RTS.
    pub send: SendSettings,
}

impl RcSettings {
    /// From what the two ends have `agreed`. The code of the RNR NAK's timer is ours alone.
    pub fn new(agreed: &QpSettings, route: Route, rnr_timer: u8) -> Self {
        Self {
            receive: ReceiveSettings {
                route,
                peer_qpn: agreed.dest_qpn,
                psn: agreed.receive_psn,
                mtu: agreed.mtu.bytes() as u16,
                read_depth: agreed.responder_resources,
                rnr_timer,
            },
            send: SendSettings {
                psn: agreed.send_psn,
                ack_timeout: agreed.ack_timeout,
                retries: agreed.retry_count,
                rnr_retries: agreed.rnr_retry_count,
                read_depth: agreed.initiator_depth,
            },
        }
    }
}
