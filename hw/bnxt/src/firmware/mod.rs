//! The conversation with firmware: its two command channels, its health, and what it holds for us.

mod health;
mod hwrm;
mod rcfw;
mod recovery;
mod resources;

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use bnxt_dma::DmaSpace;
use bnxt_hsi::regs::{CONTROL_BAR, Chip, DOORBELL_BAR};
use bnxt_vfio::{Bar, PciFunction};

pub(crate) use resources::{CLOSING, Held};

use crate::command_log::{self, Entry, Message};
use crate::{Clock, CommandLog, Error, Failure};

const BUG_REMEDY: &str = "Update the card's firmware; if that does not help, report it with the \
                          file that `pmd-ctl doctor --probe` writes";
const RESOURCES_REMEDY: &str = "Ask for fewer or smaller objects, or free some of the card's \
                                resources, which its other functions share";

/// Owns the PCI function. Dropping it undoes, in order, everything that it was asked to hold.
pub(crate) struct Firmware {
    function: Box<dyn PciFunction>,
    /// Whether it is an SR-IOV virtual function.
    pub(crate) is_virtual: bool,
    pub(crate) dma: DmaSpace,
    pub(crate) control: Bar,
    pub(crate) doorbells: Bar,
    clock: Box<dyn Clock>,
    opened: Instant,
    command_log: CommandLog,
    /// What is being done, for errors.
    pub(crate) step: &'static str,
    health: health::Health,
    recovery: recovery::Recovery,
    hwrm: hwrm::Mailbox,
    rcfw: Option<rcfw::Channel>,
    resources: BTreeSet<Held>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    /// No command is sent any more, and the card cannot reach memory.
    Dead(Failure),
    /// No command is sent any more, but the card may still reach memory.
    Runaway(Failure),
    Closed,
}

/// How a wait for a reply ended, on a device that is still alive.
enum Outcome<Reply> {
    Answered(Reply),
    Refused {
        status: u16,
        reason: &'static str,
        remedy: &'static str,
    },
    TimedOut(Duration),
}

impl Firmware {
    /// Resets the function, so that nothing of an earlier owner lives on, and allows DMA.
    pub(crate) fn attach(
        mut function: Box<dyn PciFunction>,
        clock: Box<dyn Clock>,
        command_log: CommandLog,
    ) -> Result<Self, Error> {
        let step = "attaching to the PCI function";
        command_log.push(Duration::ZERO, Entry::Step(step));
        let pci = |reason| Error::Pci { step, reason };
        let dma = function.dma();
        let mut firmware = Self {
            control: function.bar(CONTROL_BAR).map_err(pci)?,
            doorbells: function.bar(DOORBELL_BAR).map_err(pci)?,
            hwrm: hwrm::Mailbox::new(&dma)?,
            opened: clock.now(),
            is_virtual: Chip::of_virtual_function(function.ids().device).is_some(),
            function,
            dma,
            clock,
            command_log,
            step,
            health: health::Health::default(),
            recovery: recovery::Recovery::default(),
            rcfw: None,
            resources: BTreeSet::new(),
            state: State::Running,
        };
        firmware.await_presence()?;
        firmware.reset_pci();
        firmware.pci(|function| function.set_bus_master(true))?;
        Ok(firmware)
    }

    /// Not every platform can reset a function; `FUNC_RESET` at the next open then has to do.
    fn reset_pci(&mut self) {
        if let Err(reason) = self.function.reset()
            && !self.is_unreachable()
        {
            self.note(format!("the PCI reset failed: {reason}"));
        }
    }

    pub(crate) fn name(&self) -> &str {
        self.function.name()
    }

    pub(crate) fn now(&self) -> Instant {
        self.clock.now()
    }

    pub(crate) fn relax(&mut self) {
        self.clock.relax();
    }

    /// Runs an operation on the PCI function, and names the step if it fails.
    pub(crate) fn pci<T>(
        &mut self,
        operation: impl FnOnce(&mut dyn PciFunction) -> io::Result<T>,
    ) -> Result<T, Error> {
        operation(self.function.as_mut()).map_err(|reason| Error::Pci {
            step: self.step,
            reason,
        })
    }

    fn record(&self, entry: Entry) {
        self.command_log
            .push(self.now().duration_since(self.opened), entry);
    }

    /// Names what the following commands are for, and returns that name.
    pub(crate) fn begin(&mut self, step: &'static str) -> &'static str {
        if self.step != step {
            self.step = step;
            self.record(Entry::Step(step));
        }
        step
    }

    /// Records something that is wrong but can be lived with.
    pub(crate) fn note(&self, note: String) {
        tracing::warn!(device = self.name(), "{note}");
        self.record(Entry::Note(note));
    }

    /// Lets firmware refuse a command that the driver can do without.
    pub(crate) fn optional<T>(&self, result: Result<T, Error>) -> Result<Option<T>, Error> {
        match result {
            Ok(reply) => Ok(Some(reply)),
            Err(Error::Refused {
                command, reason, ..
            }) => {
                self.note(format!("going on without {command}: {reason}"));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) fn unsupported(&self, problem: impl Into<String>, remedy: &'static str) -> Error {
        Error::Unsupported {
            step: self.step,
            problem: problem.into(),
            remedy,
        }
    }

    /// For a reply that cannot be right.
    pub(crate) fn implausible(&self, problem: impl Into<String>) -> Error {
        self.unsupported(problem, BUG_REMEDY)
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        match self.state {
            State::Dead(failure) | State::Runaway(failure) => Some(failure),
            State::Running | State::Closed => None,
        }
    }

    /// Gives the device up and cuts it off from memory, so that its buffers can be reclaimed.
    pub(crate) fn fail(&mut self, failure: Failure) {
        if self.state != State::Running {
            return;
        }
        self.record(Entry::Note(format!("giving the device up: {failure}")));
        // A card that reads as all ones has lost every context, and with it every address.
        let is_cut_off = self.is_unreachable()
            || self.function.set_bus_master(false).is_ok()
            || self.is_unreachable();
        self.state = match is_cut_off {
            true => State::Dead(failure),
            false => State::Runaway(failure),
        };
    }

    pub(crate) fn check_alive(&self) -> Result<(), Error> {
        let step = self.step;
        match self.state {
            State::Running | State::Closed => Ok(()),
            State::Dead(failure) => Err(Error::Failed { step, failure }),
            State::Runaway(failure) => Err(Error::Runaway { step, failure }),
        }
    }

    /// Makes a success of a failure to stop something, if the whole device has stopped.
    pub(crate) fn stopped(&self, result: Result<(), Error>) -> Result<(), Error> {
        match self.state {
            State::Dead(_) => Ok(()),
            _ => result,
        }
    }

    /// Looks until there is something to see, the time is up (`None`), or the device dies.
    pub(crate) fn wait<T>(
        &mut self,
        timeout: Duration,
        mut look: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let deadline = self.now() + timeout;
        loop {
            // The time first: a thread that was not scheduled for long still gets a last look.
            let late = self.now() >= deadline;
            if let Some(found) = look(self) {
                return Ok(Some(found));
            }
            self.check_status();
            self.check_health();
            self.check_alive()?;
            if late {
                return Ok(None);
            }
            self.relax();
        }
    }

    /// Records a command, and turns anything but an answer into an error.
    fn conclude<Reply>(
        &self,
        command: &'static str,
        request: Message,
        outcome: Result<Outcome<Reply>, Error>,
        to_message: impl FnOnce(&Reply) -> Message,
    ) -> Result<Reply, Error> {
        let step = self.step;
        let values = || command_log::values(request.as_ref());
        let result = outcome.and_then(|outcome| match outcome {
            Outcome::Answered(reply) => Ok(reply),
            Outcome::Refused {
                status,
                reason,
                remedy,
            } => Err(Error::Refused {
                step,
                command,
                values: values(),
                status,
                reason,
                remedy,
            }),
            Outcome::TimedOut(waited) => Err(Error::Timeout {
                step,
                command,
                values: values(),
                waited,
            }),
        });
        let outcome = result
            .as_ref()
            .map(to_message)
            .map_err(|error| match error {
                Error::Refused { status, reason, .. } => format!("{reason} (status {status:#x})"),
                Error::Timeout { waited, .. } => format!("no answer within {waited:?}"),
                other => other.to_string(),
            });
        self.record(Entry::Command {
            name: command,
            request,
            outcome,
        });
        result
    }
}
