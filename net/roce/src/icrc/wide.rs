//! As [`clmul`](super::clmul), four blocks at a time, on CPUs with AVX-512.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::clmul::{BLOCK, WEIGHTS, reduce};
use super::{LONG, MASK_SIZE, Mask};

const CHUNK: usize = 4 * BLOCK;
const WORD: usize = size_of::<u32>();

/// A [`Mask`] after a chunk that ends with a word of ones. A CRC's initial value cancels the first
/// half of the masked route header, and that word is the second.
pub(super) struct WideMask([u8; 3 * CHUNK]);

impl WideMask {
    pub(super) const fn new(mask: &Mask) -> Self {
        let (mut bytes, mut at) = ([0; _], CHUNK - WORD);
        while at < CHUNK + MASK_SIZE {
            bytes[at] = if at < CHUNK { 0xff } else { mask[at - CHUNK] };
            at += 1;
        }
        Self(bytes)
    }
}

/// The ICRC of `packet | mask`. `None` if this CPU or length is not served.
#[inline(always)]
pub(super) fn icrc(packet: &[u8], mask: &WideMask) -> Option<u32> {
    let suits = packet.len() < LONG && packet.len().is_multiple_of(WORD);
    let is_able = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vpclmulqdq");
    // SAFETY: the CPU has the features that the function enables.
    (suits && is_able).then(|| unsafe { compute(packet, mask) })
}

#[target_feature(enable = "avx512f,vpclmulqdq")]
fn compute(packet: &[u8], WideMask(mask): &WideMask) -> u32 {
    // Leading zeros do not change a remainder, so the odd bytes go first and the end is aligned.
    let (odd, chunks) = packet.as_rchunks::<CHUNK>();
    let weights = WEIGHTS.as_chunks::<{ CHUNK / BLOCK }>().0;
    let (earlier, weights) = weights.split_at(weights.len() - chunks.len());
    let masks = mask[odd.len()..][..2 * CHUNK].as_chunks::<CHUNK>().0;

    let lead = CHUNK - odd.len();
    let present = (u32::from(u16::MAX) << (lead / WORD)) as u16;
    // SAFETY: only the words in `present` are read, and those lie within `odd`.
    let first =
        unsafe { _mm512_maskz_loadu_epi32(present, odd.as_ptr().wrapping_sub(lead).cast()) };
    let first = _mm512_or_si512(first, load(&masks[0]));
    let mut sum = weigh(first, &earlier[earlier.len() - 1]);
    let mut mask = load(&masks[1]);
    for (chunk, weight) in chunks.iter().zip(weights) {
        sum = _mm512_xor_si512(sum, weigh(_mm512_or_si512(load(chunk), mask), weight));
        mask = _mm512_setzero_si512();
    }
    let half = _mm256_xor_si256(
        _mm512_castsi512_si256(sum),
        _mm512_extracti64x4_epi64::<1>(sum),
    );
    !reduce(_mm_xor_si128(
        _mm256_castsi256_si128(half),
        _mm256_extracti128_si256::<1>(half),
    ))
}

#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn weigh(chunk: __m512i, weight: &[[i64; 2]; CHUNK / BLOCK]) -> __m512i {
    // SAFETY: the sizes are equal, and any bytes make a valid vector.
    let weight: __m512i = unsafe { std::mem::transmute(*weight) };
    _mm512_xor_si512(
        _mm512_clmulepi64_epi128::<0x00>(chunk, weight),
        _mm512_clmulepi64_epi128::<0x11>(chunk, weight),
    )
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load(bytes: &[u8; CHUNK]) -> __m512i {
    // SAFETY: as in `weigh`.
    unsafe { std::mem::transmute(*bytes) }
}
