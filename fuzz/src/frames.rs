//! RoCE frames: alone in the parser, and between two hosts.

use std::convert::Infallible;
use std::net::Ipv6Addr;

use bnxt_roce::{Envelope, Flow, Header, Network, Opcode, Packet, Psn};
use bnxt_sim::wire::Verdict;

use crate::hosts;
use crate::input::Input;
use crate::tamper::Tamper;

fn encode(flow: &Flow, header: &Header, payload: &[u8]) -> Vec<u8> {
    let envelope = Envelope::new(flow);
    let mut frame = vec![0; envelope.frame_length(header.opcode, payload.len())];
    let fill = |room: &mut [u8]| {
        room.copy_from_slice(payload);
        Ok::<_, Infallible>(())
    };
    let Ok(()) = envelope.write(&mut frame, header, payload.len(), fill);
    frame
}

/// What parses can be built again, and then parses to the same.
pub fn parse(frame: &[u8]) {
    let Ok(packet) = Packet::parse(frame) else {
        return;
    };
    let again = encode(&packet.flow(), &packet.header, packet.payload);
    let again = Packet::parse(&again).expect("what is built parses");
    assert_eq!(again.flow(), packet.flow());
    assert_eq!(again.payload, packet.payload);
    assert_eq!(again.header.psn, packet.header.psn);
}

/// Every opcode of RC and UD, in both families.
pub fn seeds() -> Vec<Vec<u8>> {
    let ipv4 = Network::V4 {
        source: [192, 0, 2, 1].into(),
        destination: [192, 0, 2, 2].into(),
        identification: 0,
        dont_fragment: true,
    };
    let ipv6 = Network::V6 {
        source: Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1),
        destination: Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2),
        flow_label: 0,
    };
    let mut seeds = Vec::new();
    for (network, vlan) in [(ipv4, None), (ipv6, Some(5))] {
        let flow = Flow {
            destination_mac: [2, 0, 0, 0, 0, 2],
            source_mac: [2, 0, 0, 0, 0, 1],
            vlan,
            network,
            traffic_class: 0,
            hop_limit: 64,
            source_port: 0xc000,
            udp_checksum: 0,
        };
        let header = |opcode| Header::new(Opcode(opcode), 2, Psn::new(0));
        let opcodes = (0..0x18).chain(0x64..0x66);
        seeds.extend(opcodes.map(|opcode| encode(&flow, &header(opcode), b"data")));
    }
    seeds
}

/// Changes a frame's transport headers or payload, and gives it the ICRC that goes with that.
fn forge(frame: &mut Vec<u8>, tamper: &Tamper) {
    const HEADERS_LEN: usize = 32;
    let Ok(packet) = Packet::parse(frame) else {
        return tamper.apply(frame);
    };
    let mut header = packet.header;
    let mut fields = [
        &[header.opcode.0, header.syndrome][..],
        &(packet.payload.len() as u16).to_le_bytes(),
        &header.dest_qpn.to_le_bytes(),
        &header.psn.get().to_le_bytes(),
        &header.remote.key.to_le_bytes(),
        &header.remote.length.to_le_bytes(),
        &header.source_qpn.to_le_bytes(),
        &header.remote.address.to_le_bytes(),
        packet.payload,
    ]
    .concat();
    tamper.apply(&mut fields);

    let mut input = Input(&fields);
    (header.opcode.0, header.syndrome) = input.array().into();
    let len = usize::from(u16::from_le_bytes(input.array())) % 8192;
    let mut word = || u32::from_le_bytes(input.array());
    header.dest_qpn = word() & 0xff_ffff;
    header.psn = Psn::new(word());
    (header.remote.key, header.remote.length) = (word(), word());
    header.source_qpn = word() & 0xff_ffff;
    header.remote.address = u64::from_le_bytes(input.array());
    let mut payload = fields.split_off(HEADERS_LEN);
    payload.resize(len, 0);
    *frame = encode(&packet.flow(), &header, &payload);
}

/// All that two hosts say to each other. No frame may make a driver break its card's rules.
pub fn between_hosts(bytes: &[u8]) {
    let mut input = Input(bytes);
    let mut net = hosts::start(&mut input);
    let tamper = Tamper::read(input);
    for host in 0..2 {
        let tamper = tamper.clone();
        net[host].card.set_tap(Some(Box::new(move |frame| {
            forge(frame, &tamper);
            Verdict::Pass
        })));
    }
    hosts::exercise(&mut net, |_| ());
    tamper.assert_used();
    (0..2).for_each(|host| net.kill(host));
}
