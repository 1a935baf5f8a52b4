//! What a NIC tells its owner unasked.

use std::net::IpAddr;

use crate::Error;

/// Something that happened to a [`Nic`](crate::Nic).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The Ethernet link came up.
    #[non_exhaustive]
    LinkUp {},
    /// The Ethernet link went down. Traffic resumes by itself when it is back.
    #[non_exhaustive]
    LinkDown {},
    /// A peer's underlay address, or the gateway to it, does not answer. It is still asked.
    #[non_exhaustive]
    PeerUnreachable {
        /// The peer's underlay address.
        peer: IpAddr,
        /// Both GIDs and the next hop, in words.
        error: Error,
    },
    /// The device failed, was reset or is gone: call [`Nic::reopen`](crate::Nic::reopen).
    #[non_exhaustive]
    DeviceLost {
        /// What happened to it.
        error: Error,
    },
    /// An IPoIB peer answers: for the first time, after a restart or after a silence.
    ///
    /// What a core sends to a group after its next poll reaches this peer too. Ask for this
    /// event with [`Ipoib::report_peers`](crate::Ipoib::report_peers).
    #[non_exhaustive]
    PeerFound {
        /// The peer's underlay address.
        peer: IpAddr,
    },
}

impl Event {
    pub(crate) fn new(event: bnxt_fabric::Event) -> Self {
        use bnxt_fabric::Event as Fabric;
        match event {
            Fabric::LinkUp => Self::LinkUp {},
            Fabric::LinkDown => Self::LinkDown {},
            Fabric::PeerUnreachable(peer, error) => Self::PeerUnreachable {
                peer,
                error: error.into(),
            },
            Fabric::DeviceLost(error) => Self::DeviceLost {
                error: error.into(),
            },
        }
    }
}
