//! What messages hold, and the count of those that have arrived.

/// Message contents repeat after this many messages. It is prime, so no ring's size divides it.
const PERIOD: u64 = 65_521;
const SEED: u64 = 0x1b;

/// The contents of every message: a window on one run of noise, which moves with `--verify`.
pub(super) struct Pattern {
    noise: Vec<u8>,
    pub verifies: bool,
}

impl Pattern {
    pub(super) fn new(longest: usize, verifies: bool) -> Self {
        // A fixed generator, since the other end may be another release of this program.
        let step = |x: &u64| Some(x.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        let noise = std::iter::successors(Some(SEED), step).map(|x| x.to_be_bytes()[0]);
        Self {
            noise: noise.take(longest + PERIOD as usize).collect(),
            verifies,
        }
    }

    pub(super) fn whole(&self) -> &[u8] {
        &self.noise
    }

    /// Where in the whole message number `sequence` starts.
    #[inline]
    pub(super) fn offset(&self, sequence: u64) -> usize {
        if self.verifies {
            (sequence % PERIOD) as usize
        } else {
            0
        }
    }

    /// What that message holds.
    #[inline]
    pub(super) fn of(&self, sequence: u64, len: usize) -> &[u8] {
        &self.noise[self.offset(sequence)..][..len]
    }

    /// Whether `bytes` are the `len` bytes of that message, as far as is being checked.
    #[inline]
    pub(super) fn matches(&self, sequence: u64, len: usize, bytes: &[u8]) -> bool {
        bytes.len() == len && (!self.verifies || bytes == self.of(sequence, len))
    }
}

/// The messages that have arrived in this round.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Inbound {
    pub received: u64,
    pub corrupt: u64,
    /// One more than the highest sequence number so far.
    pub next: u64,
}

impl Inbound {
    #[inline]
    pub(super) fn accept(&mut self, sequence: u64, is_intact: bool) {
        self.received += 1;
        self.corrupt += u64::from(!is_intact);
        self.next = self.next.max(sequence + 1);
    }

    /// The sequence number nearest to the expected one that ends in these bits.
    #[inline]
    pub(super) fn widen(&self, low_bits: u32) -> u64 {
        let ahead = low_bits.wrapping_sub(self.next as u32).cast_signed();
        self.next.saturating_add_signed(ahead.into())
    }
}
