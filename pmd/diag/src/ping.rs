//! The mailbox through which `pmd-ctl ping` reaches the control thread.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// An echo request for the control thread to send on the IPoIB link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PingRequest {
    /// Identifies it to [`Hub::finish_ping`](crate::Hub::finish_ping), and suits the ICMP
    /// sequence number.
    pub id: u16,
    /// Where to send it.
    pub address: IpAddr,
    /// Bytes of data after the ICMP header.
    pub size: u16,
}

/// What became of an echo request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PingOutcome {
    /// The reply came after this long.
    Reply(Duration),
    /// It could not be sent, for this reason.
    Failed(String),
}

enum Stage {
    Waiting(PingRequest),
    Sent,
    Finished(PingOutcome),
}

/// Holds at most one ping for each client of the control socket.
#[derive(Default)]
pub(crate) struct Mailbox {
    last_id: u16,
    pings: BTreeMap<u16, Stage>,
}

impl Mailbox {
    pub(crate) fn submit(&mut self, address: IpAddr, size: u16) -> u16 {
        self.last_id = self.last_id.wrapping_add(1);
        let id = self.last_id;
        let request = PingRequest { id, address, size };
        self.pings.insert(id, Stage::Waiting(request));
        id
    }

    pub(crate) fn take_request(&mut self) -> Option<PingRequest> {
        self.pings.values_mut().find_map(|stage| match *stage {
            Stage::Waiting(request) => {
                *stage = Stage::Sent;
                Some(request)
            }
            _ => None,
        })
    }

    pub(crate) fn finish(&mut self, id: u16, outcome: PingOutcome) {
        if let Some(stage @ Stage::Sent) = self.pings.get_mut(&id) {
            *stage = Stage::Finished(outcome);
        }
    }

    pub(crate) fn outcome(&self, id: u16) -> Option<PingOutcome> {
        match self.pings.get(&id)? {
            Stage::Finished(outcome) => Some(outcome.clone()),
            _ => None,
        }
    }

    pub(crate) fn forget(&mut self, id: u16) {
        self.pings.remove(&id);
    }
}
