//! Places in a ring, told apart from the lap before by the epoch.

use std::fmt;

use bnxt_hsi::doorbell::Doorbell;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Position {
    pub index: u32,
    pub epoch: bool,
}

impl Position {
    pub fn of(doorbell: Doorbell) -> Self {
        Self {
            index: doorbell.index(),
            epoch: doorbell.epoch(),
        }
    }

    /// Moves on by at most one lap of a ring of `size` entries.
    #[inline]
    pub fn advance(&mut self, count: u32, size: u32) {
        self.index += count;
        if self.index >= size {
            self.index -= size;
            self.epoch = !self.epoch;
        }
    }

    /// How far it is ahead of `earlier`, modulo two laps.
    #[inline]
    pub fn after(self, earlier: Self, size: u32) -> u32 {
        match (self.epoch == earlier.epoch, self.index >= earlier.index) {
            (true, true) => self.index - earlier.index,
            (true, false) => 2 * size + self.index - earlier.index,
            (false, _) => size + self.index - earlier.index,
        }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "index {} with epoch {}",
            self.index,
            u8::from(self.epoch)
        )
    }
}

/// The two ends of a ring that the host fills.
#[derive(Clone, Copy, Debug)]
pub(super) struct WorkRing {
    pub size: u32,
    pub producer: Position,
    /// The oldest entry that the card still needs.
    pub consumer: Position,
}

impl WorkRing {
    pub fn new(size: u32) -> Self {
        Self {
            size,
            producer: Position::default(),
            consumer: Position::default(),
        }
    }

    #[inline]
    pub fn pending(&self) -> u32 {
        self.producer.after(self.consumer, self.size)
    }

    /// Moves the producer forward. One entry stays free, since a completion's index has no epoch.
    #[inline]
    pub fn produce(&mut self, to: Position) -> Result<(), String> {
        if to.index >= self.size
            || !(self.pending()..self.size).contains(&to.after(self.consumer, self.size))
        {
            let Self {
                size,
                producer,
                consumer,
            } = self;
            return Err(format!(
                "{to} is stale or overfills a ring of {size} entries, whose producer is at \
                 {producer} and consumer at {consumer}"
            ));
        }
        self.producer = to;
        Ok(())
    }

    /// Empties the ring. As in Linux, a reset takes the index back to zero but keeps the epoch.
    pub fn reset(&mut self) {
        self.producer.index = 0;
        self.consumer = self.producer;
    }
}
