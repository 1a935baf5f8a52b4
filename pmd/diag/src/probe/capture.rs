//! A ring of captured packets, with one writer and one reader. A packet that does not fit is
//! counted and left out.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use serde::{Deserialize, Serialize};

use super::{add, wall_clock};

/// Bytes in an IPoIB link address.
pub(crate) const LINK_ADDRESS_LEN: usize = 20;
/// The EtherType and two zeros.
const IPOIB_HEADER_LEN: usize = 4;
const PREFIX_LEN: usize = LINK_ADDRESS_LEN + IPOIB_HEADER_LEN;
const WORD: usize = size_of::<u64>();
/// The time and the two lengths, then the prefix.
const HEADER_WORDS: usize = 2 + PREFIX_LEN / WORD;
const RING_WORDS: usize = (4 << 20) / WORD;

/// One packet, as it left or reached the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CapturedPacket {
    /// When it was seen, in nanoseconds since 1970.
    pub time_ns: u64,
    /// How many bytes were cut from its end.
    pub cut: u32,
    /// The 20-byte destination, the 4-byte IPoIB header and the payload.
    #[serde(with = "hex")]
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct CaptureRing {
    /// Allocated by the reader when it first needs it.
    words: OnceLock<Box<[AtomicU64]>>,
    snap_len: AtomicUsize,
    written: AtomicUsize,
    consumed: AtomicUsize,
    missed: AtomicU64,
}

impl CaptureRing {
    pub(super) fn push(&self, destination: &[u8; LINK_ADDRESS_LEN], ether_type: u16, data: &[u8]) {
        let Some(words) = self.words.get() else {
            return;
        };
        let kept = &data[..data.len().min(self.snap_len.load(Relaxed))];
        let mut position = self.written.load(Relaxed);
        let used = position - self.consumed.load(Acquire);
        if used + HEADER_WORDS + kept.len().div_ceil(WORD) > RING_WORDS {
            return add(&self.missed, 1);
        }
        let mut prefix = [0; PREFIX_LEN];
        prefix[..LINK_ADDRESS_LEN].copy_from_slice(destination);
        prefix[LINK_ADDRESS_LEN..][..2].copy_from_slice(&ether_type.to_be_bytes());
        let lengths = ((data.len() - kept.len()) as u64) << u32::BITS | kept.len() as u64;
        let bytes = prefix.chunks(WORD).chain(kept.chunks(WORD)).map(|chunk| {
            let mut word = [0; WORD];
            word[..chunk.len()].copy_from_slice(chunk);
            u64::from_ne_bytes(word)
        });
        for word in [wall_clock(), lengths].into_iter().chain(bytes) {
            words[position % RING_WORDS].store(word, Relaxed);
            position += 1;
        }
        self.written.store(position, Release);
    }

    /// Empties the ring for a new capture that keeps `snap_len` bytes of each payload.
    pub(crate) fn prepare(&self, snap_len: usize) {
        self.words
            .get_or_init(|| (0..RING_WORDS).map(|_| AtomicU64::new(0)).collect());
        self.snap_len.store(snap_len, Relaxed);
        self.consumed.store(self.written.load(Acquire), Release);
    }

    /// Takes the oldest packet.
    pub(crate) fn pop(&self) -> Option<CapturedPacket> {
        let words = self.words.get()?;
        let start = self.consumed.load(Relaxed);
        if start == self.written.load(Acquire) {
            return None;
        }
        let word = |position: usize| words[position % RING_WORDS].load(Relaxed);
        let (time_ns, lengths) = (word(start), word(start + 1));
        let kept = lengths as u32 as usize;
        let end = start + HEADER_WORDS + kept.div_ceil(WORD);
        let bytes = (start + 2..end).flat_map(|position| word(position).to_ne_bytes());
        let bytes = bytes.take(PREFIX_LEN + kept).collect();
        self.consumed.store(end, Release);
        Some(CapturedPacket {
            time_ns,
            cut: (lengths >> u32::BITS) as u32,
            bytes,
        })
    }

    /// Packets left out so far because the ring was full.
    pub(crate) fn missed(&self) -> u64 {
        self.missed.load(Relaxed)
    }
}
