//! The settings of queue pairs, and what peers may do.

use std::ops::{BitOr, RangeInclusive};
use std::time::Duration;

use bnxt_driver::{QpKind, RemoteAccess};

use super::SharedQueue;
use crate::poller::{QpPlan, ReceivePlan};
use crate::{Error, Result};

/// The path MTUs of RoCE are the powers of two in this range.
const MTUS: RangeInclusive<u16> = 256..=4096;
const MAX_TIMER_CODE: u8 = 31;
const MAX_RETRIES: u8 = 7;
const KEEPALIVES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(24);

/// What a peer may do to memory. Combine rights with `|`.
///
/// An operation needs the right on both the [`Region`](super::Region) and the queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Access(u8);

impl Access {
    /// Nothing, which is the default.
    pub const NONE: Self = Self(0);
    /// RDMA read.
    pub const READ: Self = Self(1);
    /// RDMA write.
    pub const WRITE: Self = Self(2);
    /// Fetch-and-add and compare-and-swap.
    pub const ATOMIC: Self = Self(4);

    pub(super) fn for_driver(self) -> RemoteAccess {
        let has = |right: Self| self.0 & right.0 != 0;
        RemoteAccess {
            read: has(Self::READ),
            write: has(Self::WRITE),
            atomic: has(Self::ATOMIC),
        }
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The settings of a queue pair.
#[derive(Clone, Debug)]
#[must_use]
pub struct QpOptions {
    /// None for a reliable connection.
    qkey: Option<u32>,
    send_depth: u32,
    receives: ReceivePlan,
    inline: u32,
    sges: u32,
    access: Access,
    pub(super) mtu: u16,
    pub(super) read_depth: u8,
    pub(super) ack_timeout: u8,
    pub(super) retries: u8,
    pub(super) rnr_timer: u8,
    pub(super) rnr_retries: u8,
    pub(super) keepalive: Option<Duration>,
    pub(super) context: u64,
}

impl QpOptions {
    /// A reliable connection (RC): messages of any size, once and in order, and one-sided access.
    pub fn reliable() -> Self {
        Self {
            qkey: None,
            send_depth: 128,
            receives: ReceivePlan::Own(128),
            inline: 0,
            sges: 1,
            access: Access::NONE,
            mtu: *MTUS.end(),
            read_depth: 16,
            ack_timeout: 14,
            retries: MAX_RETRIES,
            rnr_timer: 12,
            rnr_retries: MAX_RETRIES,
            keepalive: None,
            context: 0,
        }
    }

    /// Unreliable datagrams (UD) of up to the path MTU, from any sender that knows `qkey`.
    pub fn datagram(qkey: u32) -> Self {
        Self {
            qkey: Some(qkey),
            ..Self::reliable()
        }
    }

    /// The most sends, reads, writes and atomics outstanding. The default is 128.
    pub fn send_depth(self, depth: u32) -> Self {
        Self {
            send_depth: depth,
            ..self
        }
    }

    /// Gives it a receive queue of its own for `depth` receives. The default is one for 128.
    pub fn receive_depth(self, depth: u32) -> Self {
        Self {
            receives: ReceivePlan::Own(depth),
            ..self
        }
    }

    /// Makes it take its receive buffers from `queue`.
    pub fn shared_receives(self, queue: SharedQueue) -> Self {
        Self {
            receives: ReceivePlan::Shared(queue.0),
            ..self
        }
    }

    /// The most bytes that go inline: up to 96 on P5 and 208 on P7. There is always room for 16.
    pub fn inline(self, bytes: u32) -> Self {
        Self {
            inline: bytes,
            ..self
        }
    }

    /// The most pieces in one send, or in one receive of its own queue: up to 6 on P5 and 13 on P7.
    /// The default is 1. A chip may take more than was asked for; do not rely on that.
    #[doc(alias = "max_send_sge", alias = "max_recv_sge")]
    pub fn sges(self, count: u32) -> Self {
        Self {
            sges: count,
            ..self
        }
    }

    /// What the peer may do through this connection. The default is nothing.
    pub fn remote_access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// Caps a connection's path MTU at 256, 512, 1024, 2048 or 4096 bytes. The default is the
    /// largest that fits the Ethernet MTU.
    pub fn mtu(self, bytes: u16) -> Self {
        Self { mtu: bytes, ..self }
    }

    /// The most reads and atomics in flight, each way. The default is 16.
    pub fn read_depth(self, depth: u8) -> Self {
        Self {
            read_depth: depth,
            ..self
        }
    }

    /// Resends after 4.096 µs times two to the power `code`, or never if it is 0. The default is
    /// 14: 67 ms.
    pub fn ack_timeout(self, code: u8) -> Self {
        Self {
            ack_timeout: code,
            ..self
        }
    }

    /// How often to resend before failing: at most 7, which is the default.
    pub fn retries(self, count: u8) -> Self {
        Self {
            retries: count,
            ..self
        }
    }

    /// The InfiniBand code of how long the peer waits when no receive is posted here. The default
    /// is 12: 0.64 ms.
    pub fn rnr_timer(self, code: u8) -> Self {
        Self {
            rnr_timer: code,
            ..self
        }
    }

    /// How often to resend while the peer has no receive posted. The default is 7: for ever.
    pub fn rnr_retries(self, count: u8) -> Self {
        Self {
            rnr_retries: count,
            ..self
        }
    }

    /// Closes the connection within `limit` of its peer's death or restart, even if nothing is being
    /// sent, with [`Status::RETRIES_EXCEEDED`](super::Status::RETRIES_EXCEEDED). The default is never.
    ///
    /// The limit is from 0.1 s to a day. It is for [`connect`](crate::Core::connect) and
    /// [`accept`](crate::Core::accept); the peer's application need not poll. Leave room for the
    /// peer's largest registration, which can hold up its answers.
    pub fn keepalive(self, limit: Duration) -> Self {
        Self {
            keepalive: Some(limit),
            ..self
        }
    }

    /// A value of the application's, such as an index into its table of clients, which every
    /// completion of the queue pair carries. The default is 0.
    #[doc(alias = "qp_context", alias = "user_data")]
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// The completions that its own queues can cause at once.
    pub(super) fn work_requests(&self) -> u32 {
        match self.receives {
            ReceivePlan::Own(depth) => self.send_depth.saturating_add(depth),
            ReceivePlan::Shared(_) => self.send_depth,
        }
    }

    pub(super) fn shares_receives(&self) -> bool {
        matches!(self.receives, ReceivePlan::Shared(_))
    }

    pub(super) fn is_reliable(&self) -> bool {
        self.qkey.is_none()
    }

    /// Checks what the device would not see before the connection is made.
    pub(super) fn plan(&self, max_read_depth: u8) -> Result<QpPlan> {
        check_mtu("creating a QP", self.mtu)?;
        for (setting, value, least, limit) in [
            ("read_depth", self.read_depth, 1, max_read_depth),
            ("ack_timeout", self.ack_timeout, 0, MAX_TIMER_CODE),
            ("rnr_timer", self.rnr_timer, 0, MAX_TIMER_CODE),
            ("retries", self.retries, 0, MAX_RETRIES),
            ("rnr_retries", self.rnr_retries, 0, MAX_RETRIES),
        ] {
            if !(least..=limit).contains(&value) {
                let message = format!(
                    "creating a QP: {setting} is {value}. Choose one from {least} to {limit}"
                );
                return Err(Error::in_setting(setting, message));
            }
        }
        if let Some(limit) = self.keepalive
            && !(KEEPALIVES.contains(&limit) && self.is_reliable())
        {
            let message = format!(
                "creating a QP: keepalive is {limit:?}. Choose from 0.1 s to a day, on a reliable QP"
            );
            return Err(Error::in_setting("keepalive", message));
        }
        Ok(QpPlan {
            kind: match self.qkey {
                Some(qkey) => QpKind::Datagram { qkey },
                None => QpKind::Connected {
                    access: self.access.for_driver(),
                },
            },
            send_depth: self.send_depth,
            inline: self.inline,
            sges: self.sges,
            receives: self.receives,
        })
    }
}

pub(super) fn check_mtu(step: &str, mtu: u16) -> Result<()> {
    if mtu.is_power_of_two() && MTUS.contains(&mtu) {
        return Ok(());
    }
    let message = format!("{step}: the path MTU is {mtu}. Choose 256, 512, 1024, 2048 or 4096");
    Err(Error::in_setting("mtu", message))
}
