//! A QP's turn on the wire: requests become packets, and the responder's answers go out.

use bnxt_hsi::cqe::request_status;
use bnxt_hsi::rcfw::{mr_access, qp_state, requester_error};
use bnxt_hsi::wqe::{self, AH_MASK, QPN_MASK, flags, kind};
use bnxt_roce::rc::{ATOMIC_SIZE, Access, Fence, MAX_MESSAGE, Mtu, Operation, Request, Requester};
use bnxt_roce::{Remote, ud};

use super::Shared;
use super::failure::{Cause, SendError};
use super::keys::LOCAL_READ;
use super::outlet::Outlet;
use super::qp::{Connection, GSI_QPN, Identity, Qp, Service};
use super::receive::refusal;
use super::send_queue::{SendQueue, Work};
use crate::host::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    /// Nothing more can go until a doorbell, a packet or a timer changes that.
    Done,
    /// The wire or the step's budget ran out.
    Interrupted,
}

impl Qp {
    #[inline]
    pub fn take_turn(
        &mut self,
        host: &mut Host,
        shared: &mut Shared,
        outlet: &mut Outlet<'_>,
    ) -> Turn {
        let is_sending = self.state() == qp_state::RTS;
        let mut sender = Sender {
            host,
            shared,
            outlet,
            owner: &self.identity,
            sq: &mut self.sq,
            starts_requests: is_sending,
        };
        let turn = match &mut self.service {
            Service::Datagram { endpoint, mtu } if is_sending => {
                // Linux gives QP1 its DSCP with a command, and not in address handles.
                let tos = (self.identity.number == GSI_QPN).then_some(self.attributes.tos);
                sender
                    .send_datagrams(endpoint, *mtu, tos)
                    .map_err(Cause::Send)
            }
            Service::Connected(connection) => sender.serve(connection),
            Service::Datagram { .. } | Service::Closed => Ok(Turn::Done),
        };
        match turn {
            Ok(turn) => {
                if is_sending {
                    self.sq.report(host, shared, &self.identity);
                }
                turn
            }
            Err(cause) => {
                self.fail(host, shared, cause);
                // A responder may still owe its NAK.
                Turn::Interrupted
            }
        }
    }

    pub fn expire(&mut self, host: &mut Host, shared: &mut Shared) {
        if let Service::Connected(connection) = &mut self.service
            && let Some(requester) = &mut connection.requester
            && let Err(failure) = requester.expire(host.now, &mut shared.statistics.transport)
        {
            self.fail(host, shared, Cause::Send(failure.into()));
        }
    }
}

struct Sender<'a, 'wire> {
    host: &'a mut Host,
    shared: &'a mut Shared,
    outlet: &'a mut Outlet<'wire>,
    owner: &'a Identity,
    sq: &'a mut SendQueue,
    /// False in SQD, where only those that have started go on.
    starts_requests: bool,
}

impl Sender<'_, '_> {
    /// Not inlined, so that its loop has the registers to itself.
    #[inline(never)]
    fn send_datagrams(
        &mut self,
        endpoint: &mut ud::Endpoint,
        mtu: Mtu,
        tos: Option<u8>,
    ) -> Result<Turn, SendError> {
        let Self {
            host,
            shared,
            outlet,
            owner,
            sq,
            ..
        } = self;
        while sq.has_request() {
            let work = sq.fetch(&mut host.memory)?;
            let request: wqe::Send = sq.wqe.header();
            let immediate = match request.wqe_type {
                kind::SEND => None,
                kind::SEND_WITH_IMMEDIATE => Some(request.immediate.get()),
                other => return Err(unsupported(owner, other, requester_error::SERVICE_TYPE)),
            };
            let length = request.length.get();
            sq.check_length(work, owner.claim(LOCAL_READ), length)?;
            if length > mtu.bytes() {
                return Err(SendError::new(
                    request_status::LOCAL_LENGTH,
                    requester_error::WQE_FORMAT,
                ));
            }
            let id = request.ah_id.get() & AH_MASK;
            let ah = match shared.ahs.get(id) {
                Some(ah) if ah.pd == owner.pd => ah,
                Some(_) => {
                    return Err(SendError::new(
                        request_status::LOCAL_QP_OPERATION,
                        requester_error::AH_DOMAIN,
                    ));
                }
                None => {
                    return Err(SendError::misuse(
                        owner,
                        requester_error::INVALID_AH,
                        format!("names the unknown address handle {id}"),
                    ));
                }
            };
            let envelope = match tos {
                Some(tos) => &ah.path.remarked(host, tos),
                None => &ah.path.envelope,
            };
            let header = endpoint.header(&ud::Datagram {
                dest_qpn: request.dest_qpn.get() & QPN_MASK,
                qkey: request.qkey.get(),
                immediate,
                solicited: request.flags & flags::SOLICITED != 0,
            });
            let fill = |memory: &mut _, room: &mut _| {
                sq.gather(memory, &shared.keys, owner, work, 0, room)
            };
            if !outlet.send(
                host,
                &mut shared.statistics,
                envelope,
                &header,
                length,
                fill,
            )? {
                return Ok(Turn::Interrupted);
            }
            endpoint.sent();
            sq.start(work);
            sq.complete(work);
        }
        Ok(Turn::Done)
    }

    fn serve(&mut self, connection: &mut Connection) -> Result<Turn, Cause> {
        // Half of the budget is kept back, so that long reads cannot starve this side's requests.
        let floor = if self.sq.is_busy() {
            self.outlet.budget() / 2
        } else {
            0
        };
        let responses = self.send_responses(connection, floor)?;
        let requests = self.send_requests(connection).map_err(Cause::Send)?;
        Ok(if responses == Turn::Done {
            requests
        } else {
            Turn::Interrupted
        })
    }

    fn send_responses(&mut self, connection: &mut Connection, floor: usize) -> Result<Turn, Cause> {
        let Self {
            host,
            shared,
            outlet,
            owner,
            ..
        } = self;
        while let Some(response) = connection.responder.next_packet() {
            if outlet.budget() <= floor {
                return Ok(Turn::Interrupted);
            }
            let (
                Remote {
                    address,
                    key,
                    length,
                },
                claim,
            ) = (response.payload, owner.claim(mr_access::REMOTE_READ));
            let fill = |memory: &mut _, room: &mut [u8]| match length {
                0 => Ok(()),
                _ => shared.keys.read(memory, claim, key, address, room),
            };
            match outlet.send(
                host,
                &mut shared.statistics,
                &connection.path.envelope,
                &response.header,
                length,
                fill,
            ) {
                Ok(true) => connection.responder.sent(),
                Ok(false) => return Ok(Turn::Interrupted),
                Err(error) => {
                    let fault = refusal(Access::Read, error);
                    connection.responder.fail(fault, response.header.psn);
                    return Err(Cause::Receive(fault));
                }
            }
        }
        Ok(Turn::Done)
    }

    fn send_requests(&mut self, connection: &mut Connection) -> Result<Turn, SendError> {
        let Some(requester) = &mut connection.requester else {
            return Ok(Turn::Done);
        };
        loop {
            let Some(packet) = requester.next_packet() else {
                if !(self.starts_requests && self.sq.has_request() && requester.wants_request()) {
                    return Ok(Turn::Done);
                }
                match self.start_request(requester, connection.mtu) {
                    Ok(true) => continue,
                    Err(error) if requester.is_idle() => return Err(error),
                    // Requests complete in order, so this one is tried again after the others.
                    Ok(false) | Err(_) => return Ok(Turn::Done),
                }
            };
            let Self {
                host,
                shared,
                outlet,
                owner,
                sq,
                ..
            } = self;
            sq.reload(&mut host.memory, packet.work)?;
            let fill = |memory: &mut _, room: &mut _| {
                sq.gather(
                    memory,
                    &shared.keys,
                    owner,
                    packet.work,
                    packet.offset,
                    room,
                )
            };
            if !outlet.send(
                host,
                &mut shared.statistics,
                &connection.path.envelope,
                &packet.header,
                packet.length,
                fill,
            )? {
                return Ok(Turn::Interrupted);
            }
            requester.sent(host.now, &mut shared.statistics.transport);
        }
    }

    /// Checks the next request and hands it to the transport. False if it has to wait.
    #[inline]
    fn start_request(
        &mut self,
        requester: &mut Requester<Work>,
        mtu: Mtu,
    ) -> Result<bool, SendError> {
        let Self {
            host,
            shared,
            owner,
            sq,
            ..
        } = self;
        let work = sq.fetch(&mut host.memory)?;
        if sq.wqe.header::<wqe::Send>().wqe_type == kind::BIND {
            return if requester.is_idle() {
                self.bind(work).map(|()| true)
            } else {
                Ok(false)
            };
        }
        let request = decode(sq, owner)?;
        let length = request.remote.length;
        let claim = owner.claim(if request.operation.fetches() {
            mr_access::LOCAL_WRITE
        } else {
            LOCAL_READ
        });
        sq.check_length(work, claim, length)?;
        if length > MAX_MESSAGE {
            return Err(SendError::new(
                request_status::LOCAL_LENGTH,
                requester_error::WQE_FORMAT,
            ));
        }
        sq.check_keys(&shared.keys, work, claim)?;
        let first = requester.next_psn();
        sq.check_search_entry(&mut host.memory, work, first, first + mtu.packets(length))?;
        sq.start(work);
        requester.push(request, work);
        Ok(true)
    }

    #[cold]
    fn bind(&mut self, work: Work) -> Result<(), SendError> {
        let bound = self.shared.keys.bind(self.owner.pd, &self.sq.wqe.header());
        bound.map_err(|_| {
            SendError::new(
                request_status::MEMORY_OPERATION,
                requester_error::ILLEGAL_BIND,
            )
        })?;
        self.sq.start(work);
        self.sq.complete(work);
        Ok(())
    }
}

/// The fetched request of an RC QP.
#[inline]
fn decode(sq: &SendQueue, owner: &Identity) -> Result<Request, SendError> {
    let (rdma, atomic): (wqe::Rdma, wqe::Atomic) = (sq.wqe.header(), sq.wqe.header());
    let immediate = Some(rdma.immediate.get());
    let range = Remote {
        address: rdma.remote_address.get(),
        key: rdma.rkey.get(),
        length: rdma.length.get(),
    };
    let word = Remote {
        address: atomic.remote_address.get(),
        key: atomic.rkey.get(),
        length: ATOMIC_SIZE,
    };
    let (operation, remote) = match rdma.wqe_type {
        kind::SEND => (Operation::Send { immediate: None }, range),
        kind::SEND_WITH_IMMEDIATE => (Operation::Send { immediate }, range),
        kind::WRITE => (Operation::Write { immediate: None }, range),
        kind::WRITE_WITH_IMMEDIATE => (Operation::Write { immediate }, range),
        kind::READ => (Operation::Read, range),
        kind::COMPARE_AND_SWAP => (
            Operation::CompareSwap {
                compare: atomic.compare.get(),
                swap: atomic.swap.get(),
            },
            word,
        ),
        kind::FETCH_AND_ADD => (
            Operation::FetchAdd {
                add: atomic.swap.get(),
            },
            word,
        ),
        other => return Err(unsupported(owner, other, requester_error::OPCODE)),
    };
    let fence = match rdma.flags {
        bits if bits & flags::FENCE != 0 => Fence::All,
        bits if bits & flags::READ_FENCE != 0 => Fence::Reads,
        _ => Fence::None,
    };
    Ok(Request {
        operation,
        remote,
        solicited: rdma.flags & flags::SOLICITED != 0,
        fence,
    })
}

#[cold]
fn unsupported(owner: &Identity, wqe_type: u8, reason: u8) -> SendError {
    let problem = || format!("has type {wqe_type:#x}, which this QP cannot run");
    match wqe_type {
        // A card has these and we do not, which is not the driver's mistake.
        kind::SEND_WITH_INVALIDATE | kind::LOCAL_INVALIDATE | kind::FAST_REGISTER => {
            SendError::new(
                request_status::LOCAL_QP_OPERATION,
                requester_error::INVALID_OPERATION,
            )
        }
        kind::WRITE..=kind::READ | kind::COMPARE_AND_SWAP | kind::FETCH_AND_ADD | kind::BIND => {
            SendError::misuse(owner, reason, problem())
        }
        _ => SendError::malformed(reason, problem()),
    }
}
