//! Cutting is compared with tun-rs's, and merging must undo it.

use tun_rs::{VirtioNetHdr, checksum, gso_split};

use super::merge::Run;
use super::offload::*;
use super::segments::Segments;

const UDP: u8 = 17;
const TCP_LEN: usize = tcp::LEN + 12;

/// What the kernel gives for `data` bytes in segments of `size`.
fn from_kernel(gso_type: u8, is_v6: bool, data: usize, size: u16) -> (Header, Vec<u8>) {
    let (protocol, transport_len, csum_offset) = match gso_type {
        GSO_UDP_L4 => (UDP, udp::LEN, udp::CHECKSUM_AT),
        _ => (tcp::PROTOCOL, TCP_LEN, tcp::CHECKSUM_AT),
    };
    let ip_len = if is_v6 { ipv6::LEN } else { ipv4::LEN };
    let mut whole = vec![0; ip_len + transport_len + data];
    fastrand::Rng::with_seed(data as u64).fill(&mut whole);
    let (ip, transport) = whole.split_at_mut(ip_len);
    let addresses = if is_v6 {
        (ip[0], ip[ipv6::PROTOCOL_AT]) = (0x60, protocol);
        ipv6::ADDRESSES_AT
    } else {
        (ip[0], ip[ipv4::PROTOCOL_AT]) = (ipv4::PLAIN, protocol);
        set_word(ip, ipv4::ID_AT, u16::MAX - 1);
        set_word(ip, ipv4::FRAGMENT_AT, ipv4::DONT_FRAGMENT);
        ipv4::ADDRESSES_AT
    };
    set_ip_length(ip, ip_len + transport.len());
    if protocol == tcp::PROTOCOL {
        set_word(transport, tcp::SEQUENCE_AT, u16::MAX);
        transport[tcp::OFFSET_AT] = (TCP_LEN as u8 / 4) << 4;
        transport[tcp::FLAGS_AT] = tcp::ACK | tcp::PSH;
    }
    let pseudo = u64::from(protocol) + transport.len() as u64;
    set_word(transport, csum_offset, checksum(&ip[addresses..], pseudo));
    let header = Header {
        flags: NEEDS_CSUM,
        gso_type,
        hdr_len: (ip_len + transport_len) as u16,
        gso_size: size,
        csum_start: ip_len as u16,
        csum_offset: csum_offset as u16,
    };
    (header, whole)
}

fn cut(header: Header, whole: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut segments = Segments::new(header, whole)?;
    let next = |_| {
        let mut packet = segments.next_parts().map(|part| &whole[part]).concat();
        segments.finish(&mut packet);
        packet
    };
    let count = Segments::new(header, whole)?.count();
    Some((0..count).map(next).collect())
}

/// The writes that `packets` make.
fn merge(mut packets: &[Vec<u8>]) -> Vec<(Header, Vec<u8>)> {
    let mut writes = Vec::new();
    while !packets.is_empty() {
        let run = Run::of(packets);
        let taken = packets.split_off(..run.count).unwrap();
        let payloads = taken
            .iter()
            .flat_map(|packet| &packet[run.headers().len()..]);
        writes.push((
            run.header,
            run.headers().iter().chain(payloads).copied().collect(),
        ));
    }
    writes
}

#[test]
fn sums_agree_with_tun_rs() {
    let mut random = vec![0; MAX_PACKET];
    fastrand::Rng::with_seed(1).fill(&mut random);
    for bytes in [random, vec![0xff; MAX_PACKET], vec![0; MAX_PACKET]] {
        for len in (0..200).chain([4091, MAX_PACKET]) {
            assert_eq!(sum(&bytes[..len]), checksum(&bytes[..len], 0), "{len}");
        }
    }
}

#[test]
fn cutting_agrees_with_tun_rs() {
    let kinds = [
        (GSO_TCPV4, false),
        (GSO_TCPV6, true),
        (GSO_UDP_L4, false),
        (GSO_UDP_L4, true),
    ];
    for (gso_type, is_v6) in kinds {
        for (data, size) in [(1, 1000), (3000, 1000), (65_000, 4039), (9001, 48)] {
            let (header, mut whole) = from_kernel(gso_type, is_v6, data, size);
            if gso_type != GSO_UDP_L4 {
                whole[usize::from(header.csum_start) + tcp::FLAGS_AT] |= tcp::FIN | tcp::CWR;
            }
            let ours = cut(header, &whole).unwrap();
            let header = VirtioNetHdr::decode(zerocopy::IntoBytes::as_bytes(&header)).unwrap();
            let (mut theirs, mut lens) = (vec![vec![0; 4200]; 200], [0; 200]);
            let count = gso_split(&mut whole, header, &mut theirs, &mut lens, 0, is_v6).unwrap();
            let theirs = (0..count).map(|index| &theirs[index][..lens[index]]);
            assert!(theirs.eq(&ours), "{gso_type} {is_v6} {data}");
        }
    }
}

#[test]
fn merging_undoes_cutting() {
    for (gso_type, is_v6) in [(GSO_TCPV4, false), (GSO_TCPV6, true)] {
        let given = from_kernel(gso_type, is_v6, 65_000, 4039);
        assert!(merge(&cut(given.0, &given.1).unwrap()) == [given]);
    }
}

#[test]
fn a_damaged_segment_goes_alone_and_unchanged() {
    for (gso_type, is_v6) in [(GSO_TCPV4, false), (GSO_TCPV6, true)] {
        let (header, whole) = from_kernel(gso_type, is_v6, 500, 100);
        let packets = cut(header, &whole).unwrap();
        // No sum covers the first bytes of IPv6.
        let covered = if is_v6 { ipv6::ADDRESSES_AT } else { 0 };
        for at in covered..packets[2].len() {
            let mut packets = packets.clone();
            packets[2][at] ^= 1;
            let writes = merge(&packets);
            assert_eq!(writes.len(), 3, "{at}");
            assert_eq!(writes[1], (Header::default(), packets[2].clone()), "{at}");
        }
    }
}

#[test]
fn cutting_what_was_merged_gives_the_packets_back() {
    let mut random = fastrand::Rng::with_seed(2);
    let flow = |(gso_type, is_v6, data, size)| {
        let (header, whole) = from_kernel(gso_type, is_v6, data, size);
        cut(header, &whole).unwrap()
    };
    let flows = [
        (GSO_TCPV4, false, 950, 100),
        (GSO_TCPV4, false, 950, 50),
        (GSO_TCPV6, true, 1000, 100),
        (GSO_UDP_L4, false, 300, 100),
    ];
    let all = flows.map(flow).concat();
    for _ in 0..500 {
        let mut packets = all.clone();
        let [a, b, c, d] = [(); 4].map(|()| random.usize(..all.len() - 1));
        packets.swap(a, b);
        packets[c].truncate(random.usize(1..100));
        packets.remove(d);
        let writes = merge(&packets);
        assert!(writes.len() < packets.len());
        let again = (writes.iter()).flat_map(|(header, whole)| cut(*header, whole).unwrap());
        assert!(again.eq(packets));
    }
}

#[test]
fn a_run_ends_at_the_largest_packet() {
    let (header, whole) = from_kernel(GSO_TCPV4, false, 60_000, 30_000);
    let mut packets = cut(header, &whole).unwrap();
    let mut later = whole.clone();
    set_word(&mut later, ipv4::ID_AT, u16::MAX);
    advance_sequence(&mut later[ipv4::LEN..], 30_000);
    packets.splice(1.., cut(header, &later).unwrap());
    assert_eq!(Run::of(&packets).count, 2);
    assert_eq!(Run::of(&packets[1..]).count, 2);
}

#[test]
fn no_header_makes_cutting_panic() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut refused = 0;
    for _ in 0..20_000 {
        let gso_type = random.u8(..=GSO_UDP_L4);
        let (mut header, mut whole) = from_kernel(gso_type, random.bool(), 30, random.u16(..40));
        match random.u8(..4) {
            0 => header.flags = 0,
            1 => header.csum_start = random.u16(..120),
            2 => header.csum_offset = random.u16(..120),
            _ => whole.truncate(random.usize(..whole.len())),
        }
        refused += u32::from(cut(header, &whole).is_none());
    }
    assert!((1..20_000).contains(&refused));
}
