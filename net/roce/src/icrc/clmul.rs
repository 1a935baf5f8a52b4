//! CRC-32 by carry-less multiplication, masking as it reads.
//!
//! General CRC crates want the masked headers copied first, and fall back to tables at the sizes
//! of most packets. Here each block is multiplied by the power of x for its distance from the end, so
//! that none waits for another, and their sum is reduced to 32 bits.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{LONG, MASK_SIZE, Mask};

pub(super) const BLOCK: usize = 16;

/// The generator, bit-reflected as CRC-32 is, without its top term.
const POLYNOMIAL: u32 = 0xedb8_8320;
/// x^64 divided by the generator, reflected: the constant of Barrett's reduction.
const QUOTIENT: i64 = 0x1_f701_1641;

/// x^`exponent` modulo the generator, placed as a reflected carry-less product needs it.
const fn power(exponent: usize) -> i64 {
    let (mut remainder, mut done) = (1u32 << 31, 0);
    while done < exponent {
        remainder = remainder >> 1 ^ (POLYNOMIAL * (remainder & 1));
        done += 1;
    }
    (remainder as i64) << 1
}

/// What the two halves of each block are multiplied by. The last entry is for the last block.
pub(super) static WEIGHTS: [[i64; 2]; LONG / BLOCK] = {
    let (mut table, mut distance) = ([[0; 2]; _], 0);
    while distance < LONG / BLOCK {
        let bits = distance * BLOCK * u8::BITS as usize;
        table[LONG / BLOCK - 1 - distance] = [power(bits + 96), power(bits + 32)];
        distance += 1;
    }
    table
};

/// Read from offset `n`, this shuffle moves a block's first `n` bytes to its end, behind zeros.
static ALIGN_RIGHT: [u8; 2 * BLOCK] = {
    let (mut table, mut index) = ([0x80; 2 * BLOCK], 0);
    while index < BLOCK {
        table[BLOCK + index] = index as u8;
        index += 1;
    }
    table
};

/// Continues `crc` over `bytes | mask`. `None` if this CPU or length is not served.
#[inline(always)]
pub(super) fn masked_crc(crc: u32, bytes: &[u8], mask: &Mask) -> Option<u32> {
    // The first, partial block must hold all of the incoming CRC.
    let suits =
        (BLOCK..=LONG).contains(&bytes.len()) && bytes.len().is_multiple_of(size_of::<u32>());
    let is_able = is_x86_feature_detected!("pclmulqdq") && is_x86_feature_detected!("avx");
    // SAFETY: the CPU has the features that the function enables.
    (suits && is_able).then(|| unsafe { compute(crc, bytes, mask) })
}

#[target_feature(enable = "pclmulqdq,avx")]
fn compute(crc: u32, bytes: &[u8], mask: &Mask) -> u32 {
    // Leading zeros do not change a remainder, so the odd bytes go first and the end is aligned.
    let odd = (bytes.len() - 1) % BLOCK + 1;
    let first = _mm_xor_si128(
        _mm_or_si128(load(bytes), load(mask)),
        _mm_cvtsi32_si128(!crc as i32),
    );
    let first = _mm_shuffle_epi8(first, load(&ALIGN_RIGHT[odd..]));
    let blocks = bytes[odd..].as_chunks::<BLOCK>().0;
    let (earlier, weights) = WEIGHTS.split_at(WEIGHTS.len() - blocks.len());
    let mut sum = weigh(first, earlier[earlier.len() - 1]);
    let mut blocks = blocks.iter().zip(weights);
    let masks = mask[odd..][..MASK_SIZE].as_chunks::<BLOCK>().0;
    for (mask, (block, weight)) in masks.iter().zip(&mut blocks) {
        sum = _mm_xor_si128(sum, weigh(_mm_or_si128(load(block), load(mask)), *weight));
    }
    for (block, weight) in blocks {
        sum = _mm_xor_si128(sum, weigh(load(block), *weight));
    }
    !reduce(sum)
}

/// A block's share of the sum, in 96 bits.
#[inline]
#[target_feature(enable = "pclmulqdq,avx")]
fn weigh(block: __m128i, [low, high]: [i64; 2]) -> __m128i {
    let weight = _mm_set_epi64x(high, low);
    _mm_xor_si128(
        _mm_clmulepi64_si128::<0x00>(block, weight),
        _mm_clmulepi64_si128::<0x11>(block, weight),
    )
}

/// From 96 bits to 64, and then by Barrett's method to 32.
#[inline]
#[target_feature(enable = "pclmulqdq,avx")]
pub(super) fn reduce(wide: __m128i) -> u32 {
    let low_word = |value| _mm_and_si128(value, _mm_cvtsi32_si128(-1));
    let times = |value, by: i64| _mm_clmulepi64_si128::<0x00>(value, _mm_cvtsi64_si128(by));
    let narrow = _mm_xor_si128(
        times(low_word(wide), const { power(64) }),
        _mm_srli_si128::<4>(wide),
    );
    let quotient = low_word(times(low_word(narrow), QUOTIENT));
    let multiple = times(quotient, i64::from(POLYNOMIAL) << 1 | 1);
    _mm_extract_epi32::<1>(_mm_xor_si128(narrow, multiple)) as u32
}

#[inline]
fn load(bytes: &[u8]) -> __m128i {
    // SAFETY: the slicing checks that a whole block is there, and any bytes make a valid vector.
    unsafe { bytes[..BLOCK].as_ptr().cast::<__m128i>().read_unaligned() }
}
