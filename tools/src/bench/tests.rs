//! What a run cannot show: the ICRC keeps corrupt messages from ever reaching `--verify`.

use hdrhistogram::Histogram;

use super::inbound::{Inbound, Pattern};
use super::link::{Traffic, port};
use super::{ipoib, plot};

#[test]
fn verify_notices_any_wrong_byte_a_short_packet_and_a_stale_one() {
    const BODY: usize = 100;
    let pattern = Pattern::new(BODY, true);
    let packet = |sequence: u32, contents| {
        let udp = [[0, 1], port::DATA.to_be_bytes(), [0; 2], [0; 2]].concat();
        [
            &[0; 20][..],
            &udp,
            &sequence.to_be_bytes(),
            pattern.of(contents, BODY),
        ]
        .concat()
    };
    let is_corrupt = |packet: &[u8]| {
        let mut traffic = Traffic {
            round: 1,
            size: ipoib::HEADER_LEN + BODY,
            ..Traffic::default()
        };
        assert!(ipoib::take_data(packet, &pattern, &mut traffic));
        traffic.inbound.corrupt == 1
    };
    let good = packet(7, 7);
    assert!(!is_corrupt(&good));
    assert!(is_corrupt(&packet(7, 6)));
    assert!(is_corrupt(&good[..good.len() - 1]));
    for index in ipoib::HEADER_LEN..good.len() {
        let mut damaged = good.clone();
        damaged[index] ^= 1;
        assert!(is_corrupt(&damaged), "byte {index}");
    }
}

#[test]
fn sequence_numbers_carry_on_past_32_bits() {
    let inbound = Inbound {
        next: (1 << 32) - 2,
        ..Inbound::default()
    };
    assert_eq!(inbound.widen(3), (1 << 32) + 3);
    assert_eq!(inbound.widen(u32::MAX - 9), (1 << 32) - 10);
}

#[test]
fn the_plot_counts_each_sample_once() {
    for samples in [vec![900], vec![5, 5, 6], (1..5000).map(|n| n * n).collect()] {
        let mut histogram = Histogram::new(3).unwrap();
        samples
            .iter()
            .for_each(|&sample| histogram.record(sample).unwrap());
        let count = |line: &str| {
            line.split_whitespace()
                .nth(1)
                .unwrap()
                .parse::<usize>()
                .unwrap()
        };
        assert_eq!(
            plot::render(&histogram)
                .lines()
                .skip(1)
                .map(count)
                .sum::<usize>(),
            samples.len()
        );
    }
}
