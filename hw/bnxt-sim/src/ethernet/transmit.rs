//! Takes frames from the transmit rings.

use bnxt_hsi::l2::{
    MIN_TX_LENGTH, TxCompletion, TxDescriptor, TxDescriptorExtension as Extension, kind,
};
use zerocopy::transmute;

use super::steering::{Cast, destination_of};
use super::{Ethernet, LARGEST_HEADER, TPID_8021AD, TPID_8021Q, TxRing, insert_tag, offload};
use crate::host::{DmaFault, Host, Traffic};
use crate::wire::Transmitter;
use crate::{Counters, ViolationKind};

/// What a count of zero stands for.
const MAX_DESCRIPTORS: usize = 32;
/// The MAC pads a frame to this length, which leaves out the FCS.
const MIN_FRAME: usize = 60;

enum Problem {
    Dma,
    Format(String),
}

impl From<DmaFault> for Problem {
    fn from(_: DmaFault) -> Self {
        Self::Dma
    }
}

impl From<&str> for Problem {
    fn from(problem: &str) -> Self {
        Self::Format(problem.to_owned())
    }
}

impl TxRing {
    /// Reads the frame that starts with `first`, and consumes its descriptors.
    fn gather(
        &mut self,
        host: &mut Host,
        first: TxDescriptor,
    ) -> Result<(Vec<u8>, Extension), Problem> {
        let flags = first.flags_type.get();
        let count = match (flags & TxDescriptor::COUNT_MASK) >> TxDescriptor::COUNT_SHIFT {
            0 => MAX_DESCRIPTORS,
            count => count.into(),
        };
        if count > self.ring.pending() {
            return Err("has more descriptors than the doorbell announced".into());
        }
        let (extension, second_buffer) = match flags & TxDescriptor::TYPE_MASK {
            TxDescriptor::TYPE_SHORT => (Extension::default(), 1),
            TxDescriptor::TYPE_LONG if count > 1 => (self.ring.peek(&mut host.memory, 1)?, 2),
            _ => return Err("has an unknown type, or no room for its extension".into()),
        };
        let mut frame = Vec::new();
        let mut indices = (second_buffer..count).peekable();
        let mut descriptor = first;
        loop {
            let is_marked_last = descriptor.flags_type.get() & TxDescriptor::PACKET_END != 0;
            if is_marked_last != indices.peek().is_none() {
                return Err("does not mark exactly its last buffer as the end".into());
            }
            let start = frame.len();
            frame.resize(start + usize::from(descriptor.length.get()), 0);
            let address = descriptor.address.get();
            host.memory
                .read(address, &mut frame[start..], "an Ethernet transmit buffer")?;
            let Some(index) = indices.next() else { break };
            descriptor = self.ring.peek(&mut host.memory, index)?;
        }
        self.ring.consume(count);
        Ok((frame, extension))
    }

    /// The frames to put on the wire for the descriptors that start with `first`.
    fn frames(&mut self, host: &mut Host, first: TxDescriptor) -> Result<Vec<Vec<u8>>, Problem> {
        let (frame, extension) = self.gather(host, first)?;
        if frame.len() < MIN_TX_LENGTH {
            return Err(Problem::Format(format!(
                "is shorter than {MIN_TX_LENGTH} bytes"
            )));
        }
        let mut frames = offload::apply(frame, &extension)?;
        let hint = first.flags_type.get() & TxDescriptor::LENGTH_HINT_MASK;
        let meta = extension.cfa_meta.get();
        for frame in &mut frames {
            if hint < TxDescriptor::length_hint(frame.len()) {
                return Err("has too small a length hint".into());
            }
            if meta & Extension::META_KEY_MASK == Extension::META_VLAN {
                let is_8021q = meta & Extension::META_TPID_8021Q != 0;
                let tpid = if is_8021q { TPID_8021Q } else { TPID_8021AD };
                insert_tag(frame, tpid, meta as u16);
            }
            if let Some(id) = host.imposed_vlan {
                insert_tag(frame, TPID_8021Q, id);
            }
            frame.resize(frame.len().max(MIN_FRAME), 0);
        }
        Ok(frames)
    }
}

impl Ethernet {
    /// Sends what waits, and takes at most one more frame from each ring.
    #[inline]
    pub fn transmit(
        &mut self,
        host: &mut Host,
        wire: &mut Transmitter,
        counters: &mut Counters,
    ) -> bool {
        self.may_have_frames && self.transmit_some(host, wire, counters)
    }

    #[inline(never)]
    fn transmit_some(
        &mut self,
        host: &mut Host,
        wire: &mut Transmitter,
        counters: &mut Counters,
    ) -> bool {
        let mut worked = self.outgoing.is_empty() && self.fetch(host);
        while self.outgoing.front().is_some_and(|frame| wire.send(frame)) {
            self.outgoing.pop_front();
            counters.tx_ethernet += 1;
            worked = true;
        }
        self.may_have_frames = worked || !self.outgoing.is_empty();
        worked
    }

    fn fetch(&mut self, host: &mut Host) -> bool {
        let mut fetched = false;
        for tx in self
            .tx_rings
            .iter_mut()
            .filter(|tx| !tx.is_halted && tx.ring.pending() > 0)
        {
            fetched = true;
            let Ok(first) = tx.ring.peek::<TxDescriptor>(&mut host.memory, 0) else {
                tx.is_halted = true;
                continue;
            };
            let mut completion = TxCompletion {
                flags_type: kind::TX.into(),
                opaque: first.opaque,
                ..Default::default()
            };
            match tx.frames(host, first) {
                Ok(frames) => {
                    for frame in frames {
                        if frame.len() > usize::from(host.mtu) + LARGEST_HEADER {
                            host.count(tx.stat_context, Traffic::TxError, 0);
                            continue;
                        }
                        let traffic = Cast::of(destination_of(&frame)).sent();
                        host.count(tx.stat_context, traffic, frame.len());
                        self.outgoing.push_back(frame);
                    }
                }
                Err(problem) => {
                    tx.is_halted = true;
                    completion.flags_type |= TxCompletion::ERROR;
                    completion.errors_valid.set(report(host, first, problem));
                }
            }
            if (tx.is_halted || first.flags_type.get() & TxDescriptor::NO_COMPLETION == 0)
                && let Some(ring) = self.completion_rings.get_mut(tx.completion_ring.into())
            {
                ring.post(host, &[transmute!(completion)]);
            }
        }
        fetched
    }
}

/// Records a problem, and returns the completion's error bits for it.
fn report(host: &mut Host, first: TxDescriptor, problem: Problem) -> u16 {
    let Problem::Format(problem) = problem else {
        return TxCompletion::ERRORS_DMA;
    };
    host.violation(
        ViolationKind::Descriptor,
        format!("the frame at {first:x?} {problem}"),
    );
    TxCompletion::ERRORS_BAD_FORMAT
}
