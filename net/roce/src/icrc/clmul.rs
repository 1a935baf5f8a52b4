//! CRC-32 by carry-less multiplication, masking as it reads.
//!
//! General CRC crates want the masked headers copied first, and fall back to tables at the sizes
//! of most packets. Here a running 128-bit remainder is folded forward over each next block, then
//! reduced to 32 bits.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{MASK_SIZE, Mask};

const BLOCK: usize = 16;
/// The wide loop keeps this many two-block remainders, to hide the multiplier's latency.
const LANES: usize = 4;
const STRIDE: usize = LANES * 2 * BLOCK;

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

/// The multipliers of a block's two halves that move it `bytes` forward.
const fn distance(bytes: usize) -> [i64; 2] {
    [power(8 * bytes + 32), power(8 * bytes - 32)]
}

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
#[inline]
pub(super) fn masked_crc(crc: u32, bytes: &[u8], mask: &Mask) -> Option<u32> {
    // The first, partial block must hold all of the incoming CRC.
    let suits = bytes.len() >= BLOCK && bytes.len().is_multiple_of(size_of::<u32>());
    let is_able = is_x86_feature_detected!("pclmulqdq") && is_x86_feature_detected!("avx2");
    // SAFETY: the CPU has the features that the function enables.
    (suits && is_able).then(|| unsafe { compute(crc, bytes, mask) })
}

#[target_feature(enable = "pclmulqdq,avx2")]
fn compute(crc: u32, bytes: &[u8], mask: &Mask) -> u32 {
    let step = multipliers(const { distance(BLOCK) });
    let masked = |at: usize| _mm_or_si128(load(&bytes[at..]), load(&mask[at..]));
    // Leading zeros do not change a remainder, so the odd bytes go first and the end is aligned.
    let mut at = (bytes.len() - 1) % BLOCK + 1;
    let first = _mm_xor_si128(masked(0), _mm_cvtsi32_si128(!crc as i32));
    let mut remainder = _mm_shuffle_epi8(first, load(&ALIGN_RIGHT[at..]));
    while at < MASK_SIZE.min(bytes.len()) {
        remainder = fold(remainder, step, masked(at));
        at += BLOCK;
    }
    let mut rest = &bytes[at..];
    if rest.len() >= 2 * STRIDE {
        let strides;
        (strides, rest) = rest.as_chunks();
        let carried = fold(remainder, step, _mm_setzero_si128());
        remainder = if is_x86_feature_detected!("vpclmulqdq") {
            // SAFETY: the CPU has the one further feature.
            unsafe { fold_wide(carried, strides) }
        } else {
            fold_narrow(carried, strides)
        };
    }
    for block in rest.as_chunks::<BLOCK>().0 {
        remainder = fold(remainder, step, load(block));
    }
    !reduce(remainder)
}

/// Folds `strides`, with `carried` added to their first block, two blocks to a register.
#[target_feature(enable = "pclmulqdq,avx2,vpclmulqdq")]
fn fold_wide(carried: __m128i, strides: &[[u8; STRIDE]]) -> __m128i {
    let load_lanes = |stride: &[u8; STRIDE]| {
        // SAFETY: the sizes are equal, and any bytes make valid vectors.
        unsafe { stride.as_ptr().cast::<[__m256i; LANES]>().read_unaligned() }
    };
    let fold_pair = |pair, by: [i64; 2], next| {
        let by = _mm256_broadcastsi128_si256(multipliers(by));
        let low = _mm256_clmulepi64_epi128::<0x00>(pair, by);
        let high = _mm256_clmulepi64_epi128::<0x11>(pair, by);
        _mm256_xor_si256(_mm256_xor_si256(low, next), high)
    };
    let mut lanes = load_lanes(&strides[0]);
    lanes[0] = _mm256_xor_si256(lanes[0], _mm256_zextsi128_si256(carried));
    for stride in &strides[1..] {
        let next = load_lanes(stride);
        for lane in 0..LANES {
            lanes[lane] = fold_pair(lanes[lane], const { distance(STRIDE) }, next[lane]);
        }
    }
    let mut pair = lanes[0];
    for lane in &lanes[1..] {
        pair = fold_pair(pair, const { distance(2 * BLOCK) }, *lane);
    }
    let step = multipliers(const { distance(BLOCK) });
    fold(_mm256_castsi256_si128(pair), step, _mm256_extracti128_si256::<1>(pair))
}

/// As [`fold_wide`], with one block to a register.
#[target_feature(enable = "pclmulqdq,avx2")]
fn fold_narrow(carried: __m128i, strides: &[[u8; STRIDE]]) -> __m128i {
    let mut lanes = [carried; STRIDE / BLOCK];
    for (index, lane) in lanes.iter_mut().enumerate() {
        *lane = load(&strides[0][index * BLOCK..]);
    }
    lanes[0] = _mm_xor_si128(lanes[0], carried);
    for stride in &strides[1..] {
        for (index, lane) in lanes.iter_mut().enumerate() {
            *lane = fold(*lane, multipliers(const { distance(STRIDE) }), load(&stride[index * BLOCK..]));
        }
    }
    let mut remainder = lanes[0];
    for lane in &lanes[1..] {
        remainder = fold(remainder, multipliers(const { distance(BLOCK) }), *lane);
    }
    remainder
}

#[inline]
#[target_feature(enable = "pclmulqdq,avx2")]
fn fold(remainder: __m128i, by: __m128i, next: __m128i) -> __m128i {
    let low = _mm_clmulepi64_si128::<0x00>(remainder, by);
    let high = _mm_clmulepi64_si128::<0x11>(remainder, by);
    _mm_xor_si128(_mm_xor_si128(low, next), high)
}

/// From 128 bits to 96, to 64, and then by Barrett's method to 32.
#[inline]
#[target_feature(enable = "pclmulqdq,avx2")]
fn reduce(remainder: __m128i) -> u32 {
    let low_word = |value| _mm_and_si128(value, _mm_cvtsi32_si128(-1));
    let times = |value, by: i64| _mm_clmulepi64_si128::<0x00>(value, _mm_cvtsi64_si128(by));
    let wide = _mm_xor_si128(times(remainder, const { power(96) }), _mm_srli_si128::<8>(remainder));
    let narrow = _mm_xor_si128(times(low_word(wide), const { power(64) }), _mm_srli_si128::<4>(wide));
    let quotient = low_word(times(low_word(narrow), QUOTIENT));
    let multiple = times(quotient, i64::from(POLYNOMIAL) << 1 | 1);
    _mm_extract_epi32::<1>(_mm_xor_si128(narrow, multiple)) as u32
}

#[inline]
#[target_feature(enable = "avx2")]
fn multipliers([low, high]: [i64; 2]) -> __m128i {
    _mm_set_epi64x(high, low)
}

#[inline]
fn load(bytes: &[u8]) -> __m128i {
    // SAFETY: the slicing checks that a whole block is there, and any bytes make a valid vector.
    unsafe { bytes[..BLOCK].as_ptr().cast::<__m128i>().read_unaligned() }
}

#[test]
fn both_long_loops_agree() {
    if is_x86_feature_detected!("vpclmulqdq") && is_x86_feature_detected!("avx2") {
        let strides = [1, 2, 3].map(|seed| std::array::from_fn(|index| (index * index + seed) as u8));
        // SAFETY: the CPU has the features, as the first implies carry-less multiplication.
        let (wide, narrow) = unsafe {
            let carried = load(&ALIGN_RIGHT[BLOCK..]);
            (reduce(fold_wide(carried, &strides)), reduce(fold_narrow(carried, &strides)))
        };
        assert_eq!(wide, narrow);
    }
}
