//! Payloads that say which message they are, and show any damage.

use std::sync::LazyLock;

/// The bytes that hold the id.
pub const ID_LEN: usize = 8;
/// The id chooses among this many places in the noise.
const STARTS: u64 = 65_521;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 1 << 17];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

pub fn make(id: u64, len: usize) -> Vec<u8> {
    [
        &id.to_be_bytes(),
        &NOISE[(id % STARTS) as usize..][..len - ID_LEN],
    ]
    .concat()
}

pub fn id_of(payload: &[u8]) -> Option<u64> {
    payload.first_chunk().copied().map(u64::from_be_bytes)
}

/// Mostly small, with every order of magnitude up to `longest`.
pub fn random_len(random: &mut fastrand::Rng, longest: usize) -> usize {
    let limit = longest.min(16 << random.usize(..=12));
    random.usize(ID_LEN..=limit)
}
