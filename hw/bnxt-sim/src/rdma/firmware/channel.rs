//! The mailbox in BAR0, and the CMDQ that it points at.

use bnxt_hsi::rcfw::{CmdqInit, Frame, SLOT_SIZE, mailbox};
use zerocopy::IntoBytes;

use crate::host::{Host, PageList};
use crate::rdma::Engine;
use crate::violation::ViolationKind;

const WORD: usize = size_of::<u32>();
/// The word that completes the description of the CMDQ; the producer follows it.
const LAST_INIT_WORD: usize = mailbox::PRODUCER - WORD;

#[derive(Default)]
pub(in crate::rdma) struct Channel {
    mailbox: CmdqInit,
    /// `None` until the first trigger after the mailbox was filled.
    queue: Option<PageList>,
    /// In slots, running free.
    producer: u16,
    consumer: u16,
}

impl Engine {
    /// Takes a write to the mailbox.
    pub fn write_register(&mut self, host: &mut Host, offset: usize, value: u32) {
        let channel = &mut self.channel;
        let problem = match offset {
            mailbox::INIT..=mailbox::PRODUCER if offset.is_multiple_of(WORD) => {
                channel.mailbox.as_mut_bytes()[offset - mailbox::INIT..][..WORD]
                    .copy_from_slice(&value.to_le_bytes());
                if offset == LAST_INIT_WORD {
                    (channel.queue, channel.producer, channel.consumer) = (None, 0, 0);
                    self.shared.creq = channel.mailbox.creq_ring_id.get();
                }
                return;
            }
            mailbox::TRIGGER if value == mailbox::TRIGGER_VALUE => channel.trigger(host).err(),
            _ => Some(format!("{value:#x} is written to {offset:#x}")),
        };
        if let Some(problem) = problem {
            host.violation(
                ViolationKind::Register,
                format!("the RoCE mailbox: {problem}"),
            );
        }
    }
}

impl Channel {
    #[inline]
    pub fn has_commands(&self) -> bool {
        self.producer != self.consumer
    }

    fn trigger(&mut self, host: &Host) -> Result<(), String> {
        let (producer, slots) = (self.mailbox.producer.get(), self.mailbox.slots());
        if producer & mailbox::PRODUCER_FIRST != 0 {
            let (creq, level) = (self.mailbox.creq_ring_id.get(), self.mailbox.level());
            // The indices run free in 16 bits, which only a power of two divides.
            if !slots.is_power_of_two() || level != 0 || !host.is_nq(creq) {
                return Err(format!(
                    "a level {level} CMDQ of {slots} slots with CREQ {creq} is not usable"
                ));
            }
            let bytes = usize::from(slots) * SLOT_SIZE;
            self.queue = Some(PageList::contiguous(
                self.mailbox.cmdq_pbl.get(),
                bytes as u64,
            ));
            (self.producer, self.consumer) = (0, 0);
        }
        if self.queue.is_none() {
            return Err(format!("the first producer, {producer:#x}, lacks bit 31"));
        }
        let waiting = |producer: u16| producer.wrapping_sub(self.consumer);
        if producer & !mailbox::PRODUCER_FIRST > u16::MAX.into()
            || !(waiting(self.producer)..slots).contains(&waiting(producer as u16))
        {
            return Err(format!(
                "the producer goes from {:#x} to {producer:#x} with the consumer at {:#x}",
                self.producer, self.consumer
            ));
        }
        self.producer = producer as u16;
        Ok(())
    }

    /// The oldest command and its slots. One that cannot be framed empties the queue.
    pub(super) fn peek(&mut self, host: &mut Host) -> Option<(Frame, Vec<u8>)> {
        let waiting = usize::from(self.producer.wrapping_sub(self.consumer));
        if waiting == 0 {
            return None;
        }
        let frame = self
            .read(host, waiting.min(Frame::PEEK_LEN / SLOT_SIZE))
            .and_then(|start| Frame::peek(&start));
        let frame = frame.filter(|frame| (1..=waiting).contains(&frame.slots.into()));
        let command = frame.and_then(|frame| Some((frame, self.read(host, frame.slots.into())?)));
        if command.is_none() {
            let message = format!(
                "the {waiting} slots of the CMDQ from {:#x} on do not start with a whole command",
                self.consumer
            );
            host.violation(ViolationKind::Command, message);
            self.consumer = self.producer;
        }
        command
    }

    pub(super) fn consume(&mut self, slots: u8) {
        self.consumer = self.consumer.wrapping_add(slots.into());
    }

    fn read(&self, host: &mut Host, slots: usize) -> Option<Vec<u8>> {
        let (queue, depth) = (self.queue.as_ref()?, usize::from(self.mailbox.slots()));
        let mut bytes = vec![0; slots * SLOT_SIZE];
        for (ahead, slot) in bytes.chunks_exact_mut(SLOT_SIZE).enumerate() {
            let offset = (usize::from(self.consumer) + ahead) % depth * SLOT_SIZE;
            host.memory
                .read_paged(queue, offset as u64, slot, "the CMDQ")
                .ok()?;
        }
        Some(bytes)
    }
}
