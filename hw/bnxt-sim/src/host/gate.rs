//! Lets injected faults fail or hold up the commands of both channels.

use std::time::{Duration, Instant};

use crate::Channel;

/// Picks one future command, of either channel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Which {
    /// The one after this many others; 0 is the next.
    Nth(u32),
    /// The next of this name, as the command log spells it.
    Named(String),
}

impl From<&str> for Which {
    fn from(name: &str) -> Self {
        Self::Named(name.to_owned())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mishap {
    Fail,
    Delay(Duration),
    Hang,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Run,
    /// Answer with an error, and do nothing.
    Fail,
    /// Do not answer yet.
    Wait,
}

#[derive(Default)]
pub(crate) struct CommandGate {
    planned: Vec<(Which, Mishap)>,
    is_hung: bool,
    has_held_up_commands: bool,
    /// For each channel. They are served by different processors.
    closed_until: [Option<Instant>; 2],
}

impl CommandGate {
    pub fn plan(&mut self, which: Which, mishap: Mishap) {
        self.planned.push((which, mishap));
    }

    pub fn hang(&mut self) {
        self.is_hung = true;
        self.has_held_up_commands = true;
    }

    pub fn close_until(&mut self, time: Instant) {
        self.closed_until = self.closed_until.map(|until| until.max(Some(time)));
        self.has_held_up_commands = true;
    }

    /// Ends a hang or delay. Mishaps that have not happened yet stay planned.
    pub fn open(&mut self) {
        self.is_hung = false;
        self.closed_until = [None; _];
    }

    /// Whether a driver may have had reason to give up on a command.
    pub fn has_held_up_commands(&self) -> bool {
        self.has_held_up_commands
    }

    pub fn admit(&mut self, channel: Channel, name: &str, now: Instant) -> Admission {
        let closed_until = &mut self.closed_until[channel as usize];
        closed_until.take_if(|time| *time <= now);
        if self.is_hung || closed_until.is_some() {
            return Admission::Wait;
        }
        let due = self.planned.iter().position(|(which, _)| match which {
            Which::Nth(others) => *others == 0,
            Which::Named(wanted) => wanted == name,
        });
        let admission = match due.map(|index| self.planned.remove(index).1) {
            None => Admission::Run,
            Some(Mishap::Fail) => Admission::Fail,
            Some(Mishap::Delay(delay)) => {
                *closed_until = Some(now + delay);
                self.has_held_up_commands = true;
                return Admission::Wait;
            }
            Some(Mishap::Hang) => {
                self.hang();
                return Admission::Wait;
            }
        };
        for (which, _) in &mut self.planned {
            if let Which::Nth(others) = which {
                *others = others.saturating_sub(1);
            }
        }
        admission
    }
}
