//! A set-up fault and what mends it.

use std::{error, fmt, io};

/// Something about the host that stops, or would stop, a card from being used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// What is wrong, with the figures.
    pub cause: String,
    /// What to do about it: a sentence without its full stop.
    pub remedy: String,
    /// The shell command that does it, where one can.
    pub command: Option<String>,
}

impl Problem {
    /// A problem that no single command mends.
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            remedy: remedy.into(),
            command: None,
        }
    }

    /// Adds the command that carries out the remedy.
    #[must_use]
    pub fn by(mut self, command: impl Into<String>) -> Self {
        self.command = Some(command.into());
        self
    }

    /// A step that the kernel refused, for a reason that only its log would explain.
    pub(crate) fn refused(step: impl fmt::Display, reason: impl fmt::Display) -> Self {
        Self::new(format!("{step}: {reason}"), "See the kernel's log").by("sudo dmesg | tail")
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.cause, self.remedy)?;
        match &self.command {
            Some(command) => write!(f, ": `{command}`"),
            None => Ok(()),
        }
    }
}

impl error::Error for Problem {}

impl From<Problem> for io::Error {
    fn from(problem: Problem) -> Self {
        Self::other(problem)
    }
}
