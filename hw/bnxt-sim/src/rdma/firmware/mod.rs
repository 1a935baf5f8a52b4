//! The RoCE firmware: it takes commands from the CMDQ, and answers on the CREQ.

mod channel;
mod function;
mod memory;
mod modify;
mod paths;
mod qp;
mod queues;

use bnxt_hsi::rcfw::{
    self, Command, Frame, Header, Query, Reply, SLOT_SIZE, SideHeader, entry_kind, opcode, status,
};
use zerocopy::{IntoBytes, transmute};

pub(super) use channel::Channel;

use super::Engine;
use crate::host::{Admission, DmaFault, Host};
use crate::log;
use crate::violation::ViolationKind;

/// Why a command is not carried out.
struct Refusal {
    status: u8,
    /// What is wrong, if no correct driver would have sent it.
    violation: Option<(ViolationKind, String)>,
}

impl Refusal {
    const NOT_IMPLEMENTED: Self = Self::blameless(status::NOT_IMPLEMENTED);
    const FULL: Self = Self::blameless(status::RESOURCES);

    const fn blameless(status: u8) -> Self {
        Self {
            status,
            violation: None,
        }
    }

    fn invalid(problem: String) -> Self {
        Self {
            status: status::INVALID_PARAMETER,
            violation: Some((ViolationKind::Command, problem)),
        }
    }

    fn unknown(what: &str, id: impl Into<u32>) -> Self {
        Self::invalid(format!("there is no {what} {:#x}", id.into()))
    }

    fn out_of_order(problem: String) -> Self {
        Self {
            status: status::INVALID_COMMAND,
            violation: Some((ViolationKind::Order, problem)),
        }
    }

    fn unprivileged(problem: &str) -> Self {
        Self {
            status: status::INVALID_COMMAND,
            violation: Some((ViolationKind::Privilege, problem.to_owned())),
        }
    }

    fn in_use(problem: String) -> Self {
        Self {
            status: status::FAIL,
            violation: Some((ViolationKind::InUse, problem)),
        }
    }
}

impl From<DmaFault> for Refusal {
    /// The violation has been recorded already.
    fn from(_: DmaFault) -> Self {
        Self::blameless(status::HARDWARE_ERROR)
    }
}

/// The parts of the reply that depend on the command.
type Outcome = Result<Reply, Refusal>;

/// Refuses the command as invalid, with a formatted reason, unless a condition holds.
macro_rules! require {
    ($condition:expr, $($problem:tt)+) => {
        if !$condition {
            return Err($crate::rdma::firmware::Refusal::invalid(format!($($problem)+)));
        }
    };
}
use require;

fn done(xid: impl Into<u32>) -> Outcome {
    Ok(Reply {
        xid: xid.into().into(),
        ..Reply::default()
    })
}

impl Engine {
    /// Runs the commands that have been announced, and says whether there were any.
    pub(super) fn run_commands(&mut self, host: &mut Host) -> bool {
        let mut has_worked = false;
        while let Some((frame, slots)) = self.channel.peek(host) {
            let (name, fields) = match rcfw::decode(&slots) {
                Some((name, fields)) => (name.to_owned(), fields),
                None => (format!("{:#04x}", frame.header.opcode), Vec::new()),
            };
            let outcome = match host.admit_command(log::Channel::Rcfw, &name) {
                Admission::Wait => break,
                Admission::Fail => Err(Refusal::blameless(status::FAIL)),
                Admission::Run => self.execute(host, &frame, &slots),
            };
            self.channel.consume(frame.slots);
            let reply = outcome.unwrap_or_else(|refusal| {
                if let Some((kind, problem)) = refusal.violation {
                    host.violation(kind, format!("{name}: {problem}"));
                }
                Reply {
                    status: refusal.status,
                    ..Reply::default()
                }
            });
            host.log_command(log::Channel::Rcfw, &name, fields, reply.status.into());
            let Header {
                opcode: event,
                cookie,
                ..
            } = frame.header;
            host.notify(
                self.shared.creq,
                transmute!(Reply {
                    kind: entry_kind::QP_EVENT,
                    cookie,
                    event,
                    ..reply
                }),
            );
            has_worked = true;
        }
        has_worked
    }

    fn execute(&mut self, host: &mut Host, frame: &Frame, slots: &[u8]) -> Outcome {
        match frame.header.opcode {
            opcode::QUERY_VERSION => function::query_version(&parse(slots)?),
            opcode::QUERY_FUNC => answer(
                host,
                parse::<rcfw::QueryFunc>(slots)?,
                function::attributes(host)?,
            ),
            opcode::INITIALIZE_FW => self.initialize(host, &parse(slots)?),
            _ if !self.is_initialized => Err(Refusal::out_of_order(
                "it comes before INITIALIZE_FW".into(),
            )),
            opcode::DEINITIALIZE_FW => self.deinitialize(host, &parse(slots)?),
            opcode::MODIFY_ROCE_CC => self.modify_congestion_control(host, &parse(slots)?),
            opcode::QUERY_ROCE_CC => self.query_congestion_control(host, parse(slots)?),
            opcode::QUERY_ROCE_STATS => answer(
                host,
                parse::<rcfw::QueryRoceStats>(slots)?,
                self.shared.statistics.roce_stats(),
            ),
            opcode::QUERY_ROCE_STATS_EXT => self.query_extended_stats(host, parse(slots)?),
            opcode::ADD_GID => self.add_gid(host, &parse(slots)?),
            opcode::MODIFY_GID => self.modify_gid(host, &parse(slots)?),
            opcode::DELETE_GID => self.delete_gid(&parse(slots)?),
            opcode::CREATE_AH => self.create_ah(host, &parse(slots)?),
            opcode::DESTROY_AH => self.destroy_ah(&parse(slots)?),
            opcode::ALLOCATE_MRW => self.allocate_key(host, &parse(slots)?),
            opcode::DEALLOCATE_KEY => self.deallocate_key(&parse(slots)?),
            opcode::REGISTER_MR => self.register_mr(host, &parse(slots)?),
            opcode::DEREGISTER_MR => self.deregister_mr(&parse(slots)?),
            opcode::CREATE_CQ => self.create_cq(host, &parse(slots)?),
            opcode::RESIZE_CQ => self.resize_cq(host, &parse(slots)?),
            opcode::DESTROY_CQ => self.destroy_cq(&parse(slots)?),
            opcode::CREATE_SRQ => self.create_srq(host, &parse(slots)?),
            opcode::QUERY_SRQ => self.query_srq(host, parse(slots)?),
            opcode::DESTROY_SRQ => self.destroy_srq(&parse(slots)?),
            opcode::CREATE_QP => self.create_qp(host, &parse(slots)?),
            opcode::MODIFY_QP => self.modify_qp(host, &parse(slots)?),
            opcode::QUERY_QP => self.query_qp(host, parse(slots)?),
            opcode::DESTROY_QP => self.destroy_qp(&parse(slots)?),
            _ => Err(Refusal::NOT_IMPLEMENTED),
        }
    }
}

/// A newer driver's command may be longer than ours, but none is shorter.
fn parse<C: Command>(slots: &[u8]) -> Result<C, Refusal> {
    let too_short = |_| {
        Refusal::invalid(format!(
            "it has {} bytes, not {}",
            slots.len(),
            size_of::<C>()
        ))
    };
    C::read_from_prefix(slots)
        .map(|(command, _)| command)
        .map_err(too_short)
}

fn answer<Q: Query>(host: &mut Host, query: Q, answer: Q::Answer) -> Outcome {
    answer_after(host, query, answer, 0)
}

/// Writes as much of `answer` as the query's side buffer holds, with its header at `header_at`.
fn answer_after<Q: Query>(
    host: &mut Host,
    mut query: Q,
    mut answer: Q::Answer,
    header_at: usize,
) -> Outcome {
    let Header {
        opcode,
        cookie,
        resp_size,
        resp_addr,
        ..
    } = *query.header_mut();
    require!(resp_size != 0, "it has no side buffer");
    let bytes = answer.as_mut_bytes();
    let length = bytes.len().min(usize::from(resp_size) * SLOT_SIZE);
    let header = SideHeader {
        opcode,
        cookie,
        resp_size: length.div_ceil(SLOT_SIZE) as u8,
        ..SideHeader::default()
    };
    bytes[header_at..][..size_of::<SideHeader>()].copy_from_slice(header.as_bytes());
    host.memory
        .write(resp_addr.get(), &bytes[..length], "a command's side buffer")?;
    done(length as u32)
}
