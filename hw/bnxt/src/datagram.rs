//! A copying datagram QP with its own CQ and buffers, for a thread that is in no hurry.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bnxt_dma::DmaBuf;
use bnxt_hsi::cqe::{GRH_SIZE, STATUS_OK, receive_flags, receive_status};
use bnxt_hsi::wqe::flags::SIGNAL;

use crate::error::at_most;
use crate::queues::{
    Completion, CompletionRing, Cqe, Destination, DoorbellWriter, Operation, Position, ReceiveRing,
    RecvCompletion, Request, SendRing, SendShape, Sge, Snapshot, WqeCopy,
};
use crate::{AhId, CqId, Device, Error, Event, PdId, QpFault, QpKind, QpSpec, Qpn, Receive};

/// Where the addresses lie in the room before a datagram. IPv4's header is at the end of it.
const IPV4_SOURCE_AT: usize = 32;
const IPV6_SOURCE_AT: usize = 8;
/// The only QP on its CQ needs no name, but 0 marks a completion as cancelled.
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

/// Why a [`DatagramPort`] has failed, which `Display` puts in words, and how it stood then.
#[derive(Clone, Debug)]
pub struct PortFailure {
    /// The entry that reported an error or a stop, or that made no sense.
    pub cqe: Option<Cqe>,
    /// What firmware said was wrong.
    pub fault: Option<QpFault>,
    /// The request that the entry says has failed.
    pub wqe: Option<WqeCopy>,
    /// How many other requests were outstanding.
    pub unfinished: u32,
    /// The QP's handle.
    pub handle: u64,
    /// Its only CQ.
    pub cq: CqId,
    /// Its send queue, receive queue and CQ.
    pub queues: [Snapshot; 3],
}

impl fmt::Display for PortFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.fault, self.cqe.map(|cqe| cqe.parse())) {
            (Some(fault), _) => fault.fmt(f),
            (_, Some(Completion::Sent { status, .. })) if status != STATUS_OK => {
                write!(f, "a send ended with vendor status {status}")
            }
            (_, Some(Completion::Received(RecvCompletion { status, .. })))
                if status != STATUS_OK =>
            {
                write!(f, "a receive ended with vendor status {status}")
            }
            (_, Some(Completion::Terminal { .. })) => f.write_str("the card stopped the QP"),
            _ => f.write_str("the card wrote a completion that fits no request"),
        }
    }
}

/// A UD QP, or QP1. If it is dropped instead of closed, it lasts as long as its device.
#[derive(Debug)]
pub struct DatagramPort {
    qpn: Qpn,
    memory: Memory,
    ringer: DoorbellWriter,
    max_payload: usize,
    /// The latest datagram, with the room before it.
    latest: Vec<u8>,
    /// The entry at which the port stopped reading its CQ.
    failing_cqe: Option<Cqe>,
    fault: Option<QpFault>,
}

#[derive(Debug)]
struct Memory {
    completions: CompletionRing,
    sends: SendRing,
    /// Where the request that has each send buffer lies.
    send_wqes: Vec<Position>,
    receives: ReceiveRing,
    send_buffers: Buffers,
    receive_buffers: Buffers,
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

    fn index(&self, request: u32) -> usize {
        (request % self.count) as usize
    }

    fn offset(&self, request: u32) -> usize {
        self.index(request) * self.size
    }

    fn segment(&self, request: u32, len: usize) -> Sge {
        Sge::at(self.memory.iova() + self.offset(request) as u64, len as u32)
    }
}

impl Memory {
    fn new(device: &Device, depth: u32, max_payload: usize) -> Result<Self, Error> {
        let (dma, format) = (device.dma(), device.format());
        Ok(Self {
            // A stopped QP adds an entry for each of its queues.
            completions: CompletionRing::new(dma, 2 * (depth + 1))?,
            sends: SendRing::new(
                dma,
                format,
                SendShape {
                    depth,
                    inline: 0,
                    reliable: false,
                },
            )?,
            send_wqes: vec![Position::default(); depth.next_power_of_two() as usize],
            receives: ReceiveRing::new(dma, format.wqe_mode, depth)?,
            send_buffers: Buffers::new(device, depth, max_payload)?,
            // Room for any valid datagram: one that did not fit could stop the QP.
            receive_buffers: Buffers::new(
                device,
                depth,
                GRH_SIZE + usize::from(device.info().path_mtu),
            )?,
        })
    }

    fn release(self) {
        self.completions.release();
        self.sends.release();
        self.receives.release();
        self.send_buffers.memory.release();
        self.receive_buffers.memory.release();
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
        at_most(STEP, "the queue depth", depth, device.limits().queue_depth)?;
        at_most(
            STEP,
            "the size of a datagram",
            max_payload as u64,
            device.info().path_mtu.into(),
        )?;
        let mut memory = Memory::new(device, depth, max_payload)?;
        let page = device.shared_doorbell_page();
        let cq = match device.create_cq((&memory.completions).into(), page.index()) {
            Ok(cq) => cq,
            Err(error) => {
                if error.frees_memory() {
                    memory.release();
                }
                return Err(error);
            }
        };
        memory.completions.set_id(cq.0);
        let spec = QpSpec {
            kind,
            pd,
            doorbell_page: page.index(),
            handle: HANDLE,
            send_cq: cq,
            receive_cq: cq,
            send: (&memory.sends).into(),
            receive: Receive::Own((&memory.receives).into()),
            inline: 0,
        };
        let qpn = match device.create_qp(&spec) {
            Ok(qpn) => qpn,
            Err(error) => {
                if device.destroy_cq(cq).is_ok() && error.frees_memory() {
                    memory.release();
                }
                return Err(error);
            }
        };
        memory.sends.set_id(qpn.0);
        memory.receives.set_id(qpn.0);
        let mut port = Self {
            qpn,
            memory,
            ringer: page.ringer(),
            max_payload,
            latest: Vec::new(),
            failing_cqe: None,
            fault: None,
        };
        port.refill();
        Ok(port)
    }

    /// Its number.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// Takes note of an event, if it concerns this QP.
    pub fn handle_event(&mut self, event: &Event) {
        if let Event::QpFailed { qpn, fault } = *event
            && qpn == self.qpn
        {
            self.fault.get_or_insert(fault);
        }
    }

    /// Whether the QP has stopped, or its CQ made no sense. It must then be closed.
    pub fn has_failed(&self) -> bool {
        self.failing_cqe.is_some() || self.fault.is_some()
    }

    /// What is known of its failure, if it has failed.
    pub fn failure(&self) -> Option<PortFailure> {
        if !self.has_failed() {
            return None;
        }
        let Memory {
            completions,
            sends,
            send_wqes,
            receives,
            send_buffers,
            ..
        } = &self.memory;
        let oldest_send =
            (sends.outstanding() > 0).then(|| send_wqes[send_buffers.index(sends.oldest())]);
        let wqe = match self.failing_cqe.map(|cqe| cqe.parse()) {
            // Every send is signalled, so those before the failed one have been retired.
            Some(Completion::Sent { status, .. }) if status != STATUS_OK => {
                oldest_send.map(|wqe| sends.wqe(wqe))
            }
            Some(Completion::Received(receipt)) if receipt.status != STATUS_OK => {
                self.is_next(&receipt).then(|| receives.oldest_wqe())
            }
            _ => None,
        };
        Some(PortFailure {
            cqe: self.failing_cqe,
            fault: self.fault,
            wqe,
            unfinished: sends.outstanding() + receives.outstanding() - u32::from(wqe.is_some()),
            handle: HANDLE,
            cq: CqId(completions.id()),
            queues: [
                sends.snapshot(oldest_send),
                receives.snapshot(),
                completions.snapshot(),
            ],
        })
    }

    /// Sends a copy of `payload`, unless it is too long, there is no room, or the port has failed.
    ///
    /// Room comes back in [`receive`](Self::receive).
    pub fn send(&mut self, ah: AhId, qpn: u32, qkey: u32, payload: &[u8]) -> bool {
        if self.has_failed() || self.memory.sends.room() == 0 || payload.len() > self.max_payload {
            return false;
        }
        let Memory {
            sends,
            send_wqes,
            send_buffers,
            ..
        } = &mut self.memory;
        send_buffers
            .memory
            .copy_in(send_buffers.offset(sends.posted()), payload);
        let operation = Operation::Datagram(Destination {
            ah_id: ah.0,
            qpn,
            qkey,
        });
        let data = send_buffers.segment(sends.posted(), payload.len());
        let index = send_buffers.index(sends.posted());
        send_wqes[index] = sends.post(
            &Request {
                flags: SIGNAL,
                ..Request::new(operation)
            },
            data,
        );
        sends.ring(&mut self.ringer);
        true
    }

    /// The next datagram.
    pub fn receive(&mut self) -> Option<Datagram<'_>> {
        // Each entry frees a send or a receive, or fails the port, so this ends.
        while self.failing_cqe.is_none() {
            let entry = self.memory.completions.peek()?;
            self.memory.completions.advance(&mut self.ringer);
            match entry.parse() {
                Completion::Sent {
                    handle: HANDLE,
                    consumer,
                    status: STATUS_OK,
                } => match self.memory.sends.count_before(consumer) {
                    Some(count @ 1..) => self.memory.sends.retire(count),
                    _ => self.failing_cqe = Some(entry),
                },
                Completion::Received(receipt)
                    if self.is_next(&receipt) && self.is_sound(&receipt) =>
                {
                    let Memory {
                        receives,
                        receive_buffers,
                        ..
                    } = &mut self.memory;
                    self.latest.resize(receipt.length as usize, 0);
                    receive_buffers
                        .memory
                        .copy_out(receive_buffers.offset(receives.oldest()), &mut self.latest);
                    receives.retire();
                    self.refill();
                    return parse(&receipt, &self.latest);
                }
                // Any host can cause this. If it has stopped the QP, the next entry says so.
                Completion::Received(receipt)
                    if self.is_next(&receipt) && receipt.status == receive_status::LOCAL_LENGTH =>
                {
                    self.memory.receives.retire();
                    self.refill();
                }
                _ => self.failing_cqe = Some(entry),
            }
        }
        None
    }

    fn is_next(&self, receipt: &RecvCompletion) -> bool {
        receipt.handle == HANDLE && receipt.tag == self.memory.receives.next_tag()
    }

    fn is_sound(&self, receipt: &RecvCompletion) -> bool {
        let lengths = GRH_SIZE..=self.memory.receive_buffers.size;
        receipt.status == STATUS_OK && lengths.contains(&(receipt.length as usize))
    }

    fn refill(&mut self) {
        let Memory {
            receives,
            receive_buffers,
            ..
        } = &mut self.memory;
        while receives.room() > 0 {
            receives.post(receive_buffers.segment(receives.posted(), receive_buffers.size));
        }
        receives.ring(&mut self.ringer);
    }

    /// Destroys the QP and its CQ.
    pub fn close(self, device: &mut Device) -> Result<(), Error> {
        device.destroy_qp(self.qpn)?;
        device.destroy_cq(CqId(self.memory.completions.id()))?;
        self.memory.release();
        Ok(())
    }
}

/// `None` for what is not RoCEv2.
fn parse<'a>(receipt: &RecvCompletion, bytes: &'a [u8]) -> Option<Datagram<'a>> {
    fn addresses<const SIZE: usize, Address: From<[u8; SIZE]> + Into<IpAddr>>(
        bytes: &[u8],
    ) -> Option<[IpAddr; 2]> {
        Some(
            bytes
                .as_chunks::<SIZE>()
                .0
                .first_chunk()?
                .map(|octets| Address::from(octets).into()),
        )
    }
    let (header, payload) = bytes.split_at_checked(GRH_SIZE)?;
    let [source, destination] = match receipt.flags & receive_flags::IP_VERSION_MASK {
        receive_flags::IPV4 => addresses::<4, Ipv4Addr>(&header[IPV4_SOURCE_AT..])?,
        receive_flags::IPV6 => addresses::<16, Ipv6Addr>(&header[IPV6_SOURCE_AT..])?,
        _ => return None,
    };
    Some(Datagram {
        source,
        destination,
        source_qpn: receipt.source_qpn?,
        payload,
    })
}
