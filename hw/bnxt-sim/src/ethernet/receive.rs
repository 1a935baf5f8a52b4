//! Places a received frame in the host's buffers.

use std::borrow::Cow;

use bnxt_hsi::l2::{
    AggregationCompletion, ENTRY_SIZE, RxCompletion, RxCompletionExtension, RxDescriptor, kind,
};
use bnxt_hsi::regs::Chip;
use zerocopy::transmute;

use super::steering::{Cast, destination_of};
use super::{ADDRESSES, Ethernet, RxRing, TPID_8021Q, VLAN_ID_MASK, VLAN_TAG, vlan_tag};
use crate::host::{Host, Traffic};
use crate::{Counters, ViolationKind};

const MAX_AGGREGATIONS: usize =
    (RxCompletion::AGGREGATIONS_MASK >> RxCompletion::AGGREGATIONS_SHIFT) as usize;

impl RxRing {
    /// Puts the start of `data` in the next buffer. Returns the buffer's opaque value, and how
    /// many bytes it took unless the descriptor is bad.
    fn fill(&mut self, host: &mut Host, data: &[u8]) -> (u32, Option<usize>) {
        let Ok(descriptor) = self.ring.peek::<RxDescriptor>(&mut host.memory, 0) else {
            return (0, None);
        };
        self.ring.consume(1);
        let opaque = descriptor.opaque.get();
        let expected = match self.extends {
            Some(_) => RxDescriptor::TYPE_AGGREGATION,
            None => RxDescriptor::TYPE_PACKET,
        };
        if descriptor.flags_type.get() & RxDescriptor::TYPE_MASK != expected
            || descriptor.length.get() < self.buffer_size
        {
            let size = self.buffer_size;
            let message = format!("{descriptor:x?} is not of type {expected} with {size} bytes");
            host.violation(ViolationKind::Descriptor, message);
            return (opaque, None);
        }
        let part = &data[..data.len().min(self.room())];
        let address = descriptor.address.get().wrapping_add(self.padding.into());
        let written = host
            .memory
            .write(address, part, "an Ethernet receive buffer");
        (opaque, written.ok().map(|()| part.len()))
    }

    fn room(&self) -> usize {
        usize::from(self.buffer_size - self.padding)
    }
}

impl Ethernet {
    pub fn receive(&mut self, host: &mut Host, frame: &[u8], counters: &mut Counters) {
        let vlan = vlan_tag(frame).map(|(_, tci)| tci & VLAN_ID_MASK);
        let Some((vnic, (rx_id, completion_id))) = self
            .vnic_for(frame)
            .filter(|_| host.imposed_vlan.is_none() || host.imposed_vlan == vlan)
            .and_then(|vnic| Some((vnic, vnic.rings?)))
        else {
            counters.rx_filtered += 1;
            return;
        };
        let Some(rx) = self.rx_rings.get(rx_id.into()) else {
            return;
        };
        let stat_context = rx.stat_context;
        if frame.len() > vnic.mru.into() {
            counters.rx_oversize += 1;
            return host.count(stat_context, Traffic::RxError, 0);
        }
        let tag = vlan_tag(frame).filter(|_| vnic.strips_vlan);
        let data: Cow<[u8]> = match tag {
            Some(_) => [&frame[..ADDRESSES], &frame[ADDRESSES + VLAN_TAG..]]
                .concat()
                .into(),
            None => frame.into(),
        };
        let may_split = vnic.splits_frames;
        let Some(entries) = self.place(host, rx_id, &data, tag, may_split) else {
            counters.rx_no_buffer += 1;
            return host.count(stat_context, Traffic::RxDiscard, 0);
        };
        counters.rx_ethernet += 1;
        host.count(
            stat_context,
            Cast::of(destination_of(frame)).received(),
            frame.len(),
        );
        if let Some(completions) = self.completion_rings.get_mut(completion_id.into()) {
            completions.post(host, &entries);
        }
    }

    /// Fills buffers and returns their completions, unless there are too few.
    fn place(
        &mut self,
        host: &mut Host,
        rx_id: u16,
        data: &[u8],
        tag: Option<(u16, u16)>,
        may_split: bool,
    ) -> Option<Vec<[u8; ENTRY_SIZE]>> {
        let rx = self
            .rx_rings
            .get(rx_id.into())
            .filter(|rx| rx.ring.pending() > 0)?;
        let (head, tail) = data.split_at(data.len().min(rx.room()));
        let mut entries = vec![[0; ENTRY_SIZE]; 2];
        let mut is_whole = tail.is_empty();
        let extension = self
            .rx_rings
            .iter_mut()
            .find(|ring| ring.extends == Some(rx_id));
        if let Some(extension) = extension.filter(|_| may_split && !is_whole) {
            let parts = tail.chunks(extension.room());
            if parts.len() > extension.ring.pending().min(MAX_AGGREGATIONS) {
                return None;
            }
            is_whole = true;
            for part in parts {
                let (opaque, taken) = extension.fill(host, part);
                is_whole &= taken.is_some();
                entries.push(transmute!(AggregationCompletion {
                    flags_type: kind::RX_AGGREGATION.into(),
                    length: (part.len() as u16).into(),
                    opaque: opaque.into(),
                    ..AggregationCompletion::default()
                }));
            }
        }
        let (opaque, taken) = self.rx_rings.get_mut(rx_id.into())?.fill(host, head);
        let (mut first, mut second) = completion(host.chip, tag);
        first.length.set(head.len() as u16);
        first.opaque.set(opaque);
        if entries.len() > 2 {
            first.flags_type |= RxCompletion::PLACEMENT_JUMBO;
            first.aggregations_valid =
                ((entries.len() - 2) as u8) << RxCompletion::AGGREGATIONS_SHIFT;
        }
        if !is_whole || taken.is_none() {
            first.flags_type |= RxCompletion::ERROR;
            second
                .errors_valid
                .set(RxCompletionExtension::ERRORS_DID_NOT_FIT);
        }
        (entries[0], entries[1]) = (transmute!(first), transmute!(second));
        Some(entries)
    }
}

/// A completion in the chip's format, with the tag that was stripped.
fn completion(chip: Chip, tag: Option<(u16, u16)>) -> (RxCompletion, RxCompletionExtension) {
    let (mut first, mut second) = (RxCompletion::default(), RxCompletionExtension::default());
    first.flags_type.set(if chip == Chip::P7 {
        kind::RX_V3
    } else {
        kind::RX
    });
    match (chip, tag) {
        (_, None) => {}
        (Chip::P5, Some((tpid, tci))) => {
            second.flags2.set(RxCompletionExtension::FLAGS2_VLAN);
            second
                .metadata
                .set(u32::from(tpid) << u16::BITS | u32::from(tci));
        }
        (Chip::P7, Some((tpid, tci))) => {
            let selector = if tpid == TPID_8021Q {
                RxCompletion::V3_TPID_8021Q
            } else {
                0
            };
            first.metadata1 = RxCompletion::V3_VLAN | selector;
            second.cfa_code.set(tci);
        }
    }
    (first, second)
}
