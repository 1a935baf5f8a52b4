//! Frames that other vendors' cards sent.

use std::convert::Infallible;

use bnxt_roce::{Envelope, Malformed, Packet};
use bnxt_vectors::frames;

fn assert_round_trip(frame: &[u8]) {
    let packet = Packet::parse(frame).unwrap_or_else(|error| panic!("{error}: {frame:02x?}"));
    let envelope = Envelope::new(&packet.flow());
    let mut encoded = vec![0xee; envelope.frame_length(packet.header.opcode, packet.payload.len())];
    let fill = |room: &mut [u8]| {
        room.copy_from_slice(packet.payload);
        Ok::<_, Infallible>(())
    };
    envelope
        .write(&mut encoded, &packet.header, packet.payload.len(), fill)
        .unwrap();
    assert_eq!(encoded, frame);
}

#[test]
fn mellanox_frames_parse_and_encode_to_the_same_bytes() {
    for (name, count) in [("mlx-cm-send.pcap", 9), ("mlx-segmented-send.pcap", 45)] {
        let Some(frames) = frames(name) else { return };
        assert_eq!(frames.len(), count);
        frames.iter().for_each(|frame| assert_round_trip(frame));
    }
}

#[test]
fn a_cnp_and_uc_sends_round_trip_and_roce_v1_is_refused() {
    let Some(frames) = frames("scapy-vectors.pcap") else {
        return;
    };
    let [cnp, v1_first, v1_second, ipv4, ipv6] = &frames[..] else {
        panic!("{} frames", frames.len())
    };
    [cnp, ipv4, ipv6]
        .into_iter()
        .for_each(|frame| assert_round_trip(frame));
    for frame in [v1_first, v1_second] {
        assert_eq!(Packet::parse(frame).unwrap_err(), Malformed::NotRoce);
    }
}
