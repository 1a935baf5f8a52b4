//! A copying datagram QP with its own CQ and buffers, for a thread that is in no hurry.

use std::net::IpAddr;

use bnxt_dma::DmaBuf;

use crate::error::at_most;
use crate::qp::{Cause, Cq, NoBuffer, Outcome, Qp, QpConfig, QpReport, ReceiveConfig};
use crate::queues::{
    Destination, DoorbellWriter, GRH_SIZE, Opcode, Operation, RecvCompletion, Request, Sge,
};
use crate::{AhId, Arm, Device, Error, Event, PdId, QpKind, Qpn};

/// The only QP on its CQ needs no other name.
const HANDLE: u64 = 1;

/// A datagram that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram<'a> {
    /// The sender's address.
    pub source: IpAddr,
    /// Which of our addresses it was sent to.
    pub destination: IpAddr,
    /// The sender's QP.
    pub source_qpn: u32,
    /// What it carries.
    pub payload: &'a [u8],
}

/// A UD QP, or QP1. If it is dropped instead of closed, it lasts as long as its device.
#[derive(Debug)]
pub struct DatagramPort {
    qp: Qp<NoBuffer>,
    cq: Cq,
    doorbell: DoorbellWriter,
    send_buffers: Buffers,
    /// A receive's id is the number of its buffer.
    receive_buffers: Buffers,
    /// The latest datagram, with the room before it.
    latest: Vec<u8>,
    /// What an event has said of its failure.
    cause: Option<Cause>,
}

/// A buffer for each request that can be outstanding.
#[derive(Debug)]
struct Buffers {
    memory: DmaBuf,
    /// A power of two, so that the numbers of requests may wrap.
    count: u32,
    size: usize,
}

impl Buffers {
    fn new(device: &Device, depth: u32, size: usize) -> Result<Self, Error> {
        let count = depth.next_power_of_two();
        Ok(Self {
            memory: device.dma().alloc(count as usize * size, "datagrams")?,
            count,
            size,
        })
    }

    fn offset(&self, number: u32) -> usize {
        (number % self.count) as usize * self.size
    }

    fn sge(&self, number: u32, len: usize) -> Sge {
        Sge::at(self.memory.iova() + self.offset(number) as u64, len as u32)
    }
}

impl DatagramPort {
    /// Creates a QP with room for `depth` datagrams each way. It sends at most `max_payload` bytes.
    pub fn open(
        device: &mut Device,
        pd: PdId,
        kind: QpKind,
        depth: u32,
        max_payload: usize,
    ) -> Result<Self, Error> {
        const STEP: &str = "opening a datagram port";
        let path_mtu = device.info().path_mtu;
        at_most(STEP, "the queue depth", depth, device.limits().queue_depth)?;
        at_most(
            STEP,
            "the size of a datagram",
            max_payload as u64,
            path_mtu.into(),
        )?;
        let send_buffers = Buffers::new(device, depth, max_payload)?;
        // Room for any valid datagram: one that did not fit could stop the QP.
        let receive_buffers = Buffers::new(device, depth, GRH_SIZE + usize::from(path_mtu))?;
        let (qp, cq) = match open_queues(device, pd, kind, depth) {
            Ok(queues) => queues,
            Err(error) => {
                send_buffers.memory.release();
                receive_buffers.memory.release();
                return Err(error);
            }
        };
        let mut port = Self {
            qp,
            cq,
            doorbell: device.shared_doorbell_page().writer(),
            send_buffers,
            receive_buffers,
            latest: Vec::new(),
            cause: None,
        };
        port.post_receives(0..depth);
        Ok(port)
    }

    /// Its number.
    pub fn qpn(&self) -> Qpn {
        self.qp.qpn()
    }

    /// Asks for an interrupt at its next completion. Returns false if one has come already.
    pub fn arm(&mut self) -> bool {
        self.cq.arm(Arm::All);
        !self.cq.has_work()
    }

    /// Acts on an event, if it concerns this QP.
    pub fn handle_event(&mut self, event: &Event) {
        self.cause = self.cause.or(self.qp.info().cause_in(event));
        if *event == Event::DoorbellsLost && !self.has_failed() {
            self.cq.ring_again();
            self.qp.ring_again(&mut self.doorbell);
        }
    }

    /// Whether the QP has stopped, or its CQ made no sense. It must then be closed.
    pub fn has_failed(&self) -> bool {
        self.qp.state().has_failed() || self.cause.is_some()
    }

    /// What is known of its failure, if it has failed.
    pub fn failure(&mut self) -> Option<QpReport> {
        if !self.has_failed() {
            return None;
        }
        // Its buffers are never used again, so the flush need not wait for a stop.
        let cause = self.cause.unwrap_or(Cause::Unknown);
        self.cq.flush_qp(&mut self.qp, HANDLE, Some(cause));
        while self.cq.is_flushing() {
            self.cq.next_outcome(&mut self.qp);
        }
        Some(self.qp.report())
    }

    /// Sends a copy of `payload`, unless it is too long, there is no room, or the port has failed.
    ///
    /// Room comes back in [`receive`](Self::receive).
    pub fn send(&mut self, ah: AhId, qpn: u32, qkey: u32, payload: &[u8]) -> bool {
        if self.has_failed() || self.qp.sq.room() == 0 || payload.len() > self.send_buffers.size {
            return false;
        }
        let (sq, buffers) = (&mut self.qp.sq, &self.send_buffers);
        let number = sq.posted();
        buffers.memory.copy_in(buffers.offset(number), payload);
        let request = Request::new(Operation::Datagram(Destination {
            ah_id: ah.0,
            qpn,
            qkey,
        }));
        let wqe = sq.post(&request, 0, buffers.sge(number, payload.len()), None);
        sq.signal(wqe);
        sq.ring(&mut self.doorbell);
        true
    }

    /// The next datagram.
    pub fn receive(&mut self) -> Option<Datagram<'_>> {
        loop {
            match self.cq.next_outcome(&mut self.qp)? {
                Outcome::Received(id, completion) => {
                    let buffers = &self.receive_buffers;
                    self.latest.resize(completion.length as usize, 0);
                    buffers
                        .memory
                        .copy_out(buffers.offset(id as u32), &mut self.latest);
                    self.post_receives([id as u32]);
                    return parse(&completion, &self.latest);
                }
                // One that was too long.
                Outcome::Failed(failed) if failed.opcode == Opcode::Receive => {
                    self.post_receives([failed.id as u32]);
                }
                Outcome::Sent(..) | Outcome::Failed(_) => {}
            }
        }
    }

    fn post_receives(&mut self, numbers: impl IntoIterator<Item = u32>) {
        if !self.has_failed()
            && let Some(rq) = &mut self.qp.rq
        {
            let buffers = &self.receive_buffers;
            for number in numbers {
                rq.post(number.into(), buffers.sge(number, buffers.size), None);
            }
            rq.ring(&mut self.doorbell);
        }
    }

    /// Destroys the QP and its CQ.
    pub fn close(self, device: &mut Device) -> Result<(), Error> {
        self.qp.destroy(device)?;
        self.send_buffers.memory.release();
        self.receive_buffers.memory.release();
        self.cq.destroy(device)
    }
}

/// An initialized QP with a CQ of its own, on the shared doorbell page.
pub(crate) fn open_queues(
    device: &mut Device,
    pd: PdId,
    kind: QpKind,
    depth: u32,
) -> Result<(Qp<NoBuffer>, Cq), Error> {
    let page = device.shared_doorbell_page();
    let cq = Cq::new(device, &page, None, 2 * depth + 1)?;
    let config = QpConfig {
        kind,
        pd,
        page: &page,
        handle: HANDLE,
        send_cq: cq.id(),
        receive_cq: cq.id(),
        send_depth: depth,
        send_sges: 1,
        inline: 0,
        receives: ReceiveConfig::Own { depth, sges: 1 },
        reserved_lkey: kind.is_datagram(),
    };
    match Qp::open(device, &config) {
        Ok(qp) => Ok((qp, cq)),
        Err(error) => {
            // The QP's error is the one to report.
            let _ = cq.destroy(device);
            Err(error)
        }
    }
}

/// `None` for what is not RoCEv2.
fn parse<'a>(completion: &RecvCompletion, bytes: &'a [u8]) -> Option<Datagram<'a>> {
    let (header, payload) = bytes.split_first_chunk()?;
    (completion.is_ipv4() || completion.is_ipv6()).then_some(Datagram {
        source: completion.source_address(header),
        destination: completion.destination_address(header),
        source_qpn: completion.source_qpn?,
        payload,
    })
}
