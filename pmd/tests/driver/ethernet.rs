//! The Ethernet path and the link.

use std::time::Duration;

use bnxt_driver::{Config, Device, Event};
use bnxt_sim::Fault;

use crate::bench::{Bench, on_both_chips};

const LOCAL_ETHER_TYPE: [u8; 2] = [0x88, 0xb5];

fn frame(to: [u8; 6], from: &Device, tag: &[u8], len: usize, seed: usize) -> Vec<u8> {
    let mut frame = [&to[..], &from.info().mac, tag, &LOCAL_ETHER_TYPE].concat();
    frame.extend((frame.len()..len).map(|index| (index + seed) as u8));
    frame
}

fn carry(bench: &mut Bench, [a, b]: &mut [Device; 2], frame: &[u8]) -> Option<Vec<u8>> {
    assert!(a.send_frame(frame));
    bench.run_for(Duration::from_millis(1));
    b.receive_frame().map(Vec::from)
}

#[test]
fn frames_of_every_size_arrive_while_the_rings_wrap() {
    on_both_chips(|bench| {
        let mut devices = [0, 1].map(|card| {
            bench.open_with(
                card,
                Config {
                    mtu: 9000,
                    ..Config::default()
                },
            )
        });
        let to = devices[1].info().mac;
        for number in 0..1100 {
            let len = if number % 100 == 0 {
                9014
            } else {
                60 + number % 50
            };
            let frame = frame(to, &devices[0], &[], len, number);
            assert_eq!(carry(bench, &mut devices, &frame), Some(frame));
        }
        assert!(!devices[0].send_frame(&[0; 9019]));
        assert!(
            devices[1]
                .counters()
                .unwrap()
                .contains(&("ethernet_errors", 0))
        );
    });
}

#[test]
fn a_full_ring_refuses_frames_until_the_card_has_sent_some() {
    on_both_chips(|bench| {
        let [mut a, mut b] = [0, 1].map(|card| bench.open(card));
        let frame = frame(b.info().mac, &a, &[], 60, 0);
        let accepted = (0..1000).take_while(|_| a.send_frame(&frame)).count();
        assert_eq!(accepted, 64);
        bench.run_for(Duration::from_millis(1));
        assert_eq!(
            std::iter::from_fn(|| b.receive_frame().map(drop)).count(),
            accepted
        );
        assert!(a.send_frame(&frame));
    });
}

#[test]
fn tags_stay_in_frames_and_short_frames_are_padded_with_zeros() {
    on_both_chips(|bench| {
        let mut devices = [0, 1].map(|card| bench.open(card));
        let tagged = frame([0xff; 6], &devices[0], &[0x81, 0, 0, 100], 1518, 1);
        // Through every buffer, so that the short frame lands on an old one.
        for _ in 0..64 {
            assert_eq!(carry(bench, &mut devices, &tagged).as_ref(), Some(&tagged));
        }
        let mut short = tagged[..20].to_vec();
        let received = carry(bench, &mut devices, &short).unwrap();
        short.resize(received.len(), 0);
        assert_eq!(received, short);
    });
}

#[test]
fn multicast_is_received_only_when_asked_for() {
    on_both_chips(|bench| {
        let mut devices = [0, 1].map(|card| bench.open(card));
        let groups: Vec<_> = (0..40).map(|group| [0x33, 0x33, 0, 0, 0, group]).collect();
        let frame = frame(groups[1], &devices[0], &[], 60, 0);
        for (joined, arrives) in [(0, false), (1, false), (2, true), (40, true), (0, false)] {
            devices[1].set_multicast(&groups[..joined]).unwrap();
            assert_eq!(
                carry(bench, &mut devices, &frame).is_some(),
                arrives,
                "{joined} groups"
            );
        }
    });
}

#[test]
fn a_link_flap_is_two_events() {
    on_both_chips(|bench| {
        let mut device = bench.open(0);
        let up = device.link();
        bench.cards[0].inject(Fault::LinkFlap(Duration::from_millis(100)));
        assert!(matches!(bench.next_event(&mut device), Event::Link(link) if !link.up));
        assert_eq!(bench.next_event(&mut device), Event::Link(up));
    });
}
