//! A small, copying Ethernet path, for address resolution and firmware's events.
//!
//! RoCE packets also only reach a function that has a VNIC, a receive ring and a MAC filter.

mod setup;

use std::collections::VecDeque;

use bnxt_dma::DmaBuf;
use bnxt_hsi::cqe::{Notification, notification};
use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::hwrm::AsyncEvent;
use bnxt_hsi::l2::{
    MIN_TX_LENGTH, RxCompletion, RxCompletionExtension, RxDescriptor, TxCompletion, TxDescriptor,
    TxDescriptorExtension, kind,
};
use zerocopy::transmute;

pub(crate) use setup::Settings;

use crate::ring::{DESCRIPTORS, Ring};

/// Frames that can wait to be sent. Each takes two of the ring's descriptors.
const TX_BUFFERS: u32 = 64;
/// Frames that can wait to be received.
const RX_BUFFERS: u32 = 128;
// A full ring would look empty.
const _: () = assert!(2 * TX_BUFFERS < DESCRIPTORS && RX_BUFFERS < DESCRIPTORS);

pub(crate) struct Ethernet {
    nq: Ring,
    tx: Ring,
    tx_completions: Ring,
    rx: Ring,
    rx_completions: Ring,
    /// Whether the next frame is sure to notify, and the toggle of the latest notification.
    is_armed: bool,
    toggle: u8,
    tx_buffers: DmaBuf,
    rx_buffers: DmaBuf,
    buffer_size: usize,
    max_frame: usize,
    /// Frames ever posted, and ever completed.
    sent: u32,
    completed: u32,
    /// The receive buffers that the card has, in the order in which it fills them.
    posted: VecDeque<u32>,
    /// The latest frame received.
    frame: Vec<u8>,
    vnic: u32,
    multicast: DmaBuf,
    rss: DmaBuf,
    pub(crate) counters: DmaBuf,
    /// Frames that the card marked as bad, and completions that made no sense.
    pub(crate) errors: u64,
}

impl Ethernet {
    /// Whether there was room, and the frame is not too long.
    pub(crate) fn send(&mut self, frame: &[u8]) -> bool {
        self.reap_sends();
        if frame.len() > self.max_frame || self.sent.wrapping_sub(self.completed) == TX_BUFFERS {
            return false;
        }
        let offset = (self.sent % TX_BUFFERS) as usize * self.buffer_size;
        let length = frame.len().max(MIN_TX_LENGTH);
        self.tx_buffers.copy_in(offset, frame);
        self.tx_buffers
            .fill(offset + frame.len(), length - frame.len(), 0);
        self.sent = self.sent.wrapping_add(1);
        let flags = TxDescriptor::TYPE_LONG
            | TxDescriptor::PACKET_END
            | 2 << TxDescriptor::COUNT_SHIFT
            | TxDescriptor::length_hint(length);
        self.tx.push(&TxDescriptor {
            flags_type: flags.into(),
            length: (length as u16).into(),
            opaque: self.sent.into(),
            address: (self.tx_buffers.iova() + offset as u64).into(),
        });
        self.tx.push(&TxDescriptorExtension::default());
        self.tx.notify(Kind::Sq);
        true
    }

    fn reap_sends(&mut self) {
        for _ in 0..TX_BUFFERS {
            let Some(entry) = self.tx_completions.pop() else {
                return;
            };
            let completion: TxCompletion = transmute!(entry);
            let (flags, number) = (completion.flags_type.get(), completion.opaque.get());
            let outstanding = 1..=self.sent.wrapping_sub(self.completed);
            let expected = flags & kind::MASK == kind::TX
                && outstanding.contains(&number.wrapping_sub(self.completed));
            if expected {
                self.completed = number;
            }
            self.errors += u64::from(!expected || flags & TxCompletion::ERROR != 0);
            self.tx_completions.notify(Kind::Cq);
        }
    }

    pub(crate) fn receive(&mut self) -> Option<&[u8]> {
        for _ in 0..RX_BUFFERS {
            let completion: RxCompletion = transmute!(self.rx_completions.peek(0)?);
            let good = if let kind::RX | kind::RX_V3 = completion.flags_type.get() & kind::MASK {
                let extension = transmute!(self.rx_completions.peek(1)?);
                self.rx_completions.skip(2);
                self.take_frame(&completion, &extension)
            } else {
                self.rx_completions.skip(1);
                false
            };
            self.rx_completions.notify(Kind::Cq);
            self.is_armed = false;
            if good {
                return Some(&self.frame);
            }
            self.errors += 1;
        }
        None
    }

    /// Copies the frame out unless it is bad, and gives its buffer back to the card.
    fn take_frame(&mut self, completion: &RxCompletion, extension: &RxCompletionExtension) -> bool {
        const ERRORS: u16 =
            RxCompletionExtension::ERRORS_BUFFER_MASK | RxCompletionExtension::ERRORS_CRC;
        let buffer = completion.opaque.get();
        let Some(place) = self.posted.iter().position(|&posted| posted == buffer) else {
            return false;
        };
        self.posted.remove(place);
        let length = usize::from(completion.length.get());
        let good = extension.errors_valid.get() & ERRORS == 0
            && completion.aggregations_valid & RxCompletion::AGGREGATIONS_MASK == 0
            && length <= self.buffer_size;
        if good {
            self.frame.resize(length, 0);
            self.rx_buffers
                .copy_out(buffer as usize * self.buffer_size, &mut self.frame);
        }
        self.post_receive(buffer);
        self.rx.notify(Kind::Srq);
        good
    }

    fn post_receive(&mut self, buffer: u32) {
        self.posted.push_back(buffer);
        self.rx.push(&RxDescriptor {
            flags_type: (RxDescriptor::TYPE_PACKET | RxDescriptor::END_PADDING).into(),
            length: (self.buffer_size as u16).into(),
            opaque: buffer.into(),
            address: (self.rx_buffers.iova() + u64::from(buffer) * self.buffer_size as u64).into(),
        });
    }

    /// Has the next frame raise an interrupt. False if a frame or an event is there already.
    pub(crate) fn arm(&mut self) -> bool {
        if self.nq.peek(0).is_some() || self.rx_completions.peek(0).is_some() {
            return false;
        }
        // The doorbell has the consumer's index, so a frame that came just now notifies too.
        if !std::mem::replace(&mut self.is_armed, true) {
            (self.rx_completions).notify_with_toggle(Kind::CqArmAll, self.toggle);
        }
        true
    }

    /// Repeats the latest doorbell of each ring. The next [`arm`](Self::arm) rings too.
    pub(crate) fn ring_again(&mut self) {
        self.tx.notify(Kind::Sq);
        self.rx.notify(Kind::Srq);
        self.tx_completions.notify(Kind::Cq);
        self.rx_completions.notify(Kind::Cq);
        self.is_armed = false;
    }

    /// The next of firmware's events. The NQ's other entries are those of the armed receive ring.
    pub(crate) fn next_event(&mut self) -> Option<AsyncEvent> {
        self.nq.peek(0)?;
        let event = self.take_event_silently();
        self.nq.notify(Kind::NqArm);
        event
    }

    /// The same without a doorbell, for a card that must be left alone.
    pub(crate) fn take_event_silently(&mut self) -> Option<AsyncEvent> {
        for _ in 0..self.nq.entries() {
            let entry = self.nq.pop()?;
            let (event, notice): (AsyncEvent, Notification) =
                (transmute!(entry), transmute!(entry));
            if event.kind.get() & kind::MASK == kind::ASYNC_EVENT {
                return Some(event);
            }
            if notice.type_toggle & notification::KIND_MASK == notification::CQ {
                self.toggle = notice.type_toggle >> notification::TOGGLE_SHIFT;
                self.is_armed = false;
            }
        }
        None
    }
}
