//! The channel to the RoCE firmware: commands on the CMDQ, replies and errors on the CREQ.

use std::collections::VecDeque;

use bnxt_dma::{DmaBuf, PAGE_SIZE};
use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::rcfw::{
    CMDQ_SLOTS, COOKIE_MASK, CmdqInit, Command, CqErrorEvent, QpErrorEvent, Query, Reply,
    SLOT_SIZE, entry_kind, func_error, mailbox, requester_error, responder_error, status,
};
use zerocopy::{IntoBytes, transmute};

use super::{BUG_REMEDY, Firmware, Held, Outcome, RESOURCES_REMEDY};
use crate::ring::Ring;
use crate::{CqFault, CqId, Error, Event, Failure, QpFault, Qpn};

pub(super) struct Channel {
    cmdq: DmaBuf,
    creq: Ring,
    side_buffer: DmaBuf,
    /// Slots ever written.
    producer: u16,
    /// Commands ever sent.
    commands: u64,
    /// Errors that wait for `next_roce_event`; at most as many as the CREQ holds.
    events: VecDeque<Event>,
    function_errors: u64,
}

impl Channel {
    /// Returns the value for the producer register. One command at a time cannot fill the CMDQ.
    fn post(&mut self, command: &[u8]) -> u32 {
        for part in command.chunks(SLOT_SIZE) {
            let mut slot = [0; SLOT_SIZE];
            slot[..part.len()].copy_from_slice(part);
            self.cmdq
                .copy_in(usize::from(self.producer) % CMDQ_SLOTS * SLOT_SIZE, &slot);
            self.producer = self.producer.wrapping_add(1);
        }
        self.commands += 1;
        u32::from(self.producer)
            | if self.commands == 1 {
                mailbox::PRODUCER_FIRST
            } else {
                0
            }
    }
}

impl Firmware {
    /// Tells firmware where commands and replies go.
    pub(crate) fn start_roce_channel(&mut self, creq: Ring) -> Result<(), Error> {
        // One block, which firmware has only ever seen aligned to its size.
        let size = CMDQ_SLOTS * SLOT_SIZE;
        let cmdq = self
            .dma
            .alloc_aligned(size, size, "the RoCE command queue")?;
        let side_buffer = self.dma.alloc(PAGE_SIZE, "the RoCE firmware's answers")?;
        creq.notify(Kind::NqArm);
        self.write_words(
            mailbox::INIT,
            CmdqInit::contiguous(cmdq.iova(), CMDQ_SLOTS as u16, creq.id()).as_bytes(),
        );
        self.rcfw = Some(Channel {
            cmdq,
            creq,
            side_buffer,
            producer: 0,
            commands: 0,
            events: VecDeque::new(),
            function_errors: 0,
        });
        Ok(())
    }

    fn channel(&mut self) -> &mut Channel {
        self.rcfw
            .as_mut()
            .expect("bring-up starts the channel before its first command")
    }

    /// Sends a command, whose header but for its flags is filled in here, and waits for the reply.
    pub(crate) fn command<C: Command + Send + 'static>(
        &mut self,
        mut command: C,
    ) -> Result<Reply, Error> {
        self.check_alive()?;
        let outcome = self.run(&mut command);
        self.conclude(C::NAME, Box::new(command), outcome, |reply| {
            Box::new(*reply)
        })
    }

    /// As `command`, for one that is answered in the side buffer.
    pub(crate) fn query<Q>(&mut self, mut query: Q) -> Result<Q::Answer, Error>
    where
        Q: Query<Answer: Copy + Send> + Send + 'static,
    {
        self.check_alive()?;
        let slots = size_of::<Q::Answer>().div_ceil(SLOT_SIZE);
        let side_buffer = &self.channel().side_buffer;
        side_buffer.fill(0, slots * SLOT_SIZE, 0);
        query.header_mut().resp_size = slots as u8;
        query.header_mut().resp_addr = side_buffer.iova().into();
        let outcome = self.run(&mut query).map(|outcome| match outcome {
            Outcome::Answered(_) => {
                Outcome::Answered(self.channel().side_buffer.read::<Q::Answer>(0))
            }
            Outcome::Refused {
                status,
                reason,
                remedy,
            } => Outcome::Refused {
                status,
                reason,
                remedy,
            },
            Outcome::TimedOut(waited) => Outcome::TimedOut(waited),
        });
        self.conclude(Q::NAME, Box::new(query), outcome, |answer| {
            Box::new(*answer)
        })
    }

    fn run<C: Command>(&mut self, command: &mut C) -> Result<Outcome<Reply>, Error> {
        let cookie = self.channel().commands as u16 & COOKIE_MASK;
        let header = command.header_mut();
        (header.opcode, header.cmd_size, header.cookie) = (C::OPCODE, C::CMD_SIZE, cookie.into());
        let producer = self.channel().post(command.as_bytes());
        self.control.write32(mailbox::PRODUCER, producer);
        self.control
            .write32(mailbox::TRIGGER, mailbox::TRIGGER_VALUE);

        let timeout = self.hwrm.longest_timeout;
        let Some(reply) = self.wait(timeout, |firmware| firmware.drain_creq(Some(cookie)))? else {
            // What became of the command is unknown, and only a reset can settle it.
            self.fail(Failure::Stalled(C::NAME));
            if let Err(runaway @ Error::Runaway { .. }) = self.check_alive() {
                return Err(runaway);
            }
            return Ok(Outcome::TimedOut(timeout));
        };
        Ok(match reply.status {
            status::SUCCESS => Outcome::Answered(reply),
            code => Outcome::Refused {
                status: code.into(),
                reason: status::describe(code),
                remedy: if code == status::RESOURCES {
                    RESOURCES_REMEDY
                } else {
                    BUG_REMEDY
                },
            },
        })
    }

    /// Takes at most one lap of entries, and stops at the reply with the awaited cookie.
    fn drain_creq(&mut self, awaited: Option<u16>) -> Option<Reply> {
        let mut answer = None;
        let mut taken = 0;
        while answer.is_none()
            && taken < self.channel().creq.entries()
            && let Some(entry) = self.channel().creq.pop()
        {
            taken += 1;
            let reply: Reply = transmute!(entry);
            match (reply.kind & entry_kind::MASK, reply.event) {
                (entry_kind::QP_EVENT, QpErrorEvent::EVENT) => self.qp_error(&transmute!(entry)),
                (entry_kind::QP_EVENT, CqErrorEvent::EVENT) => self.cq_error(&transmute!(entry)),
                (entry_kind::QP_EVENT, _) if awaited == Some(reply.cookie.get()) => {
                    answer = Some(reply)
                }
                (entry_kind::FUNC_EVENT, code @ func_error::TX_WQE..=func_error::TIMER) => {
                    // The queues that it harms fail by themselves, and the others go on.
                    self.channel().function_errors += 1;
                    let error = func_error::describe(code);
                    self.note(format!("the RDMA engine reports an error: {error}"));
                }
                _ => self.note(format!("ignoring an unexpected CREQ entry: {entry:02x?}")),
            }
        }
        if taken > 0 && self.failure().is_none() {
            self.channel().creq.notify(Kind::NqArm);
        }
        answer
    }

    fn qp_error(&mut self, error: &QpErrorEvent) {
        let qpn = Qpn(error.xid.get());
        let event = match (error.requester_reason, error.responder_reason) {
            (requester_error::NONE, responder_error::NONE) => Event::LastWqeReached(qpn),
            (requester, responder) => Event::QpFailed {
                qpn,
                fault: QpFault {
                    requester,
                    responder,
                },
            },
        };
        self.queue_event(Held::Qp(qpn), event);
    }

    fn cq_error(&mut self, error: &CqErrorEvent) {
        let cq = CqId(error.xid.get());
        self.queue_event(
            Held::Cq(cq),
            Event::CqFailed {
                cq,
                fault: CqFault(error.reason),
            },
        );
    }

    fn queue_event(&mut self, subject: Held, event: Event) {
        if !self.holds(subject) {
            self.note(format!(
                "ignoring an event of an object that does not exist: {event:?}"
            ));
        } else if self.channel().events.len() >= self.channel().creq.entries() as usize {
            self.note(format!("too many events are waiting; dropping {event:?}"));
        } else {
            self.channel().events.push_back(event);
        }
    }

    /// Drops the events of a destroyed object, whose id may soon name another.
    pub(super) fn forget_events(&mut self, destroyed: Held) {
        if let Some(channel) = &mut self.rcfw {
            channel.events.retain(|event| match *event {
                Event::QpFailed { qpn, .. } | Event::LastWqeReached(qpn) => {
                    destroyed != Held::Qp(qpn)
                }
                Event::CqFailed { cq, .. } => destroyed != Held::Cq(cq),
                _ => true,
            });
        }
    }

    pub(crate) fn ring_creq_again(&mut self) {
        self.channel().creq.notify(Kind::NqArm);
    }

    /// How many errors of the RDMA engine belonged to no one queue.
    pub(crate) fn function_errors(&mut self) -> u64 {
        self.channel().function_errors
    }

    /// Whether [`next_roce_event`](Self::next_roce_event) has anything to look at.
    pub(crate) fn has_roce_events(&mut self) -> bool {
        let channel = self.channel();
        !channel.events.is_empty() || channel.creq.peek(0).is_some()
    }

    /// The errors that came before the latest reply, and have not been reported yet.
    pub(crate) fn roce_events(&mut self) -> impl Iterator<Item = &Event> {
        self.channel().events.iter()
    }

    /// The oldest error of a QP or a CQ that has not been reported yet.
    pub(crate) fn next_roce_event(&mut self) -> Option<Event> {
        if self.failure().is_none() {
            self.drain_creq(None);
        }
        self.channel().events.pop_front()
    }
}
