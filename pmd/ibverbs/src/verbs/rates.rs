//! Conversions of `enum ibv_rate`.

use libc::c_int;

const NONE: c_int = -1;
/// `IBV_RATE_MAX`, which stands for any rate without a code.
const PORT_RATE: c_int = 0;
/// The code that [`RATES`] starts at.
const FIRST_CODE: c_int = 2;

/// By code: the signalling rate in Mb/s, and as a multiple of 2.5 Gb/s where verbs gives one.
#[rustfmt::skip]
const RATES: [(c_int, c_int); 23] = [
    (2_500, 1), (10_000, 4), (30_000, 12), (5_000, 2), (20_000, 8), (40_000, 16), (60_000, 24),
    (80_000, 32), (120_000, 48), (14_062, NONE), (56_250, NONE), (112_500, NONE), (168_750, NONE),
    (25_781, NONE), (103_125, NONE), (206_250, NONE), (309_375, NONE), (28_125, 11), (53_125, 20),
    (425_000, 160), (637_500, 240), (850_000, 320), (1_275_000, 480),
];

fn rate(code: c_int) -> (c_int, c_int) {
    let found = (FIRST_CODE..).zip(RATES).find(|&(known, _)| known == code);
    found.map_or((NONE, NONE), |(_, rate)| rate)
}

fn code_of(is_wanted: impl Fn((c_int, c_int)) -> bool) -> c_int {
    let found = (FIRST_CODE..).zip(RATES).find(|&(_, rate)| is_wanted(rate));
    found.map_or(PORT_RATE, |(code, _)| code)
}

pub(super) extern "C" fn ibv_rate_to_mbps(code: c_int) -> c_int {
    rate(code).0
}

pub(super) extern "C" fn ibv_rate_to_mult(code: c_int) -> c_int {
    rate(code).1
}

pub(super) extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    code_of(|rate| rate.0 == mbps)
}

pub(super) extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    code_of(|rate| rate.1 == multiple && multiple != NONE)
}
