//! Faults that a card brings on itself, again and again.

use std::str::FromStr;
use std::time::{Duration, Instant};

use crate::Fault;

/// A flap lasts half the period, up to this.
const LONGEST_FLAP: Duration = Duration::from_millis(500);

/// The values of the option `fault`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecurringFault {
    /// [`Fault::FirmwareReset`].
    Reset,
    /// [`Fault::FatalError`].
    Fatal,
    /// [`Fault::FirmwareHang`].
    Hang,
    /// [`Fault::LinkFlap`].
    Flap,
    /// One of the others each time, picked by the seed.
    Random,
}

impl FromStr for RecurringFault {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "reset" => Ok(Self::Reset),
            "fatal" => Ok(Self::Fatal),
            "hang" => Ok(Self::Hang),
            "flap" => Ok(Self::Flap),
            "random" => Ok(Self::Random),
            _ => Err("expected reset, fatal, hang, flap or random"),
        }
    }
}

pub(crate) struct Recurrence {
    fault: RecurringFault,
    period: Duration,
    due: Option<Instant>,
    random: fastrand::Rng,
}

impl Recurrence {
    pub fn new(fault: RecurringFault, period: Duration, seed: u64) -> Self {
        Self {
            fault,
            period,
            due: None,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// The fault, once the card has been in service for a whole period.
    pub fn poll(&mut self, is_in_service: bool, now: Instant) -> Option<Fault> {
        self.due = is_in_service.then(|| self.due.unwrap_or(now + self.period));
        self.due.take_if(|due| now >= *due)?;
        let flap = Fault::LinkFlap((self.period / 2).min(LONGEST_FLAP));
        match self.fault {
            RecurringFault::Reset => Some(Fault::FirmwareReset),
            RecurringFault::Fatal => Some(Fault::FatalError),
            RecurringFault::Hang => Some(Fault::FirmwareHang),
            RecurringFault::Flap => Some(flap),
            RecurringFault::Random => {
                let all = [
                    Fault::FirmwareReset,
                    Fault::FatalError,
                    Fault::FirmwareHang,
                    flap,
                ];
                self.random.choice(all)
            }
        }
    }
}
