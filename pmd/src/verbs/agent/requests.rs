//! Asking for a connection, and asking again after a restart of either end.
//!
//! A host that has restarted uses the same QP numbers again. Its peer then ends the old connection
//! that had the number, and rejects the new one as stale.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use bnxt_fabric::Services;
use bnxt_ibcm::{Owner, rdma_cm};

use super::connections::{Setup, Stage, check_len, offer, refused};
use super::{Agent, CoreAgent};
use crate::Result;
use crate::verbs::QueuePair;

/// Only a listener's log shows our port, so it need not be unique.
const SOURCE_PORTS: RangeInclusive<u16> = 49152..=u16::MAX;
/// The pause doubles each time, to 5 s in all. Linux holds the old number for a while longer.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_REPEATS: u32 = 8;

/// What it takes to make a request again.
#[derive(Clone)]
pub(super) struct Attempt {
    private_data: Vec<u8>,
    repeats: u32,
}

impl Attempt {
    /// The stage of a request that was stale, unless it has been made too often.
    pub(super) fn postponed(&self, now: Instant) -> Option<Stage> {
        let next = Self {
            repeats: self.repeats + 1,
            ..self.clone()
        };
        let due = now + FIRST_PAUSE * (1 << self.repeats);
        (self.repeats < MAX_REPEATS).then_some(Stage::Postponed(next, due))
    }
}

impl CoreAgent {
    pub(in crate::verbs) fn request(
        &mut self,
        services: &mut Services,
        handle: QueuePair,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<()> {
        check_len(
            &format!("connecting to {peer}"),
            data,
            rdma_cm::MAX_REQUEST_DATA,
        )?;
        let address = self.unconnected_qp(handle)?.local.address;
        let header = rdma_cm::Header {
            source: SocketAddr::new(address, services.random.u16(SOURCE_PORTS)),
            destination: peer.ip(),
        };
        let attempt = Attempt {
            private_data: header.encode(data).to_vec(),
            repeats: 0,
        };
        self.send_request(services, handle, peer, attempt)?;
        self.step(services);
        Ok(())
    }

    pub(super) fn send_request(
        &mut self,
        services: &mut Services,
        handle: QueuePair,
        peer: SocketAddr,
        attempt: Attempt,
    ) -> Result<()> {
        let qp = self.qp(handle)?;
        let (owner, service) = (Owner::of::<Agent>(), rdma_cm::service_id(peer.port()));
        let id = services.cm.connect(
            owner,
            peer.ip(),
            service,
            &offer(qp),
            &attempt.private_data,
            services.now,
        );
        let id = id.map_err(|error| refused(&format!("connecting to {peer}"), &error))?;
        qp.connectable = false;
        if let Some(stale) = qp.connection.replace(id) {
            self.connections.close(services, stale);
        }
        let setup = Setup {
            peer,
            qp: Some(handle),
            stage: Stage::Requested(attempt),
        };
        self.connections.setups.insert(id, setup);
        Ok(())
    }
}
