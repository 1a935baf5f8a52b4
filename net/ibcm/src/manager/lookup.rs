//! Service id resolution (SIDR): finding the UD queue pair behind a service id.

use std::net::IpAddr;
use std::time::Instant;

use super::{Error, Manager, check_room, keepalive, limits, padded};
use crate::mad::{Mad, Message, SidrRep, SidrReq};
use crate::{EventKind, LookupAnswer, LookupError, LookupId, LookupStatus, LookupToken, Owner};

impl Manager {
    /// Asks `peer` where a service receives, with at most 216 bytes of private data. One
    /// [`EventKind::LookupDone`] follows.
    pub fn lookup(
        &mut self,
        owner: Owner,
        peer: IpAddr,
        service_id: u64,
        private_data: &[u8],
        now: Instant,
    ) -> Result<LookupId, Error> {
        check_room("lookups", self.lookups.len(), limits::MAX_LOOKUPS)?;
        let private_data = padded(private_data)?;
        let id = LookupId(self.new_id());
        let req = SidrReq {
            request_id: id.0,
            pkey: self.config.pkey,
            service_id,
            private_data,
        };
        let req = Mad::new(self.random.u64(..), Message::SidrReq(req));
        let repeat = self.send_repeatedly(peer, req, now);
        self.lookups.insert(id, (owner, repeat));
        Ok(id)
    }

    /// Gives up a lookup. No event comes for it.
    pub fn cancel_lookup(&mut self, lookup: LookupId) {
        self.lookups.remove(&lookup);
        self.events.retain(
            |event| !matches!(event.kind, EventKind::LookupDone { id, .. } if id == lookup),
        );
    }

    /// Answers an [`EventKind::LookupRequest`].
    pub fn answer_lookup(
        &mut self,
        token: LookupToken,
        answer: &LookupAnswer,
    ) -> Result<(), Error> {
        let rep = SidrRep {
            status: LookupStatus::SUCCESS.0,
            qpn: answer.qpn,
            qkey: answer.qkey,
            private_data: padded(&answer.private_data)?,
            ..SidrRep::default()
        };
        self.send_sidr_rep(token, rep);
        Ok(())
    }

    /// Refuses an [`EventKind::LookupRequest`].
    pub fn refuse_lookup(&mut self, token: LookupToken, status: LookupStatus) {
        self.send_sidr_rep(
            token,
            SidrRep {
                status: status.0,
                ..SidrRep::default()
            },
        );
    }

    /// Refuses it in the application's name, with at most 136 bytes of private data.
    pub fn reject_lookup(&mut self, token: LookupToken, private_data: &[u8]) -> Result<(), Error> {
        let rep = SidrRep {
            status: LookupStatus::REJECTED.0,
            private_data: padded(private_data)?,
            ..SidrRep::default()
        };
        self.send_sidr_rep(token, rep);
        Ok(())
    }

    fn send_sidr_rep(&mut self, token: LookupToken, rep: SidrRep) {
        let rep = SidrRep {
            request_id: token.request_id,
            service_id: token.service_id,
            ..rep
        };
        self.out.send(
            token.peer,
            &Mad::new(token.transaction, Message::SidrRep(rep)),
        );
    }

    pub(super) fn on_sidr_req(&mut self, peer: IpAddr, transaction: u64, req: &SidrReq) {
        let service_id = req.service_id;
        let token = LookupToken {
            peer,
            transaction,
            request_id: req.request_id,
            service_id,
        };
        if service_id == keepalive::SERVICE_ID {
            if let Some(LookupStatus(status)) = self.answer_to_probe(peer, req) {
                self.send_sidr_rep(
                    token,
                    SidrRep {
                        status,
                        ..SidrRep::default()
                    },
                );
            }
            return;
        }
        let Some((listener, owner)) = self.find_listener(service_id) else {
            return self.refuse_lookup(token, LookupStatus::UNSUPPORTED);
        };
        if self.events.len() >= limits::MAX_WAITING_EVENTS {
            self.out.counters.overloaded += 1;
            return;
        }
        let private_data = req.private_data.to_vec();
        self.emit(
            owner,
            peer,
            EventKind::LookupRequest {
                token,
                listener,
                service_id,
                private_data,
            },
        );
    }

    pub(super) fn on_sidr_rep(&mut self, peer: IpAddr, rep: &SidrRep) -> Option<()> {
        let id = LookupId(rep.request_id);
        self.lookups.get(&id).filter(|(_, req)| req.peer == peer)?;
        let result = match LookupStatus(rep.status) {
            LookupStatus::SUCCESS => Ok(LookupAnswer {
                qpn: rep.qpn,
                qkey: rep.qkey,
                private_data: rep.private_data.to_vec(),
            }),
            status => Err(LookupError::Refused(status, rep.private_data.to_vec())),
        };
        self.finish_lookup(id, result);
        Some(())
    }

    pub(super) fn tick_lookups(&mut self, now: Instant) {
        let expired: Vec<_> = self
            .lookups
            .iter_mut()
            .filter_map(|(id, (_, req))| (!req.tick(&mut self.out, now)).then_some(*id))
            .collect();
        for id in expired {
            self.finish_lookup(id, Err(LookupError::TimedOut));
        }
    }

    fn finish_lookup(&mut self, id: LookupId, result: Result<LookupAnswer, LookupError>) {
        if let Some((owner, req)) = self.lookups.remove(&id) {
            self.emit(owner, req.peer, EventKind::LookupDone { id, result });
        }
    }
}
